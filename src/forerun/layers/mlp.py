"""The feed-forward block: down(activation(gate(x)) * up(x)), or down(activation(up(x)))."""

from dataclasses import dataclass

from forerun.backends.base import Ops, Rows, Weight
from forerun.errors import UnsupportedModelError
from forerun.layers.loader import WeightLoader
from forerun.layers.validation import check_positive_sizes

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True, kw_only=True)
class MLPConfig:
    hidden_size: int
    intermediate_size: int
    activation: str
    gated: bool
    has_bias: bool
    output_scale: float = 1.0  # Applied before the residual is added.

    def __post_init__(self) -> None:
        check_positive_sizes(self.intermediate_size)

    @property
    def up_sizes(self) -> list[int]:
        return [self.intermediate_size] * (2 if self.gated else 1)

    def count_matrix_weights(self) -> int:
        return (sum(self.up_sizes) + self.intermediate_size) * self.hidden_size

    def load(self, loader: WeightLoader) -> "MLP":
        return MLP(loader, self)


class MLP:
    """Loads the roles `mlp_up` (the gate first, if there is one) and `mlp_down`."""

    def __init__(self, loader: WeightLoader, config: MLPConfig) -> None:
        self._up = loader.load_linear(
            "mlp_up",
            config.up_sizes,
            config.hidden_size,
            has_bias=config.has_bias,
            activation=config.activation,
            gated=config.gated,
        )
        self._down = loader.load_linear(
            "mlp_down", [config.hidden_size], config.intermediate_size, has_bias=config.has_bias
        )
        self._output_scale = config.output_scale

    def forward(
        self, ops: Ops, x: Rows, *, input_norm: Weight | None, residual: Rows | None
    ) -> Rows:
        intermediate = ops.linear(x, self._up, input_norm=input_norm)
        return ops.linear(intermediate, self._down, scale=self._output_scale, residual=residual)


def translate_activation(name: str) -> str:
    """Map transformers' name for an activation to the back ends'."""
    if name not in _ACTIVATIONS:
        raise UnsupportedModelError(f"the activation {name!r} is not implemented")
    return _ACTIVATIONS[name]
