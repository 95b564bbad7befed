"""Selects the back end for a device."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from dataclasses import dataclass
from importlib.util import find_spec

from forerun.backends.base import Backend
from forerun.backends.cpu.backend import CpuBackend
from forerun.backends.state import StateLayout
from forerun.lazy import torch

_QUANTIZED_FORMATS = ("int8", "int4")
WEIGHT_FORMATS = ("auto", "float32", *_QUANTIZED_FORMATS)
KV_CACHE_DTYPES = ("auto", "int8")
BACKENDS = ("auto", "native", "torch", "triton", "transformers")
_DEVICE_TYPES = ("cuda", "mps", "cpu")  # in order of preference


@dataclass(frozen=True)
class DeviceConfig:
    """Where a model runs, and in which precision."""

    weights: str = "auto"
    device: str = "auto"
    backend: str = "auto"
    threads: int | None = None
    kv_cache_dtype: str = "auto"

    def __post_init__(self) -> None:
        for name, allowed in (
            ("weights", WEIGHT_FORMATS),
            ("backend", BACKENDS),
            ("kv_cache_dtype", KV_CACHE_DTYPES),
        ):
            if getattr(self, name) not in allowed:
                choices = ", ".join(allowed)
                raise ValueError(f"{name} must be one of {choices}, not {getattr(self, name)!r}")
        if self.threads is not None and not (
            type(self.threads) is int and 0 < self.threads <= 1024
        ):
            raise ValueError(f"threads must be an integer from 1 to 1024, not {self.threads!r}")
        device = self.device_name
        if self.backend == "native" and not self.is_on_cpu:
            raise ValueError(f"the native back end runs on the CPU only, not on {device}")
        if self.backend == "triton":
            if not device.startswith("cuda") and os.environ.get("TRITON_INTERPRET") != "1":
                raise ValueError(f"the triton back end needs a CUDA device, not {device}")
            if not find_spec("triton"):
                raise ValueError("the triton back end needs the triton package")
            if device.startswith("cuda") and torch.cuda.get_device_capability(device) < (8, 0):
                raise ValueError(f"the triton back end needs compute capability 8.0 on {device}")
        if self.is_quantized and not self.has_quantized_kernels:
            needs = "needs the native back end, on device 'cpu', or backend='triton'"
            raise ValueError(f"weights={self.weights!r} {needs}")
        if self.kv_cache_dtype != "auto" and not self.is_native:
            needs = "needs the native back end, on device 'cpu'"
            raise ValueError(f"kv_cache_dtype={self.kv_cache_dtype!r} {needs}")

    @property
    def is_quantized(self) -> bool:
        return self.weights in _QUANTIZED_FORMATS

    @property
    def is_native(self) -> bool:
        return self.backend in ("auto", "native") and self.is_on_cpu

    @property
    def has_quantized_kernels(self) -> bool:
        """Whether the back end multiplies int8, int4 and a checkpoint's quantized weights."""
        return self.is_native or self.backend == "triton"

    @property
    def torch_device(self) -> torch.device:
        return torch.device(self.device_name)

    @property
    def is_on_cpu(self) -> bool:
        return self.device_name.startswith("cpu")

    @property
    def device_name(self) -> str:
        """`device`, with "auto" resolved."""
        if self.device == "auto":
            if requires_cpu(self.backend, self.weights, self.kv_cache_dtype):
                return "cpu"
            # On Apple silicon the native kernels are batch-invariant, and MPS is not.
            candidates = ("cuda", "cpu") if self.backend == "auto" else _DEVICE_TYPES
            return next(filter(_count_devices, candidates))
        match = re.fullmatch(r"(\w+)(?::(0|[1-9][0-9]*))?", str(self.device))
        if not match or match[1] not in _DEVICE_TYPES:
            raise ValueError(f"device must be auto, cpu, cuda, cuda:N or mps, not {self.device!r}")
        device_type, index = match.groups(default="0")
        if int(index) >= _count_devices(device_type):
            raise ValueError(f"device {self.device!r} is not available on this machine")
        return str(self.device)

    def create_backend(self, layout: StateLayout, dtype: torch.dtype) -> Backend:
        """A back end for one model, whose checkpoint holds `dtype`."""
        if self.is_native:
            return CpuBackend(
                layout, self.weights, dtype, self.threads, kv_cache_dtype=self.kv_cache_dtype
            )
        dtype = torch.float32 if self.weights == "float32" else dtype
        if self.backend == "triton":
            from forerun.backends.cuda.backend import TritonBackend

            return TritonBackend(layout, dtype, self.torch_device, self.weights)
        from forerun.backends.torch.backend import TorchBackend

        return TorchBackend(layout, dtype, self.torch_device)


def requires_cpu(backend: str, weights: str, kv_cache_dtype: str) -> bool:
    """Whether only the native back end, and so no GPU, can serve these options."""
    if backend == "triton":
        return False
    return backend == "native" or weights in _QUANTIZED_FORMATS or kv_cache_dtype != "auto"


def _count_devices(device_type: str) -> int:
    if device_type == "cpu":
        return 1
    if device_type == "mps":
        return int(torch.backends.mps.is_available())
    # Importing torch takes seconds, so it is asked only if the machine could have a GPU.
    if "torch" not in sys.modules and not _has_gpu_driver():
        return 0
    return torch.cuda.device_count()


def _has_gpu_driver() -> bool:
    if os.path.exists("/dev/kfd"):  # ROCm's
        return True
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True
