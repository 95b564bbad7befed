"""Recurrent layers on any back end: their weights, and what they keep for a tree.

A node is an uncommitted slot, numbered from 0. Node -1 is the last committed token, -2 the one
before it, and so on. A node has no matrices of its own, only a record: its input to the
convolution, and its rank-one update of each matrix. A pass leaves the committed matrices as they
are, and only the accepted nodes' updates are later replayed into them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from forerun.backends.state import RecurrentStateSpec

if TYPE_CHECKING:
    from forerun.backends.base import SequenceMetadata

QK_NORM_EPSILON = 1e-6  # Added to the squared length of each query and key.


@dataclass(frozen=True)
class Convolution:
    """activation(bias + the sum of each tap's weights times the input at its position).

    It reads the first `spec.channel_count` columns of a row. If `is_gated`, a row has three parts
    of that size, b, c and v, and the result is c * convolution(b * v).
    """

    layer_index: int
    spec: RecurrentStateSpec
    weight: Any  # [tail_length + 1, channel_count]; the last tap is the row's own position
    bias: Any
    activation: str | None = None
    is_gated: bool = False

    def map_tensors(self, transform: Callable[[Any], Any]) -> Self:
        return replace(self, weight=transform(self.weight), bias=transform(self.bias))


@dataclass(frozen=True)
class DeltaRule:
    """For each value head, with unit queries q and keys k, and a matrix S [key_dim, value_dim]:

    S = exp(-decay_rate * softplus(a + decay_bias)) * S
    S = S + outer(k, sigmoid(b) * (v - k @ S))
    output = rms_norm(q @ S / sqrt(key_dim)) * silu(z)
    """

    layer_index: int
    spec: RecurrentStateSpec
    key_head_count: int  # consecutive value heads share a query and a key
    decay_rates: Any  # [head_count]
    decay_biases: Any
    norm_gain: Any  # [value_dim]
    norm_epsilon: float

    def map_tensors(self, transform: Callable[[Any], Any]) -> Self:
        return replace(
            self,
            decay_rates=transform(self.decay_rates),
            decay_biases=transform(self.decay_biases),
            norm_gain=transform(self.norm_gain),
        )


Recurrence = Convolution | DeltaRule


class RecordLayout(NamedTuple):
    """Columns of one layer's float32 record, which starts with the convolution's input.

    A head's update is S = decay * S + outer(key, delta).
    """

    key_offset: int  # [head_count, key_dim]
    delta_offset: int  # [head_count, value_dim]
    decay_offset: int  # [head_count]
    width: int  # whole cache lines


def get_record_layout(spec: RecurrentStateSpec) -> RecordLayout:
    delta_offset = spec.channel_count + spec.head_count * spec.key_dim
    decay_offset = delta_offset + spec.head_count * spec.value_dim
    width = -(-(decay_offset + spec.head_count) // 16) * 16
    return RecordLayout(spec.channel_count, delta_offset, decay_offset, width)


def locate_nodes(
    metadata: "SequenceMetadata", committed_length: int
) -> tuple[tuple[int, ...], int]:
    """Return the parent of each node up to the last of `metadata`, and its first node."""
    assert metadata.first_slot >= committed_length
    end_slot = metadata.first_slot + len(metadata.tokens)
    parents = metadata.parent_slots[committed_length:end_slot] - committed_length
    return tuple(parents.tolist()), metadata.first_slot - committed_length
