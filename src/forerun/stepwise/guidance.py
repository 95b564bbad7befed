"""Classifier-free guidance, on raw logits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from forerun.llm import LLM
from forerun.stepwise.adapters import ModelAdapter, parse_input_ids, to_model_adapter
from forerun.stepwise.alignment import AlignRight
from forerun.stepwise.selection import split_batch


class Guidance:
    """Guidance over a batch of equal parts, ordered from fully conditioned to unconditional.

    Each scale weights the difference between adjacent parts, and every part receives the guided
    logits. Select with `Replicated`, so that all parts get the same tokens and share draft trees.
    """

    def __init__(self, *scales: float) -> None:
        if not scales:
            raise ValueError("Guidance requires at least one scale")
        self.scales = scales

    def __call__(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        parts = split_batch(logits, len(self.scales) + 1)
        return _apply_guidance(parts, self.scales).repeat(len(parts), 1)


class BranchGuidance:
    """Guidance that runs the unconditional branch through `model` itself.

    Every call, including the first, appends the last column of `input_ids` to that branch.
    """

    def __init__(self, scale: float, unconditional_ids: Any, model: LLM | ModelAdapter) -> None:
        self.scale = scale
        self._model = to_model_adapter(model)
        self._unconditional_prompts = parse_input_ids(unconditional_ids)
        self._branch_ids: Tensor | None = None

    def __call__(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        last_column = input_ids[:, -1:].cpu()
        if self._branch_ids is None:
            batch_size = len(last_column)
            prompts = self._unconditional_prompts
            if len(prompts) == 1:
                prompts = prompts * batch_size
            if len(prompts) != batch_size:
                raise ValueError(
                    f"unconditional_ids has {len(prompts)} rows, expected 1 or {batch_size}"
                )
            rows = [
                prompt + token for prompt, token in zip(prompts, last_column.tolist(), strict=True)
            ]
            self._model.initialize(rows)
            self._branch_ids = AlignRight(0).prepare_inputs(rows)
        else:
            self._branch_ids = torch.cat([self._branch_ids, last_column], dim=1)
        unconditional_logits = self._model(self._branch_ids)[:, -1].to(logits.device)
        return _apply_guidance([logits, unconditional_logits], [self.scale])


def _apply_guidance(parts: Sequence[Tensor], scales: Sequence[float]) -> Tensor:
    guided = parts[-1]
    for scale, more_conditioned, less_conditioned in zip(scales, parts, parts[1:], strict=False):
        guided = guided + scale * (more_conditioned - less_conditioned)
    # A token masked by an earlier processor must stay -inf instead of becoming NaN.
    is_masked = torch.stack(list(parts)).isneginf().any(0)
    return guided.masked_fill(is_masked, -torch.inf)
