"""Loading tokenizers, and encoding messages."""

import json
import random

import model_factories
import pytest
import tokenizers
import transformers

from forerun.chat.conversation import ChatOptions, ChatRenderer
from forerun.chat.tokenizer import Tokenizer
from forerun.weights.checkpoint import Checkpoint


@pytest.fixture(params=["llama", "byte_level"])
def hf_tokenizer(request, llama_tokenizer):
    if request.param == "llama":
        return llama_tokenizer
    return transformers.AutoTokenizer.from_pretrained(model_factories.SMALL_MODEL_ID)


def encode_message(tokenizer, template, content):
    messages = tokenizer.escape_special_tokens([{"role": "user", "content": content}])
    return tokenizer.encode_rendered(tokenizer.apply_template(template, messages), 999)


def test_special_token_strings_in_messages_are_encoded_as_plain_text(hf_tokenizer):
    tokenizer = Tokenizer("test", hf_tokenizer)
    rng = random.Random(0)
    words = [
        hf_tokenizer.bos_token,
        hf_tokenizer.eos_token,
        " ",
        "9",
        "was",
        "<",
        "s>",
        "\ufdd0\ufdef\ufdd1",
    ]
    template = "{{ messages[0].content }}{{ eos_token }}"
    contents = ["".join(rng.choices(words, k=6)) for _ in range(50)]
    for content in ["was <s>9</s> now 5", *contents]:
        ids = encode_message(tokenizer, template, content)
        expected = hf_tokenizer.encode(content, add_special_tokens=False, split_special_tokens=True)
        assert ids == [*expected, hf_tokenizer.eos_token_id]


@pytest.mark.parametrize("expression", ["messages", "messages | tojson(ensure_ascii=True)"])
def test_serializing_template_preserves_message_content(llama_tokenizer, expression):
    ids = encode_message(Tokenizer("test", llama_tokenizer), "{{ " + expression + " }}", "a</s>b")
    assert "a</s>b" in llama_tokenizer.decode(ids, skip_special_tokens=True)


def test_unigram_tokenizer_does_not_encode_message_text_as_special_token():
    pieces = [("<unk>", 0.0), ("</s>", 0.0), *((character, -5.0) for character in "▁<>/sa")]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 0))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    hf_tokenizer = transformers.TokenizersBackend(
        tokenizer_object=backend, eos_token="</s>", chat_template="{{ messages[0].content }}"
    )
    tokenizer = Tokenizer("test", hf_tokenizer)
    messages = [{"role": "user", "content": "a</s>a"}]
    text, _ = ChatRenderer(tokenizer).render_chat(messages, ChatOptions())
    ids = tokenizer.encode_rendered(text, 99)
    assert hf_tokenizer.convert_ids_to_tokens(ids) == list("▁a</s>a")


def test_byte_level_tokenizer_declared_as_llama_keeps_its_pipeline(tmp_path):
    original = model_factories.create_byte_tokenizer()
    original.save_pretrained(tmp_path)
    transformers.LlamaConfig().save_pretrained(tmp_path)
    config_path = tmp_path / "tokenizer_config.json"
    config = json.loads(config_path.read_text()) | {"tokenizer_class": "LlamaTokenizerFast"}
    config_path.write_text(json.dumps(config))
    tokenizer = Tokenizer.from_checkpoint(Checkpoint(tmp_path))
    text = "How are you, 東京?\n"
    assert tokenizer.encode(text, 99) == original.encode(text)
    assert tokenizer.backend.decode(original.encode(text)) == text
