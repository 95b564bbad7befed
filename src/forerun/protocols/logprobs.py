"""Formats logprobs for OpenAI's APIs."""

from collections.abc import Iterable, Sequence

from forerun.engine.results import Chunk
from forerun.llm import LLM
from forerun.protocols.base import Json
from forerun.sampling.sampler import Logprob

_MIN_LOGPROB = -9999.0  # OpenAI's substitute for -inf, which JSON cannot represent.


class LogprobFormatter:
    def __init__(self, llm: LLM, uses_token_ids: bool = False) -> None:
        """With `uses_token_ids`, a token is named "token_id:N" instead of by its text."""
        self._llm = llm
        self._uses_token_ids = uses_token_ids

    def format_entries(self, chunks: Iterable[Chunk]) -> list[Json]:
        """The format of chat completions and responses: an object for each token."""
        return [
            self._format_entry(entry.token, entry.logprob)
            | {"top_logprobs": [self._format_entry(*item) for item in entry.top.items()]}
            for chunk in chunks
            for entry in chunk.logprobs
        ]

    def format_columns(
        self, tokens: Sequence[int], entries: Sequence[Logprob | None], offsets: Sequence[int]
    ) -> Json:
        """The format of text completions. A prompt's first token has no entry."""
        return {
            "tokens": list(map(self._get_token_name, tokens)),
            "token_logprobs": [entry and max(entry.logprob, _MIN_LOGPROB) for entry in entries],
            "top_logprobs": [entry and self._format_top_logprobs(entry) for entry in entries],
            "text_offset": list(offsets),
        }

    def count_characters(self, token: int) -> int:
        """Every byte except a UTF-8 continuation byte starts a character."""
        return sum(byte & 0xC0 != 0x80 for byte in self._get_token_bytes(token))

    def _get_token_bytes(self, token: int) -> bytes:
        return self._llm.grammars.llguidance_tokenizer.decode_bytes([token])

    def _get_token_name(self, token: int) -> str:
        if self._uses_token_ids:
            return f"token_id:{token}"
        return self._get_token_bytes(token).decode(errors="backslashreplace")

    def _format_entry(self, token: int, logprob: float) -> Json:
        return {
            "token": self._get_token_name(token),
            "logprob": max(logprob, _MIN_LOGPROB),
            "bytes": list(self._get_token_bytes(token)),
        }

    def _format_top_logprobs(self, entry: Logprob) -> dict[str, float]:
        """Key the logprobs by token text.

        If several tokens have the same text, the sampled token (or else the most probable) keeps
        that key, and the others are keyed by token id.
        """
        logprobs = entry.top | {entry.token: entry.logprob}
        texts = {token: self._get_token_name(token) for token in logprobs}
        tokens_by_text = {texts[token]: token for token in [*reversed(logprobs), entry.token]}
        top_logprobs = {}
        for token, logprob in logprobs.items():
            key = texts[token] if tokens_by_text[texts[token]] == token else f"token_id:{token}"
            top_logprobs[key] = max(logprob, _MIN_LOGPROB)
        return top_logprobs
