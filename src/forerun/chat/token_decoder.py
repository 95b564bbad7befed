"""Incremental decoding of a completion's tokens."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from forerun.chat.tokenizer import Tokenizer

_MAX_CHARACTER_BYTES = 4  # in UTF-8; also the maximum number of tokens per character


class TokenDecoder:
    """A DecodeStream that can be flushed, and that never repeats text of the prompt.

    It decodes every token that it is given, special or not.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt_ids: Sequence[int], keep_leading_space: bool = False
    ) -> None:
        """`prompt_ids` is empty if the completion does not continue the prompt's text.

        SentencePiece decoders then strip the leading space, unless `keep_leading_space` is set.
        """
        self._tokenizer = tokenizer
        self._backend = tokenizer.backend
        special_tokens = tokenizer.special_tokens
        visible_ids = [token for token in prompt_ids if token not in special_tokens]
        self._anchor_ids = tokenizer.anchor_ids if visible_ids or keep_leading_space else []
        # `_pending_ids` are the tokens whose text the stream has not returned yet.
        context_ids, self._pending_ids = self._split_prompt(visible_ids)
        self._prompt_text = self._decode_pending()
        self._stream = DecodeStream(self._anchor_ids + context_ids)
        if self._pending_ids:
            self._stream.step(self._backend, self._pending_ids)

    def decode_token(self, token: int) -> str:
        """Return the text that `token` completes."""
        if self._backend.id_to_token(token) is None:  # It would stay pending forever.
            return ""
        self._pending_ids.append(token)
        try:
            text = self._stream.step(self._backend, token)
        except Exception:  # tokenizers raises plain Exception
            # One invalid byte makes a byte-fallback decoder replace the whole run of byte
            # tokens, including text that was already returned.
            return self.flush_text()
        return "" if text is None else self._commit_text(text)

    def flush_text(self) -> str:
        """Return the text of the pending tokens, with U+FFFD for invalid bytes."""
        text = self._commit_text(self._decode_pending())
        self._stream = DecodeStream(self._anchor_ids)
        return text

    def _commit_text(self, text: str) -> str:
        while not text.startswith(self._prompt_text):  # The text finished a partial character.
            self._prompt_text = self._prompt_text[:-1]
        text = text.removeprefix(self._prompt_text)
        self._prompt_text = ""
        self._pending_ids = []
        self._anchor_ids = self._tokenizer.anchor_ids
        return text

    def _decode_pending(self) -> str:
        anchor_length = len(self._decode_ids([]))
        return self._decode_ids(self._pending_ids)[anchor_length:]

    def _decode_ids(self, token_ids: list[int]) -> str:
        return str(self._backend.decode(self._anchor_ids + token_ids, skip_special_tokens=False))

    def _split_prompt(self, token_ids: list[int]) -> tuple[list[int], list[int]]:
        """Return the tokens of the prompt's last complete character, and the tokens after it,
        which may be the start of a character that the completion finishes."""
        for end in range(len(token_ids), max(len(token_ids) - _MAX_CHARACTER_BYTES, 0), -1):
            for start in reversed(range(max(end - _MAX_CHARACTER_BYTES, 0), end)):
                if not self._decode_ids(token_ids[start:end]).endswith("\ufffd"):
                    return token_ids[start:end], token_ids[end:]
        # The last complete character is itself U+FFFD, or the prompt has invalid bytes.
        for start in reversed(
            range(max(len(token_ids) - 2 * _MAX_CHARACTER_BYTES, 0), len(token_ids))
        ):
            if self._backend.id_to_token(token_ids[start]) == "<0xEF>":  # the first byte of U+FFFD
                return [], token_ids[start:]
        return [], token_ids[1 - _MAX_CHARACTER_BYTES :]
