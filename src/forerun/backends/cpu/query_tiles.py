"""Divides an attention op into work items."""

import functools
import math

import numpy as np

from forerun.backends.cpu.kernels.attention import PARTIAL_PADDING, SEGMENT_LENGTH, TileFields
from forerun.backends.cpu.kernels.page_product import MAX_TILE_QUERIES
from forerun.backends.cpu.memory import allocate_aligned, get_address, round_up
from forerun.backends.paged_storage import list_query_tiles
from forerun.backends.state import KVCacheSpec

_ITEMS_PER_THREAD = 4  # With fewer, long sequences are also split over positions.


class QueryTiles:
    """The work items of the layers that have one shape of attention."""

    def __init__(self, query_head_count: int, kv: KVCacheSpec, thread_count: int) -> None:
        self._queries_per_kv_head = query_head_count // kv.kv_head_count
        self._kv_head_count = kv.kv_head_count
        self._segment_size = MAX_TILE_QUERIES * (round_up(kv.head_dim, 16) + PARTIAL_PADDING)
        self._min_item_count = _ITEMS_PER_THREAD * thread_count if thread_count > 1 else 1
        self._arrival_counts = allocate_aligned(self._min_item_count, np.int64)
        self._partials = allocate_aligned((self._min_item_count, 0), np.float32)
        self._batch_shape: tuple[tuple[int, ...], int] | None = None
        self.item_count = allocate_aligned(1, np.int64)
        self.fields = allocate_aligned(len(TileFields._fields), np.int64)

    def update(self, row_counts: tuple[int, ...], slot_count: int) -> None:
        """`slot_count` is that of the longest sequence."""
        segment_count = math.ceil(slot_count / SEGMENT_LENGTH)
        if (row_counts, segment_count) == self._batch_shape:
            return
        self._batch_shape = None  # After an interrupt, the next pass repeats this update.
        area_size = segment_count * self._segment_size
        if area_size > self._partials.shape[1]:
            self._partials = allocate_aligned((self._min_item_count, 2 * area_size), np.float32)
        self._tiles, tiles_address = _list_tiles(row_counts, self._queries_per_kv_head)
        unsplit_count = len(self._tiles) * self._kv_head_count
        split_count = min(segment_count, math.ceil(self._min_item_count / unsplit_count))
        self.fields[:] = TileFields(
            tile_count=len(self._tiles),
            tiles=tiles_address,
            split_count=split_count,
            partials=get_address(self._partials),
            area_size=area_size,
            arrival_counts=get_address(self._arrival_counts),
        )
        self.item_count[0] = unsplit_count * split_count
        self._batch_shape = row_counts, segment_count


@functools.lru_cache(maxsize=256)
def _list_tiles(row_counts: tuple[int, ...], queries_per_kv_head: int) -> tuple[np.ndarray, int]:
    """int64 [tiles, 2], and its address."""
    tiles = []
    first_row = 0
    for row_count in row_counts:
        tiles += list_query_tiles(first_row, row_count, queries_per_kv_head, MAX_TILE_QUERIES)
        first_row += row_count
    array = np.array(tiles, np.int64)
    return array, get_address(array)
