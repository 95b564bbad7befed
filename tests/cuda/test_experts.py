"""Experts routed on the device, against the NumPy reference of the other back ends' tests."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from experts import test_experts_op as reference

from forerun.backends.experts import ExpertMatrices, Routing
from forerun.backends.state import StateLayout

pytest.importorskip("triton")

from forerun.backends.cuda.backend import TritonBackend
from forerun.backends.cuda.kernels.experts import group_choices

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ROUTING = Routing(expert_count=3, active_count=2)


@pytest.fixture(autouse=True)
def shrink_matrices(monkeypatch):
    monkeypatch.setattr(reference, "HIDDEN_SIZE", 96)


def compile_experts(experts, weights="auto", dtype=torch.float32):
    backend = TritonBackend(StateLayout([]), dtype, DEVICE, weights)
    loaded = backend.load_experts(experts)

    def run_layer(ops, x, router_logits, residual):
        scale = reference.OUTPUT_SCALE
        return [ops.experts(x, router_logits, loaded, scale=scale, residual=residual)]

    width = reference.HIDDEN_SIZE
    program = backend.compile(run_layer, width, experts.routing.expert_count, width)
    return lambda inputs: backend.to_numpy(
        program((), *(torch.from_numpy(array).to(DEVICE) for array in inputs))[0]
    )


@pytest.mark.parametrize(
    ("weights", "dtype", "tolerance"),
    [("auto", torch.float32, 2e-6), ("int8", torch.float16, 0.04), ("int4", torch.bfloat16, 0.2)],
)
def test_each_format_is_accurate_and_batch_invariant(weights, dtype, tolerance):
    experts = reference.create_experts(dtype, ROUTING)
    run_experts = compile_experts(experts, weights, dtype)
    inputs = reference.create_inputs(18 if DEVICE.type == "cpu" else 600, 3)
    inputs.router_logits[:, 1] = 9  # Its rows take several tiles.
    result = run_experts(inputs)
    reference.check_accuracy(lambda _: result, experts, inputs, tolerance)
    for rows in ([17], [16, 3, 0]):
        np.testing.assert_array_equal(run_experts(inputs.select_rows(rows)), result[rows])


@pytest.mark.parametrize(
    ("routing", "swiglu"),
    [
        (Routing(7, 3, renormalizes=False), None),
        (ROUTING, reference.SWIGLU),
        (Routing(1, 1), None),
        (Routing(4, 4), None),
        (Routing(33, 1, renormalizes=False), None),
    ],
)
def test_each_routing_matches_numpy(routing, swiglu):
    experts = reference.create_experts(routing=routing, swiglu=swiglu)
    inputs = reference.create_inputs(4, routing.expert_count)
    # Ties select the lowest indices, whatever the sign of a zero.
    inputs.router_logits[0] = np.resize([-0.0, 0.0], routing.expert_count)
    inputs.router_logits[1, 1:] = -np.inf
    reference.check_accuracy(compile_experts(experts), experts, inputs, 2e-6)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_affects_only_its_own_row():
    run_experts = compile_experts(
        reference.create_experts(routing=ROUTING, swiglu=reference.SWIGLU)
    )
    inputs = reference.create_inputs(5, 3)
    expected = run_experts(inputs)
    inputs.router_logits[0] = np.nan
    inputs.router_logits[1, 2] = -np.nan
    inputs.x[2, 5] = np.nan
    actual = run_experts(inputs)
    assert np.isnan(actual[:3]).all()
    np.testing.assert_array_equal(actual[3:], expected[3:])


def test_experts_of_a_layer_may_have_different_formats():
    """MXFP4, which stays as stored, and int8, which has an input transform."""
    experts = reference.create_experts(routing=Routing(4, 3))
    matrices = list(experts.matrices)
    for expert in (0, 2):
        matrices[expert] = ExpertMatrices(*map(reference.quantize_to_mxfp4, matrices[expert]))
    run_experts = compile_experts(replace(experts, matrices=matrices), "int8")
    reference.check_accuracy(run_experts, experts, reference.create_inputs(3, 4), 0.02)


@pytest.mark.parametrize(("choice_count", "tile_size"), [(1, 16), (64, 16), (1100, 64)])
def test_tiles_hold_each_choice_once_under_its_expert(choice_count, tile_size):
    choice_experts = np.random.default_rng(0).choice([0, 2, 3], choice_count, p=[0.7, 0.29, 0.01])
    max_tile_count = choice_count // tile_size + 600
    tile_experts = torch.full([max_tile_count], 99, dtype=torch.int32, device=DEVICE)
    tile_choices = torch.full([max_tile_count, tile_size], 99, dtype=torch.int32, device=DEVICE)
    experts = torch.tensor(choice_experts, dtype=torch.int32, device=DEVICE)
    sizes = choice_count, max_tile_count, tile_size, 32
    group_choices[5,](experts, tile_experts, tile_choices, *sizes, pdl=False)
    assert set(tile_experts.tolist()) == {-1, *choice_experts}
    for expert in range(5):
        expected = np.flatnonzero(choice_experts == expert).tolist()
        padding = [-1] * (-len(expected) % tile_size)
        assert tile_choices[tile_experts == expert].flatten().tolist() == expected + padding
