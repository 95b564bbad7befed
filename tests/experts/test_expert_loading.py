"""Reading experts from each checkpoint layout, and calibrating them."""

import json
import weakref

import model_factories
import numpy as np
import pytest
import torch
from models.family_case import collect_cases
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from forerun.backends.device_config import DeviceConfig
from forerun.errors import ModelError
from forerun.models.base import SequenceInput
from forerun.models.calibration import measure_input_profiles
from forerun.models.families import translate_config
from forerun.models.loading import load_model
from forerun.models.weight_reader import WeightReader
from forerun.weights.tensors import InMemoryTensors

CASES = collect_cases()
TOKEN_IDS = list(range(40))


def load_from_tensors(reference, tensors, weights="auto"):
    return load_model(translate_config(reference.config), tensors, DeviceConfig(weights, "cpu"))


def compute_logits(model):
    sequence_input = SequenceInput(model.create_kv_cache(), TOKEN_IDS, None, len(TOKEN_IDS))
    return model.compute_logits([sequence_input])[0]


def check_logits(reference, state_dict):
    tensors = InMemoryTensors("model", state_dict)
    actual = compute_logits(load_from_tensors(reference, tensors))
    np.testing.assert_allclose(actual, reference(torch.tensor([TOKEN_IDS])).logits[0], atol=2e-4)
    assert not tensors.unread_names


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "granitemoe"])
def test_fused_tensors_of_a_live_model_load(family):
    """A saved checkpoint has other names, which test_families.py covers."""
    reference = CASES[family].create_model(family)
    check_logits(reference, reference.state_dict())


def test_gpt_oss_loads_from_a_tensor_for_each_expert():
    reference = CASES["gpt_oss"].create_model("gpt_oss")
    state_dict = reference.state_dict()
    for layer_index in range(reference.config.num_hidden_layers):
        module = f"model.layers.{layer_index}.mlp.experts"
        for suffix, parameter_name in (("", "weight"), ("_bias", "bias")):
            gate_up = state_dict.pop(f"{module}.gate_up_proj{suffix}")
            down = state_dict.pop(f"{module}.down_proj{suffix}")
            parts = {"gate": gate_up[..., 0::2], "up": gate_up[..., 1::2], "down": down}
            for part, stack in parts.items():
                for expert, tensor in enumerate(stack):
                    state_dict[f"{module}.{expert}.{part}_proj.{parameter_name}"] = tensor.t()
    check_logits(reference, state_dict)


@pytest.fixture(scope="module")
def mxfp4_checkpoint(tmp_path_factory):
    """A gpt-oss with random MXFP4 experts, and transformers' model with their unpacked values."""
    reference = model_factories.create_random_model(
        "gpt_oss", intermediate_size=64, num_local_experts=5
    )
    directory = model_factories.save_model(reference, tmp_path_factory.mktemp("mxfp4"))
    tensors = load_file(directory / "model.safetensors")
    for name, parameter in reference.named_parameters():
        if name.endswith("_proj"):
            expert_count, input_size, output_size = tensors.pop(name).shape
            shape = expert_count, output_size, input_size // 32
            blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = torch.randint(120, 123, shape, dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            parameter.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    save_file({name: t.clone() for name, t in tensors.items()}, directory / "model.safetensors")
    config_path = directory / "config.json"
    quantization = {"quantization_config": {"quant_method": "mxfp4"}}
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | quantization))
    return reference, directory


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"backend": "torch"}, 1e-5),
        ({"weights": "float32"}, 1e-5),
        ({}, 0.02),  # The experts' inputs are rounded to 8 bits.
        ({"weights": "int8"}, 0.08),
    ],
)
def test_gpt_oss_loads_from_mxfp4_blocks(mxfp4_checkpoint, options, tolerance):
    reference, directory = mxfp4_checkpoint
    expected = reference(torch.tensor([TOKEN_IDS])).logits[0]
    actual = model_factories.load_llm(directory, **options).logits(TOKEN_IDS)
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).median() < tolerance


def test_missing_expert_tensor_is_named():
    reference = CASES["mixtral"].create_model("mixtral")
    state_dict = reference.state_dict()
    del state_dict["model.layers.1.mlp.experts.gate_up_proj"]
    with pytest.raises(ModelError, match=r"layers\.1\.mlp\.experts\.gate_up_proj"):
        load_from_tensors(reference, InMemoryTensors("model", state_dict))


@pytest.mark.parametrize("active_count", [0, 6])
def test_active_expert_count_out_of_range_is_rejected(active_count):
    config = CASES["mixtral"].create_model("mixtral").config
    config.num_experts_per_tok = active_count
    with pytest.raises(ModelError, match=f"all of the 5 experts, not {active_count}"):
        translate_config(config)


class CountingTensors(InMemoryTensors):
    """Returns copies, and records how many of the experts' are alive at a time."""

    def __init__(self, tensors):
        super().__init__("model", tensors)
        self.max_live_count = 0
        self._live_arrays = []

    def read(self, name, *shape):
        array = super().read(name, *shape).numpy().copy()
        if ".experts." in name:
            self._live_arrays.append(weakref.ref(array))
            live_count = sum(reference() is not None for reference in self._live_arrays)
            self.max_live_count = max(self.max_live_count, live_count)
        return torch.from_numpy(array)


def test_packing_holds_at_most_two_experts():
    reference = CASES["mixtral"].create_model("mixtral")
    tensors = CountingTensors(reference.state_dict())
    load_from_tensors(reference, tensors)
    assert 2 <= tensors.max_live_count <= 4  # An expert has two fused tensors.


def test_calibration_measures_experts_that_no_token_selects():
    reference = model_factories.create_random_model(
        "gpt_oss", num_hidden_layers=1, intermediate_size=72, num_local_experts=5, head_dim=16
    )
    mlp = reference.model.layers[0].mlp
    mlp.router.bias[2] = -50
    inputs = []
    mlp.register_forward_pre_hook(lambda module, arguments: inputs.append(arguments[0][0]))
    token_ids = TOKEN_IDS[:20]  # So few that every expert is measured on all of them.
    reference(torch.tensor([token_ids]))
    gate_up = inputs[0][1:] @ mlp.experts.gate_up_proj[2] + mlp.experts.gate_up_proj_bias[2]
    intermediate = mlp.experts._apply_gate(gate_up)

    tensors = InMemoryTensors("unselected expert", reference.state_dict())
    reader = WeightReader(translate_config(reference.config), tensors)
    profiles, _ = measure_input_profiles(reader, token_ids)
    for name, expected in (("experts", inputs[0][1:]), ("experts.2", intermediate)):
        profile = profiles[f"model.layers.0.mlp.{name}"]
        np.testing.assert_allclose(profile.mean, expected.mean(0), atol=1e-4)
        np.testing.assert_allclose(profile.deviation, expected.std(0, correction=0), atol=1e-4)
    assert not profiles["model.layers.0.mlp.experts.2"].first_token_magnitude.any()
