"""Each instruction set's kernels against torch."""

import re

import model_factories
import numpy as np
import pytest
import torch
from model_factories import ALL_ISAS, I8MM_ISA

from forerun.backends.base import Linear
from forerun.backends.cpu.backend import CpuBackend
from forerun.backends.cpu.compiler import emit_assembly
from forerun.backends.cpu.isa import ISAS, is_supported_by_host, select_default_isa
from forerun.backends.cpu.kernels import attention, kv_cache, linear
from forerun.backends.state import StateLayout
from forerun.models.base import SequenceInput

# name: (weights option, checkpoint dtype, tolerance on the relative L2 error)
FORMATS = {
    "float32": ("auto", torch.float32, 1e-6),
    "float16": ("auto", torch.float16, 1e-6),
    "bfloat16": ("auto", torch.bfloat16, 3e-3),
    "int8": ("int8", torch.bfloat16, 0.02),
    "int4": ("int4", torch.bfloat16, 0.1),
}


def run_linear(isa, weights, layer, x):
    backend = CpuBackend(StateLayout([]), weights, layer.parts[0].dtype, isa=isa)
    packed = backend.load_linear(layer)
    program = backend.compile(lambda ops, rows: [ops.linear(rows, packed)], x.shape[1])
    return torch.tensor(program((), x.numpy())[0]).double()


def compute_relative_error(result, expected):
    return float((result - expected).norm() / expected.norm())


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("isa", ALL_ISAS)
def test_linear_matches_torch_for_every_row_count(isa, name):
    weights, dtype, tolerance = FORMATS[name]
    torch.manual_seed(0)
    w, bias = torch.randn(70, 330).to(dtype), torch.randn(70)
    for row_count in [*range(1, 15), 25, 256]:
        x = torch.randn(row_count, 330)
        result = run_linear(ALL_ISAS[isa], weights, Linear([w], [bias]), x)
        assert compute_relative_error(result, x.double() @ w.double().T + bias) < tolerance


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_i8mm_is_bit_identical_to_neon(weights):
    torch.manual_seed(0)
    layer = Linear([torch.randn(70, 330).bfloat16()])
    for row_count in [*range(1, 15), 25, 256]:
        x = torch.randn(row_count, 330)
        expected = run_linear(ALL_ISAS["neon"], weights, layer, x)
        assert torch.equal(run_linear(I8MM_ISA, weights, layer, x), expected)


@pytest.mark.parametrize("name", ["bfloat16", "int8", "int4"])
@pytest.mark.parametrize("isa", ALL_ISAS)
def test_integer_sums_do_not_overflow_on_worst_case_inputs(isa, name):
    """Inputs equal to the weights make every product positive, which maximizes each sum."""
    weights, dtype, tolerance = FORMATS[name]
    torch.manual_seed(0)
    outlier_weights = torch.eye(64, 256) * 50 + torch.randn(64, 256) / 20
    for w in (
        torch.randn(64, 256),
        torch.randn(64, 256).sign(),
        torch.ones(64, 256),
        outlier_weights,
    ):
        w = w.to(dtype)
        x = torch.cat([w, -1e6 * w, 1e-6 * w, 0 * w]).float()
        result = run_linear(ALL_ISAS[isa], weights, Linear([w]), x)
        expected = x.double() @ w.double().T
        for result_part, expected_part in zip(
            result[:192].chunk(3), expected[:192].chunk(3), strict=True
        ):
            error = compute_relative_error(result_part.diagonal(), expected_part.diagonal())
            assert error < tolerance
        assert not result[192:].any()


@pytest.mark.parametrize("isa", ALL_ISAS)
def test_int8_product_of_outliers_is_nearly_exact(isa):
    """The first token's outlier activations multiply outlier weights, and later layers cancel the
    product, so its error must be small."""
    torch.manual_seed(0)
    w, x = (torch.eye(64) * magnitude + torch.randn(64, 64) / 100 for magnitude in (30.0, 5000.0))
    result = run_linear(ALL_ISAS[isa], "int8", Linear([w]), x)
    torch.testing.assert_close(result.diagonal(), (x @ w.T).diagonal().double(), rtol=4e-3, atol=0)


@pytest.mark.parametrize("small_fraction", [0, 0.03, 0.9])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("isa", ALL_ISAS)
def test_sixteen_bit_weights_are_never_rounded(isa, dtype, small_fraction):
    torch.manual_seed(0)
    is_small = torch.rand(64, 256) < small_fraction
    w = (torch.randn(64, 256) * 2.0 ** (is_small * torch.randint(-20, 0, (64, 256)))).to(dtype)
    result = run_linear(ALL_ISAS[isa], "auto", Linear([w]), torch.eye(256))
    torch.testing.assert_close(result, w.double().T, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("silu", torch.nn.functional.silu),
        ("gelu_tanh", lambda x: torch.nn.functional.gelu(x, approximate="tanh")),
        ("relu", torch.relu),
    ],
)
def test_activations_match_torch(name, function):
    x = torch.cat([torch.linspace(-30, 30, 64 * 63), torch.linspace(-1e4, 1e4, 64)]).view(64, 64)
    result = run_linear(select_default_isa(), "auto", Linear([torch.eye(64)], activation=name), x)
    torch.testing.assert_close(result, function(x.double()), rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize("isa", ALL_ISAS)
def test_model_logits_match_transformers(isa, tmp_path):
    reference = model_factories.create_random_model()
    token_ids = list(range(150))
    model = model_factories.load_bare_model(
        model_factories.save_model(reference, tmp_path), isa=ALL_ISAS[isa]
    )
    hidden_states = model.forward([SequenceInput(model.create_kv_cache(), token_ids)])
    logits = model.project_logits_to_host(hidden_states)
    np.testing.assert_allclose(logits, reference(torch.tensor([token_ids])).logits[0], atol=2e-4)


@pytest.mark.parametrize(
    ("isa", "weights", "instructions"),
    [
        ("avx512bf16", "bfloat16", ["vdpbf16ps", "zmm"]),
        ("avx512bf16", "int8", ["vpdpbusd", "zmm"]),
        ("avx512", "bfloat16", ["vfmadd", "zmm"]),
        ("avx512", "int4", ["vpdpbusd", "vpshufb", "zmm"]),
        ("avx2", "float16", ["vcvtph2ps", "vfmadd", "ymm"]),
        ("avx2", "fixed", ["vpmaddwd", "ymm"]),
        ("avx2", "int4", ["vpmaddubsw", "vpshufb", "ymm"]),
        ("neon", "bfloat16", ["fmla", "prfm"]),
        ("neon", "int4", ["sdot", "tbl"]),
        ("i8mm", "int8", ["smmla", "sdot"]),
    ],
)
def test_assembly_contains_expected_instructions(isa, weights, instructions):
    assembly_text = emit_assembly(linear.multiply, ISAS[isa], weights)
    assert [name for name in instructions if name not in assembly_text] == []


@pytest.mark.parametrize(("isa", "fma_instruction"), [("avx512", "vfmadd"), ("neon", "fmla")])
def test_attention_cross_compiles_to_fma_instructions(isa, fma_instruction):
    layout = kv_cache.KVLayout(64, "bfloat16")
    assert fma_instruction in emit_assembly(attention.attend, ISAS[isa], layout)


@pytest.mark.parametrize("isa", ["avx512bf16", "neon"])
@pytest.mark.parametrize("weights", ["bfloat16", "int8", "int4"])
def test_pack_and_encode_cross_compile_to_vector_instructions(isa, weights):
    for kernel, option in (linear.pack, "float32"), (linear.encode, "layer"):
        assert re.search(r"zmm|v\d+\.(4s|8h)", emit_assembly(kernel, ISAS[isa], weights, option))


def test_isa_unsupported_by_host_is_rejected(monkeypatch):
    unsupported_name = next(name for name, isa in ISAS.items() if not is_supported_by_host(isa))
    monkeypatch.setenv("FORERUN_ISA", unsupported_name)
    with pytest.raises(ValueError, match="is not supported by this processor"):
        select_default_isa()
