"""Describes a pass to the kernels, in device memory that never moves, as CUDA graphs need."""

from collections.abc import Sequence

import numpy as np
import torch

from forerun.backends.base import Attention, Rope, SequenceMetadata
from forerun.backends.cuda import layout
from forerun.backends.cuda.kernels.launch import divide_rounding_up
from forerun.jit import jit

MAX_PASS_ROWS = 2304
# Attention results that a pass may hold. With `many_splits`, a row needs at most three.
MAX_PARTIAL_COUNT = 3 * MAX_PASS_ROWS
_MAX_SMALL_TILE_ROWS = 256  # A larger pass is mostly prompts, which fill large tiles of queries.
# With this many (query tile, KV head) pairs the GPU is full without a program for each split.
_SATURATING_PROGRAM_COUNT = 256
# A tree's first rows lie at their positions. So few are cheaper in its tiles than in their own.
_MAX_JOINED_ROWS = 8


class PassMetadata:
    """The metadata of one state group, whose layers have the head shape of `attention`."""

    def __init__(
        self, attention: Attention, group_index: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        query_head_count = attention.query_head_count
        kv_head_count = attention.kv.kv_head_count
        head_dim = attention.kv.head_dim
        self.query_head_count = query_head_count
        self._group_index = group_index
        # [ordinary and long, rotary_dim / 2]
        self.rope_frequencies: dict[Rope, torch.Tensor] = {}
        self._group_size = query_head_count // kv_head_count
        self._kv_head_count = kv_head_count
        # A tile's two float32 sums must fit in the registers.
        self._large_tile_size = 64 if head_dim <= 128 and dtype != torch.float32 else 16
        max_item_count = MAX_PARTIAL_COUNT * divide_rounding_up(self._group_size, 16)
        size = layout.HEADER_SIZE + MAX_PASS_ROWS * (layout.ROW_SIZE + layout.MAX_PATH_LENGTH)
        size += max_item_count * layout.ITEM_SIZE
        self.array = torch.zeros(size, dtype=torch.int64, device=device)
        self._host_array = np.zeros(size, np.int64)
        self._items = np.zeros((max_item_count, layout.ITEM_SIZE), np.int64)
        # Where the work items leave their results: see `_create_result` in kernels/attention.py.
        shape = MAX_PARTIAL_COUNT, query_head_count
        self.partial_values = torch.empty(*shape, head_dim, device=device)
        self.partial_statistics = torch.empty(*shape, 2, device=device)

    def register_rope(self, rope: Rope) -> None:
        frequencies = [rope.frequencies, rope.long_frequencies or rope.frequencies]
        self.rope_frequencies[rope] = torch.tensor(frequencies, device=self.array.device)

    def get_column(self, field: int, row_count: int) -> torch.Tensor:
        return self.array[layout.HEADER_SIZE + field :: layout.ROW_SIZE][:row_count]

    def choose_tile_size(self, padded_row_count: int) -> int:
        """Queries in a work item. A graph fixes it, so only the row count may decide it."""
        return self._large_tile_size if padded_row_count > _MAX_SMALL_TILE_ROWS else 16

    def upload(self, sequences: Sequence[SequenceMetadata], padded_row_count: int) -> None:
        tile_size = self.choose_tile_size(padded_row_count)
        many_splits = self._needs_many_splits(sequences)
        array = self._host_array
        records_end = layout.HEADER_SIZE + padded_row_count * layout.ROW_SIZE
        array[:records_end] = 0
        records = array[layout.HEADER_SIZE : records_end].reshape(-1, layout.ROW_SIZE)
        cursors = np.array([0, records_end, 0, 0])  # rows, path entries, partials, items
        for sequence in sequences:
            first_row = cursors[0]
            end_row = first_row + len(sequence.tokens)
            records[first_row:end_row, layout.TOKEN] = sequence.tokens
            records[first_row:end_row, layout.POSITION] = sequence.positions
            records[first_row:end_row, layout.USES_LONG_ROPE] = sequence.uses_long_rope
            _write_sequence(
                array,
                records[first_row:end_row],
                self._items,
                cursors,
                sequence.parent_slots,
                sequence.first_slot,
                sequence.storage.states[self._group_index].address,
                _describe_device_rows(sequence),
                self._group_size,
                tile_size,
                many_splits,
            )
        _, item_offset, _, item_count = cursors.tolist()
        array[layout.ITEM_COUNT] = item_count
        array[layout.ITEM_OFFSET] = item_offset
        end = item_offset + item_count * layout.ITEM_SIZE
        array[item_offset:end] = self._items[:item_count].ravel()
        # The host runs ahead of the device, so each upload has its own pinned buffer.
        staging = torch.empty(end, dtype=torch.int64, pin_memory=self.array.is_cuda)
        staging.numpy()[:] = array[:end]
        self.array[:end].copy_(staging, non_blocking=True)

    def _needs_many_splits(self, sequences: Sequence[SequenceMetadata]) -> bool:
        """Whether one work item should run a row's splits in turn."""
        tile_count = partial_count = 0
        for sequence in sequences:
            row_count = len(sequence.tokens)
            tile_count += divide_rounding_up(row_count * self._group_size, 16)
            partial_count += row_count * count_splits(
                sequence.first_slot + row_count + layout.MAX_PATH_LENGTH
            )
        is_saturated = tile_count * self._kv_head_count >= _SATURATING_PROGRAM_COUNT
        return is_saturated or partial_count > MAX_PARTIAL_COUNT


def _describe_device_rows(sequence: SequenceMetadata) -> tuple[int, int, int, int, int, int]:
    """Their count; the address and byte stride of their tokens, and of their distances; and the
    distances in a row."""
    if sequence.device_rows is None:
        return 0, 0, 0, 0, 0, 0
    tokens, distances = sequence.device_rows
    row_count, distance_count = distances.shape
    if distance_count > layout.MAX_DISTANCE_COUNT:
        limit = layout.MAX_DISTANCE_COUNT
        raise ValueError(f"a tree has {distance_count} draft tokens; the GPU's limit is {limit}")
    token_layout = tokens.data_ptr(), 8 * tokens.stride(0)
    return row_count, *token_layout, distances.data_ptr(), distances.stride(0), distance_count


@jit
def get_split_end(split_start: int) -> int:
    size = layout.MIN_SPLIT_SIZE
    while split_start >= layout.SPLIT_GROWTH * size:
        size *= 2
    return split_start + size


@jit
def count_splits(position_count: int) -> int:
    split_count = start = 0
    while start < position_count:
        split_count += 1
        start = get_split_end(start)
    return split_count


@jit
def _write_sequence(
    array: np.ndarray,
    records: np.ndarray,
    items: np.ndarray,
    cursors: np.ndarray,
    links: np.ndarray,
    first_slot: int,
    page_table: int,
    device_rows: tuple[int, int, int, int, int, int],
    group_size: int,
    tile_size: int,
    many_splits: bool,
) -> None:
    """Complete one sequence's records, and append their paths and work items.

    Rows share tiles over the splits in which slots equal positions. A draft token has its own
    items for the one or two splits that its path lies in.
    """
    row_count = len(records)
    first_row = cursors[0]
    cursors[0] += row_count
    path_starts, ends = _write_paths(array, records, cursors, links, first_slot, device_rows)
    records[:, layout.PAGE_TABLE] = page_table
    chain_length = int(np.count_nonzero(path_starts == 0))
    if chain_length < row_count and chain_length <= _MAX_JOINED_ROWS:
        path_starts[:chain_length] = ends[:chain_length]
        chain_length = 0

    for first, last in ((0, chain_length), (chain_length, row_count)):
        if first == last:
            continue
        shared_end = ends[last - 1]
        if last > chain_length:
            shared_end, min_path_start = 0, path_starts[first:last].min()
            while get_split_end(shared_end) <= min_path_start:
                shared_end = get_split_end(shared_end)
        queries = (first_row + first) * group_size, (last - first) * group_size, tile_size
        shared_count = _append_items(items, cursors, queries, 0, shared_end, 0, 0, many_splits)
        for row in range(first, last):
            queries = (first_row + row) * group_size, group_size, tile_size
            partial_count = _append_items(
                items,
                cursors,
                queries,
                shared_end,
                ends[row],
                shared_count,
                path_starts[row],
                False,
            )
            records[row, layout.FIRST_PARTIAL] = cursors[2]
            records[row, layout.PARTIAL_COUNT] = partial_count
            cursors[2] += partial_count
    if cursors[2] > MAX_PARTIAL_COUNT:
        raise ValueError("the pass needs more than MAX_PARTIAL_COUNT attention results")


@jit
def _write_paths(
    array: np.ndarray,
    records: np.ndarray,
    cursors: np.ndarray,
    links: np.ndarray,
    first_slot: int,
    device_rows: tuple[int, int, int, int, int, int],
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the position at which each row's path starts, or 0 if the row's slot equals its
    position, and an upper bound on the positions that it attends to."""
    device_count, tokens, token_stride, distances, distance_stride, distance_count = device_rows
    row_count = len(records)
    path_starts = np.zeros(row_count, np.int64)
    ends = records[:, layout.POSITION] + 1
    for row in range(row_count):
        record = records[row]
        record[layout.SLOT] = slot = first_slot + row
        record[layout.PATH_OFFSET] = cursors[1]
        position = record[layout.POSITION]
        device_row = row - (row_count - device_count)
        if device_row >= 0:  # its placeholder is a child of the root
            record[layout.TOKEN_ADDRESS] = tokens + device_row * token_stride
            record[layout.DISTANCES_ADDRESS] = distances + device_row * distance_stride
            record[layout.DISTANCE_COUNT] = distance_count
            record[layout.FIRST_DISTANCE_SLOT] = first_slot + row_count - distance_count
            path_length = min(distance_count, layout.MAX_PATH_LENGTH)
            if slot != position or device_count > 1:
                path_starts[row] = position
                ends[row] = position + path_length
        else:
            path_length, ancestor = 0, slot
            while ancestor != position - path_length:
                path_length += 1
                ancestor = links[ancestor]
            if path_length > layout.MAX_PATH_LENGTH:
                raise ValueError("a draft token is deeper than MAX_PATH_LENGTH")
            for index in range(path_length - 1, -1, -1):
                array[cursors[1] + index] = slot
                slot = links[slot]
            if path_length:
                path_starts[row] = position + 1 - path_length
        cursors[1] += path_length
    return path_starts, ends


@jit
def _append_items(
    items: np.ndarray,
    cursors: np.ndarray,
    queries: tuple[int, int, int],
    start: int,
    end: int,
    partial_index: int,
    path_start: int,
    many_splits: bool,
) -> int:
    """`queries` is their first index, count and tile size. Returns the next partial index."""
    first_query, query_count, tile_size = queries
    while start < end:
        item_end = end if many_splits else min(get_split_end(start), end)
        for offset in range(0, query_count, tile_size):
            if cursors[3] == len(items):
                raise ValueError("the pass needs too many attention work items")
            item = items[cursors[3]]
            item[layout.FIRST_QUERY] = first_query + offset
            item[layout.QUERY_COUNT] = min(tile_size, query_count - offset)
            item[layout.START] = start
            item[layout.END] = item_end
            item[layout.PARTIAL_INDEX] = partial_index
            item[layout.PATH_START] = path_start
            cursors[3] += 1
        partial_index += 1
        start = item_end
    return partial_index
