"""The interfaces through which weights are read, and the checks that they share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

from forerun.backends.quantization import QuantizedTensor, TransposedTensor
from forerun.errors import ModelError
from forerun.lazy import torch


class Tensors(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int) -> torch.Tensor:
        """A floating-point tensor, checked to have this shape. Copy it to keep it.

        Only `Checkpoint.view_quantized` gives a `QuantizedTensor` for a matrix instead.
        """

    def compute_fingerprint(self) -> str:
        """Return a cheap identifier that differs between any two trained models."""


class TensorReader(Protocol):
    """One file format, or a transformation of another reader."""

    @property
    def unread_names(self) -> set[str]:
        """The stored tensors that could affect the logits, and that no `read` has used."""

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...]) -> Any:
        """A torch, quantized or transposed tensor. The caller checks that it has `shape`."""


class InMemoryTensors:
    """Implements `Tensors` over a mapping, and tracks the unread names."""

    def __init__(self, name: str, tensors: Mapping[str, torch.Tensor]) -> None:
        self.name = name
        self.tensors = dict(tensors)
        self.unread_names = set(tensors)

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def read(self, name: str, *shape: int) -> torch.Tensor:
        if name not in self:
            raise ModelError(f"{self.name}: the weights lack the tensor {name}")
        self.unread_names.discard(name)
        return check_tensor(self.tensors[name], f"{self.name}: {name}", shape)

    def compute_fingerprint(self) -> str:
        return self.name


def has_float_dtype(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.float32, torch.float16, torch.bfloat16)


def check_tensor[T: (torch.Tensor, QuantizedTensor, TransposedTensor)](
    tensor: T, label: str, shape: tuple[int, ...]
) -> T:
    if isinstance(tensor, torch.Tensor) and not has_float_dtype(tensor):
        raise ModelError(f"{label} holds {tensor.dtype}; bfloat16, float16 and float32 are read")
    if tensor.shape != shape:
        raise ModelError(f"{label} has shape {list(tensor.shape)}; the config needs {list(shape)}")
    return tensor
