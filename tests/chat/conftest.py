import model_factories
import pytest
import transformers


@pytest.fixture(scope="session")
def llama_tokenizer():
    """SentencePiece BPE with byte fallback, and no Japanese characters."""
    merges = [("▁", "a"), ("▁", "▁"), ("s", ">"), ("O", "k")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    pieces += [*map(chr, range(33, 127)), *map("".join, merges)]
    return transformers.LlamaTokenizer(
        vocab={piece: index for index, piece in enumerate(pieces)},
        merges=merges,
        chat_template=model_factories.TEMPLATE,
    )
