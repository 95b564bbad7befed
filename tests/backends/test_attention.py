"""Each attention feature on each back end, against NumPy."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from forerun.backends.base import Attention, Norm, QueryScaling, Rope
from forerun.backends.device_config import DeviceConfig
from forerun.backends.state import KVCacheSpec, StateLayout
from forerun.kv_cache.sequence_cache import SequenceKVCache

GENERATOR = torch.Generator().manual_seed(0)
KV = KVCacheSpec(kv_head_count=2, head_dim=16)
PLAIN = Attention(0, KV, 4, 0.3, Rope(tuple(0.5**index for index in range(8))))
PARTIAL_ROPE = Rope((1.0, 0.25, 0.125), 1.2, (0.5, 0.0625, 0.75), 4, QueryScaling(0.4, 3))
PARENTS = [-1, 0, 1, 2, 3, 4, 4, 5, 6, 8]


def create_norm(size):
    return Norm(1 + torch.randn(size, generator=GENERATOR) / 3, 1e-3)


CASES = {
    "softcap, sinks and window": replace(
        PLAIN, kv=replace(KV, window=3), softcap=1.5, sinks=torch.tensor([0.0, 2.0, -1.0, 5.0])
    ),
    "partial LongRoPE with query scaling": replace(PLAIN, rope=PARTIAL_ROPE),
    "norms over projections": replace(PLAIN, query_norm=create_norm(64), key_norm=create_norm(32)),
    "keys as values": replace(
        PLAIN,
        query_norm=create_norm(16),
        key_norm=create_norm(16),
        value_norm=create_norm(16),
        uses_keys_as_values=True,
    ),
    "output gate": replace(PLAIN, rope=None, query_norm=create_norm(16), has_output_gate=True),
}


def transform_heads(x, norm, rope):
    """`x` is [positions, heads, dim]."""
    if norm:
        groups = x.reshape(len(x), -1, len(norm.gain))
        mean_square = np.square(groups).mean(-1, keepdims=True)
        x = (groups / np.sqrt(mean_square + norm.epsilon) * norm.gain.numpy()).reshape(x.shape)
    if rope is None:
        return x
    half_dim = len(rope.frequencies)
    angles = np.outer(range(len(x)), rope.long_frequencies or rope.frequencies)[:, None]
    pairs = x[..., :half_dim] + 1j * x[..., half_dim : 2 * half_dim]
    pairs = pairs * np.exp(1j * angles) * rope.amplitude
    return np.concatenate([pairs.real, pairs.imag, x[..., 2 * half_dim :]], axis=-1)


def attend_from_last_row(qkv, attention):
    heads = qkv[:, : attention.key_column].reshape(len(qkv), 4, -1)
    keys, values = (
        qkv[:, column : column + 32].reshape(-1, 2, 16)
        for column in (attention.key_column, attention.value_column)
    )
    query = transform_heads(heads[..., :16], attention.query_norm, attention.rope)[-1]
    if attention.rope and (scaling := attention.rope.query_scaling):
        query = query * (1 + scaling.beta * np.log(1 + (len(qkv) - 1) // scaling.period))
    visible = slice(-(attention.kv.window or 0), None)
    keys = transform_heads(keys, attention.key_norm, attention.rope).repeat(2, 1)[visible]
    values = transform_heads(values, attention.value_norm, None).repeat(2, 1)[visible]
    scores = np.einsum("hd,phd->ph", query, keys) * attention.scale
    if attention.softcap:
        scores = np.tanh(scores / attention.softcap) * attention.softcap
    weights = np.exp(scores)
    sink_weights = 0 if attention.sinks is None else np.exp(attention.sinks.numpy())
    result = np.einsum("ph,phd->hd", weights / (weights.sum(0) + sink_weights), values)
    if attention.has_output_gate:
        result /= 1 + np.exp(-heads[-1, :, 16:])
    return result.ravel()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("backend_name", ["native", "torch", "triton"])
def test_each_tree_node_matches_numpy_on_its_path(backend_name, case):
    if backend_name == "triton":
        pytest.importorskip("triton")
    attention = CASES[case]
    device_config = DeviceConfig(
        "float32", "auto" if backend_name == "triton" else "cpu", backend_name
    )
    # Layer 0 is in another group, so that a wrong page table would be noticed.
    other = replace(PLAIN, kv=KVCacheSpec(1, 16), query_head_count=2)
    attention = replace(attention, layer_index=1)
    backend = device_config.create_backend(StateLayout([other.kv, attention.kv]), torch.float32)
    _, weight = map(backend.load_attention, (other, attention))
    program = backend.compile(
        lambda ops, x: [ops.attention(ops.write_kv_cache(x, weight), weight)], attention.input_width
    )
    qkv = torch.randn(len(PARENTS), attention.input_width, generator=GENERATOR)
    cache = SequenceKVCache(backend.create_kv_storage())
    metadata = replace(cache.allocate_slots([0] * len(PARENTS), PARENTS), uses_long_rope=True)
    rows = qkv.numpy() if backend_name == "native" else qkv.to(device_config.torch_device)
    results = backend.to_numpy(program([metadata], rows)[0])
    cache.release()
    paths = {-1: []}
    for row, parent in enumerate(PARENTS):
        paths[row] = [*paths[parent], row]
        expected = attend_from_last_row(qkv[paths[row]].double().numpy(), attention)
        np.testing.assert_allclose(results[row], expected, atol=2e-5)
