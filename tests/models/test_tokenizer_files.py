"""A checkpoint whose tokenizer is one SentencePiece or Tekken file."""

import base64
import io
import json

import pytest
import sentencepiece

from forerun.chat.tokenizer import Tokenizer
from forerun.weights.checkpoint import Checkpoint

TEXT = "the model  runs 世界\n it"


@pytest.fixture(params=["llama", "mistral"])
def model_directory(request, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": request.param}))
    return tmp_path


def write_tekken_file(directory):
    """Byte b has the id 4 + b, and "th" and "the" follow."""
    tokens = [*(bytes([byte]) for byte in range(256)), b"th", b"the"]
    content = {
        "config": {"pattern": r" ?\p{L}+|\s+|.", "default_num_special_tokens": 4},
        "special_tokens": [
            {"rank": rank, "token_str": token}
            for rank, token in enumerate(["<unk>", "<s>", "</s>", "[INST]"])
        ],
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(token).decode()}
            for rank, token in enumerate(tokens)
        ],
    }
    (directory / "tekken.json").write_text(json.dumps(content))


def test_sentencepiece_file_alone_matches_its_library(model_directory):
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the model runs the other models in it"]),
        model_writer=file,
        model_type="bpe",
        vocab_size=290,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (model_directory / "tokenizer.model").write_bytes(file.getvalue())
    reference = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    tokenizer = Tokenizer.from_checkpoint(Checkpoint(model_directory))
    assert tokenizer.encode(TEXT, 100) == reference.encode(TEXT, add_bos=True)
    assert tokenizer.hf_tokenizer.eos_token_id == reference.eos_id()


def test_tekken_file_alone_is_loaded(model_directory):
    write_tekken_file(model_directory)
    tokenizer = Tokenizer.from_checkpoint(Checkpoint(model_directory))
    token_ids = tokenizer.encode(TEXT, 100)
    assert token_ids == [1, 261, *(4 + byte for byte in TEXT[3:].encode())]
    assert tokenizer.backend.decode(token_ids) == TEXT
    assert tokenizer.hf_tokenizer.eos_token_id == 2


def test_processor_chat_template_is_used(model_directory):
    write_tekken_file(model_directory)
    template = {"chat_template": "{{ bos_token }}[INST]{{ messages[0].content }}"}
    (model_directory / "chat_template.json").write_text(json.dumps(template))
    tokenizer = Tokenizer.from_checkpoint(Checkpoint(model_directory))
    assert tokenizer.encode([{"role": "user", "content": "the"}], 100) == [1, 3, 261]
