"""Incremental decoding and stop strings."""

import itertools
import random

import model_factories
import numpy as np
import pytest
import tokenizers
import transformers
from model_factories import EOS, create_successor_table

from forerun.chat.reply import ReplyDecoder, TextOptions
from forerun.chat.syntax import ReplySyntax
from forerun.chat.token_decoder import TokenDecoder
from forerun.chat.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def byte_level_tokenizer():
    return transformers.AutoTokenizer.from_pretrained(model_factories.SMALL_MODEL_ID)


@pytest.fixture(scope="module", params=["byte_level_tokenizer", "llama_tokenizer"])
def tokenizer(request):
    return Tokenizer("test", request.getfixturevalue(request.param))


def stream_text(tokenizer, tokens, prompt_ids=(), stops=()):
    options = TextOptions(tokenizer.special_tokens, tokenizer.special_tokens, stops)
    decoder = ReplyDecoder(TokenDecoder(tokenizer, prompt_ids), ReplySyntax(), options)
    text = ""
    for token in tokens:
        decoder.append_token(token)
        text += decoder.take_delta().text
    message = decoder.finish_message()
    text += decoder.take_delta().text
    assert message == {"role": "assistant", "content": text}
    return text


def test_streamed_text_matches_tokenizer_decode(byte_level_tokenizer):
    tokenizer = Tokenizer("test", byte_level_tokenizer)
    rng = random.Random(0)
    pieces = [*byte_level_tokenizer.encode("😀 한국어 naïve 𝔘 東京 ok\ufffd"), 0, 1]  # noqa: RUF001
    for _ in range(300):
        tokens = rng.choices(pieces, k=rng.randrange(1, 25))
        expected = byte_level_tokenizer.decode(tokens, skip_special_tokens=True)
        assert stream_text(tokenizer, tokens) == expected


def test_continuation_text_is_correct_at_every_prompt_boundary(tokenizer):
    rng = random.Random(0)
    for _ in range(150):
        words = rng.choices(["こんにちは", "😀", " a", " ", "é", "\ufffd", "Ok", "\n"], k=5)
        text = "caf" + "".join(words)
        encoding = tokenizer.backend.encode(text, add_special_tokens=False)
        for index in range(1, len(encoding.ids)):
            expected = text[encoding.offsets[index][0] :]
            actual = stream_text(tokenizer, encoding.ids[index:], encoding.ids[:index])
            is_inside_character = encoding.offsets[index - 1][1] > encoding.offsets[index][0]
            if not (is_inside_character and expected.startswith("\ufffd")):
                assert actual == expected, (text, index)


def test_invalid_bytes_do_not_replace_their_neighbors(llama_tokenizer):
    tokenizer = Tokenizer("test", llama_tokenizer)
    tokens = [3 + byte for byte in "あ".encode() + b"\x80"]
    tokens += [llama_tokenizer.vocab["▁a"], 3 + 0xE3]
    assert stream_text(tokenizer, tokens) == "あ\ufffd a\ufffd"


@pytest.mark.parametrize(("prompt", "text"), [([], "a é a"), (["<s>"], "a é a"), (["b"], " a é a")])
def test_sentencepiece_spaces_and_byte_tokens(llama_tokenizer, prompt, text):
    get_ids = llama_tokenizer.convert_tokens_to_ids
    tokens = get_ids(["▁a", "<s>", "▁", "<0xC3>", "<0xA9>", "▁a"])
    assert stream_text(Tokenizer("test", llama_tokenizer), tokens, get_ids(prompt)) == text


def test_python_tokenizer_supports_streaming():
    hf_tokenizer = transformers.ByT5Tokenizer()
    tokens = hf_tokenizer.encode("naïve 東京")
    assert tokens[-1] == hf_tokenizer.eos_token_id
    assert stream_text(Tokenizer("test", hf_tokenizer), tokens[2:], tokens[:2]) == "ïve 東京"


def test_stop_string_truncation_matches_brute_force_search():
    rng = random.Random(0)
    words = ["a", "b", "ab", "ba", "aab", "c"]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(dict(zip(words, range(6), strict=True)), [])
    )
    backend.decoder = tokenizers.decoders.Fuse()
    tokenizer = Tokenizer("test", transformers.TokenizersBackend(tokenizer_object=backend))
    for _ in range(500):
        tokens = rng.choices(range(len(words)), k=12)
        stops = ["".join(rng.choices("abc", k=rng.randrange(2, 6))) for _ in range(2)]
        prefixes = ["".join(words[token] for token in tokens[:length]) for length in range(13)]
        text = next(
            (prefix for prefix in prefixes if any(stop in prefix for stop in stops)), prefixes[-1]
        )
        expected = text[: min((text.find(stop) for stop in stops if stop in text), default=None)]
        assert stream_text(tokenizer, tokens, stops=stops) == expected


@pytest.fixture(scope="module")
def special_token_llm(tmp_path_factory):
    tokenizer = model_factories.create_byte_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|user|>"]})
    script = [*b"xAB", tokenizer.convert_tokens_to_ids("<|user|>"), *b"CD", EOS]
    model = model_factories.create_scripted_model(
        create_successor_table(260, itertools.pairwise(script))
    )
    return model_factories.load_llm(
        model_factories.save_model(model, tmp_path_factory.mktemp("special"), tokenizer)
    )


@pytest.mark.parametrize(
    ("stop", "text", "token_count"),
    [
        ("<|user|>", "AB", 3),
        ("B<|user|>C", "A", 4),
        ("B<|user|>Z", "ABCD", 6),
        ("D</s>", "ABC", 6),
        ("</s>Z", "ABCD", 6),
        ("user", "ABCD", 6),
        ("BC", "A", 4),
    ],
)
def test_stop_string_can_contain_a_special_token(special_token_llm, stop, text, token_count):
    result = special_token_llm.generate("x", stop=stop)
    assert (result.text, len(result.tokens), result.finish_reason) == (text, token_count, "stop")


def test_sentencepiece_completion_is_not_altered_by_prompt_or_decoder(llama_tokenizer, tmp_path):
    table = np.zeros((len(llama_tokenizer),) * 2, np.float32)
    table[:, llama_tokenizer.vocab["Ok"]] = 9
    llm = model_factories.load_llm(
        model_factories.save_model(
            model_factories.create_scripted_model(table), tmp_path, llama_tokenizer
        )
    )
    for prompt in ("こんにちは", "caf\ufffd", "\ufffd" * 5):
        assert llm.generate(prompt, max_tokens=1).text == "Ok"
    for prompt in ([{"role": "user", "content": "hi"}], [llama_tokenizer.bos_token_id], "a"):
        assert llm.generate(prompt, regex=" {4}pass").text == "    pass"
