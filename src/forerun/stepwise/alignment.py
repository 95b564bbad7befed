"""Alignment of prompts of different lengths in one [B, n] tensor."""

from dataclasses import dataclass
from typing import Protocol

import torch

_PLACEHOLDER_ID = -1


class Alignment(Protocol):
    def start_index(self, input_ids: list[list[int]]) -> int:
        """Return the index of the first column that the model predicts."""

    def prepare_inputs(self, input_ids: list[list[int]]) -> torch.Tensor: ...

    def postprocess_inputs(self, inputs: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
        """Adjust `inputs` after each appended column."""


@dataclass(frozen=True)
class AlignRight:
    """Pads prompts on the left. Processors and stopping criteria receive the padding."""

    pad_id: int

    def start_index(self, input_ids: list[list[int]]) -> int:
        return max(map(len, input_ids))

    def prepare_inputs(self, input_ids: list[list[int]]) -> torch.Tensor:
        max_length = self.start_index(input_ids)
        return torch.tensor([[self.pad_id] * (max_length - len(row)) + row for row in input_ids])

    def postprocess_inputs(self, inputs: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
        return inputs


@dataclass(frozen=True)
class AlignLeft:
    """Starts all prompts at column 0, so that no padding is exposed.

    Generation starts after the shortest prompt; the remaining tokens of longer ones are forced.
    """

    def start_index(self, input_ids: list[list[int]]) -> int:
        return min(map(len, input_ids))

    def prepare_inputs(self, input_ids: list[list[int]]) -> torch.Tensor:
        max_length = max(map(len, input_ids))
        return torch.tensor(
            [row + [_PLACEHOLDER_ID] * (max_length - len(row)) for row in input_ids]
        )

    def postprocess_inputs(self, inputs: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
        if inputs.shape[1] > original.shape[1]:
            return inputs
        forced_ids = original[:, : inputs.shape[1]].to(inputs.device)
        return forced_ids.where(forced_ids != _PLACEHOLDER_ID, inputs)
