"""Each tensor, config key and side file that changes the output is used, or rejected by name."""

import json
import re
import shutil

import model_factories
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.activations import ACT2CLS

import forerun

TOKEN_IDS = torch.randint(260, (24,), generator=torch.Generator().manual_seed(0))
SMALL_SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
SMALL_SIZES |= {"num_key_value_heads": 1, "head_dim": 16}
# How the checkpoint under test is loaded: as the target on either backend, or as a draft model.
ROLES = ["native", "transformers", "draft"]


def save_model(directory, family="llama"):
    return model_factories.save_model(
        model_factories.create_random_model(family, **({} if family == "gpt2" else SMALL_SIZES)),
        directory,
    )


@pytest.fixture(scope="module")
def pristine_directory(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("pristine"))


@pytest.fixture
def model_directory(pristine_directory, tmp_path):
    return shutil.copytree(pristine_directory, tmp_path / "model")


@pytest.fixture(params=ROLES)
def load_in_role(request, pristine_directory):
    if request.param == "draft":
        return lambda directory: model_factories.load_llm(pristine_directory, directory)
    return lambda directory: model_factories.load_llm(directory, backend=request.param)


def update_config(directory, changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def update_tensors(directory, changes):
    path = directory / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | changes, path, {"format": "pt"})


def compute_reference_logits(directory):
    """Return None unless transformers runs the checkpoint with no missing or unused tensor."""
    try:
        model, loading_info = AutoModelForCausalLM.from_pretrained(
            directory, output_loading_info=True
        )
        logits = model(TOKEN_IDS[None]).logits[0].detach()
    except Exception:  # each model raises its own types
        return None
    return None if any(loading_info.values()) else logits


def assert_reference_logits(llm, directory):
    expected = compute_reference_logits(directory)
    torch.testing.assert_close(llm.logits(TOKEN_IDS), expected, atol=1e-3, rtol=0)


def test_each_activation_is_exact_or_rejected(model_directory):
    for name in ACT2CLS:
        update_config(model_directory, {"hidden_act": name})
        try:
            llm = model_factories.load_llm(model_directory, backend="native")
        except forerun.ModelError as error:
            assert repr(name) in str(error)
        else:
            assert_reference_logits(llm, model_directory)


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_mistral_layer_types_are_used(backend, tmp_path):
    changes = {"sliding_window": 5, "layer_types": ["full_attention", "sliding_attention"]}
    update_config(save_model(tmp_path, "mistral"), changes)
    assert_reference_logits(model_factories.load_llm(tmp_path, backend=backend), tmp_path)


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_transformers_weights_key_selects_weights_file(backend, model_directory):
    tensors = load_file(model_directory / "model.safetensors")
    negated_tensors = {name: -tensor for name, tensor in tensors.items()}
    save_file(negated_tensors, model_directory / "tuned.safetensors", {"format": "pt"})
    update_config(model_directory, {"transformers_weights": "tuned.safetensors"})
    assert_reference_logits(
        model_factories.load_llm(model_directory, backend=backend), model_directory
    )


@pytest.mark.parametrize(
    "changes",
    [
        {"quantization_config": {"quant_method": "bitsandbytes"}},
        {"compression_config": {"format": "float-quantized"}},
        {"quantization": {"group_size": 64, "bits": 4}},
        {"is_causal": False},
        {"transformers_weights": "adapter_model.bin"},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_unimplemented_keys_are_rejected(changes, load_in_role, model_directory):
    update_config(model_directory, changes)
    with pytest.raises(forerun.ModelError, match=next(iter(changes))):
        load_in_role(model_directory)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("gemma", {"use_bidirectional_attention": True}), ("bert", {"is_decoder": False})],
)
def test_bidirectional_models_are_rejected(family, changes, tmp_path):
    update_config(save_model(tmp_path, family), changes)
    with pytest.raises(forerun.ModelError, match=next(iter(changes))):
        model_factories.load_llm(tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.mlp.up_proj.weight_scale",
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.0.self_attn.q_proj.lora_A.weight",
        "model.layers.1.self_attn.q_norm.weight",
        "model.layers.2.input_layernorm.weight",
        "lm_head.bias",
        "score.weight",
    ],
)
def test_unused_tensor_is_rejected(name, load_in_role, model_directory):
    update_tensors(model_directory, {name: torch.ones(32)})
    with pytest.raises(forerun.ModelError, match=f"no use for the tensor {re.escape(name)}"):
        load_in_role(model_directory)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8, torch.int32])
def test_quantized_values_are_rejected(dtype, load_in_role, model_directory):
    name = "model.layers.0.mlp.up_proj.weight"
    update_tensors(model_directory, {name: torch.ones(32, 32).to(dtype)})
    with pytest.raises(forerun.ModelError, match=f"{name} holds"):
        load_in_role(model_directory)


def test_shape_mismatch_is_rejected(load_in_role, model_directory):
    update_tensors(model_directory, {"model.norm.weight": torch.ones(31)})
    with pytest.raises(forerun.ModelError, match=r"model.norm.weight has shape \[31\]"):
        load_in_role(model_directory)


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_tensors_that_cannot_change_the_logits_are_accepted(backend, model_directory):
    expected = compute_reference_logits(model_directory)
    names = ["model.layers.0.self_attn.rotary_emb.inv_freq", "v_head.summary.weight"]
    names += ["mtp.fc.weight", "model.layers.2.eh_proj.weight", "vision_tower.norm.weight"]
    update_tensors(model_directory, {name: torch.ones(8) for name in names})
    update_config(model_directory, {"num_nextn_predict_layers": 1})
    logits = model_factories.load_llm(model_directory, backend=backend).logits(TOKEN_IDS)
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


def test_duplicate_tensor_across_shards_is_rejected(model_directory):
    shards = ["model-1.safetensors", "model-2.safetensors"]
    (model_directory / "model.safetensors").rename(model_directory / shards[0])
    save_file({"model.norm.weight": torch.ones(32)}, model_directory / shards[1])
    index = {"weight_map": {"lm_head.weight": shards[0], "model.norm.weight": shards[1]}}
    (model_directory / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(forerun.ModelError, match=r"model\.norm\.weight is in both"):
        model_factories.load_llm(model_directory)


@pytest.mark.parametrize(
    "filename",
    ["adapter_config.json", "hf_quant_config.json", "quantize_config.json", "quant_config.json"],
)
def test_side_files_are_rejected(filename, load_in_role, model_directory):
    (model_directory / filename).write_text("{}")
    with pytest.raises(forerun.ModelError, match=f"has {filename}"):
        load_in_role(model_directory)


def test_exit_heads_reject_unused_tensors_and_side_files(pristine_directory, tmp_path):
    head = torch.randn(260, 32), torch.zeros(260)
    path = (
        model_factories.save_exit_heads(tmp_path, pristine_directory, [head])
        / "early_exit_heads.safetensors"
    )
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | {"0.norm.weight": torch.ones(32)}, path)
    with pytest.raises(forerun.ModelError, match=r"no use for the tensor 0\.norm\.weight"):
        model_factories.load_llm(pristine_directory, tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(forerun.ModelError, match=r"has adapter_config\.json"):
        model_factories.load_llm(pristine_directory, tmp_path)
