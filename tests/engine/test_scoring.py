import math

import model_factories
import numpy as np
import pytest
import torch
import transformers

PROMPT = [5, 6, 7, 8, 5, 6]


@pytest.fixture(scope="module")
def llm(tiny):
    return model_factories.load_llm(tiny, ["lookup", tiny])


@pytest.fixture
def passes(llm, monkeypatch):
    """The (row count, logit count) of each target pass."""
    llm.forget()
    records = []
    compute_logits = llm.engine.model.compute_logits

    def record_pass(inputs):
        records.append((sum(len(x.tokens) for x in inputs), sum(x.logit_count for x in inputs)))
        return compute_logits(inputs)

    monkeypatch.setattr(llm.engine.model, "compute_logits", record_pass)
    return records


def create_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count).tolist()


def test_logprobs_match_transformers(tmp_path):
    model = model_factories.create_random_model()
    llm = model_factories.load_llm(model_factories.save_model(model, tmp_path), None)
    token_ids = create_tokens(300)
    with torch.no_grad():
        expected = model(torch.tensor([token_ids])).logits[0, 139:-1].log_softmax(-1)
    logprobs = llm.compute_logprobs(token_ids[:140], token_ids[140:], logprobs=2)
    assert [entry.token for entry in logprobs] == token_ids[140:]
    actual = [[entry.logprob, *entry.top.values()] for entry in logprobs]
    columns = [expected[range(160), token_ids[140:]][:, None], expected.topk(2).values]
    np.testing.assert_allclose(actual, torch.cat(columns, 1), atol=1e-4)


@pytest.mark.parametrize("mode", ["raw", "processed"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.7, "top_p": 0.8, "top_k": 40, "repetition_penalty": 1.3},
        {"temperature": 1.2, "regex": "[a-f]{20}", "logit_bias": {97: 2.0}},
    ],
)
def test_rollout_logprobs_equal_scored_logprobs(llm, mode, options):
    options = options | {"logprobs": 3, "logprobs_mode": mode, "max_tokens": 40, "seed": 1}
    for result in llm.generate_samples(PROMPT, 2, **options):
        assert llm.compute_logprobs(PROMPT, result.tokens, **options) == result.logprobs


def test_processed_logprobs_match_transformers_warpers(llm):
    options = {"temperature": 0.7, "top_k": 9, "top_p": 0.8, "seed": 0, "max_tokens": 1}
    result = llm.generate(PROMPT, logprobs=20, logprobs_mode="processed", **options)
    scores = llm.logits(PROMPT)[-1:] / 0.7
    for warper in transformers.TopKLogitsWarper(9), transformers.TopPLogitsWarper(0.8):
        scores = warper(None, scores)
    expected = enumerate(scores[0].log_softmax(-1).tolist())
    expected = {token: logprob for token, logprob in expected if logprob > -math.inf}
    assert result.logprobs[0].top == pytest.approx(expected, abs=1e-5)
    assert result.tokens == llm.generate(PROMPT, **options).tokens


def test_processed_logprobs_equal_raw_ones_at_temperature_one(llm):
    options = {"temperature": 1.0, "seed": 3, "max_tokens": 20, "logprobs": 2}
    processed = llm.generate(PROMPT, logprobs_mode="processed", **options)
    assert processed.logprobs == llm.generate(PROMPT, **options).logprobs


@pytest.mark.parametrize("prompt_length", [1, 2, 300])
@pytest.mark.parametrize("generates", [False, True])
def test_prompt_is_scored_in_its_only_prefill(llm, passes, prompt_length, generates):
    prompt = create_tokens(prompt_length)
    options = {"max_tokens": 3, "logprobs": 1, "speculate": False}
    request = llm.request(prompt, **options)
    request.score_prompt(generates)
    llm.engine.submit(request)
    result = llm.result(request)
    assert sum(row_count for row_count, _ in passes) <= prompt_length + 2
    assert request.scored_logprobs == llm.compute_logprobs(prompt[:1], prompt[1:], logprobs=1)
    assert result.logprobs == (llm.generate(prompt, **options).logprobs if generates else [])


def test_logits_in_memory_are_bounded_for_concurrent_requests(llm, passes):
    requests = [llm.request(create_tokens(200, seed)) for seed in range(6)]
    for request in requests:
        request.score_prompt(generates=False)
        llm.engine.submit(request)
    assert [llm.result(request).tokens for request in requests] == [[]] * 6
    assert max(logit_count for _, logit_count in passes) <= llm.engine.model.limits.prefill_rows


def test_shared_context_is_prefilled_once(llm, passes):
    context = create_tokens(400)
    llm.generate_samples(context, 8, max_tokens=1, temperature=1.0)
    for seed in range(4):
        llm.compute_logprobs(context, create_tokens(3, seed))
    # Each later sample may recompute up to 16 tokens instead of waiting for one more pass.
    assert sum(row_count for row_count, _ in passes) <= 400 + 7 * 16 + 4 * 3


def test_text_continuation_is_tokenized_without_special_tokens(llm):
    assert [entry.token for entry in llm.compute_logprobs("ab", " cd")] == llm.encode("ab cd")[-3:]
    assert llm.compute_logprobs("ab", "") == []


@pytest.mark.parametrize(
    ("continuation", "message"),
    [
        ([260], "continuation: token id 260"),
        ([1] * 507, "continuation has 507 tokens"),
        ([{"role": "user", "content": "a"}], "not a list of messages"),
    ],
)
def test_invalid_continuation_is_rejected(llm, continuation, message):
    with pytest.raises((TypeError, ValueError), match=message):
        llm.compute_logprobs(PROMPT, continuation)
