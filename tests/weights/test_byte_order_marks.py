"""A byte order mark at the start of a checkpoint's text files changes nothing."""

import codecs
import json
from pathlib import Path

import model_factories
import pytest

import forerun
from forerun.chat.tokenizer import Tokenizer
from forerun.weights.checkpoint import Checkpoint

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def model_directory(tmp_path):
    tokenizer = model_factories.create_byte_tokenizer()
    tokenizer.chat_template = {"default": tokenizer.chat_template, "tool_use": "tools"}
    model = model_factories.create_random_model()
    return Path(model_factories.save_model(model, tmp_path / "model", tokenizer))


def add_marks(directory):
    for path in directory.rglob("*"):
        if path.suffix in (".json", ".jinja", ".txt"):
            path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())


@pytest.mark.parametrize("backend", ["torch", "transformers"])
def test_marked_files_give_the_same_prompt_and_reply(model_directory, backend, monkeypatch):
    def describe_model():
        llm = forerun.load(model_directory.name, draft=None, backend=backend, device="cpu")
        reply = llm.generate(CHAT, max_tokens=4, temperature=0)
        return llm.tokenizer.chat_template, llm.encode(CHAT), reply.tokens

    monkeypatch.chdir(model_directory.parent)
    expected = describe_model()
    add_marks(model_directory)
    assert describe_model() == expected


def test_marked_vocabulary_and_merges_are_read(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    (tmp_path / "vocab.json").write_text(json.dumps({"a": 0, "b": 1, "ab": 2}))
    (tmp_path / "merges.txt").write_text("#version: 0.2\na b\n")
    add_marks(tmp_path)
    assert Tokenizer.from_checkpoint(Checkpoint(tmp_path)).encode("abb", 10) == [2, 1]


def test_mark_that_a_converter_copied_into_the_config_is_removed(tmp_path):
    model_factories.create_byte_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    path = tmp_path / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": "\ufeffa\ufeff"}))
    assert Tokenizer.from_checkpoint(Checkpoint(tmp_path)).hf_tokenizer.chat_template == "a\ufeff"
