"""Reads files of prompts a line at a time: JSON Lines, or plain text with a prompt a line."""

import io
import json
import math
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MAX_LINE_LENGTH = 16 << 20  # characters
MAX_JSON_DEPTH = 200  # Python's own limit depends on its version and stack size.
_ROLES = ("system", "user", "assistant", "tool")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")
_DEPTH_ERROR = f"the line's JSON is nested too deep: the limit is {MAX_JSON_DEPTH} levels"


@dataclass(frozen=True)
class Line:
    number: int
    text: str
    is_json: bool

    def parse_record(self) -> dict[str, Any]:
        """A line of text, or a JSON string, is {"prompt": ...}; a list is {"messages": ...}."""
        if len(self.text) > MAX_LINE_LENGTH:
            raise ValueError(f"the line has more than {MAX_LINE_LENGTH} characters")
        check_decoded_text(self.text, "the line")
        value = _parse_json(self.text) if self.is_json else self.text
        if not isinstance(value, str | list | dict):
            raise ValueError("the line must be a JSON object")
        key = "prompt" if isinstance(value, str) else "messages"
        record = value if isinstance(value, dict) else {key: value}
        _normalize_roles(record.get("messages"))
        _normalize_roles(record.get("prompt"))
        return record


def normalize_role(role: str) -> str:
    """A chat template would otherwise treat "User" as a role distinct from "user"."""
    return unicodedata.normalize("NFKC", role).lower().strip(" .")


def is_missing(value: Any) -> bool:
    """Whether `value` is an empty cell of a data frame, which is exported as null or NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def replace_nonfinite(value: Any) -> Any:
    """Replace NaN and infinities, which JSON lacks, with None."""
    if isinstance(value, dict):
        return {key: replace_nonfinite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [replace_nonfinite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def prepend_system_message(messages: list[Any], system: Any) -> list[Any]:
    """Apply a line's "system" key to its `messages`."""
    if not isinstance(system, str):
        raise ValueError(f'"system" must be a string, not {system!r:.40}')
    first_message = messages[0]
    if first_message.get("role") != "system":
        return [{"role": "system", "content": system}, *messages]
    if first_message.get("content") != system:
        raise ValueError('"system" differs from the chat\'s own system message; remove one')
    return messages


def decode_stream(stream: io.BufferedReader) -> io.TextIOWrapper:
    """Decode UTF-8, UTF-16 or UTF-32. Pass what is read to `check_decoded_text`.

    Legacy code pages can only be guessed, and a wrong guess would alter prompts silently.
    """
    encoding = json.detect_encoding(stream.peek(4))
    return io.TextIOWrapper(stream, encoding, errors="surrogateescape")


def check_decoded_text(text: str, source_name: str) -> None:
    """Reject NULs, and the surrogates that represent undecodable bytes."""
    if match := re.search("[\udc80-\udcff\0]", text):
        position = f"byte 0x{ord(match[0]) & 0xFF:02x} at character {match.start() + 1}"
        raise ValueError(f"{source_name} isn't UTF-8 text ({position}); save it as UTF-8")


def read_bounded_text(stream: io.BufferedReader, source_name: str) -> str:
    """Read all of `stream`, which may have up to MAX_LINE_LENGTH characters."""
    text = decode_stream(stream).read(MAX_LINE_LENGTH + 1)
    if len(text) > MAX_LINE_LENGTH:
        raise ValueError(f"{source_name} has more than {MAX_LINE_LENGTH} characters")
    check_decoded_text(text, source_name)
    return text


def read_lines(path: Path, keep_spaces: bool = False) -> Iterator[Line]:
    """Yield non-blank lines. The file's suffix, or else its first line, determines the format.

    With `keep_spaces`, a line of plain text keeps its leading and trailing whitespace.
    """
    if path.suffix.lower() in _TABLE_SUFFIXES:
        raise ValueError(
            f"{path} is a table; save its prompts as JSON Lines, or one a line in .txt"
        )
    is_json = None
    for number, text in enumerate(_read_bounded_lines(path), 1):
        is_too_long = len(text) > MAX_LINE_LENGTH
        # Files that were concatenated keep their BOMs.
        unstripped = text if is_too_long else text.lstrip("\ufeff")
        stripped = text if is_too_long else unstripped.strip()
        if not stripped:
            continue
        if is_json is None:
            is_json = _detect_json_lines(path, stripped)
        yield Line(number, unstripped if keep_spaces and not is_json else stripped, is_json)
    if is_json is None:
        raise ValueError(f"{path} has no prompts")


def _read_bounded_lines(path: Path) -> Iterator[str]:
    """Lines without their terminators, each truncated just past MAX_LINE_LENGTH."""
    with path.open("rb") as stream, decode_stream(stream) as file:
        try:
            while text := file.readline(MAX_LINE_LENGTH + 2):
                remainder = text
                while remainder and not remainder.endswith("\n"):
                    remainder = file.readline(MAX_LINE_LENGTH)
                yield text.removesuffix("\n")
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} isn't valid {error.encoding}: {error.reason}") from None


def _detect_json_lines(path: Path, first_line: str) -> bool:
    if "\0" in first_line:
        raise ValueError(f"{path} has a NUL in its first line, like a binary file; give UTF-8 text")
    if first_line in ("[", "{", "[{") or re.match(r'\[\s*\{\s*"(?!role"|content")', first_line):
        raise ValueError(f"{path} holds one JSON document; give JSON Lines, an object a line")
    return path.suffix.lower() in _JSON_SUFFIXES or bool(re.match(r'\[?\s*\{\s*"', first_line))


def _parse_json(text: str) -> Any:
    try:
        value = json.loads(text, object_pairs_hook=build_json_object)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON on one line: {error.msg}") from None
    except RecursionError:
        raise ValueError(_DEPTH_ERROR) from None
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        containers = [item for item in level if isinstance(item, list | dict)]
        if not containers:
            return value
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    raise ValueError(_DEPTH_ERROR)


def build_json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`dict(pairs)` would silently drop all but the last value of a repeated key."""
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result and result[key] != value:
            raise ValueError(f"the key {key!r:.40} is repeated with different values")
        result[key] = value
    return result


def _normalize_roles(messages: Any) -> None:
    for message in messages if isinstance(messages, list) else ():
        role = message.get("role") if isinstance(message, dict) else None
        if isinstance(role, str) and normalize_role(role) in _ROLES:
            message["role"] = normalize_role(role)
