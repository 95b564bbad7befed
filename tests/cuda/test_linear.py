"""The matmul kernel in each weight format, on a GPU or in Triton's interpreter."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from model_factories import ALL_ISAS
from quantized_blocks import create_random_tensor

from forerun.backends.base import InputProfile, Linear, Norm
from forerun.backends.cpu.backend import CpuBackend
from forerun.backends.quantization import QuantizationFormat, QuantizedTensor
from forerun.backends.state import StateLayout
from forerun.backends.torch.backend import TorchBackend

pytest.importorskip("triton")

from forerun.backends.cuda import tiling
from forerun.backends.cuda.backend import TritonBackend

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
LAYOUT = StateLayout([])
# Bits that a weight takes on the device. Codes of 5 or 6 bits take a byte.
GGUF_TYPE_BITS = {
    "Q4_0": 4.5,
    "Q4_1": 5,
    "Q5_0": 8.5,
    "Q5_1": 9,
    "Q8_0": 8.5,
    "Q2_K": 5.125,
    "Q3_K": 4.5625,
    "Q4_K": 4.625,
    "Q5_K": 8.625,
    "Q6_K": 8.5625,
    "IQ4_NL": 4.5,
    "IQ4_XS": 4.3125,
    "MXFP4": 4.5,
    "IQ2_XS": 10,
}


def compile_product(backend, weight, input_size, input_norm=None):
    input_norm = input_norm and backend.load_norm(input_norm)
    program = backend.compile(
        lambda ops, x: [ops.linear(x, weight, input_norm=input_norm)], input_size
    )
    if isinstance(backend, CpuBackend):
        return lambda x: torch.tensor(program((), x.numpy())[0])
    return lambda x: program((), x.to(DEVICE))[0].cpu()


def list_bits(weight):
    return [segment.bits for segment in weight.segments]


def create_profile(size):
    return InputProfile(*np.random.default_rng(0).random((3, size), np.float32))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("weights", "tolerance"), [("auto", 2e-3), ("int8", 0.015), ("int4", 0.2)])
def test_products_match_the_reference_ops(weights, tolerance, dtype):
    torch.manual_seed(0)
    parts = [torch.randn(70, 600) / 25 for _ in range(2)]
    linear = Linear(parts, [torch.randn(70)] * 2, "silu", gated=True)
    backend = TritonBackend(LAYOUT, dtype, DEVICE, weights)

    def compile_layer(backend):
        weight = backend.load_linear(linear)
        return backend.compile(
            lambda ops, x, residual: [ops.linear(x, weight, residual=residual)], 600, 70
        )

    programs = compile_layer(backend), compile_layer(TorchBackend(LAYOUT, torch.float32, DEVICE))
    tolerance = max(tolerance, torch.finfo(dtype).eps)
    for row_count in (1, 19 if DEVICE.type == "cpu" else 300):
        x, residual = (torch.randn(row_count, width, device=DEVICE) for width in (600, 70))
        actual, expected = (program((), x, residual)[0] for program in programs)
        assert (actual - expected).norm() < tolerance * (expected - residual).norm()
    bit_count = {"auto": 8 * dtype.itemsize, "int8": 8.25, "int4": 4.25}[weights]
    assert 8 * backend.nbytes == bit_count * 256 * 640  # padded to whole tiles


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_quantized_weights_equal_the_native_back_ends(weights):
    """The native back end rounds its inputs, but not one that differs from the mean in one lane."""
    torch.manual_seed(0)
    profile = create_profile(150)
    linear = Linear([torch.randn(9, 150), torch.randn(4, 150)], profile=profile)
    x = torch.from_numpy(profile.mean) + torch.eye(150)[::5]
    native = CpuBackend(LAYOUT, weights, torch.float32, 1, ALL_ISAS["generic"])
    actual, expected = (
        compile_product(backend, backend.load_linear(linear), 150)(x)
        for backend in (TritonBackend(LAYOUT, torch.float32, DEVICE, weights), native)
    )
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)
    assert (actual - x @ torch.cat(linear.parts).T).abs().max() > 1e-3


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_the_bfloat16_path_has_the_bits_of_the_general_one(weights):
    torch.manual_seed(0)
    backend = TritonBackend(LAYOUT, torch.bfloat16, DEVICE, weights)
    weight = backend.load_linear(Linear([torch.randn(256, 128)]))
    [segment] = weight.segments
    segment.weight.random_(-(2**15), 2**15)
    code_format = segment.code_format._replace(has_bfloat16_path=False)
    assert code_format != segment.code_format
    general = replace(weight, segments=[replace(segment, code_format=code_format)])
    x = torch.randn(3, 128)
    assert torch.equal(*(compile_product(backend, w, 128)(x) for w in (weight, general)))


def test_a_norm_precedes_the_input_transform():
    torch.manual_seed(0)
    linear = Linear([torch.randn(9, 70)], profile=create_profile(70))
    norm = Norm(torch.randn(70), 1e-3, torch.randn(70), centered=True)
    backend = TritonBackend(LAYOUT, torch.float32, DEVICE, "int4")
    weight = backend.load_linear(linear)
    x = torch.randn(2, 70)
    normalized = torch.nn.functional.layer_norm(x, [70], norm.gain, norm.bias, norm.epsilon)
    actual = compile_product(backend, weight, 70, norm)(x)
    expected = compile_product(backend, weight, 70)(normalized)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_exact_and_sensitive_matrices_keep_their_bits():
    backend = TritonBackend(LAYOUT, torch.bfloat16, DEVICE, "int4")
    linear = Linear([torch.randn(5, 64)])
    assert list_bits(backend.load_linear(replace(linear, exact=True))) == [16]
    assert list_bits(backend.load_linear(replace(linear, sensitive=True))) == [8]


def check_stored_weights(parts, values, dtype=torch.bfloat16):
    """The product has the bits of that with `values` in `dtype`. Returns the loaded weight."""
    backend = TritonBackend(LAYOUT, dtype, DEVICE, "int4")
    stored = backend.load_linear(Linear(parts))
    dequantized = backend.load_linear(Linear([torch.from_numpy(values)], exact=True))
    input_size = values.shape[1]
    x = torch.randn(2, input_size)
    if any(order is not None for order in stored.input_orders):
        x = torch.eye(input_size)[::7]  # A sum of several terms would depend on their order.
    actual, expected = (compile_product(backend, w, input_size)(x) for w in (stored, dequantized))
    assert torch.equal(actual, expected)
    return stored


@pytest.mark.parametrize("type_name", GGUF_TYPE_BITS)
def test_gguf_weights_stay_as_stored(type_name):
    tensor, values = create_random_tensor(type_name, 70, 256)
    weight = check_stored_weights([tensor], values, torch.float32)
    assert 8 * weight.nbytes == GGUF_TYPE_BITS[type_name] * 256 * 256


@pytest.mark.parametrize(("row_count", "expected_bits"), [(64, [4, 8]), (40, [8])])
def test_parts_of_different_types_are_segments_or_are_widened(row_count, expected_bits):
    parts, values = zip(
        *(create_random_tensor(name, row_count, 512) for name in ("Q4_K", "Q6_K")), strict=True
    )
    assert list_bits(check_stored_weights(parts, np.concatenate(values))) == expected_bits


@pytest.mark.parametrize(
    ("fields", "has_input_order"),
    [
        ({"bits": 4, "offset_dtype": "uint8"}, True),
        ({"bits": 8, "group_size": 16, "scale_dtype": "bfloat16", "zero_point": 128}, False),
        ({"bits": 8, "scale_dtype": "float32", "is_float8": True}, False),
    ],
    ids=["gptq", "int8", "fp8"],
)
def test_quantized_safetensors_weights_stay_as_stored(fields, has_input_order):
    generator = np.random.default_rng(0)
    quantization = QuantizationFormat(**fields)
    codes = generator.integers(1 << quantization.bits, size=(70, 96), dtype=np.uint8)
    scales = torch.rand(70, 96 // quantization.group_size)
    scales = scales.to(getattr(torch, quantization.scale_dtype))
    terms = [(scales.view(torch.uint16) if scales.dtype == torch.bfloat16 else scales).numpy()]
    if quantization.offset_dtype:
        terms.append(generator.integers(16, size=scales.shape, dtype=np.uint8))
    input_order = generator.permutation(96) if has_input_order else None
    tensor = QuantizedTensor(quantization, 96, (codes, *terms), input_order=input_order)
    weight = check_stored_weights(tensor.chunk(2), tensor.dequantize())
    assert list_bits(weight) == [quantization.bits]
    if has_input_order:  # Parts with different orders are dequantized.
        other = replace(tensor, input_order=input_order[::-1])
        values = np.concatenate([tensor.dequantize(), other.dequantize()])
        assert list_bits(check_stored_weights([tensor, other], values)) == [16]


@pytest.mark.parametrize("weights", ["auto", "int4"])
def test_a_product_has_the_same_bits_for_any_row_count(weights, monkeypatch):
    """Few rows leave a partial sum for each split, and many rows add the splits in one program."""
    monkeypatch.setattr(tiling, "MAX_PARALLEL_SPLIT_ROWS", 8)
    torch.manual_seed(0)
    backend = TritonBackend(LAYOUT, torch.float32, DEVICE, weights)
    weight = backend.load_linear(Linear([torch.randn(40, 768)], [torch.randn(40)]))
    multiply = compile_product(backend, weight, 768)
    x = torch.randn(19, 768)
    assert weight.split_count == 3
    assert torch.equal(multiply(x)[-2:], multiply(x[-2:]))
