"""Converts between token ids and bytes, and between two models' chat templates."""

import re
from collections.abc import Sequence
from typing import Any

from forerun.chat.tokenizer import Tokenizer
from forerun.errors import InputValueError

# Digits pass unchanged through a template's filters and a tokenizer's normalizer.
_PROBE = "7391458"
_PROBE_PROMPTS = [
    _PROBE,
    [{"role": role, "content": _PROBE} for role in ("user", "assistant", "user")],
    [{"role": role, "content": _PROBE} for role in ("system", "user")],
]
_MAX_PROBE_TOKENS = 1 << 16
# Byte-level BPE names a printable byte by its Latin-1 character, and the others from U+0100 on.
_UNPRINTABLE_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_BY_CODE_POINT = dict(enumerate(_UNPRINTABLE_BYTES, 0x100))
_CODE_POINT_BY_BYTE = {byte: code_point for code_point, byte in _BYTE_BY_CODE_POINT.items()}
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_ANCHOR = "\ue000"  # A private-use character, which no token merges with the text after it.


class TextCodec:
    """Text is bytes, so it may end inside a character. A special token's text is its name.

    llguidance has such a codec, but takes over a second to build its trie for 128,000 tokens.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        """Raises ValueError if the bytes of `tokenizer`'s tokens can't be determined."""
        self._tokenizer = tokenizer
        self._backend = backend = tokenizer.backend
        decoder = backend.decoder if hasattr(tokenizer.hf_tokenizer, "backend_tokenizer") else None
        if decoder is None or "a a" not in (decoder.decode(["a", x + "a"]) for x in "Ġ▁"):
            raise ValueError(
                "it is neither byte-level nor SentencePiece in tokenizer.json's format"
            )
        self._is_byte_level = decoder.decode(["a", "Ġa"]) == "a a"
        self._added_ids = set(backend.get_added_tokens_decoder())
        # transformers sets both again at each call.
        backend.no_padding()
        backend.no_truncation()
        self._anchor = ""  # takes the prefix space, if the tokenizer adds one
        self._anchor_length = 0
        if self.decode_tokens(self._encode_string("a")).startswith(b" "):
            self._anchor_length = len(self._encode_string(_ANCHOR))
            self._anchor = _ANCHOR

    def encode_text(self, text: bytes) -> list[int]:
        """Adds no BOS and no prefix space."""
        try:
            return self._encode_string(text.decode())
        except UnicodeDecodeError:
            return [token for word in re.split(b"(?= )", text) for token in self._encode_word(word)]

    def decode_tokens(self, token_ids: Sequence[int]) -> bytes:
        return b"".join(map(self.decode_token, token_ids))

    def decode_token(self, token: int) -> bytes:
        name: str = self._backend.id_to_token(token) or ""  # A model's vocabulary may be padded.
        if self._is_byte_level and token not in self._added_ids:
            return name.translate(_BYTE_BY_CODE_POINT).encode("latin-1", "ignore")
        if match := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(match[1])
        return (name if token in self._added_ids else name.replace("▁", " ")).encode()

    def list_separators(self, probe_prompt: Any) -> list[bytes]:
        """Return the encoded prompt's text around each probe, or [] if the template refuses it."""
        try:
            token_ids = self._tokenizer.encode(probe_prompt, _MAX_PROBE_TOKENS)
        except InputValueError:
            return []
        return self.decode_tokens(token_ids).split(_PROBE.encode())

    def _encode_string(self, text: str) -> list[int]:
        encoding = self._backend.encode(self._anchor + text, add_special_tokens=False)
        return list(encoding.ids[self._anchor_length :])

    def _encode_word(self, word: bytes) -> list[int]:
        """`word` may be invalid UTF-8, which a tokenizer's pipeline doesn't take."""
        runs = re.split("([\udc80-\udcff])", word.decode(errors="surrogateescape"))
        if self._is_byte_level and len(runs) > 1:
            name = word.decode("latin-1").translate(_CODE_POINT_BY_BYTE)
            return [token.id for token in self._backend.model.tokenize(name)]
        token_ids = self._encode_string(runs[0])
        for escape, run in zip(runs[1::2], runs[2::2], strict=True):
            token_ids.append(self._backend.token_to_id(f"<0x{ord(escape) & 0xFF:02X}>") or 0)
            token_ids += self._encode_string(run)
        return token_ids


class PromptTranslator:
    """Replaces the source's BOS, default system prompt and turn markers with the destination's."""

    def __init__(self, source: TextCodec, destination: TextCodec) -> None:
        self._prefixes: dict[bytes, bytes] = {}
        self._markers: dict[bytes, bytes] = {}
        for prompt in _PROBE_PROMPTS:
            old = source.list_separators(prompt)
            new = destination.list_separators(prompt)
            if old and len(old) == len(new):
                self._prefixes.setdefault(old[0], new[0])
                # Whitespace alone would also match inside messages.
                pairs = zip(old[1:], new[1:], strict=True)
                self._markers = {x: y for x, y in pairs if x.strip()} | self._markers
        longest_first = sorted(self._markers, key=len, reverse=True)
        self._marker_pattern = re.compile(b"|".join(map(re.escape, longest_first)) or b"(?!)")

    def translate_prompt(self, text: bytes) -> bytes:
        prefix = max(filter(text.startswith, self._prefixes), key=len, default=b"")
        body = self._marker_pattern.sub(lambda match: self._markers[match[0]], text[len(prefix) :])
        return self._prefixes.get(prefix, b"") + body
