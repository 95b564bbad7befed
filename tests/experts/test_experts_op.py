"""The `experts` op of each back end against NumPy, and its batch invariance."""

from dataclasses import replace
from typing import NamedTuple

import gguf
import numpy as np
import pytest
import torch
from model_factories import ALL_ISAS

from forerun.backends.base import MAX_ROWS, InputProfile, Linear
from forerun.backends.cpu.backend import CpuBackend
from forerun.backends.cpu.isa import select_default_isa
from forerun.backends.experts import ClampedSwiglu, ExpertMatrices, Experts, Routing
from forerun.backends.state import StateLayout
from forerun.backends.torch.backend import TorchBackend
from forerun.weights.gguf.blocks import create_quantized_tensor

HIDDEN_SIZE = 352  # Two chunks of inputs, and a partial group.
INTERMEDIATE_SIZE = 96
ROUTING = Routing(expert_count=7, active_count=3)
SWIGLU = ClampedSwiglu(alpha=1.702, limit=1.2)
OUTPUT_SCALE = 0.7
# name: (weights option, checkpoint dtype, tolerance on the relative L2 error)
FORMATS = {
    "float32": ("auto", torch.float32, 2e-6),
    "float16": ("auto", torch.float16, 2e-6),
    "bfloat16": ("auto", torch.bfloat16, 5e-3),
    "int8": ("int8", torch.bfloat16, 0.04),
    "int4": ("int4", torch.bfloat16, 0.2),
}
HOST_ISA = select_default_isa().name
# Compiling a format for a foreign instruction set takes seconds, so each gets only one.
FOREIGN_FORMATS = {
    "avx512": "float32",
    "avx512bf16": "bfloat16",
    "avx2": "bfloat16",
    "neon": "float16",
    "generic": "int8",
}
CASES = sorted({*((HOST_ISA, name) for name in FORMATS), *FOREIGN_FORMATS.items()})


class Inputs(NamedTuple):
    x: np.ndarray
    router_logits: np.ndarray
    residual: np.ndarray

    def select_rows(self, rows):
        return Inputs(*(array[rows] for array in self))


def create_inputs(row_count, expert_count=ROUTING.expert_count):
    generator = np.random.default_rng(row_count)
    widths = HIDDEN_SIZE, expert_count, HIDDEN_SIZE
    return Inputs(*(generator.standard_normal((row_count, width), np.float32) for width in widths))


def create_profile(size):
    """Any profile gives the same product, up to rounding."""
    return InputProfile(*(0.1 * np.random.default_rng(size).random((3, size), np.float32)))


def create_experts(dtype=torch.float32, routing=ROUTING, swiglu=None):
    torch.manual_seed(0)

    def create_linear(part_count, output_size, input_size, **options):
        parts = torch.randn(part_count, output_size, input_size) * input_size**-0.5
        biases = 0.2 * torch.randn(part_count, output_size)
        profile = create_profile(input_size)
        return Linear(list(parts.to(dtype)), list(biases), profile=profile, **options)

    activation = None if swiglu else "silu"
    matrices = [
        ExpertMatrices(
            create_linear(2, INTERMEDIATE_SIZE, HIDDEN_SIZE, activation=activation, gated=True),
            create_linear(1, HIDDEN_SIZE, INTERMEDIATE_SIZE),
        )
        for _ in range(routing.expert_count)
    ]
    return Experts(routing, matrices, 0.5 + torch.rand(routing.expert_count), swiglu)


def compute_expert_output(matrices, swiglu, x):
    def multiply(linear, index, vector):
        return linear.parts[index].double().numpy() @ vector + linear.biases[index].numpy()

    gate, up = (multiply(matrices.up, index, x) for index in range(2))
    if swiglu:
        gate = np.minimum(gate, swiglu.limit)
        up = up.clip(-swiglu.limit, swiglu.limit) + 1
    activated = gate / (1 + np.exp(-gate * (swiglu.alpha if swiglu else 1)))
    return multiply(matrices.down, 0, activated * up)


def compute_expected(experts, inputs):
    """In float64, without the residual."""
    routing = experts.routing
    expected = np.zeros(inputs.x.shape)
    for row, logits in enumerate(inputs.router_logits.astype(np.float64)):
        choices = np.argsort(-logits, kind="stable")[: routing.active_count]
        weights = np.exp(logits - logits.max())
        weights /= weights[choices].sum() if routing.renormalizes else weights.sum()
        for expert in choices:
            output = compute_expert_output(experts.matrices[expert], experts.swiglu, inputs.x[row])
            expected[row] += OUTPUT_SCALE * weights[expert] * float(experts.scales[expert]) * output
    return expected


def create_cpu_backend(weights="auto", thread_count=1, isa=HOST_ISA):
    return CpuBackend(StateLayout([]), weights, "float32", thread_count, ALL_ISAS[isa])


def create_backend(name):
    if name == "native":
        return create_cpu_backend()
    return TorchBackend(StateLayout([]), torch.float32, torch.device("cpu"))


def compile_experts(backend, experts):
    loaded = backend.load_experts(experts)

    def run_layer(ops, x, router_logits, residual):
        return [ops.experts(x, router_logits, loaded, scale=OUTPUT_SCALE, residual=residual)]

    program = backend.compile(run_layer, HIDDEN_SIZE, experts.routing.expert_count, HIDDEN_SIZE)
    convert = torch.from_numpy if isinstance(backend, TorchBackend) else np.asarray
    return lambda inputs: backend.to_numpy(program((), *map(convert, inputs))[0]).copy()


def check_accuracy(run_experts, experts, inputs, tolerance):
    expected = compute_expected(experts, inputs)
    error = run_experts(inputs) - inputs.residual - expected
    assert np.linalg.norm(error) < tolerance * np.linalg.norm(expected)


def check_row_invariance(run_experts, run_reference, inputs):
    """A row's result is the same alone, and at any index among any other rows."""
    expected = run_reference(inputs)
    generator = np.random.default_rng(0)
    for row_count in (1, 1, 2, 5, 13, 40):
        rows = generator.choice(len(expected), row_count)
        np.testing.assert_array_equal(run_experts(inputs.select_rows(rows)), expected[rows])


@pytest.mark.parametrize(("isa", "format_name"), CASES)
def test_each_format_is_accurate_and_batch_invariant(isa, format_name):
    weights, dtype, tolerance = FORMATS[format_name]
    experts = create_experts(dtype)
    run_experts, run_threaded = (
        compile_experts(create_cpu_backend(weights, thread_count, isa), experts)
        for thread_count in (1, 3)
    )
    check_accuracy(run_experts, experts, create_inputs(20), tolerance)
    check_row_invariance(run_threaded, run_experts, create_inputs(MAX_ROWS))


@pytest.mark.parametrize(
    ("routing", "swiglu"),
    [
        (Routing(7, 3, renormalizes=False), None),
        (Routing(7, 3), SWIGLU),
        (Routing(1, 1), None),
        (Routing(4, 4), None),
        (Routing(70, 1, renormalizes=False), None),
    ],
)
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_each_routing_matches_numpy(backend, routing, swiglu):
    experts = create_experts(routing=routing, swiglu=swiglu)
    run_experts = compile_experts(create_backend(backend), experts)
    check_accuracy(run_experts, experts, create_inputs(30, routing.expert_count), 2e-6)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_ties_select_the_lowest_expert_indices(backend):
    experts = create_experts()
    run_experts = compile_experts(create_backend(backend), experts)
    inputs = create_inputs(MAX_ROWS)
    rounded_logits = inputs.router_logits.round()  # Includes both 0.0 and -0.0.
    rounded_logits[0, 2:] = -np.inf
    # With equal logits, every row selects the same experts, which then have MAX_ROWS rows each.
    for logits in (rounded_logits, np.zeros_like(rounded_logits)):
        check_accuracy(run_experts, experts, inputs._replace(router_logits=logits), 2e-6)


@pytest.mark.parametrize("format_name", ["float32", "bfloat16", "int8"])
def test_nan_affects_only_its_own_row(format_name):
    weights, dtype, _ = FORMATS[format_name]
    run_experts = compile_experts(create_cpu_backend(weights), create_experts(dtype, swiglu=SWIGLU))
    inputs = create_inputs(12)
    expected = run_experts(inputs)
    inputs.router_logits[0] = np.nan
    inputs.router_logits[1, 4] = -np.nan
    inputs.x[2, 5] = np.nan
    actual = run_experts(inputs)
    assert np.isnan(actual[:3]).all()
    np.testing.assert_array_equal(actual[3:], expected[3:])


def test_experts_of_a_layer_may_have_different_formats():
    """One expert has too many small weights for fixed point, and another has a different dtype."""
    experts = create_experts(torch.bfloat16)
    for linear in experts.matrices[2]:
        linear.parts[0][:, 1::2] *= 1e-4
    experts.matrices[5] = ExpertMatrices(
        *(
            replace(linear, parts=[w.float() for w in linear.parts])
            for linear in experts.matrices[5]
        )
    )
    backend = create_cpu_backend(thread_count=2, isa="avx2")
    formats = {matrix.format for matrix in backend.load_experts(experts).ups}
    assert formats == {"fixed", "bfloat16", "float32"}
    run_experts = compile_experts(backend, experts)
    check_accuracy(run_experts, experts, create_inputs(20), FORMATS["bfloat16"][2])
    check_row_invariance(run_experts, run_experts, create_inputs(50))


def quantize_to_mxfp4(linear):
    """Return `linear` in MXFP4, and overwrite its own parts with the rounded values."""
    ggml_type = gguf.GGMLQuantizationType.MXFP4
    quantized_parts = []
    for part in linear.parts:
        blocks = gguf.quantize(part.numpy(), ggml_type)
        part.copy_(torch.from_numpy(gguf.dequantize(blocks, ggml_type)))
        quantized_parts.append(create_quantized_tensor(blocks, ggml_type.name))
    return replace(linear, parts=quantized_parts)


def test_mxfp4_experts_are_accurate_and_batch_invariant():
    experts = create_experts(swiglu=SWIGLU)
    matrices = [ExpertMatrices(*map(quantize_to_mxfp4, pair)) for pair in experts.matrices]
    backend = create_cpu_backend(thread_count=2)
    run_experts = compile_experts(backend, replace(experts, matrices=matrices))
    check_accuracy(run_experts, experts, create_inputs(20), 0.02)
    check_row_invariance(run_experts, run_experts, create_inputs(50))


@pytest.mark.parametrize(("isa", "weights"), [(HOST_ISA, "int4"), ("avx512bf16", "auto")])
def test_exact_linear_is_not_quantized(isa, weights):
    weight = torch.randn(7, HIDDEN_SIZE, generator=torch.Generator().manual_seed(0)).bfloat16()
    backend = create_cpu_backend(weights, isa=isa)
    router = backend.load_linear(Linear([weight], exact=True))
    x = create_inputs(5).x
    [actual] = backend.compile(lambda ops, rows: [ops.linear(rows, router)], HIDDEN_SIZE)((), x)
    np.testing.assert_allclose(actual, x @ weight.double().numpy().T, atol=5e-5)
