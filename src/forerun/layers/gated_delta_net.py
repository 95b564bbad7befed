"""Gated DeltaNet: linear attention, with a matrix for each value head in place of a KV cache.

q, k, v = activation(convolve(qkv(x)))
y = output(rms_norm(gated_delta_rule(q, k, v, b(x), a(x))) * silu(z(x)))
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from forerun.backends.base import Linear, Ops, Rows, Weight
from forerun.backends.recurrent import DeltaRule
from forerun.backends.state import RecurrentStateSpec
from forerun.errors import ModelError
from forerun.layers.loader import WeightLoader
from forerun.layers.short_convolution import load_convolution
from forerun.layers.validation import check_positive_sizes


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNetConfig:
    hidden_size: int
    key_head_count: int
    value_head_count: int
    key_dim: int
    value_dim: int
    kernel_size: int
    activation: str  # Of the convolution.
    norm_epsilon: float
    # Each projection is one matrix, whose outputs are ordered by key head first (Qwen3-Next).
    is_interleaved: bool = False

    def __post_init__(self) -> None:
        check_positive_sizes(self.key_head_count, self.value_head_count)
        check_positive_sizes(self.key_dim, self.value_dim, self.kernel_size)
        if self.value_head_count % self.key_head_count:
            raise ModelError(
                f"{self.value_head_count} value heads can't share {self.key_head_count} key heads"
            )

    @property
    def key_size(self) -> int:
        return self.key_head_count * self.key_dim

    @property
    def value_size(self) -> int:
        return self.value_head_count * self.value_dim

    @property
    def qkv_size(self) -> int:
        return 2 * self.key_size + self.value_size

    @property
    def state_spec(self) -> RecurrentStateSpec:
        return RecurrentStateSpec(
            self.qkv_size, self.kernel_size - 1, self.value_head_count, self.key_dim, self.value_dim
        )

    def count_matrix_weights(self) -> int:
        return (self.qkv_size + 2 * self.value_size + 2 * self.value_head_count) * self.hidden_size

    def load(self, loader: WeightLoader) -> "GatedDeltaNet":
        return GatedDeltaNet(loader, self)


class GatedDeltaNet:
    """Loads the roles `delta_input` (qkv, z), `delta_gates` (b, a), `convolution`, `delta_rule`,
    `delta_norm` and `delta_output`."""

    def __init__(self, loader: WeightLoader, config: GatedDeltaNetConfig) -> None:
        input_sizes = [config.qkv_size, config.value_size]
        if config.is_interleaved:
            input_sizes = [config.key_size] * 2 + [config.value_size] * 2
        projection = _read_projection(loader, "delta_input", input_sizes, config)
        self._input = loader.backend.load_linear(projection)
        gates = _read_projection(loader, "delta_gates", [config.value_head_count] * 2, config)
        # These are small, and an error in one scales a whole matrix for every later token.
        self._gates = loader.backend.load_linear(replace(gates, exact=True))
        self._gate_count = 2 * config.value_head_count
        self._convolution = load_convolution(
            loader, config.state_spec, activation=config.activation
        )
        self._rule = loader.backend.load_recurrence(_read_delta_rule(loader, config))
        self._output = loader.load_linear(
            "delta_output", [config.hidden_size], config.value_size, has_bias=False
        )

    def forward(
        self, ops: Ops, x: Rows, *, input_norm: Weight | None, residual: Rows | None
    ) -> Rows:
        mixed = self.write_cache(ops, x, input_norm=input_norm)
        return ops.linear(mixed, self._output, residual=residual)

    def write_cache(self, ops: Ops, x: Rows, *, input_norm: Weight | None) -> Rows:
        projection = ops.linear(x, self._input, input_norm=input_norm)
        gates = ops.linear(x, self._gates, input_norm=input_norm, output_count=self._gate_count)
        qkv = ops.causal_convolution(projection, self._convolution)
        return ops.gated_delta_rule(qkv, gates, projection, self._rule)


def _read_projection(
    loader: WeightLoader, role: str, output_sizes: Sequence[int], config: GatedDeltaNetConfig
) -> Linear:
    """Read a linear layer whose outputs are consecutive parts of `output_sizes`."""
    names = loader.names.get_module_names(role, loader.layer_index)
    if config.is_interleaved:
        matrix = loader.read_parameter(role, "weight", sum(output_sizes), config.hidden_size)
        rows_by_head = np.arange(len(matrix)).reshape(config.key_head_count, -1)
        boundaries = np.cumsum(output_sizes[:-1]) // config.key_head_count
        parts = [matrix[rows.ravel()] for rows in np.hsplit(rows_by_head, boundaries)]
    else:
        parts = [
            loader.tensors.read(f"{name}.weight", size, config.hidden_size)
            for name, size in zip(names, output_sizes, strict=True)
        ]
    profile = loader.profiles.get(names[0])
    return Linear(parts, profile=profile, sensitive=loader.sensitive, name=names[0])


def _read_delta_rule(loader: WeightLoader, config: GatedDeltaNetConfig) -> DeltaRule:
    head_count = config.value_head_count
    return DeltaRule(
        layer_index=loader.layer_index,
        spec=config.state_spec,
        key_head_count=config.key_head_count,
        decay_rates=loader.read_parameter("delta_rule", "A_log", head_count).float().exp(),
        decay_biases=loader.read_parameter("delta_rule", "dt_bias", head_count),
        norm_gain=loader.read_parameter("delta_norm", "weight", config.value_dim),
        norm_epsilon=config.norm_epsilon,
    )
