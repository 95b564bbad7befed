"""The scale of reasoning efforts, of which a chat template may accept only some."""

from collections.abc import Collection
from typing import Literal, get_args

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
REASONING_EFFORTS: tuple[str, ...] = get_args(ReasoningEffort)  # in increasing order


def enables_reasoning(effort: str) -> bool:
    return effort not in ("none", "minimal")


def select_nearest_effort(effort: str, accepted_efforts: Collection[str]) -> str:
    """Return the accepted effort nearest to `effort`, and the higher one in a tie.

    Reasoning stays on or off if possible. An `effort` that isn't on the scale is returned as is.
    """
    if effort not in REASONING_EFFORTS:
        return effort

    def compute_distance(candidate: str) -> tuple[bool, int, int]:
        offset = REASONING_EFFORTS.index(candidate) - REASONING_EFFORTS.index(effort)
        toggles_reasoning = enables_reasoning(candidate) != enables_reasoning(effort)
        return toggles_reasoning, abs(offset), -offset

    return min(accepted_efforts, key=compute_distance, default=effort)
