"""Fixed-length and adaptive chains, and rejection sampling (`acceptance="ratio"`)."""

import numpy as np
import pytest
import torch
from model_factories import create_scripted_model, create_successor_table, load_llm, save_model
from scipy.stats import chisquare

CYCLE_TABLE = create_successor_table(60, {token: (token + 1) % 60 for token in range(60)})


def load_scripted_llm(directory, target_table, draft_table):
    target_directory = save_model(create_scripted_model(target_table), directory / "target")
    draft_directory = save_model(create_scripted_model(draft_table), directory / "draft")
    return load_llm(target_directory, draft_directory)


def record_chain_lengths(llm, **options):
    lengths = []
    compute_logits = llm.engine.model.compute_logits

    def run_and_record(inputs):
        lengths.append(inputs[0].logit_count - 1)
        return compute_logits(inputs)

    llm.engine.model.compute_logits = run_and_record
    result = llm.generate([0], **options)
    assert result.tokens == [(token + 1) % 60 for token in range(options["max_tokens"])]
    return lengths[1:]


@pytest.mark.parametrize("options", [{}, {"acceptance": "ratio", "temperature": 0.5}])
def test_chain_lengths_follow_draft_k(options, tmp_path):
    accurate_llm = load_scripted_llm(tmp_path / "accurate", CYCLE_TABLE, CYCLE_TABLE)
    inaccurate_llm = load_scripted_llm(
        tmp_path / "inaccurate", CYCLE_TABLE, np.roll(CYCLE_TABLE, 9, 1)
    )
    lengths = record_chain_lengths(accurate_llm, draft_k=3, max_tokens=11, **options)
    assert lengths == [3, 3, 1]
    lengths = record_chain_lengths(accurate_llm, draft_k="adaptive", max_tokens=33, **options)
    assert lengths == [4, 6, 8, 10]
    lengths = record_chain_lengths(inaccurate_llm, draft_k="adaptive", max_tokens=9, **options)
    assert lengths[:6] == [4, 3, 2, 1, 1, 1]


def test_rejection_sampling_matches_greedy_decoding_at_zero_temperature(tiny):
    llm = load_llm(tiny, tiny)
    result = llm.generate("hi", max_tokens=50, acceptance="ratio")
    assert result.tokens == llm.generate("hi", max_tokens=50, speculate=False).tokens
    assert 0 < result.stats.drafted <= 4 * result.stats.passes


def test_acceptance_rate_equals_distribution_overlap(tmp_path):
    llm = load_scripted_llm(tmp_path, np.log([[0.6, 0.3, 0.1]] * 3), np.log([[0.2, 0.3, 0.5]] * 3))
    options = {"temperature": 1, "acceptance": "ratio", "draft_k": 1, "max_tokens": 500}
    all_stats = [llm.generate([0], seed=seed, **options).stats for seed in range(8)]
    accepted_count = sum(stats.accepted for stats in all_stats)
    drafted_count = sum(stats.drafted for stats in all_stats)
    assert accepted_count / drafted_count == pytest.approx(0.2 + 0.3 + 0.1, abs=0.03)


def test_transition_frequencies_match_processed_target_distribution(tmp_path):
    """Covers a different draft vocabulary size, top-k, and a processor on the target only."""
    rng = np.random.default_rng(0)
    target_table = rng.normal(size=(4, 4))
    bias = torch.tensor([0.0, 1, 0, 0])
    llm = load_scripted_llm(tmp_path, target_table, rng.normal(size=(3, 3)))
    processors = [lambda _, scores: scores + bias]
    options = {"temperature": 0.8, "top_k": 3, "logits_processors": processors}
    counts = np.zeros((4, 4))
    for seed in range(12):
        tokens = llm.generate([0], seed=seed, acceptance="ratio", max_tokens=500, **options).tokens
        np.add.at(counts, (tokens[:-1], tokens[1:]), 1)
    logits = (torch.tensor(target_table) + bias) / 0.8
    expected = logits.scatter(1, logits.argmin(1, keepdim=True), -torch.inf).softmax(1).numpy()
    is_possible = expected > 0
    assert not counts[~is_possible].any()
    expected *= counts.sum(1, keepdims=True)
    assert chisquare(counts[is_possible], expected[is_possible], ddof=3).pvalue > 1e-3
