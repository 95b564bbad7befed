"""LFM2's gated short convolution: output(c * convolve(b * v)), where b, c, v = input(x)."""

from dataclasses import dataclass

from forerun.backends.base import Ops, Rows, Weight
from forerun.backends.recurrent import Convolution
from forerun.backends.state import RecurrentStateSpec
from forerun.layers.loader import WeightLoader
from forerun.layers.validation import check_positive_sizes


@dataclass(frozen=True, kw_only=True)
class ShortConvolutionConfig:
    hidden_size: int
    kernel_size: int
    has_bias: bool

    def __post_init__(self) -> None:
        check_positive_sizes(self.kernel_size)

    @property
    def state_spec(self) -> RecurrentStateSpec:
        return RecurrentStateSpec(self.hidden_size, self.kernel_size - 1)

    def count_matrix_weights(self) -> int:
        return 4 * self.hidden_size**2

    def load(self, loader: WeightLoader) -> "ShortConvolution":
        return ShortConvolution(loader, self)


class ShortConvolution:
    """Loads the roles `convolution_input`, `convolution` and `convolution_output`."""

    def __init__(self, loader: WeightLoader, config: ShortConvolutionConfig) -> None:
        size = config.hidden_size
        has_bias = config.has_bias
        self._input = loader.load_linear("convolution_input", [3 * size], size, has_bias=has_bias)
        self._convolution = load_convolution(
            loader, config.state_spec, has_bias=has_bias, is_gated=True
        )
        self._output = loader.load_linear("convolution_output", [size], size, has_bias=has_bias)

    def forward(
        self, ops: Ops, x: Rows, *, input_norm: Weight | None, residual: Rows | None
    ) -> Rows:
        mixed = self.write_cache(ops, x, input_norm=input_norm)
        return ops.linear(mixed, self._output, residual=residual)

    def write_cache(self, ops: Ops, x: Rows, *, input_norm: Weight | None) -> Rows:
        projection = ops.linear(x, self._input, input_norm=input_norm)
        return ops.causal_convolution(projection, self._convolution)


def load_convolution(
    loader: WeightLoader,
    spec: RecurrentStateSpec,
    *,
    has_bias: bool = False,
    activation: str | None = None,
    is_gated: bool = False,
) -> Weight:
    """Load the role `convolution`, a depthwise `Conv1d`."""
    channel_count = spec.channel_count
    weight = loader.read_parameter("convolution", "weight", channel_count, 1, spec.tail_length + 1)
    if has_bias:
        bias = loader.read_parameter("convolution", "bias", channel_count)
    else:
        bias = weight.new_zeros(channel_count)
    taps = weight[:, 0].T.contiguous()
    return loader.backend.load_recurrence(
        Convolution(loader.layer_index, spec, taps, bias, activation, is_gated)
    )
