"""On the native backend, a row's logits depend only on its own token and its ancestors."""

import model_factories
import numpy as np
import pytest
import torch
from invariance import check_random_trees, compute_logits_alone
from model_factories import ALL_ISAS

from forerun.models.base import SequenceInput


# avx512bf16 generates avx512's code for every format but bfloat16.
@pytest.mark.parametrize(
    ("isa", "weights"),
    [
        (isa, weights)
        for isa in ALL_ISAS
        for weights in ("auto", "float32", "int8", "int4")
        if weights == "auto" or isa != "avx512bf16"
    ],
)
def test_logits_are_batch_invariant_for_every_format_and_isa(tiny, isa, weights):
    model = model_factories.load_bare_model(tiny, weights, isa=ALL_ISAS[isa])
    check_random_trees(model, model, np.testing.assert_array_equal, seed=f"{isa}{weights}", steps=2)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("mistral", {"sliding_window": 3}),
        ("mistral", {"sliding_window": 40}),
        ("qwen3", {}),
        ("gpt2", {}),
    ],
)
def test_logits_are_invariant_across_families_and_thread_counts(family, overrides, seed, tmp_path):
    model_factories.save_model(
        model_factories.create_random_model(family, **overrides).half(), tmp_path
    )
    model = model_factories.load_bare_model(tmp_path, threads=seed + 2)
    reference = model_factories.load_bare_model(tmp_path, threads=1)
    check_random_trees(model, reference, np.testing.assert_array_equal, seed)


def test_torch_tree_logits_match_native_path_logits(tmp_path):
    model_factories.save_model(
        model_factories.create_random_model("mistral", sliding_window=5), tmp_path
    )
    model = model_factories.load_bare_model(tmp_path, backend="torch")
    reference = model_factories.load_bare_model(tmp_path, backend="native")
    check_random_trees(
        model, reference, lambda a, b: np.testing.assert_allclose(a, b, atol=2e-4), 0
    )


@pytest.mark.parametrize("prefix_length", [1, 63, 64, 65, 128])
def test_forked_kv_cache_is_independent_of_its_origin(tiny, prefix_length):
    model = model_factories.load_bare_model(tiny)
    origin_ids = list(range(140))
    origin = model.create_kv_cache()
    model.prefill(origin, origin_ids)
    fork = origin.fork(prefix_length)
    fork_ids = [*origin_ids[:prefix_length], *range(200, 230)]
    model.prefill(fork, fork_ids)
    for cache, token_ids in ((origin, origin_ids), (fork, fork_ids)):
        hidden_states = model.forward([SequenceInput(cache, token_ids[-1:])])
        logits = model.project_logits_to_host(hidden_states)[0].copy()
        np.testing.assert_array_equal(logits, compute_logits_alone(model, token_ids))


def test_feature_layers_store_the_input_hidden_states_of_each_layer(tmp_path):
    reference = model_factories.create_random_model(num_hidden_layers=4)
    token_ids = list(range(20))
    model = model_factories.load_bare_model(model_factories.save_model(reference, tmp_path))
    expected = reference(torch.tensor([token_ids]), output_hidden_states=True).hidden_states
    model.feature_layers = {0, 3, 1}
    cache = model.create_kv_cache()
    model.forward([SequenceInput(cache, token_ids)])
    for layer_index in (0, 3, 1):
        hidden_states = cache.hidden_states[layer_index][: len(token_ids)]
        np.testing.assert_allclose(hidden_states, expected[layer_index][0], atol=1e-3)


@pytest.mark.parametrize(
    ("tokens", "parents"),
    [([260], None), ([-1], None), ([], None), ([1] * 257, None), ([1, 2], [-1, 1]), ([1], [-2])],
)
def test_invalid_rows_are_rejected_before_native_code(tiny, tokens, parents):
    model = model_factories.load_bare_model(tiny)
    with pytest.raises(ValueError, match=r"vocabulary|rows|is empty|parent_slot"):
        model.forward([SequenceInput(model.create_kv_cache(), tokens, parents)])
