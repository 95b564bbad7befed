"""The model's vocabulary, as llguidance needs it."""

from collections.abc import Collection

from llguidance import LLTokenizer, TokenizerWrapper

from forerun.chat.tokenizer import Tokenizer
from forerun.errors import InputValueError


def create_grammar_tokenizer(
    tokenizer: Tokenizer, vocabulary_size: int, eos_ids: Collection[int]
) -> LLTokenizer:
    """Return a tokenizer in which a token matches exactly the text that it adds to the output."""
    if tokenizer.hf_tokenizer is None:
        raise InputValueError("structured output needs a tokenizer, and this model has none")
    try:
        vocabulary = _Vocabulary(tokenizer, vocabulary_size, eos_ids)
    except ValueError as error:
        raise InputValueError(
            f"structured output doesn't support this tokenizer: {error}"
        ) from error
    return LLTokenizer(TokenizerWrapper(vocabulary), eos_token=sorted(eos_ids) or None)


class _Vocabulary:
    """llguidance's own reader treats every added token of the form <...> as special, so that no
    grammar could match `<think>`. This class keeps its bytes and corrects that classification."""

    def __init__(self, tokenizer: Tokenizer, size: int, eos_ids: Collection[int]) -> None:
        from llguidance.hf import from_tokenizer  # It imports transformers.

        known_ids = tokenizer.vocabulary.values()
        size = max(size, max(known_ids) + 1)
        self._reader = from_tokenizer(tokenizer.hf_tokenizer, size, slices=[])
        self.tokens = [b""] * size
        for token in known_ids:
            self.tokens[token] = self._reader.decode_bytes([token])
        for token, added_token in tokenizer.backend.get_added_tokens_decoder().items():
            if self._reader.is_special_token(token):
                self.tokens[token] = added_token.content.encode()
        self._hidden_ids = {*tokenizer.special_tokens, *eos_ids}
        self.special_token_ids = sorted(self._hidden_ids)
        self.eos_token_id = min(eos_ids, default=None)
        self.bos_token_id = None

    def __call__(self, text: bytes) -> list[int]:
        """Tokenize text that the grammar forces."""
        token_ids = self._reader.tokenize_bytes(text)
        is_exact = b"".join(self.tokens[token] for token in token_ids) == text
        if is_exact and self._hidden_ids.isdisjoint(token_ids):
            return token_ids
        # The text contains a special token string, or the normalizer changed it.
        return self._reader.greedy_tokenize(text.decode())
