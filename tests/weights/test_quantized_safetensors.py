"""Quantized safetensors, packed here with integer arithmetic, against transformers' logits."""

import json
import re

import model_factories
import numpy as np
import pytest
import torch
from gguf_cases import create_case_model
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import forerun
from forerun.errors import ModelError

TOKEN_IDS = np.random.default_rng(0).integers(256, size=24).tolist()
GROUP_SIZE = 32


def pack_words(codes, bits, order=None):
    """Pack the last axis into int32, so that field i of a word holds code `order[i]`."""
    order = order or range(32 // bits)
    fields = codes.long().unflatten(-1, (-1, len(order)))
    return sum(fields[..., index] << bits * field for field, index in enumerate(order)).int()


def create_integer_weights(
    shape, bits, is_symmetric=False, is_permuted=False, group_size=GROUP_SIZE
):
    """Return the weights, codes, scales, zero points and each input's group."""
    codes = torch.randint(1 << bits, shape)
    scales = ((torch.rand(shape[0], shape[1] // group_size) + 0.5) * 0.4 / (1 << bits)).half()
    zero_points = torch.randint(-2, 3, scales.shape) * (not is_symmetric) + (1 << bits - 1)
    groups = (torch.randperm if is_permuted else torch.arange)(shape[1]) // group_size
    return (
        (codes - zero_points[:, groups]) * scales.float()[:, groups],
        codes,
        scales,
        zero_points,
        groups,
    )


def quantize_gptq(shape, bits=4, zero_point_offset=1, **options):
    weights, codes, scales, zero_points, groups = create_integer_weights(shape, bits, **options)
    return weights, {
        "qweight": pack_words(codes, bits).T,
        "qzeros": pack_words(zero_points.T - zero_point_offset, bits),
        "scales": scales.T,
        "g_idx": groups.int(),
        "bias": torch.zeros(shape[0]),
    }


def quantize_awq(shape):
    weights, codes, scales, zero_points, _ = create_integer_weights(shape, 4)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    packed = {
        "qweight": pack_words(codes.T, 4, order),
        "qzeros": pack_words(zero_points.T, 4, order),
    }
    return weights, packed | {"scales": scales.T}


def quantize_packed(shape):
    weights, codes, scales, zero_points, _ = create_integer_weights(shape, 4, group_size=16)
    return weights, {
        "weight_packed": pack_words(codes, 4),
        "weight_scale": scales.float(),
        "weight_zero_point": pack_words(zero_points.T, 4).T,
        "weight_shape": torch.tensor(shape),
    }


def quantize_int8(shape):
    codes = torch.randint(-128, 128, shape, dtype=torch.int8)
    scales = ((torch.rand(shape[0], 1) + 0.5) / 600).bfloat16()
    stored = {"weight": codes, "weight_scale": scales, "input_scale": torch.ones(1)}
    return codes * scales.float(), stored


def quantize_float8(shape):
    codes = (torch.randn(shape) * torch.rand(shape) ** 4 * 80).to(torch.float8_e4m3fn)
    scales = (torch.rand(-(-shape[0] // 48), -(-shape[1] // 48)) + 0.5) / 200
    factors = torch.kron(scales, torch.ones(48, 48))[: shape[0], : shape[1]]
    return codes.float() * factors, {"weight": codes, "weight_scale_inv": scales}


def create_compressed_config(format_name, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format_name, "config_groups": groups}


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP_SIZE}
SCHEMES = {
    "gptq": (GPTQ, lambda shape: quantize_gptq(shape, is_symmetric=True)),
    "gptq_desc_act": (
        GPTQ | {"desc_act": True},
        lambda shape: quantize_gptq(shape, is_permuted=True),
    ),
    "gptq_v2_8_bits": (
        GPTQ | {"bits": 8, "checkpoint_format": "gptq_v2"},
        lambda shape: quantize_gptq(shape, 8, zero_point_offset=0),
    ),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": GROUP_SIZE}, quantize_awq),
    "packed": (
        create_compressed_config("pack-quantized", num_bits=4, group_size=16, symmetric=False),
        quantize_packed,
    ),
    "int8": (create_compressed_config("int-quantized", strategy="channel"), quantize_int8),
    "fp8": ({"quant_method": "fp8", "weight_block_size": [48, 48]}, quantize_float8),
}


def save_checkpoint(directory, model, tensors, quantization_config):
    config = model.config.to_dict() | {"quantization_config": quantization_config}
    (directory / "config.json").write_text(json.dumps(config))
    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(contiguous, directory / "model.safetensors")
    return directory


def create_quantized_model(scheme):
    """Return a model with the dequantized weights, and the tensors that its checkpoint stores."""
    model = create_case_model("qwen3")
    tensors = {}
    for name, parameter in model.named_parameters():
        if name.endswith("_proj.weight"):
            parameter.data, stored = SCHEMES[scheme][1](parameter.shape)
            tensors |= {name.removesuffix("weight") + key: value for key, value in stored.items()}
        else:
            tensors[name] = parameter
    return model, tensors


def check_logits(directory, model):
    expected = model(torch.tensor([TOKEN_IDS])).logits[0]
    logits = forerun.load(directory, backend="torch", draft=None).logits(TOKEN_IDS)
    np.testing.assert_allclose(logits, expected, atol=2e-4)
    logits = forerun.load(directory, draft=None, threads=1).logits(TOKEN_IDS)
    differences = expected.log_softmax(-1) - torch.as_tensor(logits).log_softmax(-1)
    assert (expected.softmax(-1) * differences).sum(-1).mean() < 0.01


@pytest.mark.parametrize("scheme", SCHEMES)
def test_logits_match_transformers_on_the_stored_values(scheme, tmp_path):
    model, tensors = create_quantized_model(scheme)
    check_logits(save_checkpoint(tmp_path, model, tensors, SCHEMES[scheme][0]), model)


def test_mxfp4_experts_match_transformers(tmp_path):
    model = create_case_model("gpt-oss")
    tensors = dict(model.named_parameters())
    for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
        parameter = tensors.pop(name)
        expert_count, input_count, output_count = parameter.shape
        shape = expert_count, output_count, input_count // 32
        blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, shape, dtype=torch.uint8)
        parameter.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    check_logits(save_checkpoint(tmp_path, model, tensors, {"quant_method": "mxfp4"}), model)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "hqq"}, "quant_method='hqq'"),
        ({"bits": 4, "group_size": 64}, "quant_method=None"),
        (GPTQ | {"bits": 3}, "bits=3"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        (GPTQ | {"group_size": 24}, "group_size=24"),
        ({"quant_method": "awq", "version": "gemv"}, "version='gemv'"),
        (create_compressed_config("nvfp4-pack-quantized", num_bits=4), "nvfp4-pack-quantized"),
        (SCHEMES["packed"][0] | {"transform_config": {"config_groups": 1}}, "transform_config"),
        ("gptq", "wrong type"),
    ],
)
def test_other_schemes_are_refused_before_any_weight_is_read(config, message, tmp_path):
    settings = {"model_type": "llama", "quantization_config": config}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(ModelError, match=re.escape(message)):
        forerun.load(tmp_path)


@pytest.mark.parametrize("scheme", ["gptq_desc_act", "awq", "packed", "fp8"])
def test_missing_or_malformed_tensors_are_refused(scheme, tmp_path):
    model, tensors = create_quantized_model(scheme)
    prefix = "model.layers.0.self_attn.q_proj."
    for name in tensors:
        if not name.startswith(prefix) or name.endswith((".bias", "_shape")):
            continue
        tensor = tensors[name]
        for malformed in (tensor[:-1], tensor[..., :-1], tensor.double(), tensor[None], tensor[:0]):
            save_checkpoint(tmp_path, model, tensors | {name: malformed}, SCHEMES[scheme][0])
            with pytest.raises(ModelError, match="q_proj"):
                model_factories.load_bare_model(tmp_path, backend="torch")
