"""Call formats that write each argument separately, in a notation other than JSON."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from forerun.chat.formats.base import FUNCTION_NAME, CallFormat, CallSink
from forerun.chat.formats.json_calls import parse_arguments
from forerun.chat.lark_builder import ANY_TEXT, OPTIONAL_NEWLINE, LarkBuilder
from forerun.chat.literals import GEMMA_QUOTE, convert_literal, escape_text, read_members
from forerun.chat.parameter_schemas import (
    accepts_any_string,
    get_properties,
    has_only_keywords,
    list_alternatives,
    list_string_values,
)
from forerun.chat.scanner import Emit, MalformedCallError, Parsing, Scanner
from forerun.chat.tools import Json, Tool
from forerun.errors import InputValueError

_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_MAX_NATIVE_DEPTH = 4  # Deeper values of a Gemma call are constrained as JSON.
_KEY = re.compile("[^<>\n\ud800-\udfff]*")
_PYTHON_STRING = r"/'([^'\\]|\\['\\nrt])*'/"
# The JSON schema types of a value, by the first character of its JSON text.
_TYPES = {"{": ["object"], "[": ["array"], '"': ["string"], "n": ["null"]}
_TYPES |= {"t": ["boolean"], "f": ["boolean"]}


class TaggedFormat(CallFormat):
    """Each key and value is between tags. Strings have no quotes, so the schema gives the type."""

    name_tags: ClassVar[tuple[str, str]]
    key_tags: ClassVar[tuple[str, str]]
    value_tags: ClassVar[tuple[str, str]]
    closing_tag: ClassVar[str]  # after the last argument, before `end`
    padding: ClassVar[str]  # on each side of a value, and not part of it

    def parse_block(self, scanner: Scanner, sink: CallSink) -> Parsing[None]:
        yield from scanner.expect_literal(self.name_tags[0])
        name = yield from scanner.read_run(FUNCTION_NAME)
        yield from scanner.expect_literal(self.name_tags[1])
        tool = sink.start_call(name)
        sink.add_arguments("{")
        separator = ""
        while (yield from scanner.accept_after_whitespace(self.key_tags[0])):
            key = (yield from scanner.read_run(_KEY)).strip()
            yield from scanner.expect_literal(self.key_tags[1])
            if self.value_tags[0]:
                yield from scanner.expect_literal(self.value_tags[0])
            sink.add_arguments(f'{separator}"{escape_text(scanner, key)}": ')
            schema = get_properties(_resolve_parameters(tool)).get(key)
            yield from self._parse_value(scanner, sink, list_alternatives(schema, tool.parameters))
            separator = ", "
        yield from scanner.expect_literal(self.closing_tag or self.end)
        sink.add_arguments("}")
        sink.end_call()

    def match_block(self, builder: LarkBuilder, tools: Sequence[Tool]) -> str:
        def match_call(tool: Tool) -> str:
            def match_argument(key: str, schema: Any) -> str:
                opening = [_match_between(builder, self.key_tags, key)]
                if self.value_tags[0]:
                    opening += [OPTIONAL_NEWLINE, builder.match_marker(self.value_tags[0])]
                opening.append(builder.match_text(self.padding))
                value = self._match_value(builder, schema, tool)
                return f"{' '.join(opening)} {value} {OPTIONAL_NEWLINE}"

            arguments = _match_members(builder, _check_parameters(tool), match_argument, '""')
            name = _match_between(builder, self.name_tags, tool.name)
            return f"{name} {OPTIONAL_NEWLINE} {arguments}"

        call = builder.match_any(map(match_call, tools))
        if not self.closing_tag:
            return call
        return f'"\\n" {call} {builder.match_marker(self.closing_tag)} "\\n"'

    def _parse_value(self, scanner: Scanner, sink: CallSink, schemas: list[Json]) -> Parsing[None]:
        yield from scanner.accept_literal(self.padding)
        if not sink.has_grammar:
            schemas = list(map(_drop_string_constraints, schemas))
        if all(map(_is_unquoted_string, schemas)):
            sink.add_arguments('"')
            yield from self._read_text(
                scanner, lambda text: sink.add_arguments(escape_text(scanner, text))
            )
            sink.add_arguments('"')
            return
        pieces: list[str] = []
        yield from self._read_text(scanner, pieces.append)
        sink.add_arguments(
            _convert_value("".join(pieces).translate(scanner.symbols.strings), schemas)
        )

    def _read_text(self, scanner: Scanner, emit: Emit) -> Parsing[None]:
        end_tags = [self.padding + self.value_tags[1], self.value_tags[1]]
        followers = [self.key_tags[0], self.closing_tag or self.end]
        while end_tag := (yield from scanner.read_until(end_tags, emit)):
            if (yield from scanner.accept_delimiter(end_tag, followers)):
                return
            emit((yield from scanner.read_characters(1)))
        raise MalformedCallError

    def _match_value(self, builder: LarkBuilder, schema: Any, tool: Tool) -> str:
        """Match a value and its end tag."""
        end_tag = self.padding + self.value_tags[1]
        schemas = list_alternatives(schema, tool.parameters)
        if any(map(accepts_any_string, schemas)):
            return builder.match_trigger(end_tag, ANY_TEXT)
        values = []
        for item in schemas:
            strings = list(map(builder.match_text, list_string_values(item)))
            values += strings or [_match_json_or_python(builder, item, tool)]
        return f"{builder.match_any(values)} {builder.match_marker(end_tag)}"


class XmlFormat(TaggedFormat):
    """Qwen3-Coder and Qwen3.5."""

    name_tags = ("<function=", ">")
    key_tags = ("<parameter=", ">")
    value_tags = ("", "</parameter>")
    closing_tag = "</function>"
    padding = "\n"


class GlmFormat(TaggedFormat):
    name_tags = ("", "")
    key_tags = ("<arg_key>", "</arg_key>")
    value_tags = ("<arg_value>", "</arg_value>")
    closing_tag = ""
    padding = ""
    inner_markers = (*key_tags, *value_tags)


class GemmaFormat(CallFormat):
    """Gemma 4's call:name{key:<|"|>text<|"|>}."""

    inner_markers = (GEMMA_QUOTE,)

    def parse_block(self, scanner: Scanner, sink: CallSink) -> Parsing[None]:
        yield from scanner.expect_literal("call:")
        name = yield from scanner.read_run(FUNCTION_NAME)
        yield from parse_arguments(scanner, sink, name)

    def match_block(self, builder: LarkBuilder, tools: Sequence[Tool]) -> str:
        return builder.match_any(
            f"{builder.match_text('call:' + tool.name)} "
            + self._match_object(builder, _check_parameters(tool), tool, 0)
            for tool in tools
        )

    def _match_object(self, builder: LarkBuilder, schema: Json, tool: Tool, depth: int) -> str:
        def match_member(key: str, child: Any) -> str:
            value = self._match_value(builder, child, tool, depth + 1)
            return f"{builder.match_text(key + ':')} {value}"

        # The template sorts keys, so the model writes them in that order.
        schema = schema | {"properties": dict(sorted(get_properties(schema).items()))}
        members = _match_members(builder, schema, match_member, '","')
        return f'"{{" {members} "}}"'

    def _match_value(self, builder: LarkBuilder, schema: Any, tool: Tool, depth: int) -> str:
        quote = builder.match_marker(GEMMA_QUOTE)
        values = []
        for item in list_alternatives(schema, tool.parameters):
            kind = item.get("type") if depth < _MAX_NATIVE_DEPTH else None
            if accepts_any_string(item):
                values.append(f"{quote} {builder.match_trigger(GEMMA_QUOTE, ANY_TEXT)}")
                if "type" not in item:
                    values.append(builder.match_tool_schema(item, tool))
            elif strings := list_string_values(item):
                values += [f"{quote} {builder.match_text(text)} {quote}" for text in strings]
            elif kind == "object" and get_properties(item) and _is_simple_object(item):
                values.append(self._match_object(builder, item, tool, depth))
            elif kind == "array" and has_only_keywords(item, {"type", "items"}):
                element = self._match_value(builder, item.get("items"), tool, depth + 1)
                values.append(f'"[" ({element} ("," {element})*)? "]"')
            else:
                values.append(builder.match_tool_schema(item, tool))
        return builder.match_any(values)


@dataclass(frozen=True)
class PythonicFormat(CallFormat):
    """name(key=value): in a list for LFM2, and one on each line for OLMo 3."""

    is_list: bool = False

    def parse_block(self, scanner: Scanner, sink: CallSink) -> Parsing[None]:
        yield from scanner.accept_after_whitespace("[")
        yield from scanner.skip_whitespace()
        name = yield from scanner.read_run(FUNCTION_NAME)
        while True:
            yield from scanner.expect_literal("(")
            sink.start_call(name)
            yield from read_members(scanner, sink.add_arguments, "=", ")")
            sink.end_call()
            yield from scanner.accept_after_whitespace(",")
            yield from scanner.skip_whitespace()
            if not (name := (yield from scanner.read_run(FUNCTION_NAME))):
                break
        yield from scanner.accept_literal("]")

    def match_block(self, builder: LarkBuilder, tools: Sequence[Tool]) -> str:
        def match_call(tool: Tool) -> str:
            def match_argument(key: str, schema: Any) -> str:
                values = []
                for item in list_alternatives(schema, tool.parameters):
                    values.append(_match_json_or_python(builder, item, tool))
                    values += map(builder.match_text, map(repr, list_string_values(item)))
                    if accepts_any_string(item):
                        values.append(_PYTHON_STRING)
                return f"{builder.match_text(key + '=')} {builder.match_any(values)}"

            arguments = _match_members(builder, _check_parameters(tool), match_argument, '", "')
            return f'{builder.match_text(tool.name + "(")} {arguments} ")"'

        call = builder.match_any(map(match_call, tools))
        return f'"[" {call} (", " {call})* "]"' if self.is_list else f'{call} ("\\n" {call})*'

    def render_calls(self, functions: Sequence[Mapping[str, Json]]) -> str:
        calls = []
        for function in functions:
            arguments = ", ".join(
                f"{key}={json.dumps(value, ensure_ascii=False)}"
                for key, value in function["arguments"].items()
            )
            calls.append(f"{function['name']}({arguments})")
        block = f"[{', '.join(calls)}]" if self.is_list else "\n".join(calls)
        return self.start + block + self.end


def _is_unquoted_string(schema: Json) -> bool:
    return bool(list_string_values(schema)) or ("type" in schema and accepts_any_string(schema))


def _drop_string_constraints(schema: Json) -> Json:
    """Without a grammar, a string with a pattern, a format or a length is unquoted too."""
    is_constrained = schema.get("type") == "string" and not _is_unquoted_string(schema)
    return {"type": "string"} if is_constrained else schema


def _convert_value(text: str, schemas: list[Json]) -> str:
    """Return JSON for a tagged value: its literal if a schema allows that type, or else a string.

    A grammar writes a string that has a pattern, a format or a length as JSON, in quotes.
    """
    literal = None if text.lstrip().startswith(("(", "'", "<")) else convert_literal(text)
    if literal is not None and not any(text in list_string_values(item) for item in schemas):
        types = _TYPES.get(literal[0], ["integer", "number"])
        for schema in schemas:
            is_unquoted = accepts_any_string(schema) or list_string_values(schema)
            if schema.get("type", types[0]) in types and not (is_unquoted and "string" in types):
                return literal
    return json.dumps(text, ensure_ascii=False)


def _resolve_parameters(tool: Tool) -> Json:
    alternatives = list_alternatives(tool.parameters, tool.parameters)
    return alternatives[0] if len(alternatives) == 1 else tool.parameters


def _is_simple_object(schema: Json) -> bool:
    """Whether writing only listed properties, the required ones included, satisfies `schema`."""
    required = schema.get("required") or []
    is_listed = isinstance(required, list) and all(
        key in get_properties(schema) for key in required
    )
    return is_listed and has_only_keywords(schema, _OBJECT_KEYWORDS)


def _check_parameters(tool: Tool) -> Json:
    schema = _resolve_parameters(tool)
    if tool.is_strict and not _is_simple_object(schema):
        raise InputValueError(
            f"this model's call format can enforce the parameters of {tool.name!r} only if they "
            f"are an object with no keywords but {', '.join(sorted(_OBJECT_KEYWORDS))}"
        )
    return schema


def _match_members(
    builder: LarkBuilder, schema: Json, match_member: Callable[[str, Any], str], separator: str
) -> str:
    required = schema.get("required") or []
    members = [
        (match_member(key, child), key in required) for key, child in get_properties(schema).items()
    ]
    return builder.match_sequence(members, separator)


def _match_between(builder: LarkBuilder, tags: tuple[str, str], text: str) -> str:
    opening, closing = map(builder.match_marker, tags)
    return f"{opening} {builder.match_text(text)} {closing}"


def _match_json_or_python(builder: LarkBuilder, schema: Json, tool: Tool) -> str:
    if has_only_keywords(schema, {"type"}) and schema.get("type") == "boolean":
        return '("true" | "false" | "True" | "False")'
    if schema.get("type") == "null":
        return '("null" | "None")'
    return builder.match_tool_schema(schema, tool)
