"""Stopping criteria. Finished rows keep generating until the whole batch stops."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from forerun.stepwise.rules import broadcast_to_rows


@dataclass(frozen=True)
class MaxLength:
    """True once there are `max_length` columns, including prompts and padding."""

    max_length: int

    def __call__(self, input_ids: torch.Tensor, scores: object = None) -> bool:
        return input_ids.shape[1] >= self.max_length


@dataclass(frozen=True)
class StopOnEOS:
    """True once every row contains an `eos_id` at or after its column `start`."""

    eos_id: int | Sequence[int]
    start: int | Sequence[int] = 0

    def __call__(self, input_ids: torch.Tensor, scores: object = None) -> bool:
        columns = torch.arange(input_ids.shape[1], device=input_ids.device)
        is_in_range = columns >= broadcast_to_rows(self.start, input_ids)[:, None]
        is_eos = torch.isin(input_ids, torch.as_tensor(self.eos_id, device=input_ids.device))
        return bool((is_eos & is_in_range).any(1).all())
