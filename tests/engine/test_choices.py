"""Penalties, processors and sampling see only committed tokens, with any drafter."""

import itertools

import model_factories
import numpy as np
import pytest
import torch
from model_factories import create_successor_table
from scipy.stats import chisquare

A, B, C, X = range(4)


def create_constant_table(logits):
    return np.tile(np.array(logits, np.float32), (len(logits), 1))


def test_tied_logits_select_the_lowest_id(scripted):
    assert (
        scripted(create_constant_table([0, 3, 3, 3])).generate([X], max_tokens=9).tokens == [B] * 9
    )


def test_logits_one_ulp_apart_are_distinguished(scripted):
    llm = scripted(create_constant_table([0, 3, np.nextafter(np.float32(3), np.float32(4)), 3]))
    assert llm.generate([X], max_tokens=9).tokens == [C] * 9


def test_frequency_penalty_counts_every_accepted_token(scripted):
    llm = scripted(create_constant_table([2.5, 0, -9, -9]))
    assert llm.generate([A, A, A], frequency_penalty=1, max_tokens=5).tokens == [A, A, A, B, A]


def test_eos_is_allowed_immediately_after_min_tokens(scripted):
    llm = scripted(create_constant_table([1, 0, 0, 5]), eos_token_id=X)
    assert llm.generate([A, A], min_tokens=4).tokens == [A, A, A, A, X]


def test_rejected_draft_tokens_are_not_penalized(scripted):
    table = create_successor_table(6, {5: A, A: B, B: X}, strength=0.5)
    table[5, A] = table[A, B] = 9
    llm = scripted(table, draft_table=create_constant_table([0, 0, 0, 9, 0, 0]))
    assert llm.generate([5], presence_penalty=2, max_tokens=3).tokens == [A, B, X]


def test_tree_node_is_penalized_by_prompt_and_ancestors_only(scripted):
    llm = scripted(create_constant_table([4.0, 3.0, 2.9, 2.8]))
    result = llm.generate([A, A, A], repetition_penalty=2, max_tokens=5)
    assert result.tokens == [B, C, X, A, A]


def test_logit_bias_and_stateful_processor_apply_at_every_position(scripted):
    llm = scripted(create_constant_table([5, 4, 0, 0]), eos_token_id=X)
    seen_prefixes = []

    def force_eos_at_third_call(ids, scores):
        seen_prefixes.append(ids[0].tolist())
        return scores + 99 * torch.eye(4)[X] * (len(seen_prefixes) == 3)

    result = llm.generate([A, A], logit_bias={A: -100}, logits_processors=[force_eos_at_third_call])
    assert result.tokens == [B, B, X]
    assert seen_prefixes == [[A, A], [A, A, B], [A, A, B, B]]


def test_logprobs_come_from_the_target_model(scripted):
    table = np.random.default_rng(0).normal(size=(5, 5)).astype(np.float32)
    result = scripted(table).generate([A], max_tokens=8, logprobs=2, temperature=0.5, seed=1)
    expected = torch.tensor(table).log_softmax(1)[[A, *result.tokens[:-1]]]
    for entry, row in zip(result.logprobs, expected, strict=True):
        assert entry.logprob == pytest.approx(float(row[entry.token]), abs=1e-5)
        assert list(entry.top) == row.topk(2).indices.tolist()
        assert list(entry.top.values()) == pytest.approx(row.topk(2).values.tolist(), abs=1e-5)


DISTRIBUTIONS = [([0.6, 0.3, 0.1], [0.2, 0.3, 0.5], 0.5), ([0.51, 0.49], [0.51, 0.49], 1.0)]


def sample_completions(llm, seeds, **options):
    """Positions are independent here, so each completion of 500 tokens holds 250 pairs."""
    completions = []
    for batch_seeds in itertools.batched(seeds, 16):
        requests = [llm.request([A], seed=seed, max_tokens=500, **options) for seed in batch_seeds]
        llm.engine.scheduler.waiting += requests
        completions += [llm.result(request).tokens for request in requests]
    return completions


def check_pair_frequencies(completions, target, temperature):
    pairs = np.array(completions).reshape(-1, 2)
    weights = np.array(target) ** (1 / temperature)
    probabilities = weights / weights.sum()
    counts = np.bincount(pairs[:, 0] * len(target) + pairs[:, 1], minlength=len(target) ** 2)
    expected_counts = np.outer(probabilities, probabilities).ravel() * len(pairs)
    assert chisquare(counts, expected_counts).pvalue > 1e-3


@pytest.mark.parametrize(("target", "draft", "temperature"), DISTRIBUTIONS)
def test_rejection_sampling_has_the_target_distribution(scripted, target, draft, temperature):
    llm = scripted(
        create_constant_table(np.log(target)), draft_table=create_constant_table(np.log(draft))
    )
    completions = sample_completions(llm, range(80), temperature=temperature, acceptance="ratio")
    check_pair_frequencies(completions, target, temperature)


@pytest.fixture(scope="module", params=DISTRIBUTIONS)
def plain_samples(request, tmp_path_factory):
    """A row of DISTRIBUTIONS, and plain decoding's completion for each of 80 seeds."""
    target, _, temperature = request.param
    model = model_factories.create_scripted_model(create_constant_table(np.log(target)))
    directory = model_factories.save_model(model, tmp_path_factory.mktemp("plain"))
    llm = model_factories.load_llm(directory)
    return request.param, sample_completions(llm, range(80), temperature=temperature)


def test_keyed_sampling_has_the_target_distribution(plain_samples):
    (target, _, temperature), completions = plain_samples
    check_pair_frequencies(completions, target, temperature)


def test_every_drafter_reproduces_the_keyed_samples(scripted, plain_samples):
    """Equal tokens imply the equal distribution, and take far fewer samples to check."""
    (target, draft, temperature), completions = plain_samples
    llm = scripted(
        create_constant_table(np.log(target)), draft_table=create_constant_table(np.log(draft))
    )
    assert sample_completions(llm, range(8), temperature=temperature) == completions[:8]


def test_seed_determines_the_output(scripted):
    llm = scripted(create_constant_table([0.0] * 8))
    options = {"seed": 42, "temperature": 2, "max_tokens": 10}
    expected = llm.generate([A], **options).tokens
    assert llm.generate([A], **options).tokens == expected
    assert llm.generate_batch([[B, C, C], [A]], **options)[1].tokens == expected
    assert llm.generate([A], speculate=False, **options).tokens == expected
    assert llm.generate([A], **options | {"seed": 43}).tokens != expected


def test_unseeded_requests_are_independent(scripted):
    llm = scripted(create_constant_table([0.0] * 8))
    results = [llm.generate([A], temperature=1, max_tokens=20) for _ in range(10)]
    results += llm.generate_batch([[A]] * 10, temperature=1, max_tokens=20)
    assert len({tuple(result.tokens) for result in results}) == 20
