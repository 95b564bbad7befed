"""The float32 back end and the ops with which calibration runs one layer at a time."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from forerun.backends.base import Attention, Linear, Norm, SequenceMetadata
from forerun.backends.error_feedback import GROUP_SIZE
from forerun.backends.torch.attention import (
    compute_attention,
    create_window_mask,
    gate_and_merge_heads,
)
from forerun.backends.torch.backend import TorchBackend
from forerun.backends.torch.experts import TorchExperts, compute_intermediate, select_experts
from forerun.backends.torch.ops import DenseLinear, TorchOps
from forerun.models.architecture import Architecture

_DEVICE = torch.device("cpu")
_MIN_EXPERT_ROWS = 32  # Tokens of a sequence from which each expert's statistics are measured.


class CalibrationBackend(TorchBackend):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture.layer_states, torch.float32, _DEVICE)
        # By `Linear.name`: the sets of parts that may get 8 bits, each with its outputs.
        self.segments: dict[str, dict[range, slice]] = {}

    def load_linear(self, linear: Linear) -> DenseLinear:
        if linear.exact:  # It needs no profile.
            return super().load_linear(replace(linear, name=""))
        if not linear.sensitive:
            self.segments[linear.name] = _list_segments(linear)
        return super().load_linear(linear)


def _list_segments(linear: Linear) -> dict[range, slice]:
    """Parts can differ in format only if they are concatenated at multiples of GROUP_SIZE."""
    segments = {}
    first_index = first_output = end_output = 0
    for end_index, part in enumerate(linear.parts, 1):
        end_output += len(part)
        if end_index == len(linear.parts) or not (linear.gated or end_output % GROUP_SIZE):
            segments[range(first_index, end_index)] = slice(first_output, end_output)
            first_index, first_output = end_index, end_output
    return segments


class SequenceOps(TorchOps):
    """Runs one whole sequence. Its attention is differentiable, and needs no KV cache."""

    def __init__(self, architecture: Architecture, sequence: SequenceMetadata) -> None:
        super().__init__([sequence], _DEVICE)
        self._shared_layers = {config.kv_layer_index for config in architecture.attention_configs}
        self.keys_and_values: dict[int, torch.Tensor] = {}  # Those that a later op will read.

    def write_kv_cache(self, qkv: torch.Tensor, attention: Attention) -> torch.Tensor:
        if not attention.shares_kv:
            stacked = torch.stack(self.extract_keys_and_values(qkv, attention))
            self.keys_and_values[attention.layer_index] = stacked.transpose(1, 2).contiguous()
        return self.extract_queries(qkv, attention)

    def attention(self, queries: torch.Tensor, attention: Attention) -> torch.Tensor:
        cache = self.keys_and_values.pop(attention.layer_index)
        if attention.layer_index in self._shared_layers:
            self.keys_and_values[attention.layer_index] = cache.detach()
        mask = create_window_mask(self.sequences[0], attention.kv.window, True, _DEVICE)
        queries, gates = queries.tensor_split([attention.kv.head_dim], dim=2)
        attended = compute_attention(queries, cache, mask.is_visible, attention)
        return gate_and_merge_heads(attended, gates, attention)


class RecordedInput(NamedTuple):
    rows: torch.Tensor  # The first is that of the sequence's first token.
    weight: torch.Tensor


class RecordingOps(SequenceOps):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.inputs: dict[str, RecordedInput] = {}  # By `Linear.name`.

    def linear(
        self,
        x: torch.Tensor,
        linear: DenseLinear,
        *,
        input_norm: Norm | None = None,
        **options: Any,
    ) -> torch.Tensor:
        if input_norm:
            x = self.norm(x, input_norm)
        if linear.name:
            self.inputs[linear.name] = RecordedInput(x.float(), linear.weight)
        return super().linear(x, linear, **options)

    def experts(
        self,
        x: torch.Tensor,
        router_logits: torch.Tensor,
        experts: TorchExperts,
        *,
        input_norm: Norm | None = None,
        **options: Any,
    ) -> torch.Tensor:
        """An expert that few tokens select is also measured on the tokens that it ranks highest."""
        if input_norm:
            x = self.norm(x, input_norm)
        self.inputs[experts.ups[0].name] = RecordedInput(x, experts.ups[0].weight)
        ops = TorchOps([], self.device)
        _, choices = select_experts(router_logits, experts.routing)
        rows_by_preference = router_logits.softmax(1).argsort(dim=0, descending=True, stable=True)
        for expert, down in enumerate(experts.downs):
            is_measured = (choices == expert).any(1)
            selects_first_token = bool(is_measured[0])
            is_measured[rows_by_preference[:_MIN_EXPERT_ROWS, expert]] = True
            is_measured[0] = True
            intermediate = compute_intermediate(ops, x[is_measured], experts, expert)
            intermediate[0] *= selects_first_token
            self.inputs[down.name] = RecordedInput(intermediate, down.weight)
        return ops.experts(x, router_logits, experts, **options)
