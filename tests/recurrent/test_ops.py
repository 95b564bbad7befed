"""The recurrent ops: random trees against each path alone, and against a NumPy recurrence."""

import math
import random
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch
from model_factories import ALL_ISAS

from forerun.backends.cpu.backend import CpuBackend
from forerun.backends.cpu.traversal import plan_traversal
from forerun.backends.recurrent import Convolution, DeltaRule
from forerun.backends.state import RecurrentStateSpec, StateLayout
from forerun.backends.torch.backend import TorchBackend
from forerun.kv_cache.sequence_cache import SequenceKVCache

VOCABULARY_SIZE = 50
LAYER_COUNT = 2
NORM_EPSILON = 1e-3


class Shape(NamedTuple):
    spec: RecurrentStateSpec
    key_head_count: int = 0  # 0 for a gated convolution alone


SHAPES = {
    "tiled": Shape(RecurrentStateSpec(2 * 2 * 16 + 4 * 128, 3, 4, 16, 128), 2),
    "odd": Shape(RecurrentStateSpec(2 * 7 + 3 * 10, 1, 3, 7, 10), 1),
    "gated convolution": Shape(RecurrentStateSpec(37, 2)),
    "one tap": Shape(RecurrentStateSpec(16, 0)),
}


class RecurrentLayers:
    """Random layers, which all read the same inputs: one random row for each token id."""

    def __init__(self, shape):
        self.spec, self.key_head_count = shape
        rng = np.random.default_rng(0)

        def create_normal(*size):
            return rng.standard_normal(size, np.float32)

        channel_count, head_count = self.spec.channel_count, self.spec.head_count
        gate_width = head_count * self.spec.value_dim or 2 * channel_count
        self.projections = create_normal(VOCABULARY_SIZE, channel_count + gate_width)
        self.gates = 3 * create_normal(VOCABULARY_SIZE, 2 * head_count or 1)
        self.gates[:2] = [[-200], [200]]
        self.weights = []
        for index in range(LAYER_COUNT):
            taps = create_normal(self.spec.tail_length + 1, channel_count)
            options = ("silu", False) if head_count else (None, True)
            convolution = Convolution(
                index, self.spec, taps, create_normal(channel_count), *options
            )
            vectors = np.geomspace(1e-3, 8, head_count), create_normal(head_count)
            gain = create_normal(self.spec.value_dim)
            rule = DeltaRule(index, self.spec, self.key_head_count, *vectors, gain, NORM_EPSILON)
            self.weights.append((convolution, rule))

    def compute_expected(self, token_ids):
        """The outputs at the last token, [layers * width], in float64."""
        projections = self.projections[token_ids].astype(np.float64)
        channel_count = self.spec.channel_count
        outputs = []
        for convolution, rule in self.weights:
            x = projections[:, :channel_count]
            if convolution.is_gated:
                x = x * projections[:, 2 * channel_count :]
            padded = np.pad(x, ((self.spec.tail_length, 0), (0, 0)))
            windows = np.lib.stride_tricks.sliding_window_view(padded, len(convolution.weight), 0)
            x = (windows * convolution.weight.T).sum(2) + convolution.bias
            if convolution.is_gated:
                outputs.append(x[-1] * projections[-1, channel_count : 2 * channel_count])
            else:
                y = self._run_delta_rule(apply_silu(x), self.gates[token_ids], rule)
                outputs.append(y * apply_silu(projections[-1, channel_count:]))
        return np.concatenate(outputs)

    def _run_delta_rule(self, qkv, gates, rule):
        head_count, key_dim = self.spec.head_count, self.spec.key_dim
        key_size = self.key_head_count * key_dim
        matrices = np.zeros((head_count, key_dim, self.spec.value_dim))
        for row, (b, a) in zip(
            qkv, gates.astype(np.float64).reshape(-1, 2, head_count), strict=True
        ):
            query, key = (
                row[: 2 * key_size]
                .reshape(2, -1, key_dim)
                .repeat(head_count // self.key_head_count, 1)
            )
            key = key / np.sqrt(np.square(key).sum(1, keepdims=True) + 1e-6)
            decay = np.exp(-rule.decay_rates * np.logaddexp(0, a + rule.decay_biases))
            matrices *= decay[:, None, None]
            values = row[2 * key_size :].reshape(head_count, -1)
            delta = (values - np.einsum("hk,hkv->hv", key, matrices)) / (1 + np.exp(-b[:, None]))
            matrices += key[:, :, None] * delta[:, None]
        query = query / np.sqrt((np.square(query).sum(1, keepdims=True) + 1e-6) * key_dim)
        y = np.einsum("hk,hkv->hv", query, matrices)
        y /= np.sqrt(np.square(y).mean(1, keepdims=True) + NORM_EPSILON)
        return (y * rule.norm_gain).ravel()


def apply_silu(x):
    return x / (1 + np.exp(-x))


class Runner:
    """Runs `RecurrentLayers` on the native back end, or on torch's if there is no `isa`."""

    def __init__(self, layers, isa=None, thread_count=1):
        self._layers = layers
        self._convert = np.asarray if isa else torch.from_numpy
        layout = StateLayout([layers.spec] * LAYER_COUNT)
        if isa:
            self._backend = CpuBackend(layout, "float32", torch.float32, thread_count, isa)
        else:
            self._backend = TorchBackend(layout, torch.float32, torch.device("cpu"))
        weights = [
            [self._backend.load_recurrence(part.map_tensors(torch.from_numpy)) for part in layer]
            for layer in layers.weights
        ]
        widths = layers.projections.shape[1], layers.gates.shape[1]
        self._program = self._backend.compile(partial(run_layers, weights), *widths)
        self._empty_storage = self._backend.create_kv_storage()

    def create_cache(self):
        return SequenceKVCache(self._empty_storage.fork(0))

    def run_pass(self, inputs):
        """`inputs` are (cache, tokens, parent slots)."""
        batch = [cache.allocate_slots(tokens, parents) for cache, tokens, parents in inputs]
        tokens = [token for _, tokens, _ in inputs for token in tokens]
        arrays = self._layers.projections[tokens], self._layers.gates[tokens]
        outputs = self._program(batch, *map(self._convert, arrays))
        for (cache, _, _), metadata in zip(inputs, batch, strict=True):
            cache.mark_computed(metadata)
        return np.concatenate([np.asarray(rows) for rows in outputs], axis=1)

    def run_path(self, token_ids):
        return self.run_pass([(self.create_cache(), token_ids, None)])[-1]


def run_layers(weights, ops, projection, gates):
    outputs = []
    for convolution, rule in weights:
        x = ops.causal_convolution(projection, convolution)
        is_alone = convolution.is_gated
        outputs.append(x if is_alone else ops.gated_delta_rule(x, gates, projection, rule))
    return outputs


def extend_tree(rng, cache, paths):
    """Append the paths of new nodes to `paths`, which has one for each uncommitted slot."""
    tokens, parents = [], []
    is_chain = rng.random() < 0.3
    for _ in range(rng.randrange(1, 40 if is_chain else 9)):
        parent = len(paths) - 1 if is_chain or not paths else rng.randrange(len(paths))
        prefix = paths[parent] if paths else cache.tokens
        unused_tokens = [t for t in range(VOCABULARY_SIZE) if [*prefix, t] not in paths]
        tokens.append(rng.choice(unused_tokens))
        parents.append(len(cache) + parent)
        paths.append([*prefix, tokens[-1]])
    return cache, tokens, parents


def generate_random_rows(runner, seed, step_count):
    """Yield (path, outputs) for a batch whose trees grow over several passes between commits."""
    rng = random.Random(seed)
    caches = [runner.create_cache() for _ in range(3)]
    for _ in range(step_count):
        trees = [[] for _ in caches]
        for _ in range(rng.randrange(1, 3)):
            inputs = list(map(partial(extend_tree, rng), caches, trees))
            new_paths = [
                path
                for paths, (_, tokens, _) in zip(trees, inputs, strict=True)
                for path in paths[-len(tokens) :]
            ]
            yield from zip(new_paths, runner.run_pass(inputs), strict=True)
        for cache, paths in zip(caches, trees, strict=True):
            accepted_path = rng.choice([cache.tokens, paths[-1], rng.choice(paths)])
            cache.commit_accepted_tokens([*accepted_path, 0])
            assert cache.tokens == accepted_path
        source, target = rng.sample(range(3), 2)
        if rng.random() < 0.5:
            caches[target] = caches[source].fork(len(caches[source]))


@pytest.fixture(scope="module", params=SHAPES)
def layers(request):
    return RecurrentLayers(SHAPES[request.param])


@pytest.mark.parametrize("isa_name", ["torch", "avx2"])
def test_trees_match_a_numpy_recurrence(layers, isa_name):
    runner = Runner(layers, ALL_ISAS.get(isa_name))
    for path, outputs in list(generate_random_rows(runner, isa_name, 4))[::5]:
        np.testing.assert_allclose(outputs, layers.compute_expected(path), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("isa_name", ["avx512", "avx2", "neon", "generic"])
def test_each_node_equals_its_path_alone_bit_for_bit(layers, isa_name):
    runner = Runner(layers, ALL_ISAS[isa_name], thread_count=2)
    reference = Runner(layers, ALL_ISAS[isa_name], thread_count=1)
    for path, outputs in generate_random_rows(runner, isa_name, 4):
        np.testing.assert_array_equal(outputs, reference.run_path(path))
    np.testing.assert_allclose(outputs, layers.compute_expected(path), rtol=1e-4, atol=1e-4)


def test_memory_does_not_grow_with_the_committed_length(layers):
    runner = Runner(layers, ALL_ISAS["avx2"])
    cache = runner.create_cache()
    sizes = []
    for token_count in [1, 1, 1, 100, 100] + [1] * 50:
        runner.run_pass([(cache, [7] * token_count, None)])
        cache.commit_accepted_tokens([7] * (len(cache) + token_count + 1))
        sizes.append(cache.nbytes)
    assert max(sizes) == sizes[0]


@pytest.mark.parametrize("seed", range(20))
def test_a_traversal_visits_each_needed_node_once_within_the_level_bound(seed):
    rng = random.Random(seed)
    node_count = rng.randrange(1, 256)
    lookback = rng.choice([2, 4, node_count])
    parents = [rng.randrange(max(node - lookback, -1), node) for node in range(node_count)]
    first_node = rng.choice([0, rng.randrange(node_count)])
    needed_nodes = set(range(first_node, node_count))
    for node in reversed(range(node_count)):
        if node in needed_nodes and parents[node] >= 0:
            needed_nodes.add(parents[node])
    visits = plan_traversal(parents, first_node)
    assert sorted(visit.node for visit in visits) == sorted(needed_nodes)
    node_by_level = {0: -1}
    for node, source_level, target_level in visits:
        assert node_by_level[source_level] == parents[node]
        if target_level:
            node_by_level[target_level] = node
    assert max(node_by_level) <= 1 + math.log2(node_count)
