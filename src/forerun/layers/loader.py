"""Loads a decoder layer's weights by role, through its family's table of names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from forerun.backends.base import Backend, InputProfile, Linear, Weight
from forerun.lazy import torch
from forerun.weights.tensors import Tensors


@dataclass(frozen=True)
class WeightNames:
    prefix: str  # Absent from checkpoints saved without their LM head.
    # The module of each role, or several whose outputs are concatenated. {} is the layer's index.
    modules: Mapping[str, str | tuple[str, ...]]
    transposed: bool = False  # The layers' matrices are stored as [in, out].

    def get_module_names(self, role: str, layer_index: int | None = None) -> list[str]:
        entry = self.modules[role]
        templates = (entry,) if isinstance(entry, str) else entry
        return [self.prefix + template.format(layer_index) for template in templates]


@dataclass(frozen=True)
class WeightLoader:
    """Reads one matrix at a time into `backend`, to keep peak memory low."""

    tensors: Tensors
    names: WeightNames
    backend: Backend
    layer_index: int = 0
    profiles: Mapping[str, InputProfile] = field(default_factory=dict)  # By `Linear.name`.
    sensitive: bool = False  # See `Linear`.
    token_embedding: Weight = None  # Already loaded, for layers that read it again.

    def read_parameter(self, role: str, parameter_name: str, *shape: int) -> torch.Tensor:
        [module_name] = self.names.get_module_names(role, self.layer_index)
        return self.tensors.read(f"{module_name}.{parameter_name}", *shape)

    def load_linear(
        self,
        role: str,
        output_sizes: Sequence[int],
        input_size: int,
        *,
        has_bias: bool,
        activation: str | None = None,
        gated: bool = False,
    ) -> Weight:
        """The role has a module for each of `output_sizes`, or one module that fuses them."""
        module_names = self.names.get_module_names(role, self.layer_index)
        if len(module_names) == 1:
            output_sizes = [sum(output_sizes)]
        parts = []
        biases = []
        for module_name, output_size in zip(module_names, output_sizes, strict=True):
            parts.append(self._read_matrix(f"{module_name}.weight", output_size, input_size))
            if has_bias:
                biases.append(self.tensors.read(f"{module_name}.bias", output_size))
        if gated and len(parts) == 1:
            parts = list(parts[0].chunk(2))
            biases = [half for bias in biases for half in bias.chunk(2)]
        name = module_names[0]
        linear = Linear(
            parts, biases or None, activation, gated, self.profiles.get(name), self.sensitive, name
        )
        return self.backend.load_linear(linear)

    def _read_matrix(self, name: str, output_size: int, input_size: int) -> torch.Tensor:
        if self.names.transposed:
            return self.tensors.read(name, input_size, output_size).T
        return self.tensors.read(name, output_size, input_size)
