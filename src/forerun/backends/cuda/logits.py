"""Logits that stay on a CUDA device, and the launches that sample from them."""

import torch

from forerun.backends.cuda.kernels import sampling
from forerun.backends.cuda.kernels.launch import (
    UNFUSED_ARITHMETIC,
    divide_rounding_up,
    round_up_to_power_of_2,
)
from forerun.backends.logits import DeviceLogits


class TritonLogits(DeviceLogits):
    def select_tokens(
        self,
        top_count: int,
        parameters: torch.Tensor | None = None,
        scores: torch.Tensor | None = None,
        needs_noise: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        logits = _align(self.tensor)
        scores = logits if scores is None else _align(scores)
        row_count, vocabulary_size = logits.shape
        chunk_count = divide_rounding_up(vocabulary_size, sampling.CHUNK_SIZE.value)
        padded_chunk_count = round_up_to_power_of_2(chunk_count)
        sizes = vocabulary_size, top_count
        candidates = logits.new_empty((row_count, chunk_count, top_count + 1), dtype=torch.int64)
        weight_sums = logits.new_empty((row_count, chunk_count))
        noisy_scores = torch.empty_like(scores) if needs_noise else scores
        tokens = logits.new_empty((row_count, top_count + 1), dtype=torch.int64)
        logprobs = logits.new_empty((row_count, top_count + 1))
        with torch.cuda.device_of(logits):
            grid = row_count, chunk_count
            sampling.reduce_chunks[grid](
                logits, scores, candidates, weight_sums, *sizes, **UNFUSED_ARITHMETIC
            )
            if needs_noise:
                sampling.add_noise[grid](
                    scores,
                    candidates,
                    parameters,
                    noisy_scores,
                    *sizes,
                    padded_chunk_count,
                    **UNFUSED_ARITHMETIC,
                )
            sampling.select_tokens[row_count,](
                logits,
                scores,
                noisy_scores,
                candidates,
                weight_sums,
                parameters,
                tokens,
                logprobs,
                *sizes,
                chunk_count,
                padded_chunk_count,
                num_warps=2 if parameters is None else 16,
                **UNFUSED_ARITHMETIC,
            )
        return tokens, logprobs

    @staticmethod
    def compute_noise(
        seeds: torch.Tensor, positions: torch.Tensor, tokens: torch.Tensor
    ) -> torch.Tensor:
        noise = tokens.new_empty((len(seeds), len(tokens)), dtype=torch.float32)
        grid = len(seeds), divide_rounding_up(len(tokens), sampling.CHUNK_SIZE.value)
        with torch.cuda.device_of(tokens):
            sampling.write_noise[grid](
                seeds, positions, tokens, noise, len(tokens), **UNFUSED_ARITHMETIC
            )
        return noise


def _align(tensor: torch.Tensor) -> torch.Tensor:
    """Triton compiles a kernel anew for an unaligned address, with another order of reduction."""
    is_aligned = tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
    return tensor if is_aligned else tensor.clone(memory_format=torch.contiguous_format)
