"""What a model's layers keep between passes, and one sequence's storage for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple, Protocol

from forerun.backends.paged_storage import PagedKVStorage


@dataclass(frozen=True)
class KVCacheSpec:
    kv_head_count: int
    head_dim: int
    window: int | None = None  # positions that a row attends to, its own included


@dataclass(frozen=True)
class RecurrentStateSpec:
    """A causal convolution's last inputs and, if `head_count` is set, a matrix for each head."""

    channel_count: int
    tail_length: int
    head_count: int = 0
    key_dim: int = 0
    value_dim: int = 0

    @property
    def nbytes(self) -> int:
        """Of one layer's committed state, in float32."""
        matrix_size = self.head_count * self.key_dim * self.value_dim
        return 4 * (self.tail_length * self.channel_count + matrix_size)


StateSpec = KVCacheSpec | RecurrentStateSpec


class StateGroup(NamedTuple):
    """Layers with equal specs, which are stored together."""

    spec: StateSpec
    layer_count: int


class StateLocation(NamedTuple):
    group_index: int
    index_in_group: int


class StateLayout:
    def __init__(self, specs: Sequence[StateSpec | None]) -> None:
        """`specs` has an entry for each layer: None if it reads another layer's KV cache."""
        self.specs = tuple(specs)
        distinct_specs = list(dict.fromkeys(filter(None, specs)))
        self.groups = [StateGroup(spec, self.specs.count(spec)) for spec in distinct_specs]
        self.locations = {
            layer_index: StateLocation(
                distinct_specs.index(spec), self.specs[:layer_index].count(spec)
            )
            for layer_index, spec in enumerate(specs)
            if spec
        }
        self.recurrent_bytes = sum(
            spec.nbytes for spec in specs if isinstance(spec, RecurrentStateSpec)
        )
        # Whether the state of a sequence lacks that of some of its prefixes.
        self.needs_snapshots = any(
            isinstance(spec, RecurrentStateSpec) or spec.window for spec in distinct_specs
        )

    def create_storage(
        self, create_state: Callable[[StateGroup], "LayerState"]
    ) -> "SequenceStorage":
        return SequenceStorage(self, list(map(create_state, self.groups)))


class LayerState(Protocol):
    """One sequence's state for a group of layers: committed slots, and then a tree of others."""

    @property
    def nbytes(self) -> int: ...

    @property
    def min_restorable_length(self) -> int:
        """The least `slot_count`, other than 0, that `fork` accepts."""

    def reserve_slots(self, slot_count: int) -> None:
        """Ensure capacity for slots 0 to `slot_count - 1`. Precedes every pass."""

    def commit_slots(self, kept_slots: Sequence[int], first_slot: int) -> None:
        """Keep the path `kept_slots` as the slots from `first_slot`, the committed length.

        All other uncommitted slots are discarded.
        """

    def fork(self, slot_count: int) -> "LayerState":
        """Return an independent state with `slot_count` committed slots: a snapshot or a restore.

        Any of those slots that are uncommitted here have been computed, and form a chain.
        """

    def release(self) -> None:
        """Become empty, even if an update was interrupted."""


class SequenceStorage:
    """One sequence's state for every layer. Its forks take their blocks from the same pools."""

    def __init__(self, layout: StateLayout, states: Sequence[LayerState]) -> None:
        self.layout = layout
        self.states: Sequence[Any] = states  # by group; their types are private to the back end
        self.paged_states = [state for state in states if isinstance(state, PagedKVStorage)]
        self._unpaged_states = [state for state in states if not isinstance(state, PagedKVStorage)]

    @property
    def nbytes(self) -> int:
        return sum(state.nbytes for state in self.states)

    @property
    def unpaged_bytes(self) -> int:
        """Bytes outside the pools, which forks don't share."""
        return sum(state.nbytes for state in self._unpaged_states)

    @property
    def min_restorable_length(self) -> int:
        return max((state.min_restorable_length for state in self.states), default=0)

    def reserve_slots(self, first_slot: int, end_slot: int) -> None:
        """Prepare for a pass that writes the slots from `first_slot` to `end_slot - 1`."""
        for paged_state in self.paged_states:
            paged_state.unshare_page(first_slot)
        for state in self.states:
            state.reserve_slots(end_slot)

    def commit_slots(self, kept_slots: Sequence[int], first_slot: int) -> None:
        for state in self.states:
            state.commit_slots(kept_slots, first_slot)

    def release_expired_pages(self, position: int) -> None:
        for state in self.paged_states:
            state.release_expired_pages(position)

    def mark_evictable(self) -> None:
        for state in self.paged_states:
            state.pool.mark_evictable(state.table)

    def fork(self, slot_count: int) -> "SequenceStorage":
        return SequenceStorage(self.layout, [state.fork(slot_count) for state in self.states])

    def release(self) -> None:
        for state in self.states:
            state.release()


def count_duplicate_bytes(storages: Sequence[SequenceStorage]) -> int:
    """Return how much the sum of their `nbytes` overstates, because they share blocks."""
    byte_count = 0
    for states in zip(*(storage.paged_states for storage in storages), strict=True):
        block_ids = list(chain.from_iterable(state.block_ids for state in states))
        byte_count += (len(block_ids) - len(set(block_ids))) * states[0].pool.block_bytes
    return byte_count
