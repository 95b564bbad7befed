"""The torch back end: the reference for the native kernels, and the path for other devices."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from forerun.backends.base import (
    CACHE_MEMORY_FRACTION,
    Attention,
    DeviceCapacity,
    Linear,
    Logits,
    Norm,
    Program,
    Rows,
    SequenceMetadata,
)
from forerun.backends.experts import Experts, ExpertUsage, Routing
from forerun.backends.recurrent import Recurrence
from forerun.backends.state import (
    LayerState,
    RecurrentStateSpec,
    SequenceStorage,
    StateGroup,
    StateLayout,
)
from forerun.backends.torch.experts import TorchExperts, load_experts
from forerun.backends.torch.kv_cache import TorchKVStorage
from forerun.backends.torch.ops import DenseLinear, TorchOps
from forerun.backends.torch.recurrent import TorchRecurrentState


class TorchBackend:
    has_device_logits = False

    def __init__(self, layout: StateLayout, dtype: torch.dtype, device: torch.device) -> None:
        self.layout = layout
        self._dtype = dtype
        # "cuda" means each thread's current GPU, so its index is resolved now.
        self._device = torch.empty(0, device=device).device
        self.nbytes = 0
        self._expert_usage = ExpertUsage()

    def measure_capacity(self) -> DeviceCapacity:
        return replace(measure_device_capacity(self._device), expert_usage=self._expert_usage)

    def load_embedding(self, table: torch.Tensor) -> torch.Tensor:
        return self._copy_weight(table)

    def load_norm(self, norm: Norm) -> Norm:
        return norm.map_tensors(self._copy_weight if norm.centered else self._copy_vector)

    def load_linear(self, linear: Linear) -> DenseLinear:
        weight = torch.cat(list(linear.parts)).to(self._device, self._dtype)
        bias = self._copy_weight(torch.cat(list(linear.biases))) if linear.biases else None
        self.nbytes += weight.nbytes
        return DenseLinear(weight, bias, linear.activation, linear.gated, linear.name)

    def load_experts(self, experts: Experts) -> TorchExperts:
        previous_bytes = self.nbytes
        loaded = load_experts(experts, self.load_linear)
        byte_count = self.nbytes - previous_bytes
        self.nbytes = previous_bytes
        self._count_experts(byte_count, experts.routing)
        return loaded

    def load_attention(self, attention: Attention) -> Attention:
        return attention.map_tensors(self._copy_vector)

    def load_recurrence(self, recurrence: Recurrence) -> Recurrence:
        return recurrence.map_tensors(lambda tensor: self._copy_vector(tensor.float()))

    def create_kv_storage(self) -> SequenceStorage:
        return self.layout.create_storage(self._create_state)

    def create_head_backend(self, layout: StateLayout) -> "TorchBackend":
        return TorchBackend(layout, self._dtype, self._device)

    def compile(self, function: Callable[..., list[Rows]], *input_widths: int) -> Program:
        @torch.no_grad()
        def run_program(
            sequences: Sequence[SequenceMetadata], *arrays: torch.Tensor
        ) -> list[torch.Tensor]:
            return function(TorchOps(sequences, self._device), *arrays)

        return run_program

    def concatenate(self, arrays: Sequence[torch.Tensor], axis: int = 0) -> torch.Tensor:
        return torch.cat(list(arrays), axis)

    def to_numpy(self, array: torch.Tensor) -> np.ndarray:
        return array.float().cpu().numpy()

    def as_logits(self, array: torch.Tensor) -> Logits:
        return self.to_numpy(array)

    def _count_experts(self, byte_count: int, routing: Routing) -> None:
        self.nbytes += ExpertUsage().add_layer(byte_count, routing).active_bytes
        self._expert_usage = self._expert_usage.add_layer(byte_count, routing)

    def _create_state(self, group: StateGroup) -> LayerState:
        if isinstance(group.spec, RecurrentStateSpec):
            return TorchRecurrentState(group.spec, group.layer_count, self._device)
        return TorchKVStorage(group, self._dtype, self._device)

    def _copy_vector(self, tensor: torch.Tensor) -> torch.Tensor:
        """A float32 vector, such as a gain with an offset added, keeps its precision."""
        dtype = torch.float32 if tensor.dtype == torch.float32 else self._dtype
        return tensor.to(self._device, dtype, copy=True)

    def _copy_weight(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._device, self._dtype, copy=True)


def copy_to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Without waiting for the device. torch keeps pinned memory until its copy is done."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def measure_device_capacity(device: torch.device) -> DeviceCapacity:
    """For torch's own kernels. Their results depend on the number of rows, so no measured time may
    size a tree, and these estimates are final."""
    if device.type == "cpu":  # Its matmuls cost nearly as much for each further row.
        return DeviceCapacity(memory_bound_rows=2, plans_by_clock=False)
    if device.type != "cuda":
        return DeviceCapacity(plans_by_clock=False)
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free_bytes = torch.cuda.mem_get_info(device)[0] + cached_bytes
    return DeviceCapacity(
        cache_bytes=int(CACHE_MEMORY_FRACTION * free_bytes),
        bandwidth=1.5e12,
        memory_bound_rows=64,
        plans_by_clock=False,
    )
