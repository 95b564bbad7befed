"""A checkpoint's quantized weights on the native kernels, against the `gguf` package's values."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from model_factories import ALL_ISAS
from quantized_blocks import create_random_tensor

from forerun.backends.base import Linear, Norm
from forerun.backends.cpu.backend import CpuBackend
from forerun.backends.cpu.compiler import emit_assembly
from forerun.backends.cpu.isa import ISAS, select_default_isa
from forerun.backends.cpu.kernels import linear as kernels
from forerun.backends.quantization import widen_to_common_format
from forerun.backends.state import StateLayout
from forerun.weights.gguf.blocks import QUANTIZED_TYPE_NAMES

TUNED_TYPES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K")
TUNED_TYPES += ("IQ4_NL", "IQ4_XS", "MXFP4")
# Compiling is what takes the time, so each instruction set has only types that it treats
# differently. AVX2 has the most, since its sums have 16 bits.
AVX2_TYPES = ("Q4_0", "Q5_1", "Q8_0", "Q4_K", "Q6_K", "IQ4_XS", "MXFP4")
KERNEL_CASES = [
    *(("avx2", name) for name in AVX2_TYPES),
    ("avx512", "Q5_0"),
    ("avx512", "Q8_0"),
    ("neon", "Q8_0"),
    ("neon", "Q2_K"),
    ("generic", "IQ4_NL"),
]


def compile_linear(linear, isa=None, input_norm=None):
    backend = CpuBackend(StateLayout([]), "auto", torch.bfloat16, 1, isa or select_default_isa())
    packed = backend.load_linear(linear)
    program = backend.compile(
        lambda ops, x: [ops.linear(x, packed, input_norm=input_norm)], linear.parts[0].shape[1]
    )
    return lambda x: program((), x.astype(np.float32))[0].copy(), backend


def compute_relative_error(result, expected):
    return np.linalg.norm(result - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("type_name", QUANTIZED_TYPE_NAMES)
def test_dequantized_values_equal_the_gguf_package(type_name):
    tensor, expected = create_random_tensor(type_name, 6, 512)
    np.testing.assert_array_equal(tensor.dequantize(), expected)
    np.testing.assert_array_equal(tensor[1:5, 256:].dequantize(), expected[1:5, 256:])
    np.testing.assert_array_equal(tensor[:, 3:40], expected[:, 3:40])
    stack = replace(tensor, stored=(tensor.stored[0].reshape(2, 3, -1),))
    np.testing.assert_array_equal(stack[1][::2].dequantize(), expected[3::2])
    widened, _ = widen_to_common_format([tensor, create_random_tensor("Q2_K", 1, 512)[0]])
    np.testing.assert_array_equal(widened.dequantize(), expected)


@pytest.mark.parametrize(("isa", "type_name"), KERNEL_CASES)
def test_kernel_is_exact_accurate_and_batch_invariant(isa, type_name):
    width = 768 if type_name.endswith(("_K", "_XS")) else 352
    tensor, weights = create_random_tensor(type_name, 70, width)
    generator = np.random.default_rng(0)
    bias = generator.normal(size=70).astype(np.float32)
    # An emulated instruction set's full tiles take seconds to compile.
    isa = replace(ALL_ISAS[isa], max_tile_rows=3) if ALL_ISAS[isa].is_portable else ALL_ISAS[isa]
    multiply, _ = compile_linear(Linear([tensor], [bias]), isa)

    # A lone input is encoded exactly, so the outputs are the stored values.
    for start in range(0, width, 256):
        columns = multiply(np.eye(width)[start : start + 256]) - bias
        np.testing.assert_allclose(columns, weights.T[start : start + 256], rtol=1e-5, atol=1e-5)

    x = generator.normal(size=(40, width))
    result = multiply(x)
    assert compute_relative_error(result, x @ weights.T + bias) < 0.012
    for row_count in range(1, 15):
        np.testing.assert_array_equal(multiply(x[-row_count:]), result[-row_count:])

    # Inputs with the weights' signs maximize every integer sum.
    for x in (np.sign(weights), -1e6 * weights):
        assert compute_relative_error(multiply(x).diagonal(), (x * weights).sum(1) + bias) < 0.01


@pytest.mark.parametrize("type_name", AVX2_TYPES)
def test_extreme_codes_do_not_overflow(type_name):
    tensor, _ = create_random_tensor(type_name, 2, 256)
    values = tensor.decode()
    levels = tensor.format.compute_levels()
    codes = np.array([[levels.argmin()] * 256, [levels.argmax()] * 256], np.uint8)
    tensor = replace(
        tensor,
        stored=(np.arange(2)[:, None],),
        decode_rows=lambda rows: type(values)(
            *(None if term is None else term[rows[:, 0]] for term in values._replace(codes=codes))
        ),
    )
    multiply, _ = compile_linear(Linear([tensor]), ALL_ISAS["avx2"])
    patterns = np.random.default_rng(0).random((64, 256)) < np.linspace(0.05, 1, 64)[:, None]
    x = np.concatenate([patterns * 1.0, patterns * -1.0])
    np.testing.assert_allclose(multiply(x), x @ tensor.dequantize().T, rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("type_name", TUNED_TYPES)
def test_packed_size_is_the_stored_size(type_name):
    tensor, _ = create_random_tensor(type_name, 1024, 1024)
    backend = CpuBackend(StateLayout([]), "auto", torch.bfloat16, 1)
    backend.load_linear(Linear([tensor]))
    padding = 1.03 if type_name == "Q6_K" else 1.0  # It repeats its scale in each group.
    assert tensor.nbytes <= backend.nbytes <= tensor.nbytes * padding + 6144


@pytest.mark.parametrize(
    ("parts", "gated"),
    [
        ([("Q4_K", 128), ("Q4_K", 64), ("Q6_K", 40)], False),
        ([("Q6_K", 64), ("float", 8), ("Q4_K", 8)], False),
        ([("Q4_K", 24), ("Q6_K", 50)], False),
        ([("Q4_K", 70), ("Q4_K", 70)], True),
        ([("Q4_K", 64), ("Q6_K", 64)], True),
    ],
)
def test_fused_parts_may_have_different_types(parts, gated):
    tensors, matrices = [], []
    for seed, (type_name, row_count) in enumerate(parts):
        tensor, matrix = create_random_tensor(
            type_name.replace("float", "Q8_0"), row_count, 256, seed
        )
        tensors.append(torch.from_numpy(matrix) if type_name == "float" else tensor)
        matrices.append(matrix)
    generator = np.random.default_rng(0)
    biases = [generator.normal(size=len(matrix)) * 50 for matrix in matrices]
    multiply, _ = compile_linear(Linear(tensors, biases, "relu" if gated else None, gated))
    x = generator.normal(size=(5, 256))
    outputs = [x @ matrix.T + bias for matrix, bias in zip(matrices, biases, strict=True)]
    expected = outputs[0].clip(min=0) * outputs[1] if gated else np.concatenate(outputs, axis=1)
    assert compute_relative_error(multiply(x), expected) < 0.02


def test_input_order_is_applied_after_the_norm():
    generator = np.random.default_rng(0)
    tensor, stored_weights = create_random_tensor("Q4_0", 64, 96)
    orders = [generator.permutation(96) for _ in range(2)]
    tensors = [replace(tensor, input_order=order) for order in orders]
    gain = generator.normal(size=96).astype(np.float32)
    multiply, _ = compile_linear(Linear(tensors), input_norm=Norm(gain, 0.0))
    x = generator.normal(size=(3, 96))
    normalized = x / np.sqrt(np.square(x).mean(1, keepdims=True)) * gain
    expected = np.concatenate([normalized[:, order] @ stored_weights.T for order in orders], 1)
    assert compute_relative_error(multiply(x), expected) < 0.012
    np.testing.assert_array_equal(tensors[0].dequantize()[:, orders[0]], stored_weights)


@pytest.mark.parametrize(
    ("isa", "instructions"), [("avx512", ["vpdpbusd", "vpshufb"]), ("neon", ["sdot", "tbl"])]
)
def test_kernel_cross_compiles_to_dot_products(isa, instructions):
    quantization = create_random_tensor("IQ4_XS", 1, 256)[0].format
    assembly = emit_assembly(kernels.multiply, replace(ISAS[isa], max_tile_rows=2), quantization)
    assert [name for name in instructions if name not in assembly] == []
