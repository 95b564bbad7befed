"""The Triton back end, for CUDA devices. A row's logits depend on its own text only."""

from collections.abc import Callable
from dataclasses import replace

import torch

from forerun.backends.base import (
    Attention,
    BatchLimits,
    DeviceCapacity,
    Linear,
    Logits,
    Program,
    Rows,
    Tensor,
    Weight,
)
from forerun.backends.cuda import graphs
from forerun.backends.cuda.attention import DeviceAttention
from forerun.backends.cuda.experts import pack_experts
from forerun.backends.cuda.kv_cache import CudaKVStorage
from forerun.backends.cuda.logits import TritonLogits
from forerun.backends.cuda.metadata import MAX_PASS_ROWS, PassMetadata
from forerun.backends.cuda.program import TritonProgram
from forerun.backends.cuda.weights import load_linear
from forerun.backends.experts import Experts
from forerun.backends.quantization import dequantize_to_torch
from forerun.backends.state import KVCacheSpec, LayerState, StateGroup, StateLayout
from forerun.backends.torch.backend import TorchBackend
from forerun.errors import UnsupportedModelError

_LIMITS = BatchLimits(max_rows=MAX_PASS_ROWS, prefill_rows=2048, max_sequences=256)


class TritonBackend(TorchBackend):
    has_device_logits = True

    def __init__(
        self,
        layout: StateLayout,
        dtype: torch.dtype,
        device: torch.device,
        weights: str,
    ) -> None:
        if not all(isinstance(group.spec, KVCacheSpec) for group in layout.groups):
            raise UnsupportedModelError("the triton back end has no kernels for recurrent layers")
        super().__init__(layout, dtype, device)
        self._weights = weights
        self._metadata: dict[int, PassMetadata] = {}  # by state group

    def measure_capacity(self) -> DeviceCapacity:
        limits = _LIMITS._replace(graph_row_counts=graphs.list_row_buckets(self._device))
        return replace(super().measure_capacity(), plans_by_clock=True, limits=limits)

    def load_embedding(self, table: Tensor) -> torch.Tensor:
        return super().load_embedding(dequantize_to_torch(table))

    def load_linear(self, linear: Linear) -> Weight:
        packed = load_linear(linear, self._weights, self._dtype, self._device)
        self.nbytes += packed.nbytes
        return packed

    def load_experts(self, experts: Experts) -> Weight:
        packed = pack_experts(experts, self._weights, self._dtype, self._device)
        self._count_experts(packed.nbytes, experts.routing)
        return packed

    def load_attention(self, attention: Attention) -> Weight:
        location = self.layout.locations[attention.layer_index]
        group_index = location.group_index
        if group_index not in self._metadata:
            metadata = PassMetadata(attention, group_index, self._dtype, self._device)
            self._metadata[group_index] = metadata
        metadata = self._metadata[group_index]
        if attention.query_head_count not in (0, metadata.query_head_count):
            raise UnsupportedModelError(
                "the triton back end has no kernels for layers that differ only in query heads"
            )
        if attention.rope:
            metadata.register_rope(attention.rope)
        return DeviceAttention.create(super().load_attention(attention), location)

    def create_head_backend(self, layout: StateLayout) -> "TritonBackend":
        """A head's precision can't change the text, so it has at most 8 bits."""
        weights = "int8" if self._weights == "auto" else self._weights
        return TritonBackend(layout, self._dtype, self._device, weights)

    def compile(self, function: Callable[..., list[Rows]], *input_widths: int) -> Program:
        return TritonProgram(function, input_widths, self._dtype, self._device, self._metadata)

    def as_logits(self, array: torch.Tensor) -> Logits:
        return TritonLogits(array)

    def _create_state(self, group: StateGroup) -> LayerState:
        return CudaKVStorage(group, self._dtype, self._device)
