"""The two blocks of a decoder layer: one mixes positions, and the other is a feed-forward."""

from collections.abc import Mapping
from typing import Any, Protocol

from forerun.backends.base import Ops, Rows, Weight
from forerun.backends.state import StateSpec
from forerun.errors import UnsupportedModelError
from forerun.layers.loader import WeightLoader


class Block(Protocol):
    def forward(
        self, ops: Ops, x: Rows, *, input_norm: Weight | None, residual: Rows | None
    ) -> Rows:
        """residual + block(input_norm(x))"""


class Mixer(Block, Protocol):
    """Attention, or a recurrent block."""

    def write_cache(self, ops: Ops, x: Rows, *, input_norm: Weight | None) -> object:
        """Do only the part of `forward` that later positions depend on."""


class BlockConfig(Protocol):
    def load(self, loader: WeightLoader) -> Block: ...

    def count_matrix_weights(self) -> int: ...


class MixerConfig(BlockConfig, Protocol):
    @property
    def state_spec(self) -> StateSpec | None:
        """None if the block reads another layer's KV cache."""

    def load(self, loader: WeightLoader) -> Mixer: ...


def select_by_layer_type[T](config: Any, choices: Mapping[str, T]) -> list[T]:
    """Return the choice for each of a transformers config's `layer_types`."""
    if unknown_types := set(config.layer_types) - set(choices):
        raise UnsupportedModelError(f"the layer type {min(unknown_types)!r} is not implemented")
    return [choices[config.layer_types[index]] for index in range(config.num_hidden_layers)]
