"""EAGLE heads compared with the reference implementation's outputs and with a torch version."""

import json
import random
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers
from model_factories import create_random_weights, get_layer_shapes, load_llm, save_eagle_head
from safetensors.torch import load_file, save_file
from torch.nn.functional import rms_norm, silu

import forerun
from forerun.errors import ModelError
from forerun.models.head_config import check_target
from forerun.sampling.sampler import Sampler
from forerun.sampling.settings import Settings
from forerun.speculation.drafters.base import ProposalRequest
from forerun.speculation.tree import Tree

DATA = Path(__file__).parent.parent / "data/eagle-reference"
TARGET = DATA / "target"
EXPECTED = load_file(DATA / "expected.safetensors")
STATIC_TREE = [[0], [1], [2], [0, 0], [0, 1], [1, 0], [0, 0, 0]]


def prefill_sequence(head_directory, prompt, tree_shape, **options):
    """Prefill `prompt` and append its greedy next token, which becomes the root of the tree."""
    engine = load_llm(TARGET, head_directory, weights="float32", **options).engine
    token_ids = list(prompt)
    cache = engine.model.create_kv_cache()
    sequence_input = Tree.from_chain(token_ids[-1:]).to_sequence_input(cache, token_ids)
    logits = engine.model.compute_logits([sequence_input])[0]
    token_ids.append(int(logits[0].argmax()))
    cache.commit_accepted_tokens(token_ids)
    sampler = Sampler(Settings(tree=tree_shape), token_ids, 256, ())
    draft_state = engine.speculator.create_state(token_ids, cache, 200, sampler)
    return engine, token_ids, cache, draft_state


def compute_root_logits(engine, draft_state):
    draft_state.reset_tree()
    root_indices = np.zeros(1, np.int32)
    request = ProposalRequest(draft_state.drafter_states[0], draft_state.nodes, root_indices)
    return engine.speculator.drafters[0].compute_logits([request], full_vocabulary=True)[0][0]


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("version", ["eagle1", "eagle3"])
def test_two_rounds_match_reference_implementation(version, backend):
    prompt = EXPECTED[f"{version}.prompt"].tolist()
    accepted_rows = EXPECTED[f"{version}.accepted"].tolist()
    engine, token_ids, cache, draft_state = prefill_sequence(
        DATA / version, prompt, (24, 4, 4), backend=backend
    )
    norm_weight = load_file(TARGET / "model.safetensors")["model.norm.weight"]
    for round_name, first_slot in (("round1", 0), ("round2", 12)):
        expected = {
            name.split(".")[2]: tensor
            for name, tensor in EXPECTED.items()
            if name.startswith(f"{version}.{round_name}")
        }
        assert token_ids[-1] == expected["root"]
        hidden_states = [
            torch.as_tensor(cache.hidden_states[layer][first_slot : len(cache)])
            for layer in engine.speculator.drafters[0].head.feature_layers
        ]
        features = torch.cat(hidden_states, 1)
        if version == "eagle1":
            features = rms_norm(features, (64,), norm_weight, 1e-5)
        np.testing.assert_allclose(features, expected["features"], atol=1e-4)
        root_logits = compute_root_logits(engine, draft_state)
        np.testing.assert_allclose(root_logits, expected["root_logits"], atol=1e-4)

        (tree,) = engine.speculator.propose_drafts([draft_state], 1)
        assert tree.tokens == expected["tree_tokens"].tolist()
        assert tree.parents == expected["tree_parents"].tolist()
        assert (
            draft_state.nodes["depth"][tree.node_indices].tolist()
            == expected["tree_depths"].tolist()
        )
        scores = np.log(draft_state.nodes["score"][tree.node_indices])
        np.testing.assert_allclose(scores, expected["tree_scores"], atol=1e-4)
        if round_name == "round1":
            (logits,) = engine.model.compute_logits([tree.to_sequence_input(cache, token_ids)])
            np.testing.assert_allclose(logits, expected["target_logits"], atol=1e-4)
            token_ids += [tree.tokens[row] for row in accepted_rows]
            token_ids.append(int(logits[accepted_rows[-1]].argmax()))
            cache.commit_accepted_tokens(token_ids)


def test_static_tree_selects_listed_ranks():
    prompt = EXPECTED["eagle3.prompt"].tolist()
    engine, _, _, draft_state = prefill_sequence(DATA / "eagle3", prompt, STATIC_TREE[::-1])
    (tree,) = engine.speculator.propose_drafts([draft_state], 1)
    assert tree.parents == [-1, 0, 0, 0, 1, 1, 2, 4]
    # The reference dynamic tree lists each node's children in descending order of probability.
    tokens = EXPECTED["eagle3.round1.tree_tokens"].tolist()
    parents = EXPECTED["eagle3.round1.tree_parents"].tolist()
    assert tree.tokens[1:4] == tokens[1:4]
    children = [token for token, parent in zip(tokens, parents, strict=True) if parent == 1]
    assert tree.tokens[4:6] == children[:2]


@pytest.mark.parametrize("sampling_options", [{}, {"temperature": 0.9, "top_k": 20, "seed": 3}])
@pytest.mark.parametrize("weights", ["auto", "int8"])
@pytest.mark.parametrize("version", ["eagle1", "eagle3"])
def test_output_matches_plain_decoding(version, weights, sampling_options):
    rng = random.Random(0)
    prompts = [rng.choices(range(3, 256), k=length) for length in (1, 9, 150, 20, 30)]
    options = sampling_options | {"max_tokens": 60, "min_tokens": 60}
    reference_results = load_llm(TARGET, weights=weights).generate_batch(prompts, **options)
    expected = [result.tokens for result in reference_results]
    for draft in (DATA / version, [DATA / version, "lookup", "layers:2"]):
        llm = load_llm(TARGET, draft, weights=weights)
        for tree_options in ({}, {"tree": (60, 3, 10)}, {"tree": STATIC_TREE}, {"draft_k": 3}):
            results = llm.generate_batch(prompts, **options, **tree_options)
            assert [result.tokens for result in results] == expected
            assert all(result.stats.drafted for result in results)
        assert results[0].stats.drafted <= 3 * results[0].stats.passes


def test_prefix_cache_hit_preserves_output_and_acceptance():
    llm = load_llm(TARGET, DATA / "eagle3", tree=(60, 3, 10))
    base_prompt = list(range(3, 103))
    prompts = (base_prompt, base_prompt, [*base_prompt[:-1], 7])
    options = {"max_tokens": 80, "min_tokens": 80}
    warm_results = [llm.generate(prompt, **options) for prompt in prompts]
    assert [result.stats.cached_tokens for result in warm_results] == [0, 99, 99]
    for prompt, warm_result in zip(prompts, warm_results, strict=True):
        llm.forget()
        cold_result = llm.generate(prompt, **options)
        assert cold_result.tokens == warm_result.tokens
        assert cold_result.stats.accepted == warm_result.stats.accepted
        assert cold_result.stats.accepted


def compute_reference_logits(tensors, features, tokens, flags, window=None):
    """Return EAGLE-3's logits at the last two `tokens`, of which the last is a draft token."""

    def apply_norm(x, name):
        return rms_norm(x, x.shape[-1:], tensors[f"{name}.weight"], 1e-6)

    def run_layer(prefix, x, inputs):
        def apply_linear(x, name):
            return x @ tensors[f"{prefix}.{name}_proj.weight"].T

        q, k, v = (
            apply_linear(inputs, f"self_attn.{name}").unflatten(1, (-1, 16)) for name in "qkv"
        )
        if f"{prefix}.self_attn.q_norm.weight" in tensors:
            q = apply_norm(q, f"{prefix}.self_attn.q_norm")
            k = apply_norm(k, f"{prefix}.self_attn.k_norm")
        positions = torch.arange(len(x))
        angles = (positions[:, None] / 10000 ** (torch.arange(8) / 8)).repeat(1, 2)[:, None]
        q, k = (
            y * angles.cos() + torch.cat([-y[..., 8:], y[..., :8]], 2) * angles.sin()
            for y in (q, k)
        )
        distances = positions[:, None] - positions
        is_masked = (distances < 0) | (distances >= (window or 999))
        scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, 1)) / 4
        weights = scores.masked_fill(is_masked, -torch.inf).softmax(2)
        attention_output = torch.einsum("hqk,khd->qhd", weights, v.repeat_interleave(2, 1))
        x = x + apply_linear(attention_output.flatten(1), "self_attn.o")
        y = apply_norm(x, f"{prefix}.post_attention_layernorm")
        activations = silu(apply_linear(y, "mlp.gate")) * apply_linear(y, "mlp.up")
        return x + apply_linear(activations, "mlp.down")

    def run_head(hidden_states):
        normalized_states = apply_norm(hidden_states, "layers.0.hidden_norm")
        embeddings = tensors["embed_tokens.weight"][tokens[: len(hidden_states)]]
        embeddings = apply_norm(embeddings, "layers.0.input_layernorm")
        residual = normalized_states if "norm_before_residual" in flags else hidden_states
        x = run_layer("layers.0", residual, torch.cat([embeddings, normalized_states], 1))
        if "layers.1.input_layernorm.weight" in tensors:
            x = run_layer("layers.1", x, apply_norm(x, "layers.1.input_layernorm"))
        normalized_output = apply_norm(x, "norm")
        output_states = normalized_output if "norm_output" in flags else x
        return output_states, normalized_output @ tensors["lm_head.weight"].T

    if "fc_norm" in flags:
        features = [apply_norm(x, f"fc_norm.{index}") for index, x in enumerate(features)]
    concatenated_features = torch.cat(features, 1)
    if "norm_before_fc" in flags:
        concatenated_features = apply_norm(concatenated_features, "input_norm")
    fused_features = concatenated_features @ tensors["fc.weight"].T
    output_states, _ = run_head(fused_features)
    _, logits = run_head(torch.cat([fused_features, output_states[-1:]]))
    return logits[-2:]


def create_speculators_config(flags=(), **layer_config):
    layer_config |= {"hidden_size": 64, "intermediate_size": 80, "vocab_size": 256}
    layer_config |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = {"speculators_config": {"verifier": {"name_or_path": "maker/model"}}}
    return config | {"transformer_layer_config": layer_config} | dict.fromkeys(flags, True)


class Layout(NamedTuple):
    config: dict
    extra_shapes: dict | None = None
    expected_flags: tuple[str, ...] = ()
    feature_layers: tuple[int, ...] = (2, 4, 5)
    window: int | None = None


QK_NORM_SHAPES = {f"layers.0.self_attn.{name}_norm": (16,) for name in "qk"}
SECOND_LAYER_SHAPES = {
    f"layers.1.{name}": shape for name, shape in get_layer_shapes(64, 64).items()
}
FC_NORM_SHAPES = {f"fc_norm.{index}": (64,) for index in range(3)}
NORM_FLAGS = ("norm_before_residual", "norm_before_fc", "norm_output")
FEATURE_LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"
LAYOUTS = {
    "authors": Layout({"num_hidden_layers": 40}),
    "SpecForge": Layout(
        {"eagle_config": {FEATURE_LAYERS_KEY: [0, 2, 6]}}, feature_layers=(1, 3, 7)
    ),
    "SpecForge, pre-norm": Layout({"norm_output": False}),
    "SpecForge, EAGLE 3.1": Layout({"norm_output": True}, expected_flags=("norm_output",)),
    "nested flag": Layout({"eagle_config": {"norm_output": True}}, expected_flags=("norm_output",)),
    "SpecForge, fc_norm": Layout({"fc_norm": True}, FC_NORM_SHAPES, ("fc_norm",)),
    "AngelSlim": Layout({"tie_word_embeddings": True, "head_dim": 16}),
    "speculators": Layout(
        create_speculators_config() | {FEATURE_LAYERS_KEY: [0, 3, 6]}, feature_layers=(0, 3, 6)
    ),
    "speculators, flags": Layout(
        create_speculators_config(NORM_FLAGS), {"input_norm": (192,)}, NORM_FLAGS
    ),
    "speculators, Qwen3": Layout(create_speculators_config(model_type="qwen3"), QK_NORM_SHAPES),
    "speculators, deep": Layout(
        create_speculators_config(sliding_window=5), SECOND_LAYER_SHAPES, window=5
    ),
}


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("layout_name", LAYOUTS)
def test_checkpoint_layout_matches_reference_logits(layout_name, backend, tmp_path):
    layout = LAYOUTS[layout_name]
    target = transformers.AutoModelForCausalLM.from_pretrained(TARGET).requires_grad_(False)
    extra_shapes = (layout.extra_shapes or {}) | {"embed_tokens": (256, 64)}
    extra_tensors = create_random_weights(extra_shapes, seed=1)
    head_directory = save_eagle_head(tmp_path, target.config, layout.config, extra_tensors)
    weights_path = head_directory / "model.safetensors"
    tensors = {
        name.replace("midlayer", "layers.0"): tensor.clone()
        for name, tensor in load_file(weights_path).items()
    }
    if "speculators" in layout_name:
        save_file(tensors, weights_path)
    engine, token_ids, _, draft_state = prefill_sequence(
        tmp_path, range(3, 23), [[0], [0, 0]], backend=backend
    )
    (tree,) = engine.speculator.propose_drafts([draft_state], 1)
    hidden_states = target(torch.tensor([token_ids[:-1]]), output_hidden_states=True).hidden_states
    features = [hidden_states[layer][0] for layer in layout.feature_layers]
    logits = compute_reference_logits(
        tensors, features, [*token_ids[1:], tree.tokens[1]], layout.expected_flags, layout.window
    )
    expected_probabilities, expected_tokens = logits.softmax(1).max(1)
    assert tree.tokens[1:] == expected_tokens.tolist()
    probabilities = draft_state.nodes["probability"][tree.node_indices[1:]]
    np.testing.assert_allclose(probabilities, expected_probabilities, rtol=1e-3)


def test_eagle_taps_overrides_feature_layers():
    llm = forerun.load(TARGET, draft=DATA / "eagle3", eagle_taps=[1, 2, 3], device="cpu")
    assert llm.engine.speculator.drafters[0].head.feature_layers == (1, 2, 3)


class FileCreatingPayload:
    """Creates the file at `path` when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_pickle_checkpoint_is_loaded_as_weights_only(tmp_path):
    shutil.copy(DATA / "eagle1/config.json", tmp_path)
    tensors = load_file(DATA / "eagle1/model.safetensors")
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    engine, _, _, draft_state = prefill_sequence(tmp_path, EXPECTED["eagle1.prompt"].tolist(), None)
    np.testing.assert_allclose(
        compute_root_logits(engine, draft_state), EXPECTED["eagle1.round1.root_logits"], atol=1e-4
    )
    marker_path = tmp_path / "marker"
    torch.save(tensors | {"more": FileCreatingPayload(marker_path)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelError, match="plain tensors"):
        load_llm(TARGET, tmp_path)
    assert not marker_path.exists()


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"hidden_size": 128}, {}, "hidden size of 128, and this model's is 64"),
        ({"vocab_size": 300}, {}, "vocabulary of 300, and this model's is 256"),
        ({"num_target_layers": 32}, {}, "layer count of 32, and this model's is 8"),
        (
            {FEATURE_LAYERS_KEY: [2, 16, 29]},
            {},
            r"reads layers \[2, 16, 29\], and this model has 8",
        ),
        ({"hidden_size": None}, {}, "lacks hidden_size"),
        ({"eagle_config": 3}, {}, "wrong type"),
        ({}, {"d2t": torch.full((128,), 200)}, "d2t doesn't fit"),
        ({}, {"input_norm.weight": torch.ones(192)}, "no use for the tensor input_norm"),
        ({}, {"fc.weight": torch.ones(64, 128)}, "fc.weight has shape"),
        ({}, {"lm_head.bias": torch.ones(128)}, "no use for the tensor lm_head.bias"),
        ({}, {"layers.0.hidden_norm.weight": torch.ones(64)}, "both midlayer and layers.0"),
        ({"hidden_act": "mish"}, {}, "config.json: the activation 'mish'"),
        ({"partial_rotary_factor": 0.5}, {}, "part of a head"),
        ({"is_causal": False}, {}, "is_causal"),
        ({"layer_types": ["linear_attention"]}, {}, "layer_types has 'linear_attention'"),
        ({"parallel_drafting": True}, {}, "parallel_drafting"),
        ({"speculators_model_type": "medusa"}, {}, "speculators_model_type"),
        ({"eagle_config": {"use_last_layernorm": False}}, {}, "use_last_layernorm"),
        ({"quantization_config": {"quant_method": "fp8"}}, {}, "quantization_config"),
    ],
)
def test_incompatible_head_raises(config, tensors, message, tmp_path):
    merged_config = json.loads((DATA / "eagle3/config.json").read_text()) | config
    (tmp_path / "config.json").write_text(json.dumps(merged_config))
    save_file(
        load_file(DATA / "eagle3/model.safetensors") | tensors, tmp_path / "model.safetensors"
    )
    with pytest.raises(ModelError, match=message):
        load_llm(TARGET, tmp_path)


def copy_head(version, directory, config=(), tensors=()):
    merged_config = json.loads((DATA / version / "config.json").read_text()) | dict(config)
    (directory / "config.json").write_text(json.dumps(merged_config))
    weights = load_file(DATA / version / "model.safetensors") | dict(tensors)
    save_file(weights, directory / "model.safetensors")
    return directory


def load_root_logits(head_directory):
    engine, _, _, draft_state = prefill_sequence(
        head_directory, range(3, 23), None, backend="torch"
    )
    return np.array(compute_root_logits(engine, draft_state))


@pytest.mark.parametrize("version", ["eagle1", "eagle3"])
def test_each_tensor_affects_logits_or_is_named_in_error(version, tmp_path):
    stored_tensors = load_file(DATA / version / "model.safetensors")
    baseline_logits = load_root_logits(DATA / version)
    shapes = {
        name: tensor.shape for name, tensor in stored_tensors.items() if tensor.is_floating_point()
    }
    extra_shapes = {"lm_head.weight": (256, 64), "embed_tokens.weight": (256, 64)}
    extra_shapes |= {"norm.weight": (64,), "fc.bias": (64,), "lm_head.weight_scale": (1,)}
    if version == "eagle1":
        extra_shapes["layers.0.input_layernorm.weight"] = (64,)
    torch.manual_seed(0)
    for name, shape in (extra_shapes | shapes).items():
        try:
            head_directory = copy_head(version, tmp_path, (), {name: torch.randn(shape)})
            logits = load_root_logits(head_directory)
        except ModelError as error:
            assert name not in stored_tensors
            assert name in str(error)
        else:
            assert np.abs(logits - baseline_logits).max() > 1e-3, name


@pytest.mark.parametrize("flag", [*NORM_FLAGS, "fc_norm"])
def test_eagle3_flags_raise_for_eagle1(flag, tmp_path):
    with pytest.raises(ModelError, match=flag):
        load_llm(TARGET, copy_head("eagle1", tmp_path, {flag: True}))


def test_head_for_different_target_raises():
    check_target("head", "meta-llama/Meta-Llama-3.1-8B", "mirror/llama-3.1-8b")
    check_target("head", "meta-llama/Llama-3.1-8B", str(TARGET))
    with pytest.raises(ModelError, match=r"made for Qwen/Qwen3-8B, not for Qwen/Qwen3-8B-Base"):
        check_target("head", "Qwen/Qwen3-8B", "Qwen/Qwen3-8B-Base")


@pytest.mark.parametrize(
    ("tree", "message"),
    [([[0, 1]], r"but not \[0\]"), ([[16]], "rank"), ((500, 3, 3), "total"), ("big", "paths")],
)
def test_invalid_tree_shape_raises(tree, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Settings(tree=tree)
