"""Prefix reuse on models whose state can't be truncated: sliding windows and recurrent layers."""

import random

import model_factories
import pytest
import torch
from cache_checks import interrupt_at_each_line

from forerun.kv_cache.prefix_cache import GENERATION_PROMPT_LENGTH
from forerun.kv_cache.sequence_cache import SequenceKVCache

OPTIONS = {"max_tokens": 12, "temperature": 1.0, "seed": 3, "logprobs": 1}
CONFIGS = {
    "gemma3_text": {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
}


@pytest.fixture(scope="module", params=CONFIGS)
def directory(request, tmp_path_factory):
    config = CONFIGS[request.param] | {"max_position_embeddings": 2048}
    model = model_factories.create_random_model(request.param, **config)
    return model_factories.save_model(model, tmp_path_factory.mktemp("snapshots"))


@pytest.fixture
def llm(directory):
    return model_factories.load_llm(directory, "lookup", backend="native")


def create_tokens(length, seed=0):
    return random.Random(seed).choices(range(256), k=length)


def assert_equals_uncached(llm, prompt, result, **options):
    llm.forget()
    expected = llm.generate(prompt, speculate=False, **OPTIONS | options)
    assert (result.tokens, result.logprobs) == (expected.tokens, expected.logprobs)


@pytest.mark.parametrize("strips_reasoning", [False, True])
def test_each_turn_prefills_about_its_new_tokens(llm, strips_reasoning):
    llm.engine.scheduler.prefix_cache.budget = 0
    prompt = create_tokens(200)
    result = llm.generate(prompt, **OPTIONS | {"max_tokens": 140})
    for turn in range(1, 3):
        if strips_reasoning:  # The generation prompt's last tokens go, and so does the reply.
            min_cached_count = len(prompt) - 1 - GENERATION_PROMPT_LENGTH
            prompt = prompt[:-4] + create_tokens(70, turn)
        else:
            min_cached_count = len(prompt) + len(result.tokens) - 1
            prompt = prompt + result.tokens + create_tokens(70, turn)
        result = llm.generate(prompt, **OPTIONS)
        assert result.stats.cached_tokens >= min_cached_count
    assert_equals_uncached(llm, prompt, result)


def test_samples_of_one_prompt_cost_one_prefill(llm):
    prompt = create_tokens(200)
    results = llm.generate_batch([prompt] * 3, **OPTIONS)
    results.append(llm.generate(prompt, **OPTIONS))
    assert [result.stats.cached_tokens for result in results] == [0, 199, 199, 199]
    assert_equals_uncached(llm, prompt, results[-1])
    assert all(result.logprobs == results[0].logprobs for result in results)


def test_rollback_continues_from_a_snapshot(llm):
    prompt = create_tokens(200)
    request = llm.request(prompt, max_tokens=500, temperature=0.0)
    llm.engine.submit(request)
    while len(request.token_ids) < 340:
        llm.engine.step()
    expected = request.token_ids[:220]
    del request.token_ids[205:]
    llm.engine.scheduler.roll_back(request)
    assert 199 <= len(request.cache) <= 204
    while len(request.token_ids) < 220:
        llm.engine.step()
    assert request.token_ids[:220] == expected


def test_draft_model_reuses_its_prefix_in_the_next_turn(directory):
    llm = model_factories.load_llm(directory, directory, backend="native")
    [drafter] = llm.engine.speculator.drafters
    prompt = create_tokens(200)
    llm.generate(prompt, draft_k=3, **OPTIONS)
    prompt = prompt[:-4] + create_tokens(20, seed=1)
    with drafter.prefix_cache.match_prefix(prompt, prompt_length=0) as cache:
        assert len(cache) >= 199 - GENERATION_PROMPT_LENGTH
    result = llm.generate(prompt, draft_k=3, **OPTIONS)
    llm.forget()
    expected = llm.generate(prompt, draft_k=3, **OPTIONS)
    assert result.tokens == expected.tokens
    assert result.stats.accepted == expected.stats.accepted > 0


def test_failed_pass_leaves_the_other_sequences_exact(llm):
    model = llm.engine.model
    run_layers = model.run_layers
    pass_indices = iter(range(1000))

    def fail_after_the_third_pass(*arguments, **options):
        hidden_states = run_layers(*arguments, **options)
        if next(pass_indices) == 2:
            raise MemoryError
        return hidden_states

    model.run_layers = fail_after_the_third_pass
    prompts = [create_tokens(30, seed) for seed in range(2)]
    for prompt, result in zip(prompts, llm.generate_batch(prompts, **OPTIONS), strict=True):
        assert_equals_uncached(llm, prompt, result)


@pytest.mark.parametrize("directory", ["qwen3_5_text"], indirect=True)
def test_recurrent_state_is_exact_after_an_interrupt_at_any_line(llm):
    """The interrupts occur in another request's steps, which this one shares."""
    prompt = create_tokens(5)
    options = OPTIONS | {"max_tokens": 4, "speculate": False}
    expected = llm.generate(prompt, **options).logprobs
    requests = []

    def generate_beside_a_request():
        requests.append(llm.request(prompt, **options))
        llm.engine.submit(requests[-1])
        llm.generate(prompt[::-1], max_tokens=3, speculate=False)

    modules = "forerun.kv_cache", "forerun.backends.recurrent", "forerun.backends.cpu.recurrent"
    for _ in interrupt_at_each_line(generate_beside_a_request, modules):
        assert llm.result(requests[-1]).logprobs == expected


@pytest.mark.parametrize("directory", ["lfm2"], indirect=True)
def test_leak_check_detects_a_missing_release(llm, cache_tracker, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(SequenceKVCache, "__exit__", lambda *_: None)
        llm.logits([1, 2])
    assert cache_tracker.end_test()


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_windowed_model_matches_transformers_with_bounded_memory(tmp_path, backend):
    model = model_factories.create_random_model("mistral", sliding_window=20)
    llm = model_factories.load_llm(model_factories.save_model(model, tmp_path), backend=backend)
    [pool] = llm.engine.model.cache_manager.pools
    prompt = create_tokens(500)
    with torch.inference_mode():  # whose blocks are then recycled outside it
        logits = llm.logits(prompt)
    torch.testing.assert_close(logits, model(torch.tensor([prompt])).logits[0], atol=1e-3, rtol=0)
    assert torch.equal(llm.logits(prompt), logits)
    assert len(pool.blocks) <= 4  # the window, its margin and a chunk
