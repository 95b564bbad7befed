"""Logits processors that allow or disallow tokens, always or under a condition."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# input_ids [B, n] -> bool [B]: whether the rule applies to each row.
Condition = Callable[[Tensor], Tensor]


class Disallow:
    def __init__(self, token_ids: Iterable[int], when: Condition | None = None) -> None:
        self.token_ids = torch.tensor(list(token_ids), dtype=torch.long)
        self.when = when

    def __call__(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        vocabulary_size = logits.shape[1]
        invalid_ids = self.token_ids[(self.token_ids < 0) | (self.token_ids >= vocabulary_size)]
        if len(invalid_ids):
            raise ValueError(
                f"token id {int(invalid_ids[0])} is outside the vocabulary of {vocabulary_size}"
            )
        is_listed = torch.zeros(vocabulary_size, dtype=torch.bool)
        is_listed.index_fill_(0, self.token_ids, True)
        is_banned = self._compute_banned_mask(is_listed.to(logits.device))
        if self.when:
            is_banned = is_banned & self.when(input_ids)[:, None]
        return logits.masked_fill(is_banned, -torch.inf)

    def _compute_banned_mask(self, is_listed: Tensor) -> Tensor:
        return is_listed


class Allow(Disallow):
    """Masks every token except `token_ids`."""

    def _compute_banned_mask(self, is_listed: Tensor) -> Tensor:
        return ~is_listed


@dataclass(frozen=True)
class Columns:
    """True while `start` <= the next column's index < `end`. Either bound may be per row."""

    start: int | Sequence[int]
    end: int | Sequence[int] | None = None

    @classmethod
    def at(cls, index: int | Sequence[int]) -> "Columns":
        return cls(index, (torch.as_tensor(index) + 1).tolist())

    def __call__(self, input_ids: Tensor) -> Tensor:
        column = input_ids.shape[1]
        has_started = broadcast_to_rows(self.start, input_ids) <= column
        if self.end is None:
            return has_started
        return has_started & (column < broadcast_to_rows(self.end, input_ids))


@dataclass(frozen=True)
class Trigger:
    """True if `token_id` is `nearest` to `farthest` columns back; the last column is 1 back."""

    token_id: int
    nearest: int
    farthest: int

    def __post_init__(self) -> None:
        if not 1 <= self.nearest <= self.farthest:
            raise ValueError("a trigger's offset or width must be at least 1")

    @classmethod
    def at(cls, token_id: int, offset: int) -> "Trigger":
        return cls(token_id, offset, offset)

    @classmethod
    def within(cls, token_id: int, width: int) -> "Trigger":
        return cls(token_id, 1, width)

    def __call__(self, input_ids: Tensor) -> Tensor:
        column = input_ids.shape[1]
        window_start = max(column - self.farthest, 0)
        window_end = max(column - self.nearest + 1, 0)
        return (input_ids[:, window_start:window_end] == self.token_id).any(1)


def broadcast_to_rows(value: int | Sequence[int], input_ids: Tensor) -> Tensor:
    values = torch.as_tensor(value, device=input_ids.device)
    if values.ndim and len(values) != len(input_ids):
        raise ValueError(f"{len(values)} indices were given for {len(input_ids)} rows")
    return values.expand(len(input_ids))
