"""Reference-counted blocks of one size, on any device."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

NO_BLOCK = -1
_MAX_FREE_BYTES = 32 << 20  # kept for reuse; other free blocks go back to the allocator


@dataclass(eq=False)
class BlockTable:
    """One sequence's references to blocks. Only its pool may change it."""

    block_ids: list[int] = field(default_factory=list)  # `NO_BLOCK` where one has been released
    is_evictable: bool = False  # whether it belongs to a prefix cache


class BlockPool:
    """A block is free once no table refers to it. A recycled block has arbitrary contents.

    The reference counts are derived from the tables, and are recounted if an interrupt has left an
    update unfinished.
    """

    def __init__(self, create_block: Callable[[], Any], block_bytes: int) -> None:
        self.block_bytes = block_bytes
        self.blocks: dict[int, Any] = {}  # by id
        self.tables: set[BlockTable] = set()  # those that have yet to be released
        self._create_block = create_block
        self._new_ids = itertools.count()
        self._max_free_count = max(_MAX_FREE_BYTES // block_bytes, 2)
        self._free_ids: dict[int, None] = {}  # most recently freed last
        self._reference_counts: Counter[int] = Counter()
        self._active_counts: Counter[int] = Counter()  # references that are not evictable
        self._is_updating = False

    @property
    def active_bytes(self) -> int:
        self._repair_counts()
        return len(self._active_counts) * self.block_bytes

    @property
    def evictable_bytes(self) -> int:
        """Bytes of the blocks that only evictable tables refer to."""
        self._repair_counts()
        return (len(self._reference_counts) - len(self._active_counts)) * self.block_bytes

    def is_shared(self, block_id: int) -> bool:
        self._repair_counts()
        return self._reference_counts[block_id] > 1

    def find_free_block(self) -> int:
        """Return the id of a block that stays free until `assign_blocks` puts it in a table."""
        self._repair_counts()
        if not self._free_ids:
            block = self._create_block()
            block_id = next(self._new_ids)
            self._is_updating = True
            self.blocks[block_id] = block
            self._free_ids[block_id] = None
            self._is_updating = False
        return next(reversed(self._free_ids))

    def assign_blocks(self, table: BlockTable, first_index: int, block_ids: Sequence[int]) -> None:
        """Replace or append the entries of `table` from `first_index`."""
        self._repair_counts()
        self._is_updating = True
        indices = slice(first_index, first_index + len(block_ids))
        replaced_ids = table.block_ids[indices]
        self.tables.add(table)
        table.block_ids[indices] = block_ids
        self._add_references(block_ids, table.is_evictable)
        self._remove_references(replaced_ids, table.is_evictable)
        self._is_updating = False

    def mark_evictable(self, table: BlockTable) -> None:
        self._repair_counts()
        self._is_updating = True
        was_evictable = table.is_evictable
        table.is_evictable = True
        self._add_references(table.block_ids, is_evictable=True)
        self._remove_references(table.block_ids, was_evictable)
        self._is_updating = False

    def release_table(self, table: BlockTable) -> None:
        self._repair_counts()
        self._is_updating = True
        block_ids = table.block_ids
        table.block_ids = []
        self.tables.discard(table)
        self._remove_references(block_ids, table.is_evictable)
        table.is_evictable = False
        self._is_updating = False

    def _add_references(self, block_ids: Sequence[int], is_evictable: bool) -> None:
        for block_id in block_ids:
            if block_id != NO_BLOCK:
                self._free_ids.pop(block_id, None)
                self._reference_counts[block_id] += 1
                if not is_evictable:
                    self._active_counts[block_id] += 1

    def _remove_references(self, block_ids: Sequence[int], is_evictable: bool) -> None:
        for block_id in block_ids:
            if block_id != NO_BLOCK:
                if not is_evictable:
                    _decrement_count(self._active_counts, block_id)
                if not _decrement_count(self._reference_counts, block_id):
                    self._free_block(block_id)

    def _free_block(self, block_id: int) -> None:
        if len(self._free_ids) < self._max_free_count:
            self._free_ids[block_id] = None
        else:
            del self.blocks[block_id]

    def _repair_counts(self) -> None:
        if not self._is_updating:
            return
        self._free_ids.clear()
        self._reference_counts.clear()
        self._active_counts.clear()
        for table in self.tables:
            self._add_references(table.block_ids, table.is_evictable)
        for block_id in self.blocks.keys() - self._reference_counts.keys():
            self._free_block(block_id)
        self._is_updating = False


def _decrement_count(counts: Counter[int], block_id: int) -> int:
    counts[block_id] -= 1
    return counts[block_id] or counts.pop(block_id)
