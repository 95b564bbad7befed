"""A draft model with another tokenizer."""

import itertools
import random

import model_factories
import pytest
import transformers
from tokenizers import Tokenizer as BackendTokenizer
from tokenizers import decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

import forerun
from forerun.chat.tokenizer import Tokenizer
from forerun.speculation.drafters.text_codec import PromptTranslator, TextCodec

CYCLE = "abcd efg😀hij한kl01234é\n".encode()  # Its bytes are distinct.
OTHER_TEMPLATE = (
    "<sys>Be brief.{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def split_cycle(generator):
    """Return pieces of `CYCLE`. A space starts a piece, and a piece may end inside a character."""
    cuts = {0, len(CYCLE), CYCLE.index(b" "), *generator.sample(range(len(CYCLE)), 10)}
    return [CYCLE[start:end] for start, end in itertools.pairwise(sorted(cuts))]


def save_cycle_model(directory, pieces):
    """Save a model that repeats `pieces`, and a tokenizer with them. Returns their ids."""
    names = ["".join(map(bytes_to_unicode().get, piece)) for piece in pieces]
    merges = [(name[:end], name[end]) for name in names for end in range(1, len(name))]
    tokens = [*sorted({*"".join(names)}), *map("".join, merges)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = BackendTokenizer(models.BPE(vocabulary, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    token_ids = [vocabulary[name] for name in names]
    table = model_factories.create_successor_table(64, itertools.pairwise(token_ids * 2))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    model_factories.save_model(model_factories.create_scripted_model(table), directory, tokenizer)
    return token_ids


@pytest.mark.parametrize("seed", range(6))
def test_a_perfect_draft_model_is_accepted_under_any_segmentation(tmp_path, seed):
    generator = random.Random(seed)
    token_ids = save_cycle_model(tmp_path / "target", split_cycle(generator))
    save_cycle_model(tmp_path / "draft", split_cycle(generator))
    llm = model_factories.load_llm(tmp_path / "target", tmp_path / "draft")
    for start, result in enumerate(llm.generate_batch([token_ids, token_ids[:1]], max_tokens=40)):
        assert result.tokens == (token_ids * 5)[start : start + 40]
        assert result.stats.passes <= 3


def test_only_new_text_is_encoded(tmp_path, monkeypatch):
    generator = random.Random(0)
    token_ids = save_cycle_model(tmp_path / "target", split_cycle(generator))
    draft_ids = save_cycle_model(tmp_path / "draft", split_cycle(generator))
    llm = model_factories.load_llm(tmp_path / "target", tmp_path / "draft")
    [drafter] = llm.engine.speculator.drafters
    texts = []
    encode_text = drafter.draft_codec.encode_text
    monkeypatch.setattr(
        drafter.draft_codec, "encode_text", lambda text: texts.append(text) or encode_text(text)
    )
    llm.generate(token_ids * 10, max_tokens=3 * len(token_ids), draft_k=1)
    assert max(map(len, texts[1:])) < len(CYCLE)
    # The draft model's cache holds its own tokenizer's encoding of the whole text.
    with drafter.model_drafter.prefix_cache.match_prefix(draft_ids * 13) as cache:
        assert len(cache) > 12 * len(draft_ids)


def create_sentencepiece_tokenizer():
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    tokenizer = transformers.LlamaTokenizer(
        {token: index for index, token in enumerate(tokens)}, [("▁", "a")], add_bos_token=True
    )
    tokenizer.add_special_tokens({"additional_special_tokens": ["<sys>", "<turn>", "<end>"]})
    tokenizer.chat_template = OTHER_TEMPLATE
    return Tokenizer("sentencepiece", tokenizer)


@pytest.mark.parametrize("text", [b"a a", b" a", b"", "한😀".encode()[1:-1], b"a<end>\xff\n"])
def test_any_bytes_survive_encoding(text):
    byte_tokenizer = Tokenizer("bytes", model_factories.create_byte_tokenizer())
    for codec in map(TextCodec, (create_sentencepiece_tokenizer(), byte_tokenizer)):
        assert codec.decode_tokens([*codec.encode_text(text), 999]) == text


@pytest.mark.parametrize("roles", [["user"], ["system", "user", "assistant", "user"]])
def test_a_chat_is_translated_to_the_other_template(roles):
    messages = [{"role": role, "content": f"한 a\n{index}"} for index, role in enumerate(roles)]
    tokenizers = (
        create_sentencepiece_tokenizer(),
        Tokenizer("", model_factories.create_byte_tokenizer()),
    )
    for source, destination in itertools.permutations(tokenizers):
        source_codec, codec = TextCodec(source), TextCodec(destination)
        text = source_codec.decode_tokens(source.encode(messages, 999))
        translated = PromptTranslator(source_codec, codec).translate_prompt(text)
        assert codec.encode_text(translated) == destination.encode(messages, 999)


class LongTokenDrafter:
    def propose_continuations(self, token_ids):
        return [[token] for token in range(258, 266)]


def test_long_tokens_and_ids_without_text_keep_the_output(tmp_path):
    """The long tokens' paths together have more rows than a pass, and 270 only pads the model."""
    tokenizer = model_factories.create_byte_tokenizer()
    tokenizer.add_tokens([letter * 40 for letter in "abcdefg"] + ["x" * 300])
    model = model_factories.create_random_model(vocab_size=272)
    model_factories.save_model(model, tmp_path / "target", tokenizer)
    draft_tokenizer = model_factories.create_byte_tokenizer(range(255, -1, -1))
    model_factories.save_model(model, tmp_path / "draft", draft_tokenizer)
    drafts = [LongTokenDrafter(), tmp_path / "draft"]
    llm = model_factories.load_llm(tmp_path / "target", drafts)
    options = {"max_tokens": 4, "logit_bias": {270: 100}, "tree": (12, 2, 8)}
    assert llm.generate([270], **options).tokens == [270] * 4


def test_a_tokenizer_without_known_bytes_is_refused(tiny, tmp_path):
    backend = BackendTokenizer(models.WordLevel({"b": 0, "a": 1}, "b"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    model_factories.save_model(model_factories.create_random_model(), tmp_path, tokenizer)
    with pytest.raises(forerun.ModelError, match="tokenizers differ, and one can't be read"):
        forerun.load(tiny, draft=tmp_path)
