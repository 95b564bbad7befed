"""`lora=`, against PEFT running the same adapter."""

import json

import model_factories
import numpy as np
import peft
import pytest
import torch
from gguf_cases import create_case_model
from gguf_files import convert_model, write_file

import forerun
from forerun.errors import ModelError
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.local_models import compute_model_digest

TOKEN_IDS = list(range(5, 25))


def save_adapter(directory, case="llama_biased", **settings):
    """Save the base model and an adapter with random tensors, and return PEFT's logits."""
    model = create_case_model(case)
    model.save_pretrained(directory / "base")
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings
    adapted = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter += torch.randn_like(parameter) * 0.1
        adapted.save_pretrained(directory / "adapter", save_embedding_layers=False)
        return adapted(torch.tensor([TOKEN_IDS])).logits[0]


def compute_logits(model, adapter):
    return forerun.load(model, lora=adapter, draft=None, threads=1).logits(TOKEN_IDS)


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "rank_pattern": {"0.mlp.up_proj": 2}, "alpha_pattern": {"v_proj": 1}},
        {"use_dora": True, "bias": "all"},
        {"target_modules": ["embed_tokens", "q_proj"], "modules_to_save": ["lm_head", "norm"]},
        {"case": "gpt2", "fan_in_fan_out": True},
    ],
)
def test_logits_match_peft(settings, tmp_path):
    expected = save_adapter(tmp_path, **settings)
    logits = compute_logits(tmp_path / "base", tmp_path / "adapter")
    np.testing.assert_allclose(logits, expected, atol=2e-4)
    assert abs(np.asarray(compute_logits(tmp_path / "base", None)) - expected.numpy()).max() > 0.1


def test_adapter_applies_to_float_gguf_but_not_to_quantized(tmp_path):
    expected = save_adapter(tmp_path)
    converted = convert_model(create_case_model("llama_biased"))
    logits = compute_logits(write_file(tmp_path / "f32.gguf", *converted), tmp_path / "adapter")
    np.testing.assert_allclose(logits, expected, atol=2e-4)
    with pytest.raises(ModelError, match="which is quantized"):
        compute_logits(write_file(tmp_path / "q8.gguf", *converted, "Q8_0"), tmp_path / "adapter")


def test_unimplemented_or_mismatched_adapters_are_refused(tmp_path):
    save_adapter(tmp_path)
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    assert compute_model_digest(Checkpoint(base)) != compute_model_digest(
        Checkpoint(base, None, adapter)
    )
    shallow_model = create_case_model("llama_biased", num_hidden_layers=1)
    with pytest.raises(ModelError, match=r"no use for the tensor layers\.1\..*lora_A"):
        compute_logits(model_factories.save_model(shallow_model, tmp_path / "shallow"), adapter)
    config = json.loads((adapter / "adapter_config.json").read_text())
    for key, value, message in [
        ("peft_type", "IA3", "peft_type='IA3'"),
        ("init_lora_weights", "pissa", "init_lora_weights='pissa'"),
        ("layer_replication", [[0, 1], [0, 2]], "layer_replication"),
        ("a_future_key", True, "a_future_key"),
        ("r", 8, "has shape"),
        ("r", 0, "is invalid"),
    ]:
        (adapter / "adapter_config.json").write_text(json.dumps(config | {key: value}))
        with pytest.raises(ModelError, match=message):
            compute_logits(base, adapter)


def test_adapter_of_a_tied_embedding_is_refused(tmp_path):
    with pytest.warns(UserWarning, match="tie_word_embeddings"):
        save_adapter(tmp_path, "qwen3", target_modules=["embed_tokens"])
    with pytest.raises(ModelError, match="tied to the LM head"):
        compute_logits(tmp_path / "base", tmp_path / "adapter")
