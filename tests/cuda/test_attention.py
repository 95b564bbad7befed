"""The attention kernels and their metadata, on a GPU or in Triton's interpreter."""

import itertools
import random

import numpy as np
import pytest
import torch

from forerun.backends.base import Attention
from forerun.backends.state import KVCacheSpec, StateLayout
from forerun.kv_cache.sequence_cache import SequenceKVCache

pytest.importorskip("triton")

from forerun.backends.cuda import layout
from forerun.backends.cuda.backend import TritonBackend
from forerun.backends.cuda.metadata import get_split_end

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def create_backend(attention, dtype, device):
    backend = TritonBackend(StateLayout([attention.kv]), dtype, device, "auto")
    return backend, backend.load_attention(attention)


def create_cache(backend, keys_and_values):
    """Slots past the given ones hold NaN, as a recycled page may."""
    length = keys_and_values.shape[1]
    cache = SequenceKVCache(backend.create_kv_storage())
    cache.tokens = [0] * length
    cache.storage.reserve_slots(0, length + 16)
    padded = torch.nn.functional.pad(keys_and_values, (0, 0, 0, 128), value=torch.nan)
    pages = cache.storage.states[0].pool.blocks.values()
    for page, content in zip(pages, padded.split(64, 1), strict=False):
        page.copy_(content.view_as(page))
    return cache


@pytest.mark.parametrize(("context_length", "window"), [(125, None), (381, 200), (4349, 500)])
def test_a_tree_node_has_the_bits_of_plain_decoding(context_length, window):
    """The path crosses the end of a split, and one program or several may run the splits."""
    torch.manual_seed(context_length)
    attention = Attention(0, KVCacheSpec(1, 16, window), 2, 0.25)
    backend, attention = create_backend(attention, torch.float32, DEVICE)
    program = backend.compile(
        lambda ops, x: [ops.attention(ops.write_kv_cache(x, attention), attention)], 64
    )
    context = torch.randn(2, context_length, 16, device=DEVICE)
    qkv = torch.randn(8, 64, device=DEVICE)
    parents = [-1, 0, 0, 2, 1, 3, 4, 5]
    path = [0, 2, 3, 5, 7]

    def attend(rows, parents, many_splits):
        backend._metadata[0]._needs_many_splits = lambda _: many_splits
        slots = [context_length + parent for parent in parents]
        return program(
            [create_cache(backend, context).allocate_slots([0] * len(rows), slots)], rows
        )[0]

    chain = attend(qkv[path], range(-1, 4), many_splits=False)
    assert torch.equal(attend(qkv[path], range(-1, 4), many_splits=True), chain)
    assert torch.equal(attend(qkv[:1], [-1], many_splits=False), chain[:1])
    for many_splits in (False, True):
        assert torch.equal(attend(qkv, parents, many_splits)[path], chain)

    keys = torch.cat([context[0], qkv[path, 32:48]])[-(window or 0) :].double()
    values = torch.cat([context[1], qkv[path, 48:]])[-(window or 0) :].double()
    expected = (qkv[7, :32].view(2, 16).double() @ keys.T * 0.25).softmax(1) @ values
    np.testing.assert_allclose(chain[-1].cpu(), expected.flatten().cpu(), atol=1e-5)


@pytest.mark.parametrize("seed", range(20))
def test_work_items_cover_each_position_once_and_in_order(seed):
    rng = random.Random(seed)
    attention = Attention(0, KVCacheSpec(1, 2), rng.choice((1, 3, 7, 32)), 1.0)
    backend, _ = create_backend(attention, torch.float16, torch.device("cpu"))
    metadata = backend._metadata[0]
    sequences = []
    for _ in range(rng.choice((1, 3, 12))):
        cache = SequenceKVCache(backend.create_kv_storage())
        cache.tokens = [0] * rng.choice((1, 120, 255, 4090, 20_000))
        chain_length = rng.choice((1, 1, 5, 40))
        parents = list(range(-1, chain_length - 1))
        for node in range(chain_length, chain_length + rng.choice((0, 3, 30))):
            parents.append(rng.randrange(chain_length - 1, node))
        sequences.append(
            cache.allocate_slots([0] * len(parents), [len(cache) + row for row in parents])
        )
    rows = [(sequence, row) for sequence in sequences for row in range(len(sequence.tokens))]
    metadata.upload(sequences, len(rows))
    many_splits = metadata._needs_many_splits(sequences)

    array = metadata.array.numpy()
    records = array[layout.HEADER_SIZE :][: len(rows) * layout.ROW_SIZE].reshape(len(rows), -1)
    items = array[array[layout.ITEM_OFFSET] :][: array[layout.ITEM_COUNT] * layout.ITEM_SIZE]
    ranges = {}
    for first, count, start, end, index, path_start in items.reshape(-1, layout.ITEM_SIZE).tolist():
        assert count <= metadata.choose_tile_size(len(rows))
        for query in range(first, first + count):
            ranges.setdefault(query, []).append((index, start, end, path_start))
    split_starts = list(itertools.accumulate(range(99), lambda start, _: get_split_end(start)))
    for row_index, (sequence, row) in enumerate(rows):
        position = sequence.positions[row]
        expected_slots = [sequence.first_slot + row]
        while len(expected_slots) <= min(position, 200):
            slot = expected_slots[-1]
            expected_slots.append(
                sequence.parent_slots[slot] if slot >= sequence.first_slot else slot - 1
            )
        own_ranges = sorted(ranges[(row_index + 1) * attention.query_head_count - 1])
        path = array[records[row_index, layout.PATH_OFFSET] :]
        slots = []
        for _, start, end, path_start in own_ranges:
            assert start in split_starts
            assert end <= get_split_end(start) or (many_splits and start == path_start == 0)
            key_positions = np.arange(start, min(end, position + 1))
            on_path = (key_positions >= path_start) & (path_start > 0)
            key_positions[on_path] = path[key_positions[on_path] - path_start]
            slots += key_positions.tolist()
        assert [entry[0] for entry in own_ranges] == list(
            range(records[row_index, layout.PARTIAL_COUNT])
        )
        assert len(slots) == position + 1 and slots[::-1][:201] == expected_slots
