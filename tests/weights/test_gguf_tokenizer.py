"""A tokenizer rebuilt from GGUF metadata, against transformers' own class for that vocabulary."""

import json
import pickle

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from forerun.chat import tokenizer as tokenizer_module
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.gguf.tokenizer import GgufVocabulary

TEXT = (
    "I'LL pay 12345  1 for the re\u0301sume\u0301.\n\n\tПривет, мир! 你好，世界。"  # noqa: RUF001
    " مرحبا नमस्ते 🙂 CamelCase a/b\r\n   x"
)


def train_bpe(pre_tokenizer, alphabet):
    """The merges cross every boundary that a pre-tokenizer could draw."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(
        vocab_size=len(alphabet) + 130, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([TEXT, *TEXT.split(" ")], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), list(map(tuple, model["merges"]))


def create_vocabulary(architecture, tokens, **settings):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    return GgufVocabulary(
        metadata | {"general.architecture": architecture, "tokenizer.ggml.tokens": tokens}
    )


@pytest.mark.parametrize(
    ("name", "class_name"),
    [("gpt-2", "GPT2Tokenizer"), ("qwen2", "Qwen2Tokenizer"), ("qwen35", "Qwen3_5Tokenizer")],
)
def test_byte_level_ids_match_transformers(name, class_name):
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokens, merges = train_bpe(byte_level, byte_level.alphabet())
    tokens.append("<|endoftext|>")
    reference = getattr(transformers, class_name)(
        vocab={token: index for index, token in enumerate(tokens)}, merges=merges
    )
    tokenizer = create_vocabulary(
        "qwen2",
        [*tokens, "[PAD999]"],
        model="gpt2",
        pre=name,
        merges=list(map(" ".join, merges)),
        token_type=[1] * (len(tokens) - 1) + [3, 5],
    ).create_hf_tokenizer()
    text = f"{TEXT}<|endoftext|>{TEXT[::-1]}"
    token_ids = tokenizer.encode(text)
    assert token_ids == reference.encode(text)
    assert tokenizer.decode(token_ids) == reference.decode(token_ids)
    assert tokenizer.get_vocab() == reference.get_vocab()


@pytest.mark.parametrize(
    ("architecture", "name", "splits_digits"),
    [("llama", "smollm", True), ("granitemoe", "refact", False)],
)
def test_both_formats_give_the_ids_of_tokenizer_json(architecture, name, splits_digits, tmp_path):
    """SmolLM2's and Granite 3.1's pipelines. Both declare GPT2Tokenizer."""
    unsplit = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokens, merges = train_bpe(unsplit, unsplit.alphabet())
    original = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    original.decoder = decoders.ByteLevel()
    steps = [pre_tokenizers.Digits(True)] * splits_digits
    original.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(False)])
    original.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    transformers.LlamaConfig().save_pretrained(tmp_path)
    metadata = {
        "general.architecture": architecture,
        f"{architecture}.context_length": 131072,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": name,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.merges": list(map(" ".join, merges)),
    }
    expected = original.encode(TEXT).ids
    assert GgufVocabulary(metadata).create_hf_tokenizer().encode(TEXT) == expected
    loaded = tokenizer_module.Tokenizer.from_checkpoint(Checkpoint(tmp_path)).hf_tokenizer
    assert pickle.loads(pickle.dumps(loaded)).encode(TEXT) == expected  # as in a packed file


@pytest.mark.parametrize("architecture", ["llama", "gemma3"])
def test_sentencepiece_ids_match_transformers(architecture):
    pieces, _ = train_bpe(pre_tokenizers.Metaspace(), [])
    special_tokens = ["<unk>", "<s>", "</s>"]
    tokens = [*special_tokens, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    scores = [-float(index) for index in range(len(tokens))]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    merges = transformers.tokenization_utils_base.generate_merges(
        vocabulary, dict(zip(tokens, scores, strict=True))
    )
    is_llama = architecture == "llama"
    reference = (transformers.LlamaTokenizer if is_llama else transformers.GemmaTokenizer)(
        vocab=vocabulary, merges=merges, bos_token="<s>", eos_token="</s>", add_bos_token=True
    )
    tokenizer = create_vocabulary(
        architecture,
        tokens,
        model="llama",
        scores=scores,
        token_type=[2, 3, 3] + [6] * 256 + [1] * len(pieces),
        bos_token_id=1,
        unknown_token_id=0,
        add_space_prefix=is_llama,
    ).create_hf_tokenizer()
    text = f"{TEXT}</s>{TEXT[::-1]} ÿ"
    token_ids = tokenizer.encode(text)
    assert token_ids == reference.encode(text)
    assert tokenizer.decode(token_ids[1:]) == text


def test_message_separator_of_gpt_oss_does_not_end_a_reply():
    tokens = ["a", "<|end|>", "<|return|>", "<|call|>"]
    for count, expected in (2, [1]), (4, [2, 3]):
        vocabulary = create_vocabulary("phi3", tokens[:count], token_type=[1, 3, 3, 3][:count])
        assert vocabulary.create_generation_config()["eos_token_id"] == expected


@pytest.mark.parametrize(("token_type", "expected"), [(1, []), (3, [1]), (4, [])])
def test_html_tag_ends_a_reply_only_as_a_control_token(token_type, expected):
    vocabulary = create_vocabulary("llama", ["a", "</s>"], token_type=[1, token_type])
    assert vocabulary.create_generation_config()["eos_token_id"] == expected


def test_end_token_of_normal_type_is_a_control_token():
    tokens = ["<unk>", "<s>", "</s>", "a", "<end_of_turn>"]
    vocabulary = create_vocabulary(
        "gemma3", tokens, model="llama", token_type=[2, 3, 3, 1, 1], add_space_prefix=False
    )
    assert vocabulary.create_generation_config()["eos_token_id"] == [2, 4]
    assert vocabulary.create_hf_tokenizer().encode("a<end_of_turn>")[-2:] == [3, 4]


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "llama", "add_space_prefix": False},
        {"model": "gemma4", "bos_token_id": 1, "add_bos_token": False},
    ],
)
def test_bos_token_is_added_as_in_llama_cpp(settings):
    tokens = ["<unk>", "<s>", "</s>", "a", "\u2581"]
    vocabulary = create_vocabulary("llama", tokens, token_type=[2, 3, 3, 1, 1], **settings)
    assert vocabulary.create_hf_tokenizer().encode("a") == [1, 3]


def test_nfc_key_adds_a_normalizer():
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    settings = {"model": "gpt2", "pre": "llama3", "normalizer.nfc": True}
    tokenizer = create_vocabulary("llama", tokens, **settings).create_hf_tokenizer()
    assert tokenizer.encode("e\u0301") == tokenizer.encode("\u00e9")


def test_suppressed_tokens_reach_the_generation_config():
    vocabulary = create_vocabulary("gemma4", ["a", "<image|>"], suppress_tokens=[1])
    assert vocabulary.create_generation_config()["suppress_tokens"] == [1]
