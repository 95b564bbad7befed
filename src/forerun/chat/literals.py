"""Streams a value as JSON while a model writes it as JSON, in Python or in Gemma's notation."""

import json
import re
import sys

from forerun.bounded_json import MAX_JSON_DEPTH
from forerun.chat.scanner import Emit, MalformedCallError, Parsing, Scanner, TokenSymbols

GEMMA_QUOTE = '<|"|>'  # It delimits a string that has no escapes.
_QUOTES = ('"', "'", GEMMA_QUOTE)
_CLOSING_BRACKETS = {"[": "]", "(": ")"}
_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"[^:=,(){}\[\]\n]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_HEX_NUMBER = re.compile("[0-9a-fA-F]+")
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_HEX_DIGIT_COUNTS = {"x": 2, "u": 4, "U": 8}


def read_value(scanner: Scanner, emit: Emit, depth: int = 0) -> Parsing[None]:
    if depth >= MAX_JSON_DEPTH:
        raise MalformedCallError
    opening = yield from scanner.accept_after_whitespace("{", *_CLOSING_BRACKETS, *_QUOTES)
    if opening == "{":
        yield from read_members(scanner, emit, ":", "}", depth)
    elif opening in _CLOSING_BRACKETS:
        yield from _read_items(scanner, emit, _CLOSING_BRACKETS[opening], depth)
    elif opening:
        yield from _read_string(scanner, emit, opening)
    else:
        word = yield from scanner.read_run(_WORD)
        word = _PYTHON_CONSTANTS.get(word, word)
        if word not in _PYTHON_CONSTANTS.values() and not _NUMBER.fullmatch(word):
            raise MalformedCallError
        emit(word)


def read_members(
    scanner: Scanner, emit: Emit, assignment: str, closing: str, depth: int = 0
) -> Parsing[None]:
    """Read an object or keyword arguments, whose opening bracket has been consumed."""
    emit("{")
    separator = ""
    while not (yield from scanner.accept_after_whitespace(closing)):
        key = yield from read_key(scanner, assignment)
        emit(f"{separator}{key}: ")
        yield from read_value(scanner, emit, depth + 1)
        separator = ", "
        if (yield from scanner.expect_literal(",", closing)) == closing:
            break
    emit("}")


def read_key(scanner: Scanner, assignment: str) -> Parsing[str]:
    """Consume a key, with or without quotes, and `assignment`. Return the key as JSON."""
    fragments: list[str] = []
    if quote := (yield from scanner.accept_after_whitespace(*_QUOTES)):
        yield from _read_string(scanner, fragments.append, quote)
    else:
        key = yield from scanner.read_run(_BARE_KEY)
        fragments.append(f'"{escape_text(scanner, key.strip())}"')
    yield from scanner.expect_literal(assignment)
    return "".join(fragments)


def convert_literal(text: str) -> str | None:
    """Return `text` as JSON, or None unless it is exactly one value."""
    scanner = Scanner(TokenSymbols({}, ()))
    scanner.text = text.strip()
    scanner.is_final = True
    fragments: list[str] = []
    try:
        next(read_value(scanner, fragments.append), None)
    except MalformedCallError:
        return None
    return "".join(fragments) if scanner.position == len(scanner.text) else None


def escape_text(scanner: Scanner, text: str) -> str:
    """Return `text` as the inside of a JSON string, with special tokens spelled out."""
    return json.dumps(text.translate(scanner.symbols.strings), ensure_ascii=False)[1:-1]


def _read_items(scanner: Scanner, emit: Emit, closing: str, depth: int) -> Parsing[None]:
    emit("[")
    separator = ""
    while not (yield from scanner.accept_after_whitespace(closing)):
        emit(separator)
        yield from read_value(scanner, emit, depth + 1)
        separator = ", "
        if (yield from scanner.expect_literal(",", closing)) == closing:
            break
    emit("]")


def _read_string(scanner: Scanner, emit: Emit, quote: str) -> Parsing[None]:
    emit('"')
    literals = [quote] if quote == GEMMA_QUOTE else [quote, "\\"]
    while True:
        found = yield from scanner.read_until(literals, lambda x: emit(escape_text(scanner, x)))
        if found is None:
            raise MalformedCallError
        if found == "\\":
            emit((yield from _read_escape(scanner)))
        elif found != "'":
            yield from scanner.accept_literal(quote)
            break
        elif (yield from scanner.accept_delimiter(quote, ",:)]}")):
            break
        else:  # LFM2's template doesn't escape an apostrophe.
            emit((yield from scanner.read_characters(1)))
    emit('"')


def _read_escape(scanner: Scanner) -> Parsing[str]:
    """Consume a backslash and what it escapes. An unknown escape stands for itself."""
    escape = yield from scanner.read_characters(2)
    letter = escape[1:]
    if digit_count := _HEX_DIGIT_COUNTS.get(letter):
        digits = yield from scanner.read_characters(digit_count)
        if _HEX_NUMBER.fullmatch(digits) and int(digits, 16) <= sys.maxunicode:
            return json.dumps(chr(int(digits, 16)))[1:-1]  # It may be half of a surrogate pair.
        scanner.position -= len(digits)
    return escape_text(scanner, _ESCAPES.get(letter, escape))
