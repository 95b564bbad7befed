"""A sequence's KV cache in pages, each a block of a pool. Forks share them, copy-on-write."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

from forerun.backends.block_pool import NO_BLOCK, BlockPool, BlockTable

PAGE_SIZE = 64  # slots
# Positions kept behind a window, so that a prompt whose last tokens differ can reuse the cache.
WINDOW_MARGIN = 64


class PagedKVStorage(ABC):
    """Slots are absolute: a page behind the window leaves `NO_BLOCK` in the table."""

    def __init__(self, pool: BlockPool, window: int | None) -> None:
        self.pool = pool
        self.window = window
        self.table = BlockTable()
        self._first_page = 0  # that has not been released
        self._page_table: Any = None  # in the form that the kernels read; None once outdated

    @property
    def block_ids(self) -> list[int]:
        return self.table.block_ids[self._first_page :]

    @property
    def nbytes(self) -> int:
        return (len(self.table.block_ids) - self._first_page) * self.pool.block_bytes

    @property
    def min_restorable_length(self) -> int:
        if self.window and self._first_page:
            return self._first_page * PAGE_SIZE + self.window - 1
        return 0

    def estimate_bytes(self, slot_count: int) -> int:
        page_count = math.ceil(slot_count / PAGE_SIZE)
        return (page_count - self._count_expired_pages(slot_count)) * self.pool.block_bytes

    def get_page(self, page_index: int) -> Any:
        return self.pool.blocks[self.table.block_ids[page_index]]

    def unshare_page(self, slot: int) -> None:
        """Copy the page of `slot` if another table refers to it.

        Slots that were allocated before a fork need no copy: the fork never reads them.
        """
        page_index = slot // PAGE_SIZE
        block_ids = self.table.block_ids
        if page_index < len(block_ids) and self.pool.is_shared(block_ids[page_index]):
            block_id = self.pool.find_free_block()
            self.pool.blocks[block_id][...] = self.get_page(page_index)
            self._assign_pages(page_index, [block_id])

    def reserve_slots(self, slot_count: int) -> None:
        while len(self.table.block_ids) * PAGE_SIZE < slot_count:
            self._assign_pages(len(self.table.block_ids), [self.pool.find_free_block()])
        if self._page_table is None:
            pages = list(map(self.pool.blocks.get, self.table.block_ids))
            self._page_table = self._build_page_table(pages)

    def commit_slots(self, kept_slots: Sequence[int], first_slot: int) -> None:
        for target_slot, source_slot in enumerate(kept_slots, first_slot):
            if source_slot != target_slot:
                views = self._get_slot_views(target_slot), self._get_slot_views(source_slot)
                for target, source in zip(*views, strict=True):
                    target[...] = source

    def release_expired_pages(self, position: int) -> None:
        """Release the pages behind the window of `position`, the earliest that may yet be run."""
        page_count = self._count_expired_pages(position)
        if page_count > self._first_page:
            self._assign_pages(self._first_page, [NO_BLOCK] * (page_count - self._first_page))
            self._first_page = page_count

    def fork(self, slot_count: int) -> Self:
        forked = copy.copy(self)
        forked.table = BlockTable()
        forked.release()
        if slot_count:
            forked._first_page = self._first_page
            forked._assign_pages(0, self.table.block_ids[: math.ceil(slot_count / PAGE_SIZE)])
            forked.release_expired_pages(slot_count)
        return forked

    def release(self) -> None:
        self._page_table = None
        self._first_page = 0
        self.pool.release_table(self.table)

    def _count_expired_pages(self, position: int) -> int:
        if self.window is None:
            return 0
        return max(position + 1 - self.window - WINDOW_MARGIN, 0) // PAGE_SIZE

    def _assign_pages(self, first_index: int, block_ids: Sequence[int]) -> None:
        self._page_table = None
        self.pool.assign_blocks(self.table, first_index, block_ids)

    @abstractmethod
    def _get_slot_views(self, slot: int) -> Sequence[Any]:
        """Return views of a slot's keys and values."""

    @abstractmethod
    def _build_page_table(self, pages: list[Any]) -> Any:
        """`pages` has None for each released page."""


def list_query_tiles(
    first_row: int, row_count: int, group_size: int, max_tile_size: int
) -> list[tuple[int, int]]:
    """Return (first query, query count) for even tiles that share their reads of a KV head.

    A query's index is its row times `group_size`, plus its index among that KV head's queries.
    """
    query_count = row_count * group_size
    tile_size = math.ceil(query_count / math.ceil(query_count / max_tile_size))
    return [
        (first_row * group_size + offset, min(tile_size, query_count - offset))
        for offset in range(0, query_count, tile_size)
    ]
