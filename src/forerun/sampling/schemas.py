"""Converts a JSON schema to a grammar, rejecting what llguidance would change silently."""

import json
import re
import warnings
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from forerun.errors import InputValueError

# Unlimited whitespace lets a model stall, and denying it a line break makes it write worse.
_WHITESPACE_PATTERN = r" |\n[ \t]{0,40}"
_MAX_EXACT_INTEGER = 2**53  # llguidance holds numbers as float64
_MAX_INT64 = 2**63 - 1
_SCHEMA_MAP_KEYWORDS = {"properties", "patternProperties", "$defs", "definitions"}
_LITERAL_KEYWORDS = {"const", "enum", "default", "examples"}
_UNRESTRICTED_FORMATS = {"path", "file-path", "directory-path", "password", "binary"}
_LOOKAROUND = re.compile(r"\(\?<?[=!]")
_BOUND_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")


def convert_schema(schema: Mapping[str, Any], is_strict: bool = True) -> dict[str, Any]:
    """Return a copy of `schema` for llguidance. Unless `is_strict`, what it can't enforce is
    skipped, not refused."""
    converted: dict[str, Any] = json.loads(json.dumps(schema, allow_nan=False))
    subschemas = list(_iterate_subschemas(converted))
    is_from_pydantic = any(map(_is_pydantic_model, subschemas))
    for subschema in subschemas:
        _convert_format(subschema)
        if is_strict:
            _check_numbers(subschema)
            if is_from_pydantic:
                _allow_duplicate_items(subschema)
        elif _LOOKAROUND.search(str(subschema.get("pattern"))):
            del subschema["pattern"]
    # These options replace the schema's own, which could turn off validation.
    converted["x-guidance"] = {
        "whitespace_pattern": _WHITESPACE_PATTERN,
        "json_allow_general_unicode_escapes": _forbid_escaped_keys(subschemas),
        "lenient": not is_strict,
    }
    return converted


def _is_pydantic_model(subschema: dict[str, Any]) -> bool:
    """pydantic titles every model, and derives each field's title from its name."""
    fields = subschema.get("properties")
    if "title" not in subschema or not fields or not isinstance(fields, dict):
        return False
    return all(
        isinstance(field, dict)
        and (field.get("title") == name.title().replace("_", " ").strip() or "$ref" in str(field))
        for name, field in fields.items()
    )


def _allow_duplicate_items(subschema: dict[str, Any]) -> None:
    """llguidance refuses `uniqueItems`, but pydantic removes a set's duplicates when it validates.

    The keyword stays if the remaining items could be fewer than `minItems`.
    """
    if subschema.get("minItems", 0) in (0, 1) and subschema.pop("uniqueItems", False):
        message = "uniqueItems is not enforced: items may repeat until pydantic validates the reply"
        warnings.warn(message, stacklevel=1)


def _convert_format(subschema: dict[str, Any]) -> None:
    """Translate the formats that pydantic adds to the standard ones."""
    name = str(subschema.get("format"))
    if name in _UNRESTRICTED_FORMATS:
        del subschema["format"]
    elif re.fullmatch("uuid[1-8]", name) and "pattern" not in subschema:
        subschema["format"] = "uuid"
        subschema["pattern"] = f"^.{{14}}{name[-1]}.{{4}}[89ab].{{16}}$"


def _iterate_subschemas(value: Any) -> Iterator[dict[str, Any]]:
    """Objects under unknown keywords are included, since a `$ref` can point to them."""
    if isinstance(value, list):
        for item in value:
            yield from _iterate_subschemas(item)
    elif isinstance(value, dict):
        yield value
        for keyword, child in value.items():
            if keyword in _SCHEMA_MAP_KEYWORDS and isinstance(child, dict):
                yield from _iterate_subschemas(list(child.values()))
            elif keyword not in _LITERAL_KEYWORDS:
                yield from _iterate_subschemas(child)


def _forbid_escaped_keys(subschemas: list[dict[str, Any]]) -> bool:
    """Rewrite objects so that \\uXXXX can't spell a property's name, and return whether that is
    possible. llguidance would accept such a key as an additional property, with any value."""
    objects = [subschema for subschema in subschemas if subschema.get("properties")]
    if any(subschema.get("patternProperties") for subschema in subschemas):
        return False
    if any(item.get("additionalProperties", True) not in (True, False, {}) for item in objects):
        return False
    for subschema in objects:
        if subschema.get("additionalProperties") is not False:
            # The meaning is the same, but keys that match a pattern can't have these escapes.
            subschema["patternProperties"] = {"": True}
            subschema["additionalProperties"] = False
    return True


def _check_numbers(subschema: dict[str, Any]) -> None:
    for keyword in ("const", "enum"):
        for number in _iterate_numbers(subschema.get(keyword)):
            if not _is_exact_literal(number):
                raise InputValueError(
                    f"{keyword} has the number {number!r:.80}, which the grammar can't reproduce "
                    "exactly; use a string"
                )
    for keyword in _BOUND_KEYWORDS:
        bound = subschema.get(keyword)
        if isinstance(bound, int | float) and not _is_exact_bound(keyword, bound):
            raise InputValueError(
                f"{keyword}={bound!r:.80} can't be enforced exactly; use a bound below 2**53"
            )


def _iterate_numbers(value: Any) -> Iterator[int | float]:
    if isinstance(value, int | float):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_numbers(item)


def _is_exact_literal(number: int | float) -> bool:
    if abs(number) <= _MAX_EXACT_INTEGER and number == float(f"{number:.15g}") == round(number, 20):
        return True
    grammar = LLMatcher.grammar_from_json_schema(json.dumps({"const": number}))
    text = LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_ff_bytes().decode()
    return bool(text) and number == (float(text) if isinstance(number, float) else Fraction(text))


def _is_exact_bound(keyword: str, bound: int | float) -> bool:
    if abs(bound) < _MAX_EXACT_INTEGER or (keyword, bound) == ("maximum", _MAX_INT64):
        return True
    if keyword.startswith("exclusive") or abs(bound) > _MAX_INT64:
        return False
    return bound == float(bound) == Fraction(repr(float(bound)))
