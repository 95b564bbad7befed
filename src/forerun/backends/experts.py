"""The description of a layer's routed experts, which every back end loads."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from forerun.backends.base import Linear, Tensor

# Consecutive tokens select similar experts: n of them reach about as many as n ** 0.75
# independent ones would. Fitted to granite-3.1-1b-a400m-instruct, for n up to 12.
_INDEPENDENT_ROW_EXPONENT = 0.75


@dataclass(frozen=True)
class Routing:
    """A row selects the experts with its `active_count` highest router logits. Among equal
    logits the lowest index wins. Their outputs are weighted by a softmax of the logits."""

    expert_count: int
    active_count: int
    renormalizes: bool = True  # The softmax covers the selected logits, rather than all.


class ClampedSwiglu(NamedTuple):
    """g * sigmoid(alpha * g) * (clip(up, -limit, limit) + 1), where g = min(gate, limit)."""

    alpha: float
    limit: float


class ExpertMatrices(NamedTuple):
    up: Linear  # Gated. All experts of a layer have the same `profile`.
    down: Linear


@dataclass(frozen=True)
class Experts:
    routing: Routing
    matrices: Iterable[ExpertMatrices]  # Iterated once, so that loading can stream.
    scales: Tensor | None = None  # [experts]: multiplies each expert's routing weight.
    swiglu: ClampedSwiglu | None = None  # Replaces the activation and the gating of `up`.


class ExpertUsage(NamedTuple):
    """The weight bytes of a model's routed experts."""

    total_bytes: int = 0
    active_bytes: int = 0  # Read by a pass over one row.

    @property
    def inactive_bytes(self) -> int:
        return self.total_bytes - self.active_bytes

    def add_layer(self, byte_count: int, routing: Routing) -> ExpertUsage:
        active_bytes = byte_count * routing.active_count // routing.expert_count
        return ExpertUsage(self.total_bytes + byte_count, self.active_bytes + active_bytes)

    def estimate_extra_bytes(self, row_counts: np.ndarray) -> np.ndarray:
        """The bytes that passes over `row_counts` consecutive tokens read beyond `active_bytes`."""
        miss_probability = self.inactive_bytes / max(self.total_bytes, 1)
        extra_row_counts = row_counts**_INDEPENDENT_ROW_EXPONENT - 1
        return np.asarray(self.inactive_bytes * (1 - miss_probability**extra_row_counts))
