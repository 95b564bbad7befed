"""Per-pass row metadata in the layout that the kernels read."""

from collections.abc import Mapping, Sequence

import numpy as np

from forerun.backends.base import MAX_ROWS, Rope, SequenceMetadata
from forerun.backends.cpu.kernels.page_product import MAX_TILE_QUERIES
from forerun.backends.cpu.kernels.rows import BatchFields, RowFields
from forerun.backends.cpu.memory import allocate_aligned, get_address, round_up
from forerun.backends.cpu.query_tiles import QueryTiles
from forerun.backends.cpu.recurrent import RecurrentGroup
from forerun.backends.cpu.rope import RopeTables
from forerun.backends.paged_storage import PAGE_SIZE
from forerun.backends.state import KVCacheSpec, RecurrentStateSpec, StateLayout


class BatchBuffers:
    """The arrays behind `BatchFields`. Recorded ops point at `state`, so it must not move."""

    def __init__(
        self,
        layout: StateLayout,
        thread_count: int,
        recurrent_groups: Mapping[RecurrentStateSpec, RecurrentGroup],
    ) -> None:
        self.layout = layout
        self.recurrent_groups = recurrent_groups
        self.thread_count = thread_count
        self.state = allocate_aligned(len(BatchFields._fields), np.int64)
        self.row_count = self._get_field_view("row_count")
        self._rows = allocate_aligned(MAX_ROWS * len(RowFields._fields), np.int64)
        self._get_field_view("rows")[0] = get_address(self._rows)
        # [sequence, state group]
        self._state_addresses = allocate_aligned(MAX_ROWS * len(layout.groups), np.int64)
        self._first_state_address = get_address(self._state_addresses)
        self._query_tiles: dict[tuple[int, KVCacheSpec], QueryTiles] = {}
        self._rope_tables: dict[Rope, RopeTables] = {}
        self._slot_capacity = 0

    def get_query_tiles(self, query_head_count: int, kv: KVCacheSpec) -> QueryTiles:
        key = query_head_count, kv
        if key not in self._query_tiles:
            self._query_tiles[key] = QueryTiles(*key, self.thread_count)
        return self._query_tiles[key]

    def get_rope_tables(self, rope: Rope) -> RopeTables:
        if rope not in self._rope_tables:
            self._slot_capacity = 0  # so that the next pass fills the new tables
            self._rope_tables[rope] = RopeTables(rope)
        return self._rope_tables[rope]

    def write_metadata(self, sequences: Sequence[SequenceMetadata]) -> None:
        records: list[int] = []
        state_addresses: list[int] = []
        slot_count = 0
        for metadata in sequences:
            states = self._first_state_address + 8 * len(state_addresses)
            state_addresses += [state.address for state in metadata.storage.states]
            parent_slots = get_address(metadata.parent_slots)
            slot = metadata.first_slot
            shared_fields = states, parent_slots, metadata.uses_long_rope
            last_slot = slot + len(metadata.tokens) - 1
            for token, position in zip(metadata.tokens, metadata.positions, strict=True):
                records += (token, slot, position, *shared_fields, last_slot)
                slot += 1
            slot_count = max(slot_count, slot)
        # Scores are padded by up to a page past a row's position.
        if slot_count + PAGE_SIZE > self._slot_capacity:
            self._grow_buffers(2 * (slot_count + PAGE_SIZE))
        self._rows[: len(records)] = records
        self._state_addresses[: len(state_addresses)] = state_addresses
        row_counts = tuple([len(metadata.tokens) for metadata in sequences])
        self.row_count[0] = sum(row_counts)
        for tiles in self._query_tiles.values():
            tiles.update(row_counts, slot_count)
        for group in self.recurrent_groups.values():
            group.write_metadata(sequences)

    def _grow_buffers(self, slot_capacity: int) -> None:
        slot_capacity = round_up(slot_capacity, 16 * PAGE_SIZE)
        # While `_slot_capacity` is 0, an interrupt only makes the next pass repeat this method.
        self._slot_capacity = 0
        self._scratch = allocate_aligned(
            (self.thread_count, MAX_TILE_QUERIES, 2 * slot_capacity + 16), np.float32
        )
        for tables in self._rope_tables.values():
            tables.grow(slot_capacity)
        self._get_field_view("scratch")[0] = get_address(self._scratch)
        self._get_field_view("slot_capacity")[0] = slot_capacity
        self._slot_capacity = slot_capacity

    def _get_field_view(self, name: str) -> np.ndarray:
        return self.state[BatchFields._fields.index(name) :][:1]
