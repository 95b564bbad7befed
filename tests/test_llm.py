"""The public interface: prompts, settings, errors, interruptions and threads."""

import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import model_factories
import numpy as np
import pytest
import torch

import forerun


@pytest.fixture(scope="module")
def llm(tiny):
    return model_factories.load_llm(tiny, ["lookup", tiny])


@pytest.fixture(scope="module")
def expected(tiny):
    return model_factories.load_llm(tiny).generate("hello", max_tokens=80).tokens


def capture_prompt_ids(llm, prompt):
    seen_prefixes = []

    def record_token_ids(token_ids, scores):
        seen_prefixes.append(token_ids)
        return scores

    llm.generate(prompt, max_tokens=1, logits_processors=[record_token_ids])
    return seen_prefixes[0][0].tolist()


@pytest.mark.parametrize("options", [{"draft_k": 2}, {"acceptance": "ratio"}])
def test_setting_replaces_a_default_that_it_excludes(tiny, expected, options):
    llm = model_factories.load_llm(tiny, "lookup", tree=(4, 2, 2))
    assert llm.generate("hello", max_tokens=8, **options).tokens == expected[:8]
    assert llm.generate_batch(["hello"], max_tokens=8, **options)[0].tokens == expected[:8]


def test_every_prompt_type_has_one_bos(llm):
    chat = [{"role": "user", "content": "hi"}]
    reference = llm.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert (
        capture_prompt_ids(llm, chat) == reference == [model_factories.BOS, *b"[user]hi[assistant]"]
    )
    assert capture_prompt_ids(llm, "hi") == [model_factories.BOS, *b"hi"]
    for ids in ([5, 6], (5, 6), np.array([5, 6]), torch.tensor([5, 6]), [np.int32(5), 6]):
        assert capture_prompt_ids(llm, ids) == [5, 6]


@pytest.mark.parametrize(
    ("prompt", "error", "pattern"),
    [
        ("", ValueError, "empty"),
        ([], ValueError, "empty"),
        ([1, 260], ValueError, "260 is outside the vocabulary"),
        ([-1], ValueError, "-1 is outside the vocabulary"),
        ([2**70], ValueError, "outside the vocabulary"),
        ([1] * 512, ValueError, "512 tokens"),
        pytest.param("x" * 10**7, ValueError, "characters can't fit", id="huge"),
        ("\ud800", ValueError, "valid Unicode"),
        ([1.5], TypeError, "1.5"),
        (["a", "b"], TypeError, "messages or token ids"),
        (None, TypeError, "NoneType"),
        ([{"content": "hi"}], ValueError, "'role'"),
        ([{"role": "user", "content": 3}], ValueError, "must be a string"),
    ],
)
def test_invalid_prompt_raises(llm, prompt, error, pattern):
    for call in (llm.generate, llm.stream, lambda item: llm.generate_batch(["fine", item])):
        with pytest.raises(error, match=pattern):
            call(prompt)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("max_tokens", value) for value in (0, -1, 1.5, "3", True)],
        *[("temperature", value) for value in (-1, float("nan"), float("inf"), "hot")],
        *[("logit_bias", value) for value in ({260: 1}, {-1: 1}, {"a": 1}, {1: float("nan")}, [1])],
        *[("stop", value) for value in ("", [""], [1], 3)],
        ("top_p", 1.1),
        ("top_k", -1),
        ("min_p", 2),
        ("min_tokens", -1),
        ("repetition_penalty", 0),
        ("presence_penalty", float("nan")),
        ("seed", 2**64),
        ("logprobs", 101),
        ("logits_processors", [3]),
        ("acceptance", "lenient"),
        *[("draft_k", value) for value in (0, 49, "long")],
        ("num_beams", 4),
    ],
)
def test_invalid_setting_error_names_the_setting(llm, name, value):
    with pytest.raises((ValueError, TypeError), match=name.replace("_", ".").removesuffix("s")):
        llm.generate("hi", **{name: value})


@pytest.mark.parametrize(
    "options",
    [
        {"weights": "int3"},
        {"device": "tpu"},
        {"device": "cuda:99"},
        {"backend": "x"},
        {"threads": 0},
        {"draft": 3},
        {"weights": "int8", "backend": "torch"},
        {"kv_cache_dtype": "fp8"},
        {"kv_cache_dtype": "int8", "backend": "torch"},
    ],
)
def test_invalid_load_option_error_names_the_option(tiny, options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        forerun.load(tiny, **options)


def test_unset_settings_follow_the_generation_config(tiny, llm, tmp_path):
    model_directory = shutil.copytree(tiny, tmp_path / "model")
    config = '{"do_sample": true, "temperature": 0.6, "top_k": 4, "max_new_tokens": 15}'
    (model_directory / "generation_config.json").write_text(config)
    configured_llm = model_factories.load_llm(model_directory)
    explicit = llm.generate("hi", temperature=0.6, top_k=4, max_tokens=15, seed=1)
    assert configured_llm.generate("hi", seed=1).tokens == explicit.tokens
    assert (
        configured_llm.generate("hi", temperature=0).tokens
        == llm.generate("hi", max_tokens=15).tokens
    )


def test_unapplied_generation_config_key_warns(tmp_path):
    with pytest.warns(UserWarning, match="num_beams"):
        forerun.load(
            model_factories.save_model(model_factories.create_random_model(), tmp_path, num_beams=4)
        )


def test_concatenated_chunks_equal_the_result(llm):
    chunks = list(llm.stream("hello", max_tokens=40))
    result = llm.generate("hello", max_tokens=40)
    assert "".join(chunk.text for chunk in chunks) == result.text
    assert [token for chunk in chunks for token in chunk.tokens] == result.tokens
    assert [chunk.finish_reason for chunk in chunks] == [None] * 39 + ["length"]


def test_unread_stream_pauses_and_resumes(llm, expected):
    stream = llm.stream("hello", max_tokens=80)
    tokens = next(stream).tokens
    assert llm.generate("hello", max_tokens=80).tokens == expected
    assert tokens + [token for chunk in stream for token in chunk.tokens] == expected


def test_dropped_stream_stops_generating(llm, expected):
    calls = []

    def record_call(token_ids, scores):
        calls.append(1)
        return scores

    stream = llm.stream("other", logits_processors=[record_call])
    next(stream)
    del stream
    assert llm.generate("hello", max_tokens=80).tokens == expected
    assert len(calls) == 1


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_processor_exception_does_not_affect_other_requests(llm, expected, error):
    def raise_after_12_tokens(ids, scores):
        if ids.shape[1] > 12:
            raise error
        return scores

    concurrent_stream = llm.stream("hello", max_tokens=80)
    tokens = next(concurrent_stream).tokens
    with pytest.raises(error):
        llm.generate("other", logits_processors=[raise_after_12_tokens])
    assert tokens + [token for chunk in concurrent_stream for token in chunk.tokens] == expected


def test_engine_is_usable_after_an_interrupt_in_any_native_call(llm, expected, monkeypatch):
    from forerun.backends.cpu.pool import Pool

    run_pool = Pool.run
    countdown = [0]

    def run_then_interrupt(*arguments):
        run_pool(*arguments)
        countdown[0] -= 1
        if countdown[0] == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr(Pool, "run", run_then_interrupt)
    for call_count in range(1, 25):
        concurrent_stream = llm.stream("hello", max_tokens=80)
        tokens = next(concurrent_stream).tokens
        countdown[0] = call_count
        with pytest.raises(KeyboardInterrupt):
            llm.generate("other" * 30)
        assert tokens + [token for chunk in concurrent_stream for token in chunk.tokens] == expected


def test_reentrant_call_from_processor_raises_without_deadlock(llm):
    with pytest.raises(RuntimeError, match="can't call the LLM"):
        llm.generate("hi", logits_processors=[lambda ids, scores: llm.logits([1])])


def test_concurrent_calls_match_sequential_calls(llm):
    rng = random.Random(0)
    prompts = [rng.choices(range(256), k=rng.randrange(1, 200)) for _ in range(24)]

    def run_all_methods(prompt):
        streamed = [chunk.tokens[0] for chunk in llm.stream(prompt, max_tokens=50)]
        return (
            streamed,
            llm.logits(prompt).sum(),
            llm.generate(prompt, temperature=1, seed=1, max_tokens=20).tokens,
        )

    sequential_results = list(map(run_all_methods, prompts))
    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(run_all_methods, prompts)) == sequential_results


def test_global_torch_state_is_unchanged(tiny):
    initial_state = torch.get_num_threads(), torch.is_grad_enabled(), torch.get_rng_state().tolist()
    forerun.load(tiny, weights="int8").generate("hi", max_tokens=4, temperature=1)
    assert (
        torch.get_num_threads(),
        torch.is_grad_enabled(),
        torch.get_rng_state().tolist(),
    ) == initial_state


@pytest.mark.parametrize("key", ["no_repeat_ngram_size", "bad_words_ids", "min_length"])
def test_generation_config_token_bans_match_transformers(key, tmp_path):
    model = model_factories.create_scripted_model(
        model_factories.create_successor_table(5, {1: 2, 2: 4, 4: 1}) + np.arange(5)
    )
    prompt = [1, 2, 1]
    config_values = {"no_repeat_ngram_size": 2, "bad_words_ids": [[1, 2]], "min_length": 9}
    config = {key: config_values[key], "eos_token_id": 4}
    llm = model_factories.load_llm(model_factories.save_model(model, tmp_path, **config), "lookup")
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=9, **config)[0, 3:].tolist()
    assert llm.generate(prompt, max_tokens=9).tokens == expected != [2, 4]
    assert llm.generate(prompt, logits_processors=[]).tokens == [2, 4]


def test_result_raises_for_unsubmitted_or_consumed_request(llm):
    request = llm.request("hello", max_tokens=2)
    with pytest.raises(ValueError, match="not submitted"):
        llm.result(request)
    llm.engine.submit(request)
    assert len(llm.result(request).tokens) == 2
    with pytest.raises(ValueError, match="already been read"):
        llm.result(request)
