"""What a family's file produces from a transformers config, and the rest of Forerun reads."""

from dataclasses import dataclass
from typing import Protocol

from forerun.backends.base import Ops, Rows
from forerun.backends.state import StateLayout
from forerun.errors import ModelError
from forerun.layers.attention import SelfAttentionConfig
from forerun.layers.block import BlockConfig, MixerConfig
from forerun.layers.loader import WeightLoader, WeightNames
from forerun.layers.norms import NormConfig
from forerun.layers.validation import check_positive_sizes


@dataclass(frozen=True)
class LayerConfig:
    norm: NormConfig
    attention: MixerConfig
    mlp: BlockConfig

    def count_matrix_weights(self) -> int:
        return self.attention.count_matrix_weights() + self.mlp.count_matrix_weights()


class Layer(Protocol):
    """A family's decoder layer, with its weights on a back end."""

    def __init__(self, loader: WeightLoader, config: LayerConfig) -> None: ...

    def forward(self, ops: Ops, x: Rows) -> Rows: ...

    def write_cache(self, ops: Ops, x: Rows) -> None:
        """Do only the part of `forward` that later positions depend on."""


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """Its repr is part of a cache key, so it may hold no set and no function."""

    vocabulary_size: int
    hidden_size: int
    context_length: int
    layer_class: type[Layer]
    layers: tuple[LayerConfig, ...]
    final_norm: NormConfig
    tied: bool  # The LM head is the token embedding.
    # With the roles `embedding`, `final_norm` and, for learned ones, `position_embedding`.
    names: WeightNames
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_softcap: float | None = None  # Applied after `logit_scale`.

    def __post_init__(self) -> None:
        check_positive_sizes(
            self.vocabulary_size, self.hidden_size, self.context_length, len(self.layers)
        )
        if self.logit_softcap is not None and not self.logit_softcap > 0:
            raise ModelError(f"the logit softcap must be positive, not {self.logit_softcap}")

    @property
    def layer_states(self) -> StateLayout:
        return StateLayout([layer.attention.state_spec for layer in self.layers])

    @property
    def attention_configs(self) -> list[SelfAttentionConfig]:
        """Of the layers that attend, in order."""
        mixers = (layer.attention for layer in self.layers)
        return [mixer for mixer in mixers if isinstance(mixer, SelfAttentionConfig)]

    @property
    def long_rope_threshold(self) -> int | None:
        """See `Rope.long_frequencies`."""
        ropes = filter(None, (attention.rope for attention in self.attention_configs))
        return next(filter(None, (rope.long_threshold for rope in ropes)), None)

    def count_matrix_weights(self) -> int:
        """Count the matrix elements of all decoder layers and the LM head."""
        return self.vocabulary_size * self.hidden_size + sum(
            layer.count_matrix_weights() for layer in self.layers
        )
