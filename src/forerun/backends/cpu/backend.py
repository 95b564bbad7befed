"""The native CPU backend."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from forerun.backends.base import (
    MAX_ROWS,
    Attention,
    BatchLimits,
    DeviceCapacity,
    Linear,
    Norm,
    Program,
    Rows,
    SequenceMetadata,
    Tensor,
)
from forerun.backends.cpu.batch import BatchBuffers
from forerun.backends.cpu.experts import PackedExperts, pack_experts
from forerun.backends.cpu.isa import Isa, select_default_isa
from forerun.backends.cpu.kv_cache import CpuKVStorage
from forerun.backends.cpu.memory import Arena
from forerun.backends.cpu.pool import get_shared_pool
from forerun.backends.cpu.recorder import Recorder
from forerun.backends.cpu.recurrent import CpuRecurrentState, RecurrentGroup
from forerun.backends.cpu.segments import SegmentedLinear, pack_segments
from forerun.backends.cpu.weights import (
    Embedding,
    PackedLinear,
    pack_embedding,
    pack_linear,
    to_float32_array,
)
from forerun.backends.experts import Experts, ExpertUsage
from forerun.backends.recurrent import Recurrence
from forerun.backends.state import (
    LayerState,
    RecurrentStateSpec,
    SequenceStorage,
    StateGroup,
    StateLayout,
)

# Python handles SIGINT only between native calls, so a long prefill pass is split into calls of
# about this many multiply-adds per thread (a few tenths of a second).
_MULTIPLY_ADDS_PER_CALL = 16e9


def _select_cache_dtype(weight_format: str, dtype: object) -> str:
    """The KV cache has at least the range of the checkpoint's `dtype`, and, unless the weights are
    quantized, its precision."""
    dtype_name = str(dtype).removeprefix("torch.")
    if weight_format == "float32" or (weight_format == "auto" and dtype_name == "float32"):
        return "float32"
    return "float16" if dtype_name == "float16" else "bfloat16"


class WeightSummary(NamedTuple):
    """What a back end knows of the weights that it has packed."""

    weight_format: str
    dtype_name: str
    allocated_bytes: int
    expert_usage: ExpertUsage


class CpuBackend:
    has_device_logits = False

    def __init__(
        self,
        layout: StateLayout,
        weight_format: str,
        dtype: object,
        thread_count: int | None = None,
        isa: Isa | None = None,
        kv_cache_dtype: str = "auto",
    ) -> None:
        """`dtype` is the checkpoint's dtype."""
        self.layout = layout
        self._weight_format = weight_format
        self._dtype_name = str(dtype)
        self._isa = isa or select_default_isa()
        self._cache_dtype = kv_cache_dtype
        if kv_cache_dtype == "auto":
            self._cache_dtype = _select_cache_dtype(weight_format, dtype)
        self._pool = get_shared_pool(thread_count)
        self._arena = Arena()
        self._recurrent_groups = {
            spec: RecurrentGroup(spec, layout, self._isa, self._pool)
            for spec, _ in layout.groups
            if isinstance(spec, RecurrentStateSpec)
        }
        self._batch = BatchBuffers(layout, self._pool.thread_count, self._recurrent_groups)
        self._expert_usage = ExpertUsage()

    @classmethod
    def restore(
        cls,
        layout: StateLayout,
        summary: WeightSummary,
        thread_count: int | None,
        kv_cache_dtype: str,
    ) -> "CpuBackend":
        """Return a back end for weights that another one has packed."""
        backend = cls(
            layout, summary.weight_format, summary.dtype_name, thread_count, None, kv_cache_dtype
        )
        backend._arena.allocated_bytes = summary.allocated_bytes
        backend._expert_usage = summary.expert_usage
        return backend

    def summarize_weights(self) -> WeightSummary:
        return WeightSummary(
            self._weight_format, self._dtype_name, self._arena.allocated_bytes, self._expert_usage
        )

    @property
    def nbytes(self) -> int:
        return self._arena.allocated_bytes - self._expert_usage.inactive_bytes

    def measure_capacity(self) -> DeviceCapacity:
        # An expert gets only a fraction of a pass's rows, so prefill passes are the largest.
        has_experts = self._expert_usage.total_bytes > 0
        limits = BatchLimits(prefill_rows=MAX_ROWS) if has_experts else BatchLimits()
        return DeviceCapacity(limits=limits, expert_usage=self._expert_usage)

    def load_embedding(self, table: Tensor) -> Embedding:
        return pack_embedding(table)

    def load_norm(self, norm: Norm) -> Norm:
        return norm.map_tensors(to_float32_array)

    def load_linear(self, linear: Linear) -> PackedLinear | SegmentedLinear:
        return pack_segments(linear, self._pack_linear)

    def _pack_linear(self, linear: Linear) -> PackedLinear:
        return pack_linear(linear, self._weight_format, self._isa, self._pool, self._arena)

    def load_experts(self, experts: Experts) -> PackedExperts:
        previous_bytes = self._arena.allocated_bytes
        packed = pack_experts(experts, self._weight_format, self._isa, self._pool, self._arena)
        byte_count = self._arena.allocated_bytes - previous_bytes
        self._expert_usage = self._expert_usage.add_layer(byte_count, experts.routing)
        return packed

    def load_attention(self, attention: Attention) -> Attention:
        return attention.map_tensors(to_float32_array)

    def load_recurrence(self, recurrence: Recurrence) -> Recurrence:
        return recurrence.map_tensors(to_float32_array)

    def create_kv_storage(self) -> SequenceStorage:
        return self.layout.create_storage(self._create_state)

    def create_head_backend(self, layout: StateLayout) -> "CpuBackend":
        weight_format = "float32" if self._weight_format == "float32" else "int4"
        backend = CpuBackend(layout, weight_format, "float32", self._pool.thread_count, self._isa)
        if layout is self.layout:  # The head reads this model's KV cache.
            backend._cache_dtype = self._cache_dtype
        return backend

    def compile(self, function: Callable[..., list[Rows]], *input_widths: int) -> Program:
        batch = self._batch
        pool = self._pool
        recorder = Recorder(self._isa, self._cache_dtype, batch)
        inputs = [recorder.allocate_buffer(width) for width in input_widths]
        outputs = function(recorder, *inputs)
        table = recorder.table
        # The work for one row up to each op, in units of native calls.
        work_per_call = _MULTIPLY_ADDS_PER_CALL * pool.thread_count
        cumulative_work = np.cumsum(table.weight_counts) / work_per_call

        def run_program(
            sequences: Sequence[SequenceMetadata], *arrays: np.ndarray
        ) -> list[np.ndarray]:
            if sequences:
                batch.write_metadata(sequences)
            for buffer, array in zip(inputs, arrays, strict=True):
                buffer.array[: len(array), : buffer.width] = array
                batch.row_count[0] = len(array)
            row_count = int(batch.row_count[0])
            assert row_count > 0
            split_count = int(cumulative_work[-1] * row_count)
            split_indices = [
                bisect.bisect(cumulative_work, call / row_count)
                for call in range(1, split_count + 1)
            ]
            for first_op, end_op in itertools.pairwise([0, *split_indices, len(table)]):
                pool.run(table, first_op, end_op)
            return [buffer.array[:row_count, : buffer.width] for buffer in outputs]

        return run_program

    def concatenate(self, arrays: Sequence[np.ndarray], axis: int = 0) -> np.ndarray:
        return np.concatenate(arrays, axis)

    def to_numpy(self, array: np.ndarray) -> np.ndarray:
        return array

    as_logits = to_numpy

    def _create_state(self, group: StateGroup) -> LayerState:
        if isinstance(group.spec, RecurrentStateSpec):
            return CpuRecurrentState(self._recurrent_groups[group.spec])
        return CpuKVStorage(group, self._cache_dtype)
