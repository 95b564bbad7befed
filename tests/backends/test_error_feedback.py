"""int4 rounding with error feedback, against dense GPTQ in NumPy."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.linalg
import torch
from model_factories import ALL_ISAS

from forerun.backends.base import Linear
from forerun.backends.cpu.backend import CpuBackend
from forerun.backends.cpu.formats.quantized import INT4_LEVELS
from forerun.backends.cpu.isa import select_default_isa
from forerun.backends.state import StateLayout
from forerun.models.input_statistics import measure_covariance, measure_profile

INPUT_COUNT = 300
OUTPUT_COUNT = 128
LEVELS = np.array(INT4_LEVELS, float)


@pytest.fixture(scope="module")
def inputs():
    """Correlated, with unequal variances and nonzero means."""
    torch.manual_seed(0)
    x = torch.randn(856, 20) @ torch.randn(20, INPUT_COUNT) + torch.randn(856, INPUT_COUNT)
    return x * torch.randn(INPUT_COUNT).mul(0.5).exp() + 3 * torch.randn(INPUT_COUNT)


@pytest.fixture(scope="module")
def linear(inputs):
    torch.manual_seed(1)
    weight = torch.randn(OUTPUT_COUNT, INPUT_COUNT).bfloat16()
    profile = measure_covariance(inputs[256:].chunk(2), weight.float())
    return Linear(weight.chunk(2), profile=profile)


def create_backend(isa=None):
    return CpuBackend(StateLayout([]), "int4", torch.bfloat16, isa=isa)


def unpack_matrix(packed, panel_width):
    """Return each weight's level and scale."""
    group_count = len(packed.balance) // 64
    indices = np.arange(packed.panel_count * group_count)
    starts = indices // 2 * 34 * panel_width + indices % 2 * packed.stream_stride
    groups = packed.packed[starts[:, None] + np.arange(34 * panel_width)]
    code_bytes = groups[:, : 32 * panel_width].reshape(-1, group_count, 8, panel_width, 4)
    codes = np.concatenate([code_bytes & 15, code_bytes >> 4], axis=4).transpose(0, 3, 1, 2, 4)
    scales = (groups[:, 32 * panel_width :].view(np.uint16).astype(np.uint32) << 16).view("f4")
    scales = scales.reshape(-1, group_count, panel_width).mT.reshape(OUTPUT_COUNT, -1)
    return LEVELS[codes.reshape(OUTPUT_COUNT, -1)], scales.repeat(64, axis=1).astype(float)


@pytest.mark.parametrize("isa_name", sorted({select_default_isa().name, "generic"}))
def test_levels_equal_those_of_dense_gptq(linear, isa_name):
    isa = ALL_ISAS[isa_name]
    levels, scales = unpack_matrix(create_backend(isa).load_linear(linear), isa.panel_width)
    profile = linear.profile
    rotation = scipy.linalg.block_diag(*[scipy.linalg.hadamard(64)] * len(profile.blocks))
    transform = rotation * (profile.input_scales / profile.balance)
    components = profile.components.astype(float)
    moments = scipy.linalg.block_diag(*profile.blocks.astype(float)) + components @ components.T
    factor = scipy.linalg.cholesky(np.linalg.inv(transform @ moments @ transform.T))
    weights = np.pad(torch.cat(linear.parts).double(), ((0, 0), (0, -INPUT_COUNT % 64)))
    weights = weights * profile.balance @ rotation / 64
    for index, row in enumerate(factor):
        distances = abs(weights[:, index, None] / scales[:, index, None] - LEVELS)
        chosen_distances = abs(weights[:, index] / scales[:, index] - levels[:, index])
        assert (chosen_distances < distances.min(1) + 0.01).all()  # Near ties may go either way.
        errors = weights[:, index] - levels[:, index] * scales[:, index]
        weights -= np.outer(errors, row / row[index])


def measure_errors(linear, x):
    """Return each output's RMS error."""
    backend = create_backend()
    packed = backend.load_linear(linear)
    program = backend.compile(lambda ops, rows: [ops.linear(rows, packed)], INPUT_COUNT)
    errors = program((), x.numpy())[0] - (x @ torch.cat(linear.parts).float().T).numpy()
    return np.sqrt(np.square(errors).mean(0))


def test_feedback_halves_the_error_on_unseen_inputs(linear, inputs):
    plain = replace(linear, profile=measure_profile([inputs[256:]]))
    unseen = inputs[:256]
    assert measure_errors(linear, unseen).mean() < 0.5 * measure_errors(plain, unseen).mean()


def test_only_a_sensitive_part_keeps_8_bits(linear, inputs):
    mixed = replace(linear, profile=replace(linear.profile, sensitive_parts=frozenset({1})))
    errors, mixed_errors = (measure_errors(entry, inputs[:256]) for entry in (linear, mixed))
    formats = [segment.format for segment in create_backend().load_linear(mixed).segments]
    assert formats == ["int4", "int8"]
    np.testing.assert_array_equal(mixed_errors[:64], errors[:64])
    assert mixed_errors[64:].mean() < 0.6 * errors[64:].mean()


def test_zero_weights_and_constant_inputs_give_finite_outputs(linear):
    weight = torch.cat(linear.parts)
    weight[:64] = 0
    x = torch.ones(40, INPUT_COUNT)
    profile = measure_covariance([x], weight.float())
    assert measure_errors(Linear([weight], profile=profile), x).max() < 1e-4
