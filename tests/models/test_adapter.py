"""Families that run through transformers."""

import json

import model_factories
import pytest
import torch
from transformers import AutoModelForCausalLM

import forerun
from forerun.models.adapter import TransformersAdapter
from forerun.models.base import SequenceInput

MAMBA_OVERRIDES = {"state_size": 4, "time_step_rank": 4}
# Family -> (config overrides, expected speculation_support).
FAMILIES = {
    "bloom": ({"n_layer": 2, "n_head": 6, "head_dim": None}, "chains"),
    "gpt_neox": ({}, "trees"),
    "gemma": ({}, "trees"),
    "starcoder2": ({"sliding_window": 6}, "chains"),
    "phi": ({}, "trees"),
    "olmoe": ({"num_experts": 4, "num_experts_per_tok": 2}, "trees"),
    "mamba": (MAMBA_OVERRIDES, "nothing"),
    "recurrent_gemma": ({"num_hidden_layers": 3, "lru_width": 96}, "nothing"),
}
PROMPTS = [[5, 6, 7, 5, 6], [9], list(range(140))]


def build_model(family, noise_scale=0.0):
    model = model_factories.create_random_model(
        family, tie_word_embeddings=False, **FAMILIES[family][0]
    )
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter) * noise_scale
    return model


def generate_reference(model, prompt, token_count=30):
    input_ids = torch.tensor([prompt])
    output = model.generate(
        input_ids,
        attention_mask=torch.ones_like(input_ids),
        max_new_tokens=token_count,
        use_cache=False,
    )
    return output[0, len(prompt) :].tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_adapter_output_matches_transformers(family, tmp_path, caplog):
    model = build_model(family)
    expected_support = FAMILIES[family][1]
    target_directory = model_factories.save_model(model, tmp_path / "target")
    llm = model_factories.load_llm(
        target_directory,
        ["lookup", model_factories.save_model(build_model(family, 0.01), tmp_path / "draft")],
    )
    assert llm.engine.model.speculation_support == expected_support
    results = llm.generate_batch(PROMPTS, max_tokens=30)
    assert [result.tokens for result in results] == [
        generate_reference(model, prompt) for prompt in PROMPTS
    ]
    accepted_count = sum(result.stats.accepted for result in results)
    drafted_count = sum(result.stats.drafted for result in results)
    if expected_support == "nothing":
        assert drafted_count == 0
    else:
        assert 0 < accepted_count < drafted_count

    next_prompt = [*PROMPTS[2], *results[2].tokens[:10], 3]
    assert llm.generate(next_prompt, max_tokens=8).tokens == generate_reference(
        model, next_prompt, 8
    )
    expected = model(torch.tensor([next_prompt])).logits[0]
    torch.testing.assert_close(llm.logits(next_prompt), expected, atol=1e-3, rtol=0)
    assert caplog.text.count(f"{target_directory} runs through transformers") == 1


@pytest.mark.parametrize("family", ["bloom", "phi"])
def test_adapter_model_drafts_for_native_target(family, tiny, tmp_path):
    llm = model_factories.load_llm(
        tiny, ["lookup", model_factories.save_model(build_model(family), tmp_path)]
    )
    result = llm.generate("abcabc", max_tokens=40)
    assert result.tokens == llm.generate("abcabc", max_tokens=40, speculate=False).tokens
    assert result.stats.drafted


def test_kv_sharing_layers_support_speculation(tmp_path):
    model = model_factories.create_random_model(
        "gemma4_text",
        num_hidden_layers=4,
        num_kv_shared_layers=2,
        layer_types=["sliding_attention", "full_attention"] * 2,
        sliding_window=6,
        global_head_dim=16,
        vocab_size_per_layer_input=260,
        hidden_size_per_layer_input=8,
        tie_word_embeddings=False,
    )
    directory = model_factories.save_model(model, tmp_path / "target")
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter) * 0.003
    draft_directory = model_factories.save_model(model, tmp_path / "draft")
    llm = model_factories.load_llm(directory, draft_directory, backend="transformers")
    result = llm.generate(PROMPTS[0], max_tokens=30)
    reference = AutoModelForCausalLM.from_pretrained(directory)
    assert result.tokens == generate_reference(reference, PROMPTS[0])
    assert 0 < result.stats.accepted < result.stats.drafted


@pytest.mark.parametrize(
    ("family", "overrides", "floats_per_layer"),
    [
        # 328 channels, each with a convolution window of 4 and a state of 4.
        ("mamba", MAMBA_OVERRIDES, 328 * (4 + 4)),
        ("rwkv", {}, 5 * 96),
        ("phi", {}, 3 * 2 * 2 * 16),  # 3 positions of keys and values, in 2 heads
    ],
)
def test_cache_size_includes_every_kind_of_state(family, overrides, floats_per_layer):
    adapter = TransformersAdapter(model_factories.create_random_model(family, **overrides))
    cache = adapter.create_kv_cache()
    adapter.compute_logits([SequenceInput(cache, [1, 2, 3], logit_count=1)])
    assert cache.nbytes == pytest.approx(2 * 4 * floats_per_layer, abs=64)


def test_attention_softcap_is_applied(tmp_path):
    model = model_factories.create_random_model("gemma2", attn_logit_softcapping=1.0)
    model.set_attn_implementation("eager")
    directory = model_factories.save_model(model, tmp_path)
    logits = model_factories.load_llm(directory, backend="transformers").logits(PROMPTS[2])
    expected = model(torch.tensor([PROMPTS[2]])).logits[0]
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


def test_unsupported_activation_falls_back_to_transformers(tmp_path):
    model = model_factories.create_random_model(hidden_act="mish")
    model_directory = model_factories.save_model(model, tmp_path)
    llm = model_factories.load_llm(model_directory, "lookup")
    assert llm.generate([1], max_tokens=30).tokens == generate_reference(model, [1])
    with pytest.raises(forerun.ModelError, match=r"weights='int8'.*'mish'"):
        forerun.load(model_directory, weights="int8")


def test_recurrent_draft_model_is_rejected(tiny, tmp_path):
    with pytest.raises(forerun.ModelError, match="supports rollback"):
        forerun.load(tiny, draft=model_factories.save_model(build_model("mamba"), tmp_path))


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"model_type": "t5"}, "not a causal model"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "not a causal model"),
        ({"num_hidden_layers": 3}, "lack the tensor"),
    ],
)
def test_invalid_config_is_rejected(changes, expected_message, tmp_path):
    path = model_factories.save_model(build_model("phi"), tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(forerun.ModelError, match=expected_message):
        forerun.load(tmp_path)
