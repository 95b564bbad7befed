"""Output equals non-speculative decoding, with any drafter and batch size."""

import random

import model_factories
import pytest
import torch

SAMPLING_OPTIONS = [{}, {"temperature": 0.8, "top_p": 0.9, "seed": 5, "repetition_penalty": 1.1}]


@pytest.fixture(scope="module")
def perturbed_model(tmp_path_factory):
    """A perturbed copy of `tiny`, which agrees with it on most tokens."""
    model = model_factories.create_random_model()
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter) * 0.01
    return model_factories.save_model(model, tmp_path_factory.mktemp("perturbed"))


@pytest.mark.parametrize("options", SAMPLING_OPTIONS)
@pytest.mark.parametrize("weights", ["auto", "float32", "int8", "int4"])
def test_drafters_and_batching_preserve_output(tiny, perturbed_model, weights, options):
    rng = random.Random(0)
    prompts = [rng.choices(range(256), k=length) for length in (1, 8, 150)]
    baseline_llm = model_factories.load_llm(tiny, weights=weights)
    expected = [
        baseline_llm.generate(prompt, max_tokens=256, **options).tokens for prompt in prompts
    ]
    for draft in ("lookup", perturbed_model, ["lookup", perturbed_model, tiny]):
        llm = model_factories.load_llm(tiny, draft, weights=weights)
        results = llm.generate_batch(prompts, max_tokens=256, **options)
        assert [result.tokens for result in results] == expected
        assert llm.generate(prompts[1], max_tokens=256, **options).tokens == expected[1]
        assert all(result.stats.accepted for result in results)


def test_batch_larger_than_max_sequences_preserves_output(tiny, perturbed_model):
    llm = model_factories.load_llm(tiny, ["lookup", perturbed_model])
    rng = random.Random(1)
    prompts = [rng.choices(range(256), k=rng.randrange(1, 90)) for _ in range(70)]
    results = llm.generate_batch(prompts, max_tokens=12)
    expected = [
        llm.generate(prompt_ids, max_tokens=12, speculate=False).tokens for prompt_ids in prompts
    ]
    assert [result.tokens for result in results] == expected


def test_repetition_penalty_ignores_padding_in_ragged_batches(tmp_path):
    model = model_factories.create_random_model(pad_token_id=0)
    llm = model_factories.load_llm(
        model_factories.save_model(model, tmp_path, eos_token_id=0, pad_token_id=0), "lookup"
    )
    prompts = [[7], [3, 0, 4, 1, 5, 9, 2, 6]]
    options = {"repetition_penalty": 1.7}
    results = llm.generate_batch(prompts, max_tokens=30, **options)
    for prompt, result in zip(prompts, results, strict=True):
        ids = torch.tensor([prompt])
        mask = torch.ones_like(ids)
        expected = model.generate(
            ids, attention_mask=mask, max_new_tokens=30, eos_token_id=0, **options
        )
        assert result.tokens == expected[0, len(prompt) :].tolist()


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_rejections_across_a_sliding_window(backend, perturbed_model, tmp_path):
    model = model_factories.create_random_model("mistral", sliding_window=8)
    prompt = [1, 2, 3, 1, 2, 3]
    llm = model_factories.load_llm(
        model_factories.save_model(model, tmp_path), ["lookup", perturbed_model], backend=backend
    )
    result = llm.generate(prompt, max_tokens=60)
    assert (
        result.tokens == model.generate(torch.tensor([prompt]), max_new_tokens=60)[0, 6:].tolist()
    )
    assert 0 < result.stats.accepted < result.stats.drafted


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_cached_prefix_is_reused(tiny, perturbed_model, backend):
    llm = model_factories.load_llm(tiny, perturbed_model, backend=backend, weights="float32")
    prompt = list(range(100))
    cold = llm.generate(prompt, max_tokens=20)
    next_turn = [*prompt, *cold.tokens, 5, 6]
    warm = [
        llm.generate(prompt_ids, max_tokens=20)
        for prompt_ids in (next_turn, prompt, [*prompt[:-1], 7])
    ]
    assert [result.stats.cached_tokens for result in (cold, *warm)] == [0, 119, 99, 99]
    for token_ids, result in zip((next_turn, prompt, [*prompt[:-1], 7]), warm, strict=True):
        llm.forget()
        repeated = llm.generate(token_ids, max_tokens=20)
        assert (repeated.tokens, repeated.stats.cached_tokens) == (result.tokens, 0)


def test_requests_are_queued_when_the_cache_budget_is_exhausted(tiny):
    llm = model_factories.load_llm(tiny)
    prompts = [[row] * 200 for row in range(6)]
    expected = llm.generate_batch(prompts, max_tokens=30)
    engine = llm.engine
    batch_sizes = []
    engine.scheduler.budget = 1
    compute_logits = engine.model.compute_logits

    def record_batch_size(sequence_inputs):
        batch_sizes.append(len(sequence_inputs))
        return compute_logits(sequence_inputs)

    engine.model.compute_logits = record_batch_size
    llm.forget()
    results = llm.generate_batch(prompts, max_tokens=30)
    assert [result.tokens for result in results] == [result.tokens for result in expected]
    assert max(batch_sizes) == 1


def test_preempted_request_is_recomputed(tiny, perturbed_model):
    llm = model_factories.load_llm(tiny, ["lookup", perturbed_model])
    prompts = [[row] * 9 for row in range(6)]
    options = {"max_tokens": 300, "temperature": 1, "seed": 1, "frequency_penalty": 0.2}
    options["min_tokens"] = 300
    expected = llm.generate_batch(prompts, **options)
    engine = llm.engine
    cached_token_counts = []
    recomputed_inputs = []
    engine.scheduler.budget = 8 * 16384  # eight pages of 64 tokens
    compute_logits = engine.model.compute_logits

    def record_pass(sequence_inputs):
        cached_token_counts.append(
            sum(len(sequence_input.cache) for sequence_input in sequence_inputs)
        )
        recomputed_inputs.extend(
            rows
            for rows in sequence_inputs
            if len(rows.tokens) - rows.logit_count > len(prompts[0])
        )
        return compute_logits(sequence_inputs)

    engine.model.compute_logits = record_pass
    llm.forget()
    results = llm.generate_batch(prompts, **options)
    assert [result.tokens for result in results] == [result.tokens for result in expected]
    assert recomputed_inputs and max(cached_token_counts) <= 8 * 64


def test_pass_failure_is_isolated_to_one_request(tiny):
    llm = model_factories.load_llm(tiny, "lookup")
    expected = llm.generate([1, 2], max_tokens=40).tokens
    compute_logits = llm.engine.model.compute_logits

    def fail_for_one_prompt(sequence_inputs):
        if any(sequence_input.cache.tokens[:2] == [9, 9] for sequence_input in sequence_inputs):
            raise MemoryError
        return compute_logits(sequence_inputs)

    llm.engine.model.compute_logits = fail_for_one_prompt
    valid_request, failing_request = (
        llm.request(prompt, max_tokens=40) for prompt in ([1, 2], [9, 9, 9])
    )
    for request in (valid_request, failing_request):
        llm.engine.submit(request)
    assert llm.result(valid_request).tokens == expected
    with pytest.raises(MemoryError):
        llm.result(failing_request)


def test_running_requests_share_a_prefix(tiny):
    results = model_factories.load_llm(tiny).generate_batch(
        [[*range(250), index] for index in range(4)], max_tokens=9
    )
    assert [result.stats.cached_tokens for result in results] == [0, 128, 250, 250]


def test_owners_share_no_prefix_cache_or_lookup_table(tiny, perturbed_model):
    def generate_stats(llm, owner):
        request = llm.request(list(range(40)), max_tokens=40)
        request.owner = owner
        llm.engine.submit(request)
        return llm.result(request).stats

    llm = model_factories.load_llm(tiny, "lookup")
    first, repeated, other = (generate_stats(llm, owner) for owner in "aab")
    assert (first.cached_tokens, repeated.cached_tokens, other.cached_tokens) == (0, 39, 0)
    assert repeated.accepted > 1.5 * max(first.accepted, other.accepted)
    llm = model_factories.load_llm(tiny, perturbed_model)
    generate_stats(llm, "a")
    prefix_cache = llm.engine.speculator.drafters[0].prefix_cache
    assert [len(prefix_cache.match_prefix(list(range(40)), owner)) for owner in "ab"] == [39, 0]
