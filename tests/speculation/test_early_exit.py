"""Early layers as a lossless drafter, and lossy early exit compared with a full recomputation."""

import random
from collections import Counter

import pytest
import torch
from model_factories import create_random_model, load_llm, save_exit_heads, save_model

import forerun
from forerun.errors import ModelError

LAYER_COUNT = 6
PROMPTS = [random.Random(length).choices(range(256), k=length) for length in (1, 7, 40, 140)]


@pytest.fixture(scope="module")
def reference_model():
    """The deep layers are scaled down, so that the early layers predict the output well."""
    model = create_random_model(num_hidden_layers=LAYER_COUNT)
    for layer in model.model.layers[2:]:
        layer.self_attn.o_proj.weight *= 0.1
        layer.mlp.down_proj.weight *= 0.1
    return model


@pytest.fixture(scope="module")
def exit_heads(reference_model):
    torch.manual_seed(1)
    weight = reference_model.lm_head.weight * reference_model.model.norm.weight
    return [(weight * scale, torch.randn(260) / 9) for scale in (0.3, 0.25, 0.25, 0.25, 0.25, 2)]


@pytest.fixture(scope="module")
def base_directory(reference_model, tmp_path_factory):
    return save_model(reference_model, tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def heads_directory(base_directory, exit_heads, tmp_path_factory):
    return save_exit_heads(tmp_path_factory.mktemp("heads"), base_directory, exit_heads, 0.6)


def record_layer_row_counts(llm):
    """Return a live counter of rows per layer index, plus the last layer's largest pass."""
    model = llm.engine.model
    row_counts = Counter()
    run_layers = model.run_layers

    def run_and_record(jobs, layers, *arguments):
        row_count = sum(len(metadata.tokens) for _, metadata in jobs)
        row_counts.update(dict.fromkeys(layers, row_count))
        if LAYER_COUNT - 1 in layers:
            row_counts["last_layer_max"] = max(row_counts["last_layer_max"], row_count)
        return run_layers(jobs, layers, *arguments)

    model.run_layers = run_and_record
    return row_counts


def generate_reference(model, exit_heads, prompt, threshold, token_count):
    """Return greedy tokens and their exit layers, running the full model for each token."""
    token_ids = list(prompt)
    exit_layers = []
    for _ in range(token_count):
        output = model(torch.tensor([token_ids]), output_hidden_states=True)
        exit_layer = LAYER_COUNT
        logits = output.logits[0, -1]
        for layer, (weight, bias) in enumerate(exit_heads, 1):
            head_logits = weight @ output.hidden_states[layer][0, -1] + bias
            if head_logits.softmax(0).max() >= threshold:
                exit_layer = layer
                logits = head_logits
                break
        token_ids.append(int(logits.argmax()))
        exit_layers.append(exit_layer)
    return token_ids[len(prompt) :], exit_layers


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("early_exit", [0.01, 0.25, 0.4, True])
def test_lossy_exit_matches_full_recomputation(
    reference_model, exit_heads, heads_directory, early_exit, backend
):
    llm = load_llm(heads_directory, "auto", backend=backend, early_exit=early_exit)
    threshold = 0.6 if early_exit is True else early_exit
    expected = [
        generate_reference(reference_model, exit_heads, prompt, threshold, 30) for prompt in PROMPTS
    ]
    distinct_layers = {layer for _, exit_layers in expected for layer in exit_layers}
    assert len(distinct_layers) >= (3 if threshold > 0.1 else 1)
    for _ in range(2):  # The second iteration uses the prefix cache.
        results = llm.generate_batch(PROMPTS, max_tokens=30)
        assert [(result.tokens, result.exit_layers) for result in results] == expected
    lossless_result = llm.generate(PROMPTS[2], max_tokens=30, early_exit=False)
    expected_tokens, _ = generate_reference(reference_model, [], PROMPTS[2], 1, 30)
    assert (lossless_result.tokens, lossless_result.exit_layers) == (expected_tokens, [])


def test_deep_layers_are_skipped_or_deferred(base_directory, heads_directory):
    llm = load_llm(base_directory, heads_directory)
    row_counts = record_layer_row_counts(llm)
    assert set(llm.generate([5], max_tokens=100, early_exit=0.001).exit_layers) == {1}
    assert +row_counts == {0: 100}
    llm.forget()
    row_counts.clear()
    exit_layers = llm.generate([5], max_tokens=100, early_exit=0.25).exit_layers
    # Each layer runs once per row, up to the last row that needs it.
    for layer in range(LAYER_COUNT):
        last_row = max(row for row, exit_layer in enumerate(exit_layers) if exit_layer > layer)
        assert row_counts[layer] == last_row + 1
    assert row_counts["last_layer_max"] > 3


def test_deferred_rows_may_exceed_pass_capacity(
    reference_model, exit_heads, base_directory, heads_directory
):
    llm = load_llm(base_directory, heads_directory)
    results = llm.generate_batch([[token] for token in range(5)], max_tokens=300, early_exit=0.001)
    token_ids = [0, *results[0].tokens]
    expected_tokens, _ = generate_reference(reference_model, exit_heads, token_ids[:-3], 0.001, 3)
    assert results[0].tokens[-3:] == expected_tokens
    lossless_result = llm.generate(token_ids, max_tokens=5)
    assert lossless_result.stats.cached_tokens == 256
    expected_tokens, _ = generate_reference(reference_model, [], token_ids, 1, 5)
    assert lossless_result.tokens == expected_tokens


@pytest.mark.parametrize("options", [{}, {"temperature": 0.8, "seed": 2}, {"tree": (12, 2, 3)}])
@pytest.mark.parametrize("weights", ["auto", "int8"])
def test_early_layer_drafting_preserves_output(base_directory, heads_directory, weights, options):
    reference_llm = load_llm(base_directory, weights=weights)
    expected = reference_llm.generate_batch(PROMPTS, max_tokens=80, **options)
    for draft in ("layers:2", heads_directory, ["lookup", "layers:3"]):
        llm = load_llm(base_directory, draft, weights=weights)
        results = llm.generate_batch(PROMPTS, max_tokens=80, **options)
        assert [result.tokens for result in results] == [result.tokens for result in expected]
        assert sum(result.stats.accepted for result in results) > 50


def test_verification_does_not_recompute_early_layers(base_directory):
    llm = load_llm(base_directory, "layers:2")
    row_counts = record_layer_row_counts(llm)
    stats = llm.generate([5], max_tokens=60, draft_k=4).stats
    assert stats.accepted > 10
    expected = [1 + stats.passes + stats.drafted] * LAYER_COUNT
    assert [row_counts[layer] for layer in range(LAYER_COUNT)] == expected


def test_lossy_exit_is_disabled_by_default(reference_model, heads_directory):
    result = forerun.load(heads_directory, device="cpu").generate(PROMPTS[1], max_tokens=40)
    expected_tokens, _ = generate_reference(reference_model, [], PROMPTS[1], 1, 40)
    assert (result.tokens, result.exit_layers) == (expected_tokens, [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"early_exit": 0.9}, "needs exit heads"),
        ({"early_exit": 1.5}, "early_exit must be less than or equal to 1"),
        ({"draft": "layers:2", "early_exit": True}, "no threshold of their own"),
        ({"draft": "layers:6"}, "from 1 to 5"),
        ({"draft": ["layers:1", "layers:2"]}, "one set of exit heads"),
        ({"draft": "layers:2", "backend": "transformers"}, "native decoder"),
    ],
)
def test_invalid_options_raise(base_directory, options, message):
    with pytest.raises(ValueError, match=message):
        load_llm(base_directory, **options)


def test_incompatible_exit_heads_raise(base_directory, exit_heads, tmp_path):
    weight, bias = exit_heads[0]
    with pytest.raises(ModelError, match=r"shape \[260, 50\]; the config needs \[260, 96\]"):
        load_llm(save_exit_heads(tmp_path, base_directory, [(weight[:, :50], bias)]))
    with pytest.raises(ModelError, match="within the model's 6 layers, not 12"):
        load_llm(save_exit_heads(tmp_path, base_directory, exit_heads * 2))
