"""Token selectors, which map probabilities [B, V] to token ids [B], and top-p filtering."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from forerun.sampling.multinomial import sample_multinomial
from forerun.sampling.nucleus import compute_nucleus_mask

Selector = Callable[[Tensor, Tensor], Tensor]


class Argmax:
    def __call__(self, input_ids: Tensor, probabilities: Tensor) -> Tensor:
        return probabilities.argmax(-1)


@dataclass(frozen=True)
class Multinomial:
    generator: torch.Generator | None = None  # None selects torch's global generator.

    def __call__(self, input_ids: Tensor, probabilities: Tensor) -> Tensor:
        return sample_multinomial(probabilities, self.generator)


@dataclass(frozen=True)
class Replicated:
    """Selects tokens for the first of `parts` equal batch parts and copies them to the others."""

    selector: Selector
    parts: int

    def __call__(self, input_ids: Tensor, probabilities: Tensor) -> Tensor:
        first_ids = split_batch(input_ids, self.parts)[0]
        first_probabilities = split_batch(probabilities, self.parts)[0]
        tokens = self.selector(first_ids, first_probabilities)
        check_selected_tokens(tokens, first_probabilities)
        return tokens.repeat(self.parts)


def check_selected_tokens(tokens: object, probabilities: Tensor) -> None:
    expected = f"token_selector must return an integer tensor of shape [{len(probabilities)}]"
    if not isinstance(tokens, Tensor):
        raise TypeError(f"{expected}, not a {type(tokens).__name__}")
    if tokens.shape != probabilities.shape[:1] or tokens.is_floating_point():
        raise ValueError(f"{expected}, not {tokens.dtype} of shape {list(tokens.shape)}")


def split_batch(batch: Tensor, part_count: int) -> tuple[Tensor, ...]:
    if part_count < 1 or len(batch) % part_count:
        raise ValueError(f"cannot split a batch of {len(batch)} rows into {part_count} equal parts")
    return batch.chunk(part_count)


@dataclass(frozen=True)
class TopP:
    """A probability processor that keeps the most probable tokens whose sum exceeds `top_p`."""

    top_p: float
    min_tokens_to_keep: int = 1

    def __post_init__(self) -> None:
        if not 0 <= self.top_p <= 1:
            raise ValueError(f"top_p must be from 0 to 1, not {self.top_p!r}")
        if not isinstance(self.min_tokens_to_keep, int) or self.min_tokens_to_keep < 1:
            raise ValueError(
                f"min_tokens_to_keep must be an integer >= 1, not {self.min_tokens_to_keep!r}"
            )

    def __call__(self, input_ids: Tensor, probabilities: Tensor) -> Tensor:
        excluded_mask = compute_nucleus_mask(
            probabilities.float(), lambda values: values, self.top_p, self.min_tokens_to_keep
        )
        filtered = probabilities * ~excluded_mask
        return filtered / filtered.sum(-1, keepdim=True)
