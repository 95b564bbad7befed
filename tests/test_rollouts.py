"""Samples, per-prompt settings and the async API."""

import asyncio

import model_factories
import pytest

SAMPLING = {"temperature": 1.0, "max_tokens": 12}


@pytest.fixture(scope="module")
def llm(tiny):
    return model_factories.load_llm(tiny, "lookup")


def test_samples_are_independent_and_share_one_prefill(llm):
    prompt = "a long prompt " * 20
    llm.forget()
    results = llm.generate_samples(prompt, n=8, seed=1, **SAMPLING)
    assert len({tuple(result.tokens) for result in results}) == 8
    assert results[0].tokens == llm.generate(prompt, seed=1, **SAMPLING).tokens
    prefilled_count = sum(item.stats.prompt_tokens - item.stats.cached_tokens for item in results)
    assert prefilled_count <= results[0].stats.prompt_tokens + 7


def test_batch_settings_override_options_for_each_prompt(llm, capsys):
    settings = [{"seed": 1}, {"seed": 2, "max_tokens": 3}, {"choices": ["x"], "seed": None}]
    options = SAMPLING | {"seed": 5, "regex": "[a-z]{20}"}
    results = llm.generate_batch(["a"] * 3, settings=settings, progress=True, **options)
    expected = [llm.generate("a", **options | override).text for override in settings[:2]]
    assert [result.text for result in results] == [*expected, "x"]
    output = capsys.readouterr()
    assert "100%" in output.err and not output.out
    with pytest.raises(ValueError, match="3 dicts for 1 prompts"):
        llm.generate_batch(["a"], settings=settings)
    with pytest.raises(TypeError, match="prompt 1: unknown setting 'sed'"):
        llm.generate_batch(["a", "b"], settings=[{}, {"sed": 1}])


def test_async_results_match_synchronous_ones_that_run_meanwhile(llm):
    async def collect_stream():
        chunks = llm.stream_async("b", max_tokens=20)
        return [token async for chunk in chunks for token in chunk.tokens]

    async def run_all():
        in_thread = asyncio.to_thread(llm.generate, "c", max_tokens=20)
        return await asyncio.gather(
            llm.generate_async("a", max_tokens=20), collect_stream(), in_thread
        )

    expected = [result.tokens for result in llm.generate_batch(["a", "b", "c"], max_tokens=20)]
    for _ in range(2):  # Each run has a new event loop.
        first, second_tokens, third = asyncio.run(run_all())
        assert [first.tokens, second_tokens, third.tokens] == expected


def test_canceling_a_task_ends_its_request(llm):
    lengths = []

    async def cancel_after_first_token():
        loop = asyncio.get_running_loop()

        def cancel_task(token_ids, scores):
            lengths.append(token_ids.shape[1])
            loop.call_soon_threadsafe(task.cancel)
            asyncio.run_coroutine_threadsafe(asyncio.wait([task]), loop).result()
            return scores

        task = asyncio.create_task(llm.generate_async("a", logits_processors=[cancel_task]))
        with pytest.raises(asyncio.CancelledError):
            await task
        await asyncio.to_thread(llm.async_engine.close)

    asyncio.run(cancel_after_first_token())
    assert len(lengths) == 1
    assert llm.async_engine.load[:2] == (0, 0)


def test_async_error_reaches_only_its_caller(llm):
    async def run_both():
        failing = llm.generate_async("a", logits_processors=[lambda *_: 1 / 0])
        return await asyncio.gather(
            failing, llm.generate_async("b", max_tokens=5), return_exceptions=True
        )

    error, result = asyncio.run(run_both())
    assert isinstance(error, ZeroDivisionError) and len(result.tokens) == 5
