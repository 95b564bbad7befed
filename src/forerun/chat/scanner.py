"""Reads a reply's text incrementally, for parsers that are written as generators."""

import re
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence

from forerun.chat.stop_strings import split_at_stop_string

# A parser yields when it needs more text, and returns its result.
type Parsing[T] = Generator[None, None, T]
type Emit = Callable[[str], None]

_FIRST_SURROGATE = 0xD800
_WHITESPACE = re.compile(r"\s*")


class MalformedCallError(Exception):
    """The text is not a call in the expected syntax."""


class TokenSymbols:
    """Gives special tokens one-character symbols, which tell them from text that spells them.

    The symbols are lone surrogates, which decoded text never contains.
    """

    def __init__(self, special_tokens: Mapping[int, str], strings: Iterable[str]) -> None:
        """Only the tokens that occur in `strings` get a symbol."""
        joined_strings = "\0".join(strings)
        token_ids = [
            token for token, string in special_tokens.items() if string and string in joined_strings
        ]
        token_ids.sort(key=lambda token: -len(special_tokens[token]))
        self.by_token = {token: chr(_FIRST_SURROGATE + i) for i, token in enumerate(token_ids)}
        # A table for `str.translate`.
        self.strings = {
            ord(symbol): special_tokens[token] for token, symbol in self.by_token.items()
        }

    def encode_text(self, text: str) -> str:
        """Replace each special token's string with its symbol."""
        for code_point, string in self.strings.items():
            text = text.replace(string, chr(code_point))
        return text


class Scanner:
    """Results don't depend on how the text is split into pieces. Literals are given as strings,
    and those of special tokens match their symbols."""

    def __init__(self, symbols: TokenSymbols) -> None:
        self.symbols = symbols
        self.text = ""  # not yet taken
        self.position = 0  # in `text`
        self.is_final = False  # whether `text` includes the end of the reply

    def take_consumed(self) -> str:
        """Return the text before `position`, and remove it."""
        consumed = self.text[: self.position]
        self.text = self.text[self.position :]
        self.position = 0
        return consumed

    def peek_literal(self, *literals: str) -> Parsing[str | None]:
        """Return the first of `literals` that comes next."""
        for literal in literals:
            encoded = self.symbols.encode_text(literal)
            while True:
                upcoming = self.text[self.position : self.position + len(encoded)]
                if upcoming == encoded:
                    return literal
                if self.is_final or not encoded.startswith(upcoming):
                    break
                yield
        return None

    def accept_literal(self, *literals: str) -> Parsing[str | None]:
        """Consume and return the first of `literals` that comes next."""
        literal = yield from self.peek_literal(*literals)
        self.position += len(self.symbols.encode_text(literal or ""))
        return literal

    def accept_after_whitespace(self, *literals: str) -> Parsing[str | None]:
        yield from self.skip_whitespace()
        return (yield from self.accept_literal(*literals))

    def expect_literal(self, *literals: str) -> Parsing[str]:
        """Consume whitespace and then one of `literals`."""
        literal = yield from self.accept_after_whitespace(*literals)
        if literal is None:
            raise MalformedCallError
        return literal

    def read_run(self, pattern: re.Pattern[str]) -> Parsing[str]:
        """Consume the longest match of `pattern`, which repeats one class of characters."""
        while True:
            match = pattern.match(self.text, self.position)
            assert match
            if match.end() < len(self.text) or self.is_final:
                self.position = match.end()
                return match[0]
            yield

    def skip_whitespace(self) -> Parsing[str]:
        return self.read_run(_WHITESPACE)

    def read_characters(self, count: int) -> Parsing[str]:
        while len(self.text) < self.position + count and not self.is_final:
            yield
        characters = self.text[self.position : self.position + count]
        self.position += len(characters)
        return characters

    def read_until(self, literals: Sequence[str], emit: Emit) -> Parsing[str | None]:
        """Stream the text before the earliest of `literals`. Return that literal, unconsumed, or
        None at the end of the reply."""
        encoded = list(map(self.symbols.encode_text, literals))
        while True:
            piece, found, remainder = split_at_stop_string(self.text[self.position :], encoded)
            if self.is_final and not found:
                piece += remainder
            self.position += len(piece)
            if piece:
                emit(piece)
            if found:
                return literals[encoded.index(found)]
            if self.is_final:
                return None
            yield

    def accept_delimiter(self, delimiter: str, followers: Sequence[str]) -> Parsing[bool]:
        """Consume `delimiter`, which comes next, if one of `followers` or the end comes after it.

        In a syntax without escapes, this tells a value's end from the same text inside it.
        """
        start = self.position
        yield from self.accept_literal(delimiter)
        yield from self.skip_whitespace()
        if (yield from self.peek_literal(*followers)) or self.position == len(self.text):
            return True
        self.position = start
        return False
