"""Stop conditions, length limits and streaming when one pass accepts several tokens."""

import model_factories
import pytest
from model_factories import EOS, create_successor_table

A, B, C, D = range(4)


def create_cyclic_llm(scripted, text, **generation_config):
    """Return an LLM that repeats `text`, whose bytes must be distinct, and a prompt of two cycles
    without the last byte."""
    cycle = list(text if isinstance(text, bytes) else text.encode())
    table = create_successor_table(258, zip(cycle, [*cycle[1:], cycle[0]], strict=True))
    llm = scripted(table, model_factories.create_byte_tokenizer(), **generation_config)
    # The prefill pass samples the last byte, so speculation starts at the beginning of a cycle.
    return llm, [*cycle, *cycle][:-1]


@pytest.mark.parametrize("eos", [C, [C], [7, C]])
def test_eos_among_accepted_tokens_ends_the_completion(scripted, eos):
    llm = scripted(create_successor_table(8, {A: B, B: C, C: D, D: A}), eos_token_id=eos)
    for prompt, tokens in ([A, B, C, D, A], [B, C]), ([A, B, C, D, A, B, C], [D, A, B, C]):
        result = llm.generate(prompt, max_tokens=20)
        assert (result.tokens, result.finish_reason) == (tokens, "stop")


@pytest.mark.parametrize("max_tokens", [1, 2, 3, 7])
def test_accepted_tokens_never_exceed_max_tokens(scripted, max_tokens):
    llm = scripted(create_successor_table(3, {A: B, B: C, C: A}))
    result = llm.generate([A, B, C, A, B, C, A], max_tokens=max_tokens)
    assert (result.tokens, result.finish_reason) == (([B, C, A] * 3)[:max_tokens], "length")


def test_first_of_stop_string_and_max_tokens_sets_finish_reason(scripted):
    llm, prompt = create_cyclic_llm(scripted, "AB.CDE_")
    for max_tokens, finish_reason in (6, "stop"), (4, "stop"), (3, "length"):
        result = llm.generate(prompt, stop=".", max_tokens=max_tokens)
        assert (result.text, result.finish_reason) == ("_AB", finish_reason)


@pytest.mark.parametrize(
    ("stop", "text"),
    [("\n", "_"), ("cdef", "_\nab"), (["fg", "bc"], "_\na"), ("h_\n", "_\nabcdefg"), ("_", "")],
)
def test_stream_is_truncated_before_the_first_stop_string(scripted, stop, text):
    llm, prompt = create_cyclic_llm(scripted, "\nabcdefgh_")
    assert "".join(chunk.text for chunk in llm.stream(prompt, stop=stop, max_tokens=30)) == text


def test_partial_stop_string_is_buffered_then_released(scripted):
    llm, prompt = create_cyclic_llm(scripted, "abcd_")
    chunks = llm.stream(prompt, stop="abX", max_tokens=7)
    assert [chunk.text for chunk in chunks] == ["_", "", "", "abc", "d", "_", "a"]


def test_tokens_logprobs_and_stats_end_at_the_stop_string(scripted):
    llm, prompt = create_cyclic_llm(scripted, "ABCD_")
    result = llm.generate(prompt, stop="B", logprobs=2, max_tokens=9)
    baseline = llm.generate(prompt, stop="B", logprobs=2, max_tokens=9, speculate=False)
    assert (result.text, result.tokens, result.stats.new_tokens) == ("_A", list(b"_AB"), 3)
    assert result.logprobs == baseline.logprobs
    assert [entry.token for entry in result.logprobs] == result.tokens


def test_eos_is_in_tokens_but_not_in_text(scripted):
    table = create_successor_table(258, {65: 66, 66: EOS})
    llm = scripted(table, model_factories.create_byte_tokenizer(), eos_token_id=EOS)
    result = llm.generate("A")
    assert (result.text, result.tokens, result.finish_reason) == ("B", [66, EOS], "stop")


@pytest.mark.parametrize("max_tokens", range(1, 11))
def test_characters_spanning_tokens_are_streamed_intact(scripted, max_tokens):
    llm, prompt = create_cyclic_llm(scripted, "😀한_")
    chunks = list(llm.stream(prompt, max_tokens=max_tokens))
    expected = ("_😀한" * 2).encode()[:max_tokens].decode(errors="replace")
    assert "".join(chunk.text for chunk in chunks) == expected
    assert llm.generate(prompt, max_tokens=max_tokens).text == expected
    assert not any("\ufffd" in chunk.text for chunk in chunks[:-1])


def test_context_length_limits_completion_and_prompt(scripted):
    table = create_successor_table(3, {A: B, B: C, C: A})
    llm = scripted(table, config={"max_position_embeddings": 16})
    token_ids = [A, B, C] * 6
    for length in (5, 14, 15):
        result = llm.generate(token_ids[:length], max_tokens=50)
        assert (result.tokens, result.finish_reason) == (token_ids[length:16], "length")
    for length in (16, 17):
        with pytest.raises(ValueError, match=f"{length} tokens.*context of 16"):
            llm.generate(token_ids[:length])


def test_cyclic_model_accepts_multiple_tokens_per_pass(scripted, drafter):
    llm, prompt = create_cyclic_llm(scripted, "abcdefgh_")
    stats = llm.generate(prompt, max_tokens=20).stats
    if drafter == "none":
        assert (stats.passes, stats.accepted) == (19, 0)
    elif drafter != "bad":
        assert stats.passes <= 4
        assert stats.passes + stats.accepted == 19
