"""Recurrent state in the layout of the native kernels, and the ops' fields."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from forerun.backends.base import MAX_ROWS, SequenceMetadata
from forerun.backends.cpu.compiler import get_kernel_address
from forerun.backends.cpu.isa import Isa
from forerun.backends.cpu.kernels import recurrent as kernels
from forerun.backends.cpu.kernels.recurrent import SequenceFields
from forerun.backends.cpu.memory import allocate_aligned, get_address
from forerun.backends.cpu.pool import Pool
from forerun.backends.cpu.traversal import plan_traversal
from forerun.backends.recurrent import (
    Convolution,
    DeltaRule,
    get_record_layout,
    locate_nodes,
)
from forerun.backends.state import RecurrentStateSpec, StateLayout

# A chain this long is probably a prompt chunk, so its final matrices are kept to avoid a replay.
_MIN_CHAIN_LENGTH = 24

# The arguments of `OpTable.add`: a kernel, its item count and its fields.
Op = tuple[int, int | np.ndarray, tuple[object, ...]]


class RecurrentGroup:
    """What all sequences share for one group of layers: per-pass metadata, and free records."""

    def __init__(self, spec: RecurrentStateSpec, layout: StateLayout, isa: Isa, pool: Pool) -> None:
        self.spec = spec
        self._locations = layout.locations
        self._index = [group.spec for group in layout.groups].index(spec)
        self._layer_count = layout.groups[self._index].layer_count
        self._free_records: list[np.ndarray] = []
        self._isa = isa
        self._pool = pool
        self._sequences = allocate_aligned((MAX_ROWS, len(SequenceFields._fields)), np.int64)
        self._sequence_count = allocate_aligned(1, np.int64)
        self._head_count = allocate_aligned(1, np.int64)  # in all of a pass's sequences
        self._pass_arrays: list[np.ndarray] = []  # which `_sequences` points at
        scratch_size = kernels.get_scratch_size(spec, isa, MAX_ROWS)
        self._scratch = allocate_aligned((pool.thread_count, scratch_size), np.float32)

    def write_metadata(self, sequences: Sequence[SequenceMetadata]) -> None:
        self._pass_arrays = []
        first_row = 0
        for index, metadata in enumerate(sequences):
            state = metadata.storage.states[self._index]
            parents, first_node = locate_nodes(metadata, state.committed_length)
            tree = _encode_tree(parents, first_node)
            record_table, fields = state.describe_storage(len(parents))
            self._pass_arrays += (tree.parents, tree.visits, record_table)
            self._sequences[index] = fields._replace(
                first_row=first_row,
                first_node=first_node,
                end_node=len(parents),
                parents=get_address(tree.parents),
                visits=get_address(tree.visits),
                visit_count=len(tree.visits),
                chain_matrices=state.reserve_chain(len(parents)) if tree.is_long_chain else 0,
            )
            first_row += len(metadata.tokens)
        self._sequence_count[0] = len(sequences)
        self._head_count[0] = len(sequences) * self.spec.head_count

    def create_convolution_op(
        self, convolution: Convolution, x: np.ndarray, output: np.ndarray
    ) -> Op:
        options = self.spec, convolution.activation, convolution.is_gated
        fields = kernels.ConvolutionFields(
            sequences=self._sequences,
            sequence_count_address=self._sequence_count,
            layer=self._locations[convolution.layer_index].index_in_group,
            x=x,
            x_stride=x.shape[1],
            weight=convolution.weight,
            bias=convolution.bias,
            output=output,
            output_stride=output.shape[1],
        )
        item_count = -(-self.spec.channel_count // kernels.CHANNELS_PER_ITEM)
        return get_kernel_address(kernels.convolve, self._isa, *options), item_count, fields

    def create_delta_rule_op(
        self,
        rule: DeltaRule,
        qkv: np.ndarray,
        gates: np.ndarray,
        projection: np.ndarray,
        output: np.ndarray,
    ) -> Op:
        fields = kernels.DeltaRuleFields(
            sequences=self._sequences,
            layer=self._locations[rule.layer_index].index_in_group,
            key_head_count=rule.key_head_count,
            qkv=qkv,
            qkv_stride=qkv.shape[1],
            gates=gates,
            gate_stride=gates.shape[1],
            output_gates=projection[:, self.spec.channel_count :],
            output_gate_stride=projection.shape[1],
            decay_rates=rule.decay_rates,
            decay_biases=rule.decay_biases,
            norm_gain=rule.norm_gain,
            norm_epsilon=np.array([rule.norm_epsilon], np.float32),
            scratch=self._scratch,
            scratch_stride=self._scratch.shape[1],
            output=output,
            output_stride=output.shape[1],
        )
        kernel = get_kernel_address(kernels.apply_delta_rule, self._isa, self.spec)
        return kernel, self._head_count, fields

    def replay_committed_tokens(self, state: "CpuRecurrentState") -> None:
        if self.spec.head_count:
            _record_table, fields = state.describe_storage(0)
            kernel = get_kernel_address(kernels.replay_committed_tokens, self._isa, self.spec)
            self._pool.run_once(kernel, self._layer_count * self.spec.head_count, fields)

    def allocate_matrices(self) -> np.ndarray:
        spec = self.spec
        shape = self._layer_count * spec.head_count, spec.key_dim * spec.value_dim
        return allocate_aligned(shape, np.float32, huge=True)

    def allocate_record(self) -> np.ndarray:
        if self._free_records:
            return self._free_records.pop()
        return allocate_aligned((self._layer_count, get_record_layout(self.spec).width), np.float32)

    def copy_record(self, source: np.ndarray | int) -> np.ndarray:
        record = self.allocate_record()
        record[:] = source
        return record

    def recycle_records(self, records: list[np.ndarray]) -> None:
        """Reuse avoids page faults. A pass needs at most MAX_ROWS new records."""
        self._free_records += records
        del self._free_records[MAX_ROWS:]


class _Tree(NamedTuple):
    parents: np.ndarray
    visits: np.ndarray
    is_long_chain: bool


@functools.lru_cache(maxsize=256)
def _encode_tree(parents: tuple[int, ...], first_node: int) -> _Tree:
    visits = plan_traversal(parents, first_node)
    is_chain = parents == tuple(range(-1, len(parents) - 1))
    is_long_chain = is_chain and len(parents) >= _MIN_CHAIN_LENGTH
    if is_long_chain:
        visits[-1] = visits[-1]._replace(target_level=1)
    return _Tree(np.array(parents, np.int64), np.array(visits, np.int64), is_long_chain)


class CpuRecurrentState:
    """One sequence's `LayerState`.

    A commit only keeps the accepted records. The next pass replays them while it has the matrices
    in cache, so a step reads those from memory once.
    """

    address = 0  # The kernels find the state through `RecurrentGroup`.

    def __init__(self, group: RecurrentGroup) -> None:
        self._group = group
        self._clear()

    def _clear(self) -> None:
        self._matrices: np.ndarray | None = None  # until the first pass
        self._replayed_lengths = np.zeros(0, np.int64)
        # If the last pass was a long chain, the matrices after the slots below `_chain_end`.
        self._chain_matrices: np.ndarray | None = None
        self._chain_end = 0
        self._history: list[np.ndarray] = []  # the records of the last committed tokens
        self._nodes: list[np.ndarray] = []
        self.committed_length = 0

    @property
    def nbytes(self) -> int:
        arrays = [self._matrices, self._chain_matrices, *self._history, *self._nodes]
        return sum(array.nbytes for array in arrays if array is not None)

    @property
    def min_restorable_length(self) -> int:
        return self.committed_length

    def reserve_slots(self, slot_count: int) -> None:
        group = self._group
        if self._matrices is None:
            self._matrices = group.allocate_matrices()
            self._replayed_lengths = np.zeros(len(self._matrices), np.int64)
            self._history = [group.copy_record(0) for _ in range(group.spec.tail_length)]
        while self.committed_length + len(self._nodes) < slot_count:
            self._nodes.append(group.allocate_record())

    def reserve_chain(self, node_count: int) -> int:
        """Return the address at which a pass must leave the matrices after its last node."""
        if self._chain_matrices is None:
            self._chain_matrices = self._group.allocate_matrices()
        self._chain_end = self.committed_length + node_count
        return get_address(self._chain_matrices)

    def commit_slots(self, kept_slots: Sequence[int], first_slot: int) -> None:
        if self._chain_matrices is not None and self._chain_end - 1 in kept_slots:
            self._matrices = self._chain_matrices
            self._replayed_lengths[:] = self._chain_end
        self._chain_matrices = None
        records = dict(enumerate(self._nodes, first_slot))
        self._nodes = []
        self._history += map(records.pop, kept_slots)
        self.committed_length = first_slot + len(kept_slots)
        self._group.recycle_records([*records.values(), *self._trim_history()])

    def fork(self, slot_count: int) -> "CpuRecurrentState":
        state = CpuRecurrentState(self._group)
        if slot_count:
            node_count = slot_count - self.committed_length
            assert self._matrices is not None and 0 <= node_count <= len(self._nodes)
            state.committed_length = slot_count
            state._matrices = self._group.allocate_matrices()
            state._matrices[:] = self._matrices
            state._replayed_lengths = self._replayed_lengths.copy()
            state._history = self._history + self._nodes[:node_count]  # borrowed for the replay
            self._group.replay_committed_tokens(state)
            state._trim_history()
            state._history = list(map(self._group.copy_record, state._history))
        return state

    def release(self) -> None:
        records = self._history + self._nodes
        self._clear()
        self._group.recycle_records(records)

    def describe_storage(self, node_count: int) -> tuple[np.ndarray, SequenceFields]:
        """Return an array that must outlive the fields, and fields without any rows."""
        # The kernels do no bounds checks.
        assert self._matrices is not None and node_count <= len(self._nodes)
        record_table = np.array(list(map(get_address, self._history + self._nodes)), np.int64)
        return record_table, SequenceFields(
            committed_length=self.committed_length,
            records=get_address(record_table) + 8 * len(self._history),
            matrices=get_address(self._matrices),
            replayed_lengths=get_address(self._replayed_lengths),
        )

    def _trim_history(self) -> list[np.ndarray]:
        """Remove and return the records that neither the convolution nor a replay will read."""
        replayed_length = int(self._replayed_lengths.min(initial=self.committed_length))
        kept_count = max(self._group.spec.tail_length, self.committed_length - replayed_length)
        removed_records = self._history[: len(self._history) - kept_count]
        del self._history[: len(removed_records)]
        return removed_records
