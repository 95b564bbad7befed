"""The interface between a model and a back end: weights, KV storage, and ops over rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from forerun.backends.experts import Experts, ExpertUsage
from forerun.backends.logits import DeviceLogits
from forerun.backends.memory import measure_available_memory
from forerun.backends.recurrent import Recurrence
from forerun.backends.state import KVCacheSpec, SequenceStorage, StateLayout

MAX_ROWS = 256  # rows in a pass that every back end takes, and that the planner prices
ACTIVATIONS = ("silu", "gelu_tanh", "relu")
CACHE_MEMORY_FRACTION = 0.7  # of the memory that the weights leave; the rest is for activations

# A checkpoint's values, or indices on a device. Only readers and back ends depend on their library.
Tensor = Any
# Activations, [rows, width], and loaded weights. Their types are private to each back end.
Rows = Any
Weight = Any
# The results of a program: an ndarray on the CPU back end, a tensor on torch's.
Array = Any


def resize_rows(array: Array, row_count: int) -> Array:
    """Return a copy, truncated or padded with zeros."""
    shape = row_count, array.shape[1]
    result = (
        np.zeros(shape, array.dtype) if isinstance(array, np.ndarray) else array.new_zeros(shape)
    )
    result[: len(array)] = array[:row_count]
    return result


@dataclass(frozen=True)
class Norm:
    gain: Tensor
    epsilon: float
    bias: Tensor | None = None
    centered: bool = False  # LayerNorm rather than RMSNorm

    def map_tensors(self, transform: Callable[[Tensor], Tensor]) -> "Norm":
        bias = None if self.bias is None else transform(self.bias)
        return replace(self, gain=transform(self.gain), bias=bias)


@dataclass(frozen=True)
class InputProfile:
    """Typical values of each of a matrix's inputs, to guide quantization."""

    mean: np.ndarray
    deviation: np.ndarray
    first_token_magnitude: np.ndarray


@dataclass(frozen=True)
class Linear:
    """Matrices [out, in] over one input. Their outputs are concatenated, unless `gated`.

    `activation` and `gated` are fusions that decide how the matrices are packed, so they are
    declared here. The others are arguments of `Ops.linear`.
    """

    parts: Sequence[Tensor]
    biases: Sequence[Tensor] | None = None
    activation: str | None = None
    gated: bool = False  # activation(first part) * second part
    profile: InputProfile | None = None
    sensitive: bool = False  # keep at least 8 bits
    name: str = ""  # identifies it to calibration
    exact: bool = False  # never quantize its weights or its inputs


class QueryScaling(NamedTuple):
    """Multiplies a query by 1 + beta * log(1 + position // period)."""

    beta: float
    period: int


@dataclass(frozen=True)
class Rope:
    """Rotates channel i with channel i + len(frequencies). Later channels are unchanged."""

    frequencies: tuple[float, ...]
    amplitude: float = 1.0
    # LongRoPE: these replace `frequencies` at every position of a sequence that is longer than
    # `long_threshold` tokens.
    long_frequencies: tuple[float, ...] | None = None
    long_threshold: int | None = None
    query_scaling: QueryScaling | None = None

    @property
    def rotary_dim(self) -> int:
        return 2 * len(self.frequencies)


@dataclass(frozen=True)
class Attention:
    """Its input is a row of queries, then keys, then values.

    A norm whose gain is longer than a head normalizes that many channels together.
    """

    layer_index: int  # of the layer that owns the KV cache
    kv: KVCacheSpec
    query_head_count: int  # 0 if it only writes the KV cache
    scale: float
    rope: Rope | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    softcap: float | None = None  # of the scores
    sinks: Tensor | None = None  # [query heads]: the score of an extra key whose value is zero
    has_output_gate: bool = False  # each query is followed by the logits of a sigmoid gate
    shares_kv: bool = False  # the input has only queries, since an earlier layer wrote the cache
    uses_keys_as_values: bool = False  # the input has no values
    is_causal: bool = True  # otherwise a sequence's rows form a chain, and all see each other

    @property
    def key_column(self) -> int:
        return self.query_head_count * self.kv.head_dim * (2 if self.has_output_gate else 1)

    @property
    def value_column(self) -> int:
        key_width = self.kv.kv_head_count * self.kv.head_dim
        return self.key_column + (0 if self.uses_keys_as_values else key_width)

    @property
    def input_width(self) -> int:
        value_width = self.kv.kv_head_count * self.kv.head_dim
        return self.key_column if self.shares_kv else self.value_column + value_width

    def map_tensors(self, transform: Callable[[Tensor], Tensor]) -> "Attention":
        query, key, value = (
            norm and norm.map_tensors(transform)
            for norm in (self.query_norm, self.key_norm, self.value_norm)
        )
        sinks = None if self.sinks is None else transform(self.sinks)
        return replace(self, query_norm=query, key_norm=key, value_norm=value, sinks=sinks)


class DeviceRows(NamedTuple):
    """Draft tokens that only the device knows yet. On the host each has a placeholder, which is a
    child of the root. The root's slot equals its position."""

    tokens: Tensor  # [rows]
    # int8 [rows, the slots up to the last row's]: 1 to itself, 2 to its parent, and so on below
    # the root; 0 to any other.
    distances: Tensor


@dataclass(frozen=True)
class SequenceMetadata:
    """One sequence's rows in a pass. They fill consecutive slots, from `first_slot`.

    A slot attends to itself and its ancestors. `parent_slots[slot]` is read only while the slot
    differs from its position: if a slot equals its position, so do all its ancestors.
    """

    storage: SequenceStorage
    first_slot: int
    tokens: Sequence[int]
    positions: Sequence[int]
    parent_slots: np.ndarray  # int32
    device_rows: DeviceRows | None = None  # its last rows
    uses_long_rope: bool = False  # see `Rope.long_frequencies`


Logits = np.ndarray | DeviceLogits


class BatchLimits(NamedTuple):
    """The sizes of a pass that suit a back end."""

    max_rows: int = MAX_ROWS
    prefill_rows: int = 128  # prompt tokens in a pass: enough to hide the reading of the weights
    max_sequences: int = 32
    graph_row_counts: tuple[int, ...] = ()  # passes are padded to these, and each has a graph


@dataclass(frozen=True)
class DeviceCapacity:
    """A device's memory, and estimates of its speed that serve until passes have been timed."""

    # Bytes for caches, measured after the weights have loaded.
    cache_bytes: int = field(
        default_factory=lambda: int(CACHE_MEMORY_FRACTION * measure_available_memory())
    )
    bandwidth: float = 25e9
    memory_bound_rows: int = 10  # up to which a pass is limited by bandwidth
    # Whether measured times may size trees. Where a tree's size can change the logits' last bits,
    # they would make one seed's text differ from run to run.
    plans_by_clock: bool = True
    limits: BatchLimits = field(default_factory=BatchLimits)
    expert_usage: ExpertUsage = field(default_factory=ExpertUsage)


class Ops(Protocol):
    def embed(self, tokens: Weight, positions: Weight | None = None, *, scale: float = 1.0) -> Rows:
        """scale * tokens[token] + positions[position]"""

    def norm(self, x: Rows, norm: Weight, *, residual: Rows | None = None) -> Rows:
        """residual + norm(x). A norm that only a `linear` reads should be its `input_norm`."""

    def linear(
        self,
        x: Rows,
        linear: Weight,
        *,
        input_norm: Weight | None = None,
        scale: float = 1.0,
        softcap: float | None = None,
        residual: Rows | None = None,
        output_count: int | None = None,
    ) -> Rows:
        """residual + softcap(scale * linear(input_norm(x))), fused where the back end can.

        With `output_count`, an ungated layer may compute only that many outputs.
        """

    def experts(
        self,
        x: Rows,
        router_logits: Rows,
        experts: Weight,
        *,
        input_norm: Weight | None = None,
        scale: float = 1.0,
        residual: Rows | None = None,
    ) -> Rows:
        """residual + scale * the weighted sum of expert(input_norm(x)); see `Routing`."""

    def scale(self, x: Rows, factor: float) -> Rows: ...

    def add(self, x: Rows, y: Rows, *, scale: float = 1.0) -> Rows:
        """x + scale * y"""

    def multiply(self, x: Rows, y: Rows, *, activation: str | None = None) -> Rows:
        """activation(x) * y, where `activation` may also be "sigmoid". `x` may have one column."""

    def write_kv_cache(self, qkv: Rows, attention: Weight) -> Rows:
        """Store the keys, normalized and rotated, and the values.

        Returns the queries, in a form that only `attention` may read.
        """

    def attention(self, queries: Rows, attention: Weight) -> Rows:
        """Attend from each row to its own slot and its ancestors' in the KV cache."""

    def causal_convolution(self, x: Rows, convolution: Weight) -> Rows:
        """Mix each channel with its values in the row's nearest ancestors. See `Convolution`."""

    def gated_delta_rule(self, qkv: Rows, gates: Rows, projection: Rows, rule: Weight) -> Rows:
        """See `DeltaRule`. `gates` holds b and then a, and the last columns of `projection` z."""


# program(sequences, *inputs) runs one pass. `sequences` is empty if no op reads tokens or KV.
Program = Callable[..., list[Array]]


class Backend(Protocol):
    """Holds one model, copying what it keeps of the tensors. For one thread at a time."""

    layout: StateLayout
    has_device_logits: bool  # whether `as_logits` leaves them on the device

    @property
    def nbytes(self) -> int:
        """Bytes of the matrix weights that a pass over one row reads."""

    def measure_capacity(self) -> DeviceCapacity: ...

    def load_embedding(self, table: Tensor) -> Weight: ...

    def load_norm(self, norm: Norm) -> Weight: ...

    def load_linear(self, linear: Linear) -> Weight: ...

    def load_experts(self, experts: Experts) -> Weight: ...

    def load_attention(self, attention: Attention) -> Weight: ...

    def load_recurrence(self, recurrence: Recurrence) -> Weight: ...

    def create_kv_storage(self) -> SequenceStorage:
        """Empty storage with new pools, which its forks share."""

    def create_head_backend(self, layout: StateLayout) -> "Backend":
        """A back end for a draft head, whose programs may also use this one's weights.

        If `layout` is this one's own, they may also read its KV storage.
        """

    def compile(self, function: Callable[..., list[Rows]], *input_widths: int) -> Program:
        """Prepare `function(ops, *inputs)`. A program's results last until it next runs."""

    def concatenate(self, arrays: Sequence[Array], axis: int = 0) -> Array:
        """A new array, even from a single one."""

    def to_numpy(self, array: Array) -> np.ndarray:
        """As float32 on the host."""

    def as_logits(self, array: Array) -> Logits: ...
