"""Samples a token at every tree node on the device that holds the logits.

It is a batched equivalent of `Sampler`, and copies only a few values per row to the host.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from forerun.backends.base import DeviceRows
from forerun.backends.device_decoding import SamplingInput
from forerun.backends.logits import (
    SAMPLING_PARAMETERS,
    DeviceLogits,
    LogitsSummary,
)
from forerun.backends.torch.backend import copy_to_device
from forerun.backends.torch.logits import concatenate_logits

_POSITION_COLUMN = 1  # of SAMPLING_PARAMETERS


class TorchSummary:
    """Implements `PendingSummary`."""

    def __init__(
        self,
        parts: list[DeviceLogits],
        top_count: int,
        sampling_inputs: Sequence[SamplingInput | None],
    ) -> None:
        self._parts = parts
        self._row_ends = list(itertools.accumulate(map(len, parts)))
        logits = concatenate_logits(parts)
        logprob_counts = [item.settings.logprobs or 0 for item in sampling_inputs if item]
        top_count = max([top_count, *logprob_counts])
        top_count = min(top_count, logits.tensor.shape[1])
        results = logits.select_tokens(
            top_count, *_prepare_sampling(logits, self._row_ends, sampling_inputs)
        )
        self._sampled_tokens = results[0][:, -1]  # still on the device
        self._results = [result.to("cpu", non_blocking=True) for result in results]
        self._event = None
        if logits.tensor.is_cuda:
            self._event = torch.cuda.current_stream(logits.tensor.device).record_event()

    def get_sampled_row(self, row_index: int) -> DeviceRows:
        token = self._sampled_tokens[row_index : row_index + 1]
        return DeviceRows(token, _get_self_distance(token.device))

    def wait_for_results(self) -> None:
        if self._event:
            self._event.synchronize()
        tokens = self._results[0].numpy().astype(np.int32)
        logprobs = self._results[1].numpy()
        for part, (start, end) in zip(
            self._parts, itertools.pairwise([0, *self._row_ends]), strict=True
        ):
            rows = slice(start, end)
            part.summary = LogitsSummary(
                tokens[rows, :-1], logprobs[rows, :-1], tokens[rows, -1], logprobs[rows, -1]
            )


@functools.cache
def _get_self_distance(device: torch.device) -> torch.Tensor:
    return torch.ones((1, 1), dtype=torch.int8, device=device)


def _prepare_sampling(
    logits: DeviceLogits, row_ends: list[int], sampling_inputs: Sequence[SamplingInput | None]
) -> tuple[torch.Tensor | None, torch.Tensor | None, bool]:
    """Return the arguments of `select_tokens`. `row_ends` has each input's exclusive end row."""
    input_ranges = [
        (sampling_input, start, end)
        for sampling_input, (start, end) in zip(
            sampling_inputs, itertools.pairwise([0, *row_ends]), strict=True
        )
        if sampling_input
    ]
    if not input_ranges:
        return None, None, False
    records = np.zeros(len(logits), SAMPLING_PARAMETERS)
    records["inverse_temperature"] = -1
    for sampling_input, start, end in input_ranges:
        settings = sampling_input.settings
        records[start:end] = (
            sampling_input.seed,
            len(sampling_input.history) + 1,  # the position for a child of the root
            min(settings.top_k, 2**31),
            min(1 / settings.temperature, 1e30) if settings.temperature else 0,
            settings.top_p,
            math.log(settings.min_p) if settings.min_p else -math.inf,
        )
        if settings.temperature:
            path_lengths = (sampling_input.paths >= 0).sum(1)
            records["position"][start : start + len(path_lengths)] += path_lengths - 1
    device = logits.tensor.device
    parameters = copy_to_device(records.view(np.int64).reshape(len(records), -1), device)

    scores = None
    for sampling_input, start, end in input_ranges:
        if (
            sampling_input.settings.temperature
            and sampling_input.device_rows
            and len(sampling_input.device_rows.tokens) > 1
        ):
            depths = sampling_input.device_rows.distances.amax(1)
            parameters[end - len(depths) : end, _POSITION_COLUMN] += depths - 1
        if _has_logit_adjustments(sampling_input):
            scores = logits.tensor.clone() if scores is None else scores
            scores[start:end] = _apply_adjustments(
                scores[start:end], sampling_input, _build_paths(sampling_input, device)
            )
    has_temperature = any(item.settings.temperature for item, _, _ in input_ranges)
    return parameters, scores, has_temperature


def _has_logit_adjustments(sampling_input: SamplingInput) -> bool:
    settings = sampling_input.settings
    has_penalty = settings.presence_penalty or settings.frequency_penalty
    suppresses_eos = sampling_input.eos_ids and settings.min_tokens > len(sampling_input.completion)
    return bool(
        settings.logit_bias or settings.repetition_penalty != 1 or has_penalty or suppresses_eos
    )


def _build_paths(sampling_input: SamplingInput, device: torch.device) -> torch.Tensor:
    parts = [copy_to_device(sampling_input.paths, device)]
    if sampling_input.device_rows:
        tokens, distances = sampling_input.device_rows
        parts.append(tokens.expand_as(distances).masked_fill(distances == 0, -1))
    width = max(part.shape[1] for part in parts)
    padded_parts = [functional.pad(part, (0, width - part.shape[1]), value=-1) for part in parts]
    return torch.cat(padded_parts)


def _apply_adjustments(
    scores: torch.Tensor, sampling_input: SamplingInput, paths: torch.Tensor
) -> torch.Tensor:
    settings = sampling_input.settings
    device = scores.device

    def scatter_values(
        tokens: Sequence[int] | np.ndarray, values: Sequence[float] = (1,)
    ) -> torch.Tensor:
        device_values = copy_to_device(np.resize(np.array(values, np.float32), len(tokens)), device)
        token_ids = copy_to_device(np.array(tokens, np.int64), device)
        return scores.new_zeros(scores.shape[1]).index_add_(0, token_ids, device_values)

    def count_occurrences(tokens: np.ndarray) -> torch.Tensor:
        counts = scatter_values(tokens).expand_as(scores)
        return counts.scatter_add(1, paths.clamp(min=0), (paths >= 0).float())

    if settings.logit_bias:
        scores = scores + scatter_values(
            list(settings.logit_bias), list(settings.logit_bias.values())
        )
    penalty = settings.repetition_penalty
    if penalty != 1:
        penalized = torch.where(scores < 0, scores * penalty, scores / penalty)
        scores = torch.where(count_occurrences(sampling_input.history) > 0, penalized, scores)
    if settings.presence_penalty or settings.frequency_penalty:
        counts = count_occurrences(sampling_input.completion)
        penalties = settings.presence_penalty * counts.sign() + settings.frequency_penalty * counts
        scores = scores - penalties
    remaining_count = settings.min_tokens - len(sampling_input.completion)
    if remaining_count > 0:
        is_below_minimum = (paths >= 0).sum(1, keepdim=True) < remaining_count
        scores = scores.masked_fill(
            is_below_minimum & (scatter_values(sampling_input.eos_ids) > 0), -math.inf
        )
    return scores
