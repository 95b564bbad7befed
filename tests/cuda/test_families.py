"""The families' table of cases, and the other back ends' invariance check, on the Triton back end.

A GPU runs every variant. The interpreter is slow, so it runs those with the most features.
"""

import model_factories
import numpy as np
import pytest
import torch
from gguf_cases import CASES as GGUF_CASES
from gguf_cases import create_case_model
from gguf_files import convert_model, write_file
from invariance import check_random_trees
from model_factories import ALL_ISAS
from models.cases.recurrent import CASES as RECURRENT_CASES
from models.family_case import collect_cases

import forerun
from forerun.models.base import SequenceInput

pytest.importorskip("triton")

from forerun.backends.cuda.backend import TritonBackend

HAS_GPU = torch.cuda.is_available()
TRITON = {"backend": "triton", "device": "cuda" if HAS_GPU else "cpu", "draft": None}
CASES = collect_cases()
TOKEN_IDS = np.random.default_rng(0).integers(256, size=150 if HAS_GPU else 3).tolist()
INTERPRETED_VARIANTS = {
    ("gemma4_text", "experts and keys as values"),
    ("gpt_oss", "clamped"),
    ("granitemoe", "multipliers"),
}
VARIANTS = [
    pytest.param(
        family, variant, marks=() if (family, variant) in INTERPRETED_VARIANTS else pytest.mark.gpu
    )
    for family, case in CASES.items()
    for variant in case.variants
    if family not in RECURRENT_CASES
]


def load_model(path, weights):
    model = forerun.load(path, weights=weights, **TRITON).engine.model
    assert isinstance(model.backend, TritonBackend)
    return model


def compute_logits(model):
    with model.create_kv_cache() as cache:
        [logits] = model.compute_logits([SequenceInput(cache, TOKEN_IDS, None, len(TOKEN_IDS))])
    return np.asarray(logits)


def check_logits(reference, directory, error_scale):
    model = load_model(model_factories.save_model(reference, directory), "float32")
    expected = reference(torch.tensor([TOKEN_IDS])).logits[0]
    np.testing.assert_allclose(compute_logits(model), expected, atol=2e-4 * error_scale)


@pytest.mark.parametrize(("family", "variant"), VARIANTS)
def test_float32_logits_match_transformers(family, variant, tmp_path):
    check_logits(CASES[family].create_model(family, variant), tmp_path, CASES[family].error_scale)


def test_gated_attention_and_a_shared_expert_match_transformers(tmp_path):
    case = CASES["qwen3_5_moe_text"]
    sizes = case.sizes | {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    reference = model_factories.create_random_model(
        "qwen3_5_moe_text", **sizes | case.variants["biased"]
    )
    case.initialize(reference)
    reference.config.use_cache = False  # transformers' cache expects a recurrent layer
    check_logits(reference, tmp_path, case.error_scale)


def test_a_recurrent_family_runs_on_the_torch_back_end_and_says_so(tmp_path, caplog):
    directory = model_factories.save_model(CASES["lfm2"].create_model("lfm2"), tmp_path)
    model = forerun.load(directory, **TRITON).engine.model
    assert not isinstance(model.backend, TritonBackend)
    assert "runs on the torch back end" in caplog.text


@pytest.mark.parametrize(
    ("family", "weights"),
    [
        *(
            pytest.param(family, "auto", marks=pytest.mark.gpu)
            for family in CASES
            if family not in RECURRENT_CASES
        ),
        ("mixtral", "int4"),
        ("mistral", "int8"),
    ],
)
def test_bfloat16_logits_are_batch_invariant(family, weights, tmp_path):
    if HAS_GPU:
        reference = CASES[family].create_model(family)
        sizes = {"steps": 3}
    else:
        overrides = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
        overrides |= {"intermediate_size": 64, "sliding_window": 3, "num_local_experts": 3}
        reference = model_factories.create_random_model(family, **overrides)
        sizes = {"steps": 1, "lengths": (1, 3), "max_nodes": 5}
    model = load_model(model_factories.save_model(reference.bfloat16(), tmp_path), weights)
    check_random_trees(model, model, np.testing.assert_array_equal, 0, **sizes)


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_a_quantized_model_has_the_native_back_ends_weights(weights, tmp_path):
    """With calibration, and for int4 with error feedback and some parts at 8 bits."""
    reference = model_factories.create_random_model(num_hidden_layers=1, intermediate_size=64)
    directory = model_factories.save_model(reference, tmp_path)
    model = load_model(directory, weights)
    native = model_factories.load_bare_model(directory, weights, isa=ALL_ISAS["generic"])
    qkv, native_qkv = (x.weights.layers[0].self_attention.qkv for x in (model, native))
    native_segments = getattr(native_qkv, "segments", [native_qkv])
    assert [f"int{x.bits}" for x in qkv.segments] == [x.format for x in native_segments]
    for segment, native_segment in zip(qkv.segments, native_segments, strict=True):
        expected = np.stack([native_segment.center, native_segment.balance])
        np.testing.assert_array_equal(segment.input_transform[0].cpu(), expected)
    # Only the native back end rounds inputs, to 8 bits.
    expected = compute_logits(native)
    assert np.linalg.norm(compute_logits(model) - expected) < 0.03 * np.linalg.norm(expected)


def test_a_gguf_model_keeps_its_quantized_weights(tmp_path):
    reference = create_case_model("llama_biased")
    metadata, tensors = convert_model(reference, GGUF_CASES["llama_biased"][0])
    path = write_file(tmp_path / "tiny-Q8_0.gguf", metadata, tensors, "Q8_0")
    expected = forerun.load(path, weights="float32", backend="torch", draft=None).logits(TOKEN_IDS)
    model = load_model(path, "auto")
    assert model.weights.head.segments[0].bits == 8
    assert np.linalg.norm(compute_logits(model) - expected.numpy()) < 0.04 * expected.norm()
