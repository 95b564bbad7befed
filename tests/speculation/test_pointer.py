"""The pointer head: draft probabilities against its equations in torch, and unchanged output."""

import itertools
from unittest.mock import Mock

import model_factories
import numpy as np
import pytest
import torch
from head_factories import generate_with_prefix_hit, record_draft_logits
from pointer_factories import KEY_SIZE, STATE_SIZE, save_pointer_head
from safetensors.torch import save_file
from torch.nn import functional

from forerun.errors import ModelError
from forerun.models import pointer_loading
from forerun.speculation.drafters import pointer
from forerun.training.pointer import classify_matches
from forerun.weights import packed_cache


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    model = model_factories.create_random_model(num_hidden_layers=3)
    tokenizer = model_factories.create_byte_tokenizer()
    return model, model_factories.save_model(model, tmp_path_factory.mktemp("target"), tokenizer)


def compute_pattern(earlier_tokens, tokens):
    pairs = list(zip(earlier_tokens[::-1], tokens[::-1], strict=False))
    length = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
    bits = sum(2**offset for offset, (first, second) in enumerate(pairs[:4]) if first == second)
    return bits + sum(length >= long_length for long_length in (5, 6, 8, 12, 16))


@torch.no_grad()
def compute_reference_probabilities(model, tensors, token_ids, path):
    def apply_linear(name, x):
        return functional.linear(x, tensors[f"{name}.weight"], tensors.get(f"{name}.bias"))

    def normalize(x):
        return functional.rms_norm(x, x.shape, eps=1e-6)

    layer_outputs = []
    hooks = [
        model.model.layers[index].register_forward_hook(lambda *call: layer_outputs.append(call[2]))
        for index in (0, 2)
    ]
    model(torch.tensor([token_ids[:-1]]))
    for hook in hooks:
        hook.remove()
    features = (torch.cat(layer_outputs, 2)[0] - tensors["feature_mean"]) * tensors["feature_scale"]
    context = apply_linear("context", features.clamp(-6, 6))
    keys = (context + tensors["token_table"][token_ids[1:]])[:, STATE_SIZE:]
    state = context[-1, :STATE_SIZE]
    for token in [token_ids[-1], *path]:
        x = state + tensors["token_table"][token, :STATE_SIZE]
        gate, up = apply_linear("layers.0.gate_up", normalize(x)).chunk(2)
        x = normalize(x + apply_linear("layers.0.down", functional.silu(gate) * up))
        query, biases, state = apply_linear("projection", x).split([KEY_SIZE, 21, STATE_SIZE])
        state = state + context[-1, :STATE_SIZE] / 2
    patterns = [
        compute_pattern(token_ids[:end], token_ids + path) for end in range(1, len(token_ids))
    ]
    logits = apply_linear("lm_head", apply_linear("output", x))
    weights = torch.cat([keys @ query + biases[patterns], logits]).softmax(0)
    tokens = torch.cat([torch.tensor(token_ids[1:]), tensors["ids"]])
    return torch.zeros(model.config.vocab_size).index_add(0, tokens, weights[:-1])


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_draft_probabilities_match_the_equations(target, tmp_path, monkeypatch, backend):
    """Over several steps with rejections, a prefix hit and a batch. The head is unquantized."""
    model, directory = target
    monkeypatch.setattr(pointer_loading, "_WEIGHT_FORMAT", "float32")
    tensors = save_pointer_head(tmp_path / "head", model.config)
    records = record_draft_logits(monkeypatch, pointer.PointerDrafter)
    llm = model_factories.load_llm(directory, tmp_path / "head", backend=backend)
    assert generate_with_prefix_hit(llm, tree=(6, 3, 2)) == generate_with_prefix_hit(
        llm, speculate=False
    )
    assert {len(path) for _, path, _ in records} == {0, 1, 2, 3}
    for token_ids, path, logits in records[::7]:
        expected = compute_reference_probabilities(model, tensors, token_ids, path)
        assert np.abs(np.exp(logits) - expected.numpy()).sum() < 0.005


def test_packed_head_is_reused_until_its_file_changes(target, tmp_path, monkeypatch):
    monkeypatch.setattr(packed_cache, "_get_directory", lambda: tmp_path / "packed")
    monkeypatch.setattr(pointer_loading, "_MIN_PACKED_TABLE_SIZE", 0)
    read_weights = Mock(wraps=pointer_loading._read_weights)
    monkeypatch.setattr(pointer_loading, "_read_weights", read_weights)
    records = record_draft_logits(monkeypatch, pointer.PointerDrafter)

    def compute_draft_logits():
        llm = model_factories.load_llm(target[1], tmp_path / "head")
        llm.generate([7, 8, 9], max_tokens=4, tree=(2, 1, 1), temperature=0)
        return records[-1][2]

    tensors = save_pointer_head(tmp_path / "head", target[0].config)
    expected = compute_draft_logits()
    np.testing.assert_array_equal(compute_draft_logits(), expected)
    assert read_weights.call_count == 1
    tensors["lm_head.bias"] *= 2
    save_file(tensors, tmp_path / "head" / "model.safetensors")
    assert not np.allclose(compute_draft_logits(), expected)


def test_match_patterns_agree_between_training_and_drafting():
    generator = np.random.default_rng(0)
    tokens = np.tile(generator.integers(3, size=19, dtype=np.int32), 3)
    tokens[45] = 3
    patterns = classify_matches(torch.from_numpy(tokens))
    seen_patterns = set()
    for earlier, later in itertools.combinations(range(len(tokens)), 2):
        expected = compute_pattern(tokens[: earlier + 1].tolist(), tokens[: later + 1].tolist())
        context = np.append(tokens[later::-1], [-1] * 16)[:16].astype(np.int32)
        assert patterns[later, earlier] == expected
        assert pointer.classify_match(tokens, earlier, context) == expected
        seen_patterns.add(expected)
    assert seen_patterns == set(range(21))


@pytest.mark.parametrize("scale", [1, 1e30])
def test_planned_trees_leave_the_output_unchanged(target, tmp_path, scale):
    """At the larger `scale`, the head's activations overflow."""
    tensors = save_pointer_head(tmp_path / "head", target[0].config)
    for name in ("token_table", "context.weight", "projection.weight"):
        tensors[name] *= scale
    save_file(tensors, tmp_path / "head" / "model.safetensors")
    llm = model_factories.load_llm(target[1], ["lookup", tmp_path / "head"])
    prompts = [[5], [7, 8, 9] * 100]  # The second is longer than one pass of the head.
    results = llm.generate_batch(prompts, max_tokens=24)
    expected = llm.generate_batch(prompts, max_tokens=24, speculate=False)
    assert [result.tokens for result in results] == [result.tokens for result in expected]


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"format_version": 2}, "format_version=2"),
        ({"state_size": "64"}, "state_size must be a positive integer"),
        ({"feature_layers": [4]}, "feature_layers must be a list of integers from 0 to 3"),
        ({"hidden_size": 8}, "hidden size of 8"),
        ({"draft_vocab_size": 5}, "ids must have draft_vocab_size entries"),
        ({"num_hidden_layers": 2}, "layers.1.gate_up.weight"),
        ({"key_size": 8}, "token_table"),
    ],
)
def test_unusable_head_is_refused(target, tmp_path, overrides, cause):
    save_pointer_head(tmp_path / "head", target[0].config, **overrides)
    with pytest.raises(ModelError, match=cause):
        model_factories.load_llm(target[1], tmp_path / "head")


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("token_table", torch.nan, "token_table has values that are not finite"),
        ("lm_head.bias", -torch.inf, "lm_head.bias has values that are not finite"),
        ("ids", 10**6, "ids"),
        ("ids", -1, "ids"),
    ],
)
def test_invalid_tensor_is_refused(target, tmp_path, name, value, cause):
    tensors = save_pointer_head(tmp_path / "head", target[0].config)
    tensors[name][3] = value
    save_file(tensors, tmp_path / "head" / "model.safetensors")
    with pytest.raises(ModelError, match=cause):
        model_factories.load_llm(target[1], tmp_path / "head")
