"""Reads a layer's experts one at a time, however the checkpoint stores them."""

import contextlib
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from forerun.backends.base import Linear, Tensor
from forerun.backends.error_feedback import CovarianceProfile
from forerun.backends.experts import ExpertMatrices
from forerun.errors import ModelError
from forerun.layers.loader import WeightLoader

# How a tensor holds the matrices of all experts.
# standard: [expert, out, in], with the gate's outputs before the up projection's.
# maybe_transposed: standard, or [expert, in, out] if it lacks the standard shape.
# interleaved: [expert, in, out], with the gate's outputs at even indices.
type FusedLayout = Literal["standard", "maybe_transposed", "interleaved"]


@dataclass(frozen=True, kw_only=True)
class ExpertReader:
    """The role `experts` is a module with two fused tensors, or with a submodule for each expert.

    The optional role `original_experts` lists whole tensor names: two fused ones, or the gate, up
    and down matrices with {{}} for the expert's index.
    """

    loader: WeightLoader
    expert_count: int
    hidden_size: int
    intermediate_size: int
    activation: str | None
    has_bias: bool
    fused_layout: FusedLayout

    def read_expert(self, expert: int) -> ExpertMatrices:
        is_fused = len(self._tensor_names) == 2
        read_tensors = self._read_fused_tensors if is_fused else self._read_separate_tensors
        weights, biases = read_tensors(expert)
        # All experts have the same input, but each has its own intermediate activations.
        up_name = self._module_name
        down_name = f"{self._module_name}.{expert}"
        up = Linear(
            weights[:2],
            biases[:2] or None,
            self.activation,
            gated=True,
            profile=self.loader.profiles.get(up_name),
            sensitive=self._is_sensitive(up_name, expert),
            name=up_name,
        )
        down = Linear(
            weights[2:],
            biases[2:] or None,
            profile=self.loader.profiles.get(down_name),
            sensitive=self._is_sensitive(down_name, expert),
            name=down_name,
        )
        return ExpertMatrices(up, down)

    def _is_sensitive(self, name: str, expert: int) -> bool:
        profile = self.loader.profiles.get(name)
        is_selected = isinstance(profile, CovarianceProfile) and expert in profile.sensitive_experts
        return self.loader.sensitive or is_selected

    @cached_property
    def _module_name(self) -> str:
        [module_name] = self.loader.names.get_module_names("experts", self.loader.layer_index)
        return module_name

    @cached_property
    def _tensor_names(self) -> list[str]:
        names = self.loader.names
        candidates = [
            [f"{self._module_name}.{part}_proj" for part in ("gate_up", "down")],
            [f"{self._module_name}.{{}}.{part}_proj.weight" for part in ("gate", "up", "down")],
        ]
        if "original_experts" in names.modules:
            candidates.insert(
                0, names.get_module_names("original_experts", self.loader.layer_index)
            )
        for candidate in candidates:
            if any(name.format(0) in self.loader.tensors for name in candidate):
                return candidate
        return candidates[0]

    def _read_separate_tensors(self, expert: int) -> tuple[list[Tensor], list[Tensor]]:
        """Return the gate, up and down matrices, and their biases if there are any."""
        up_shape = self.intermediate_size, self.hidden_size
        shapes = up_shape, up_shape, up_shape[::-1]
        weights = []
        biases = []
        for template, shape in zip(self._tensor_names, shapes, strict=True):
            name = template.format(expert)
            weights.append(self.loader.tensors.read(name, *shape))
            if self.has_bias:
                bias_name = f"{name.removesuffix('.weight')}.bias"
                biases.append(self.loader.tensors.read(bias_name, shape[0]))
        return weights, biases

    def _read_fused_tensors(self, expert: int) -> tuple[list[Tensor], list[Tensor]]:
        """Each call maps the tensors again, so that only this expert's pages stay resident."""
        up_name, down_name = self._tensor_names
        up_size = 2 * self.intermediate_size
        weights = [
            *self._split_gate(self._read_fused_matrix(up_name, expert, up_size, self.hidden_size)),
            self._read_fused_matrix(down_name, expert, self.hidden_size, self.intermediate_size),
        ]
        if not self.has_bias:
            return weights, []
        read_tensor = self.loader.tensors.read
        up_bias = read_tensor(f"{up_name}_bias", self.expert_count, up_size)[expert]
        down_bias = read_tensor(f"{down_name}_bias", self.expert_count, self.hidden_size)[expert]
        return weights, [*self._split_gate(up_bias), down_bias]

    def _read_fused_matrix(
        self, name: str, expert: int, output_size: int, input_size: int
    ) -> Tensor:
        read_tensor = self.loader.tensors.read
        if self.fused_layout == "standard":
            return read_tensor(name, self.expert_count, output_size, input_size)[expert]
        if self.fused_layout == "maybe_transposed":
            with contextlib.suppress(ModelError):
                return read_tensor(name, self.expert_count, output_size, input_size)[expert]
        return read_tensor(name, self.expert_count, input_size, output_size)[expert].T

    def _split_gate(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        if self.fused_layout == "interleaved":
            return outputs[0::2], outputs[1::2]
        return outputs[: self.intermediate_size], outputs[self.intermediate_size :]
