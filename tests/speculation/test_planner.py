"""Planner decisions under fixed cost curves. All times are simulated, not measured."""

import numpy as np
import pytest
import torch
from model_factories import (
    FixedCostModel,
    create_scripted_model,
    create_successor_table,
    load_llm,
    save_model,
)

from forerun.backends.base import DeviceCapacity
from forerun.backends.torch.backend import measure_device_capacity
from forerun.speculation.cost_model import MeasuredCostModel
from forerun.speculation.planner import Planner

VOCABULARY_SIZE = 260
CYCLE_TABLE = create_successor_table(
    VOCABULARY_SIZE, {token: (token + 1) % VOCABULARY_SIZE for token in range(VOCABULARY_SIZE)}
)
MISMATCHED_TABLE = np.roll(CYCLE_TABLE, 50, axis=1)


def compute_roofline_cost(row_count):
    """Memory-bound up to 10 rows, and compute-bound above."""
    return max(1.0, row_count / 10)


def record_row_counts(model, row_counts):
    """Patch `model.forward` to append the row count of each pass to `row_counts`."""
    forward = model.forward

    def forward_and_record(inputs, *arguments, **options):
        row_counts.append(sum(len(sequence_input.tokens) for sequence_input in inputs))
        return forward(inputs, *arguments, **options)

    model.forward = forward_and_record


def simulate_run(llm, generate, target_cost, draft_cost):
    """Return the result of `generate()`, each target pass's row count, and the total time."""
    target_row_counts = []
    draft_row_counts = []
    record_row_counts(llm.engine.model, target_row_counts)
    for drafter in llm.engine.speculator.drafters:
        if drafter.weight_bytes:
            record_row_counts(drafter.model, draft_row_counts)
    result = generate()
    seconds = sum(map(target_cost, target_row_counts)) + sum(map(draft_cost, draft_row_counts))
    return result, target_row_counts, seconds


@pytest.fixture
def create_simulator(tmp_path):
    """A factory of (LLM, function that simulates the time of a call to that LLM)."""

    def create_llm_and_simulator(
        draft_table, target_cost=compute_roofline_cost, cost_ratio=0.04, use_lookup=False
    ):
        def compute_draft_cost(row_count):
            return cost_ratio * target_cost(row_count)

        target_directory = save_model(create_scripted_model(CYCLE_TABLE), tmp_path / "target")
        drafts = [save_model(create_scripted_model(draft_table), tmp_path / "draft")]
        if use_lookup:
            drafts.append("lookup")
        llm = load_llm(target_directory, drafts, target_cost, compute_draft_cost)
        return llm, lambda generate: simulate_run(llm, generate, target_cost, compute_draft_cost)

    return create_llm_and_simulator


@pytest.mark.parametrize("cost_ratio", [0.04, 0.33])
def test_inaccurate_draft_model_costs_at_most_five_percent(create_simulator, cost_ratio):
    llm, simulate = create_simulator(MISMATCHED_TABLE, cost_ratio=cost_ratio)
    result, _, seconds = simulate(lambda: llm.generate([0], max_tokens=200))
    assert result.tokens == list(range(1, 201))
    assert 200 / seconds >= 0.95


def test_drafting_resumes_when_draft_model_becomes_accurate(create_simulator):
    llm, _ = create_simulator(np.concatenate([MISMATCHED_TABLE[:100], CYCLE_TABLE[100:]]))
    sources = [chunk.source for chunk in llm.stream([0], max_tokens=250)]
    assert sources[:100].count("model") == 0
    assert sources[150:].count("model") >= 80


def test_nothing_is_drafted_when_cost_is_linear_in_rows(create_simulator):
    llm, simulate = create_simulator(
        CYCLE_TABLE, target_cost=float, cost_ratio=0.33, use_lookup=True
    )
    result, row_counts, seconds = simulate(lambda: llm.generate([0], max_tokens=50))
    assert (result.stats.drafted, set(row_counts), seconds) == (0, {1}, 50)


@pytest.mark.parametrize("memory_bound_rows", [4, 12, 24])
def test_tree_size_converges_to_memory_bound_rows(create_simulator, memory_bound_rows):
    def compute_target_cost(row_count):
        return max(1, row_count / memory_bound_rows) ** 2

    llm, simulate = create_simulator(CYCLE_TABLE, target_cost=compute_target_cost, cost_ratio=0.005)
    _, row_counts, _ = simulate(lambda: llm.generate([0], max_tokens=500))
    assert row_counts[-4:-1] == [memory_bound_rows] * 3


@pytest.mark.parametrize("batch_size", [10, 32])
def test_compute_bound_batch_is_not_slowed_by_drafting(create_simulator, batch_size):
    llm, simulate = create_simulator(MISMATCHED_TABLE, use_lookup=True)
    prompts = [[8 * row] for row in range(batch_size)]
    _, _, seconds = simulate(lambda: llm.generate_batch(prompts, max_tokens=8))
    assert 8 * compute_roofline_cost(batch_size) / seconds >= 0.95


def test_draft_model_runs_only_if_its_tokens_would_be_verified():
    """The same gain repays a draft pass for one sequence, but not where a row is costly."""

    def choose_row_count(sequence_count):
        planner = Planner(0, lambda _: FixedCostModel(lambda rows: max(1, 0.2 + rows / 8)))
        planner.begin_step(sequence_count, sequence_count)
        planner.min_score = 0.85 if sequence_count > 1 else 0.15
        draft_costs = FixedCostModel(lambda _: 0.04 / sequence_count)
        return planner.choose_draft_row_count(draft_costs, 0.5, np.array([0.12]), 0, 0.0)

    assert (choose_row_count(1), choose_row_count(8)) == (1, 0)


def test_lookup_trees_are_large_only_while_output_repeats_prompt(tmp_path):
    target_directory = save_model(create_scripted_model(CYCLE_TABLE), tmp_path)
    llm = load_llm(target_directory, "lookup", lambda row_count: 1 + row_count / 20)
    prompt = [*range(100), 0]
    _, row_counts, _ = simulate_run(
        llm,
        lambda: llm.generate(prompt, max_tokens=200),
        compute_roofline_cost,
        compute_roofline_cost,
    )
    assert np.mean(row_counts[1:8]) > 6
    assert np.mean(row_counts[-50:]) < 2


def test_speculate_false_disables_drafting_per_request(create_simulator):
    llm, _ = create_simulator(CYCLE_TABLE)
    assert llm.generate([0], max_tokens=30, speculate=False).stats.drafted == 0
    assert llm.generate([0], max_tokens=30).stats.accepted > 20


@pytest.mark.parametrize("memory_bound_rows", [3, 16])
def test_cost_model_converges_despite_noise_drift_and_stalls(memory_bound_rows):
    rng = np.random.default_rng(0)
    cost_model = MeasuredCostModel(10**9, DeviceCapacity())
    for step in range(400):
        row_count = int(rng.integers(1, 33))
        base_seconds = 0.1 * (1 + 0.2 * np.sin(step / 40))
        stall_factor = 20 if step % 50 == 7 else 1
        seconds = base_seconds * max(1, row_count / memory_bound_rows)
        cost_model.record(row_count, seconds * rng.lognormal(0, 0.04) * stall_factor)
    row_counts = np.array([2, 4, 8, 16, 32])
    expected = base_seconds * np.maximum(1, row_counts / memory_bound_rows)
    np.testing.assert_allclose(cost_model.seconds[row_counts], expected, rtol=0.15)


def test_draft_model_is_used_again_after_lookup_outperformed_it(create_simulator):
    table = np.concatenate([MISMATCHED_TABLE[:120], CYCLE_TABLE[120:]])
    llm, _ = create_simulator(table, cost_ratio=0.1, use_lookup=True)
    llm.generate([*range(120), 0], max_tokens=110)
    assert llm.generate([*range(30), 130], max_tokens=120).stats.tokens_per_pass > 3


@pytest.mark.parametrize(
    ("capacity", "is_measured"),
    [
        (DeviceCapacity(), True),
        (measure_device_capacity(torch.device("cpu")), False),
        (measure_device_capacity(torch.device("mps")), False),
    ],
)
def test_cost_model_ignores_timings_on_torch_kernels(capacity, is_measured):
    """There, tree size can change the logits, so timing would make seeded output vary."""
    cost_model = MeasuredCostModel(1 << 30, capacity)
    initial_seconds = cost_model.seconds.copy()
    for _ in range(9):
        cost_model.record(8, 100.0)
    assert (cost_model.seconds != initial_seconds).any() == is_measured


@pytest.mark.parametrize(
    ("acceptance_rate", "fixed_cost", "row_cost", "expected_depth"),
    [(0.9, 0.3, 0.0, 16), (0.9, 0.3, 0.1, 15), (0.7, 0.3, 0.1, 4), (0.2, 0.3, 0.1, 0)],
)
def test_block_depth_maximizes_expected_tokens_less_cost(
    acceptance_rate, fixed_cost, row_cost, expected_depth
):
    """A new planner expects 2 tokens in the time of a plain pass, and here rows are free."""
    planner = Planner(0, lambda _: FixedCostModel(lambda row_count: 1.0))
    draft_costs = FixedCostModel(lambda row_count: fixed_cost + row_cost * row_count)
    planner.min_score = 0.0
    depth = planner.choose_block_depth(draft_costs, acceptance_rate, np.ones(16), 1, 0, 0.0)
    assert depth == expected_depth
