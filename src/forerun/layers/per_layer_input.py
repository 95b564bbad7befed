"""Gemma 4's per-layer embeddings, through which each layer reads the token again.

p = (rms_norm(project(embedding[token])) + sqrt(size) * table[token]) / sqrt(2)
x = x + rms_norm(down(activation(gate(x)) * p))

The checkpoint stores `project` and `table` for all layers together, and a layer takes its slice.
"""

from dataclasses import dataclass, replace

from forerun.backends.base import Linear, Ops, Rows
from forerun.layers.loader import WeightLoader
from forerun.layers.norms import NormConfig, load_norm, read_norm
from forerun.layers.validation import check_positive_sizes


@dataclass(frozen=True, kw_only=True)
class PerLayerInputConfig:
    size: int
    norm: NormConfig  # Of the hidden states.
    activation: str
    layer_count: int
    vocabulary_size: int

    def __post_init__(self) -> None:
        check_positive_sizes(self.size)

    def count_matrix_weights(self) -> int:
        return 3 * self.size * self.norm.size


class PerLayerInput:
    """Loads the roles that start with `per_layer_`."""

    def __init__(self, loader: WeightLoader, config: PerLayerInputConfig) -> None:
        hidden_size = config.norm.size
        total_size = config.layer_count * config.size
        channels = slice(loader.layer_index * config.size, (loader.layer_index + 1) * config.size)
        table = loader.read_parameter(
            "per_layer_table", "weight", config.vocabulary_size, total_size
        )
        self._table = loader.backend.load_embedding(table[:, channels])
        self._table_scale = (config.size / 2) ** 0.5
        # Its scale of sqrt(hidden_size) cancels the projection's.
        self._token_embedding = loader.token_embedding
        matrix = loader.read_parameter("per_layer_projection", "weight", total_size, hidden_size)
        self._projection = loader.backend.load_linear(Linear([matrix[channels]], sensitive=True))
        norm = read_norm(loader, "per_layer_norm", replace(config.norm, size=config.size))
        self._norm = loader.backend.load_norm(replace(norm, gain=norm.gain.float() / 2**0.5))
        loader = replace(loader, sensitive=True)
        self._gate = loader.load_linear(
            "per_layer_gate", [config.size], hidden_size, has_bias=False
        )
        self._activation = config.activation
        self._down = loader.load_linear(
            "per_layer_down", [hidden_size], config.size, has_bias=False
        )
        self._output_norm = load_norm(loader, "per_layer_output_norm", config.norm)

    def forward(self, ops: Ops, x: Rows) -> Rows:
        projected = ops.linear(ops.embed(self._token_embedding), self._projection)
        entries = ops.embed(self._table, scale=self._table_scale)
        inputs = ops.norm(projected, self._norm, residual=entries)
        gated = ops.multiply(ops.linear(x, self._gate), inputs, activation=self._activation)
        return ops.norm(ops.linear(gated, self._down), self._output_norm, residual=x)
