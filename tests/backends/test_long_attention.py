"""Native attention across segment boundaries, and with an int8 KV cache, against NumPy."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from forerun.backends.base import MAX_ROWS, Attention
from forerun.backends.cpu.backend import CpuBackend
from forerun.backends.cpu.kernels.attention import SEGMENT_LENGTH
from forerun.backends.state import KVCacheSpec, StateLayout
from forerun.kv_cache.sequence_cache import SequenceKVCache

HEAD_DIM = 24  # three blocks of the int8 cache's transform, and padded
QUERY_HEAD_COUNT = 2
TREE_PARENTS = [-1, 0, 0, 0, 1, 2, 4, 5, 6, 7, 9]


class AttentionLayer:
    def __init__(self, attention, kv_cache_dtype, thread_count):
        layout = StateLayout([attention.kv])
        self.backend = CpuBackend(
            layout, "float32", torch.float32, thread_count, kv_cache_dtype=kv_cache_dtype
        )
        weight = self.backend.load_attention(attention)
        self.program = self.backend.compile(
            lambda ops, x: [ops.attention(ops.write_kv_cache(x, weight), weight)],
            attention.input_width,
        )
        self.cache = SequenceKVCache(self.backend.create_kv_storage())

    def run_rows(self, qkv, tokens, parents):
        metadata = self.cache.allocate_slots(tokens, parents)
        outputs = self.program([metadata], qkv)[0].copy()
        self.cache.mark_computed(metadata)
        return outputs

    def append_chain(self, qkv):
        """Return the last row's output."""
        for start in range(0, len(qkv), MAX_ROWS):
            rows = qkv[start : start + MAX_ROWS]
            parents = range(self.cache.next_slot - 1, self.cache.next_slot + len(rows) - 1)
            outputs = self.run_rows(rows, [0] * len(rows), list(parents))
        return outputs[-1]


def attend_from_last_row(qkv, attention):
    heads = qkv[-(attention.kv.window or 0) :].astype(np.float64).reshape(-1, 4, HEAD_DIM)
    weights = np.exp(heads[-1, :QUERY_HEAD_COUNT] @ heads[:, 2].T * attention.scale)
    totals = weights.sum(1) + np.exp(attention.sinks.numpy())
    return (weights @ heads[:, 3] / totals[:, None]).ravel()


@pytest.mark.parametrize(("kv_cache_dtype", "tolerance"), [("auto", 1e-5), ("int8", 0.04)])
@pytest.mark.parametrize("window", [None, 3, SEGMENT_LENGTH + 2])
@pytest.mark.parametrize("prefix_length", [SEGMENT_LENGTH - 12, 2 * SEGMENT_LENGTH - 3])
def test_split_tree_has_the_bits_of_unsplit_chains(
    kv_cache_dtype, tolerance, window, prefix_length
):
    kv = KVCacheSpec(kv_head_count=1, head_dim=HEAD_DIM)
    attention = Attention(
        0, replace(kv, window=window), QUERY_HEAD_COUNT, 0.3, sinks=torch.tensor([-1.0, 6.0])
    )
    generator = np.random.default_rng(prefix_length)
    prefix, nodes = (
        generator.standard_normal((length, attention.input_width), np.float32)
        for length in (prefix_length, len(TREE_PARENTS))
    )
    split, unsplit = (AttentionLayer(attention, kv_cache_dtype, count) for count in (3, 1))
    for layer in (split, unsplit):
        layer.append_chain(prefix)
        layer.cache.commit_chain()
    tokens = list(range(1, len(nodes) + 1))
    outputs = split.run_rows(nodes, tokens, [prefix_length + parent for parent in TREE_PARENTS])

    paths = {-1: []}
    for node, parent in enumerate(TREE_PARENTS):
        paths[node] = path = [*paths[parent], node]
        unsplit.cache.commit_accepted_tokens([])
        np.testing.assert_array_equal(outputs[node], unsplit.append_chain(nodes[path]))
        expected = attend_from_last_row(np.concatenate([prefix, nodes[path]]), attention)
        assert np.linalg.norm(outputs[node] - expected) < tolerance * np.linalg.norm(expected)

    # Committing the last path moves its keys, values and scales to other slots.
    split.cache.commit_accepted_tokens([0] * prefix_length + [tokens[i] for i in path] + [0])
    np.testing.assert_array_equal(split.append_chain(prefix[:1]), unsplit.append_chain(prefix[:1]))
    split.cache.release()
    unsplit.cache.release()
