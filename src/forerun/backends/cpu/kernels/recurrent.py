"""The causal convolution and the gated delta rule, over trees of rows.

`backends/recurrent.py` describes nodes and records. Channels, and the columns of a head's
matrix, are independent of each other, so each lane sums its own terms in order.
"""

import math
from typing import Any, NamedTuple

from forerun.backends.cpu.builder import F32, I64, Builder, Pointer, Value
from forerun.backends.cpu.isa import Isa
from forerun.backends.cpu.kernels.numerics import apply_activation, exp
from forerun.backends.cpu.traversal import Visit
from forerun.backends.recurrent import QK_NORM_EPSILON, get_record_layout
from forerun.backends.state import RecurrentStateSpec

CHANNELS_PER_ITEM = 512
MAX_LEVELS = 24  # see `plan_traversal`


class SequenceFields(NamedTuple):
    committed_length: Any
    records: Any  # address of node 0's entry in a table of record addresses
    matrices: Any  # float32 [layer, head, column tile, key_dim, tile width]
    replayed_lengths: Any  # int64 [layer, head]: the number of tokens in each matrix
    # The nodes from `first_node` to `end_node` are the pass's rows from `first_row`.
    first_row: Any = 0
    first_node: Any = 0
    end_node: Any = 0
    parents: Any = 0  # int64 [end_node]
    visits: Any = 0  # address of `Visit` records
    visit_count: Any = 0
    chain_matrices: Any = 0  # like `matrices`; if set, the only level after 0


class ConvolutionFields(NamedTuple):
    sequences: Any  # address of the `SequenceFields` records
    sequence_count_address: Any
    layer: Any  # the index in its state group
    x: Any  # float32 [rows, x_stride]
    x_stride: Any
    weight: Any  # float32 [tail_length + 1, channel_count]; the last tap is the row's own
    bias: Any
    output: Any
    output_stride: Any


class DeltaRuleFields(NamedTuple):
    sequences: Any
    layer: Any
    key_head_count: Any
    qkv: Any  # float32 [rows, qkv_stride]
    qkv_stride: Any
    gates: Any  # float32 [rows, gate_stride]: each head's beta logit, then each one's decay input
    gate_stride: Any
    output_gates: Any  # float32 [rows, output_gate_stride]
    output_gate_stride: Any
    decay_rates: Any  # float32 [heads]
    decay_biases: Any
    norm_gain: Any  # float32 [value_dim]
    norm_epsilon: Any  # address of a float32
    scratch: Any  # float32 [threads, scratch_stride]; see `get_scratch_size`
    scratch_stride: Any
    output: Any
    output_stride: Any


def get_scratch_size(spec: RecurrentStateSpec, isa: Isa, max_rows: int) -> int:
    """A thread's float32s: a column tile for each level, and then each row's inputs."""
    return MAX_LEVELS * spec.key_dim * _get_tile_width(spec, isa) + max_rows * (spec.key_dim + 16)


def _get_tile_width(spec: RecurrentStateSpec, isa: Isa) -> int:
    """Two products of four registers each hide the latency of a multiply-add."""
    return math.gcd(spec.value_dim, 4 * isa.lane_count)


def _load_sequence(builder: Builder, sequences: Value, index: Value) -> SequenceFields:
    address = sequences + index * (8 * len(SequenceFields._fields))
    sequence: SequenceFields = builder.load_fields(address, SequenceFields)
    return sequence


def _get_record(
    spec: RecurrentStateSpec, sequence: SequenceFields, node: Value, layer: Value
) -> Pointer:
    record: Pointer = sequence.records.to_pointer(I64)[node].to_pointer(F32)
    return record + layer * get_record_layout(spec).width


def convolve(
    builder: Builder, isa: Isa, spec: RecurrentStateSpec, activation: str | None, is_gated: bool
) -> None:
    """A work item is CHANNELS_PER_ITEM channels of every row."""
    op = builder.load_fields(builder.parameters[0], ConvolutionFields)
    channel_count = spec.channel_count
    first_channel = builder.parameters[1] * CHANNELS_PER_ITEM
    end_channel = (first_channel + CHANNELS_PER_ITEM).min(channel_count)
    lane_count = math.gcd(channel_count, 2 * isa.lane_count)
    for sequence_index in builder.range(0, op.sequence_count_address.to_pointer(I64)[0]):
        sequence = _load_sequence(builder, op.sequences, sequence_index)
        for node in builder.range(sequence.first_node, sequence.end_node):
            row = sequence.first_row + node - sequence.first_node
            x = op.x.to_pointer(F32) + row * op.x_stride
            output = op.output.to_pointer(F32) + row * op.output_stride
            records = [
                _get_record(spec, sequence, ancestor, op.layer)
                for ancestor in _trace_path(sequence, node, spec.tail_length)
            ]
            for channel in builder.range(first_channel, end_channel, lane_count):
                value = (x + channel).load(lane_count)
                if is_gated:
                    value *= (x + channel + 2 * channel_count).load(lane_count)
                records[-1][channel] = value
                total = (op.bias.to_pointer(F32) + channel).load(lane_count)
                for tap, record in enumerate(records):
                    weight = op.weight.to_pointer(F32) + tap * channel_count + channel
                    total = (record + channel).load(lane_count).fma(weight.load(lane_count), total)
                if activation:
                    total = apply_activation(activation, total)
                if is_gated:
                    total *= (x + channel + channel_count).load(lane_count)
                output[channel] = total


def _trace_path(sequence: SequenceFields, node: Value, ancestor_count: int) -> list[Value]:
    """Return the nearest ancestors of `node`, the oldest first, and then `node`."""
    path = [node]
    for _ in range(ancestor_count):
        parent = sequence.parents.to_pointer(I64)[path[0].max(0)]
        path.insert(0, (path[0] < 0).select(path[0] - 1, parent))
    return path


def replay_committed_tokens(builder: Builder, isa: Isa, spec: RecurrentStateSpec) -> None:
    """Its fields are one `SequenceFields`. A work item is one head of one layer."""
    address, item, _ = builder.parameters
    sequence = builder.load_fields(address, SequenceFields)
    head = _Head(builder, isa, spec, sequence, item // spec.head_count, item % spec.head_count)
    for column in builder.range(0, spec.value_dim, head.tile_width):
        head.replay_tile(column)
    head.mark_replayed()


def apply_delta_rule(builder: Builder, isa: Isa, spec: RecurrentStateSpec) -> None:
    """A work item is one value head of one sequence.

    Each column tile is read from memory once, and then stays in the L1 cache for all the nodes.
    """
    address, item, thread = builder.parameters
    op = builder.load_fields(address, DeltaRuleFields)
    sequence = _load_sequence(builder, op.sequences, item // spec.head_count)
    head = _Head(builder, isa, spec, sequence, op.layer, item % spec.head_count)
    traversal = _Traversal(head, op, op.scratch.to_pointer(F32) + thread * op.scratch_stride)
    for node in builder.range(sequence.first_node, sequence.end_node):
        traversal.prepare_inputs(node)
    for column in builder.range(0, spec.value_dim, head.tile_width):
        head.replay_tile(column)
        traversal.visit_nodes(column)
    head.mark_replayed()
    for node in builder.range(sequence.first_node, sequence.end_node):
        traversal.normalize_output(node)


class _Update(NamedTuple):
    """Pointers into a record: matrix = decay * matrix + outer(key, delta)."""

    key: Pointer
    delta: Pointer
    decay: Pointer


class _Head:
    """One head's matrix, and its part of the records."""

    def __init__(
        self,
        builder: Builder,
        isa: Isa,
        spec: RecurrentStateSpec,
        sequence: SequenceFields,
        layer: Value,
        index: Value,
    ) -> None:
        self.builder = builder
        self.spec = spec
        self.sequence = sequence
        self.index = index
        self.tile_width = _get_tile_width(spec, isa)
        self._layer = layer
        matrix_index = layer * spec.head_count + index
        matrix_size = spec.key_dim * spec.value_dim
        self._matrix_offset = matrix_index * matrix_size
        self._replayed_length = sequence.replayed_lengths.to_pointer(I64) + matrix_index

    def get_tile(self, matrices: Value, column: Value) -> Pointer:
        return matrices.to_pointer(F32) + self._matrix_offset + column * self.spec.key_dim

    def get_update(self, node: Value) -> _Update:
        spec = self.spec
        layout = get_record_layout(spec)
        record = _get_record(spec, self.sequence, node, self._layer)
        return _Update(
            key=record + layout.key_offset + self.index * spec.key_dim,
            delta=record + layout.delta_offset + self.index * spec.value_dim,
            decay=record + layout.decay_offset + self.index,
        )

    def replay_tile(self, column: Value) -> None:
        """Apply, in place, the updates of the committed tokens that the matrix lacks."""
        tile = self.get_tile(self.sequence.matrices, column)
        first_node = self._replayed_length[0] - self.sequence.committed_length
        for node in self.builder.range(first_node, 0):
            self.update_tile(tile, tile, node, column)

    def mark_replayed(self) -> None:
        self._replayed_length[0] = self.sequence.committed_length

    def update_tile(self, source: Pointer, target: Pointer, node: Value, column: Value) -> None:
        update = self.get_update(node)
        width = self.tile_width
        delta = (update.delta + column).load(width)
        decay = update.decay[0].splat(width)
        for i in self.builder.range(0, self.spec.key_dim):
            # The decay is the fused factor, since its product can be subnormal, which is slow.
            target[i * width] = (source + i * width).load(width).fma(decay, delta * update.key[i])


class _Traversal:
    """Computes one head's outputs. With S as the parent's matrix, a node has

    delta = beta * (value - decay * key @ S)
    output = decay * query @ S + (query @ key) * delta

    so it only reads S, and its own matrix is computed only if it has children.
    """

    def __init__(self, head: _Head, op: DeltaRuleFields, scratch: Pointer) -> None:
        self._builder = head.builder
        self._spec = head.spec
        self._head = head
        self._op = op
        self._tile_size = head.spec.key_dim * head.tile_width
        self._levels = scratch
        self._inputs = scratch + MAX_LEVELS * self._tile_size

    def prepare_inputs(self, node: Value) -> None:
        op = self._op
        key_dim = self._spec.key_dim
        head_index = self._head.index
        key_head = head_index * op.key_head_count // self._spec.head_count
        qkv = self._get_row(op.qkv, op.qkv_stride, node)
        query = _normalize_l2((qkv + key_head * key_dim).load(key_dim)) * key_dim**-0.5
        key = _normalize_l2((qkv + (op.key_head_count + key_head) * key_dim).load(key_dim))
        gates = self._get_row(op.gates, op.gate_stride, node) + head_index
        time_step = _softplus(
            gates[self._spec.head_count] + op.decay_biases.to_pointer(F32)[head_index]
        )
        update = self._head.get_update(node)
        update.key[0] = key
        update.decay[0] = exp(time_step * op.decay_rates.to_pointer(F32)[head_index] * -1.0)
        query_pointer, dot_pointer, beta_pointer = self._get_inputs(node)
        query_pointer[0] = query
        dot_pointer[0] = (query * key).sum()
        beta_pointer[0] = self._builder.constant(1.0, F32) / (exp(gates[0] * -1.0) + 1.0)

    def visit_nodes(self, column: Value) -> None:
        builder = self._builder
        sequence = self._head.sequence
        for index in builder.range(0, sequence.visit_count):
            visit = builder.load_fields(sequence.visits + index * (8 * len(Visit._fields)), Visit)
            source = self._get_level(visit.source_level, column)
            with builder.if_then(visit.node >= sequence.first_node):
                self._compute_output(source, visit.node, column)
            with builder.if_then(visit.target_level > 0):
                target = self._get_level(visit.target_level, column)
                self._head.update_tile(source, target, visit.node, column)

    def normalize_output(self, node: Value) -> None:
        op = self._op
        value_dim = self._spec.value_dim
        column = self._head.index * value_dim
        output = self._get_row(op.output, op.output_stride, node) + column
        gate = self._get_row(op.output_gates, op.output_gate_stride, node) + column
        x = output.load(value_dim)
        variance = (x * x).sum() * (1 / value_dim) + op.norm_epsilon.to_pointer(F32)[0]
        reciprocal = self._builder.constant(1.0, F32) / variance.call_intrinsic("sqrt")
        width = self._head.tile_width
        for i in self._builder.range(0, value_dim, width):
            gain = (op.norm_gain.to_pointer(F32) + i).load(width)
            activated_gate = apply_activation("silu", (gate + i).load(width))
            output[i] = (output + i).load(width) * reciprocal * gain * activated_gate

    def _compute_output(self, tile: Pointer, node: Value, column: Value) -> None:
        builder = self._builder
        op = self._op
        spec = self._spec
        width = self._head.tile_width
        update = self._head.get_update(node)
        query, query_dot_key, beta = self._get_inputs(node)
        key_product = builder.create_variable(builder.zeros(width))
        query_product = builder.create_variable(builder.zeros(width))
        next_tile = self._head.get_tile(self._head.sequence.matrices, column + width)
        for i in builder.range(0, spec.key_dim):
            for offset in range(0, width, 16):
                (next_tile + i * width + offset).prefetch()
            matrix_row = (tile + i * width).load(width)
            key_product.value = matrix_row.fma(update.key[i], key_product.value)
            query_product.value = matrix_row.fma(query[i], query_product.value)
        output_column = self._head.index * spec.value_dim + column
        values = self._get_row(op.qkv, op.qkv_stride, node) + op.key_head_count * 2 * spec.key_dim
        decay = update.decay[0]
        delta = ((values + output_column).load(width) - key_product.value * decay) * beta[0]
        update.delta[column] = delta
        output = self._get_row(op.output, op.output_stride, node)
        output[output_column] = query_product.value * decay + delta * query_dot_key[0]

    def _get_level(self, level: Value, column: Value) -> Pointer:
        sequence = self._head.sequence
        matrices = level.equals(0).select(sequence.matrices, sequence.chain_matrices)
        tile = self._head.get_tile(matrices, column).to_address()
        scratch = (self._levels + level * self._tile_size).to_address()
        address: Value = matrices.equals(0).select(scratch, tile)
        return address.to_pointer(F32)

    def _get_inputs(self, node: Value) -> tuple[Pointer, Pointer, Pointer]:
        """A node's normalized query, the product of that and its key, and its beta."""
        key_dim = self._spec.key_dim
        query = self._inputs + (node - self._head.sequence.first_node) * (key_dim + 16)
        return query, query + key_dim, query + key_dim + 1

    def _get_row(self, address: Value, stride: Value, node: Value) -> Pointer:
        sequence = self._head.sequence
        row: Value = sequence.first_row + node - sequence.first_node
        return address.to_pointer(F32) + row * stride


def _normalize_l2(x: Value) -> Value:
    norm = ((x * x).sum() + QK_NORM_EPSILON).call_intrinsic("sqrt")
    return x * (x.builder.constant(1.0, F32) / norm)


def _softplus(x: Value) -> Value:
    """max(x, 0) + log(1 + t), where t = exp(-|x|) and log(1 + t) = 2 atanh(t / (2 + t))."""
    t = exp(abs(x) * -1.0)
    ratio = t / (t + 2.0)
    series = x.builder.constant(2 / 15, F32)
    for power in range(13, 0, -2):
        series = series.fma(ratio * ratio, 2 / power)
    return series.fma(ratio, x.max(0.0))
