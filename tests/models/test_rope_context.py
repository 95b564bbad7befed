"""RoPE scaling extends the context length, and the output matches transformers."""

import copy
import json

import model_factories
import pytest
import torch
from transformers import AutoConfig

import forerun
from forerun.models.config import compute_context_length

TOKEN_IDS = torch.randint(260, (200,), generator=torch.Generator().manual_seed(0)).tolist()
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0}


def build_model(rope, max_positions, family="llama"):
    rope_parameters = {"rope_theta": 1e4, **rope}
    return model_factories.create_random_model(
        family, max_position_embeddings=max_positions, rope_parameters=rope_parameters
    )


def generate_reference(model, prompt, token_count):
    """Generate on a copy, since a dynamic rotary embedding keeps state between calls."""
    output = copy.deepcopy(model).generate(torch.tensor([prompt]), max_new_tokens=token_count)
    return output[0, len(prompt) :].tolist()


@pytest.mark.parametrize("backend", ["native", "transformers"])
@pytest.mark.parametrize(
    "rope", [YARN, {"rope_type": "yarn", "factor": 2.0}, {"rope_type": "linear", "factor": 2.0}]
)
def test_static_scaling_extends_the_context(rope, backend, tmp_path):
    model = build_model(rope, 64)
    llm = model_factories.load_llm(
        model_factories.save_model(model, tmp_path), "lookup", backend=backend
    )
    assert llm.context == 128
    prompt = TOKEN_IDS[:100]
    assert llm.generate(prompt).tokens == generate_reference(model, prompt, 28)


@pytest.mark.parametrize(
    ("family", "max_positions", "rope", "expected"),
    [
        ("qwen3", 40960, YARN | {"factor": 4.0, "original_max_position_embeddings": 32768}, 131072),
        ("qwen3", 128, YARN, 128),
        ("qwen3", 512, YARN, 512),
        ("olmo3", 64, {"full_attention": YARN, "sliding_attention": {}}, 128),
        (
            "gemma3_text",
            512,
            {"full_attention": {"rope_type": "linear", "factor": 8.0}, "sliding_attention": {}},
            512,
        ),
        (
            "llama",
            512,
            YARN
            | {
                "rope_type": "llama3",
                "factor": 32.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
            },
            512,
        ),
    ],
)
def test_context_length_is_scaled_only_once(family, max_positions, rope, expected):
    config = AutoConfig.for_model(
        family, max_position_embeddings=max_positions, rope_parameters=copy.deepcopy(rope)
    )
    assert compute_context_length(config) == expected


@pytest.mark.parametrize("family", ["llama", "gemma"])
def test_dynamic_scaling_matches_transformers(family, tmp_path):
    model = build_model(DYNAMIC | {"factor": 8.0}, 32, family)
    llm = model_factories.load_llm(model_factories.save_model(model, tmp_path), "lookup")
    assert llm.context == 256
    # Longest first, so that leaked frequencies would change the later results.
    prompts = [TOKEN_IDS[:length] for length in (150, 40, 25, 32)]
    expected = [generate_reference(model, prompt, 12) for prompt in prompts]
    assert [result.tokens for result in llm.generate_batch(prompts, max_tokens=12)] == expected
    assert [llm.generate(prompt, max_tokens=12).tokens for prompt in prompts] == expected
    expected_logits = model(torch.tensor([TOKEN_IDS[:40]])).logits[0]
    torch.testing.assert_close(llm.logits(TOKEN_IDS[:40]), expected_logits, atol=1e-3, rtol=0)


def test_dynamic_rope_draft_model_uses_unscaled_context(tiny, tmp_path):
    llm = model_factories.load_llm(
        tiny, model_factories.save_model(build_model(DYNAMIC, 32, "gemma"), tmp_path)
    )
    assert llm.engine.speculator.drafters[0].model.context_length == 32
    assert llm.generate(TOKEN_IDS[:40], max_tokens=8).stats.drafted


@pytest.mark.parametrize("backend", ["native", "torch", "transformers"])
def test_longrope_switches_factors_at_its_original_length(backend, tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    model = model_factories.create_random_model(
        "phi3", rope_parameters=rope, original_max_position_embeddings=32, pad_token_id=0
    )
    llm = model_factories.load_llm(
        model_factories.save_model(model, tmp_path), tmp_path, backend=backend
    )
    assert llm.context == 512
    # The prompts share a prefix, whose cached keys must not cross the switch in either direction.
    for length in (150, 20, 32, 33, 31):
        token_ids = TOKEN_IDS[:length]
        result = llm.generate(token_ids, max_tokens=20)
        for _ in range(20):
            token_ids.append(int(model(torch.tensor([token_ids])).logits[0, -1].argmax()))
        assert result.tokens == token_ids[length:]
        assert result.stats.drafted


def test_native_backend_limits_dynamic_rope_to_unscaled_context(tmp_path):
    llm = model_factories.load_llm(
        model_factories.save_model(build_model(DYNAMIC, 32), tmp_path), backend="native"
    )
    with pytest.raises(ValueError, match="context of 32"):
        llm.generate(TOKEN_IDS[:40])


def test_rope_scaling_overrides_rope_parameters_unless_theta_is_dropped(tmp_path):
    path = model_factories.save_model(build_model({}, 64, "qwen3"), tmp_path) / "config.json"
    settings = json.loads(path.read_text()) | {"rope_scaling": YARN}
    path.write_text(json.dumps(settings))
    assert model_factories.load_llm(tmp_path).context == 128
    settings["rope_parameters"]["rope_theta"] = 1e6
    path.write_text(json.dumps(settings))
    with pytest.raises(forerun.ModelError, match=r"rope_scaling .* drops its rope_theta"):
        model_factories.load_llm(tmp_path)
