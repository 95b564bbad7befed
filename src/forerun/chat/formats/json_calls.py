"""Call formats whose arguments are a JSON object."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from forerun.chat.formats.base import FUNCTION_NAME, CallFormat, CallSink
from forerun.chat.lark_builder import ANY_TEXT, OPTIONAL_NEWLINE, LarkBuilder
from forerun.chat.literals import read_key, read_value
from forerun.chat.scanner import MalformedCallError, Parsing, Scanner
from forerun.chat.tools import Json, Tool

_ARGUMENT_KEYS = ("arguments", "parameters")
_ID_SCHEMA = {"type": "string", "pattern": "^[a-zA-Z0-9]{9}$"}


class JsonFormat(CallFormat):
    """One {"name", "arguments"} object in each block: Hermes, Qwen, SmolLM3 and Granite 4."""

    def parse_block(self, scanner: Scanner, sink: CallSink) -> Parsing[None]:
        return parse_json_calls(scanner, sink, is_tagged=True)

    def match_block(self, builder: LarkBuilder, tools: Sequence[Tool]) -> str:
        return f"{OPTIONAL_NEWLINE} {_match_call(builder, tools, 'arguments')} {OPTIONAL_NEWLINE}"


@dataclass(frozen=True)
class JsonListFormat(JsonFormat):
    """A list of such objects: Granite 3, Phi-4-mini and Mistral NeMo."""

    has_ids: bool = False  # whether the model may write an "id" after the arguments

    def match_block(self, builder: LarkBuilder, tools: Sequence[Tool]) -> str:
        call = _match_call(builder, tools, "arguments", self.has_ids)
        return f'" "? "[" {call} (", " {call})* "]"'

    def render_calls(self, functions: Sequence[Mapping[str, Json]]) -> str:
        return self.start + json.dumps(functions, ensure_ascii=False) + self.end


class LlamaFormat(JsonFormat):
    """The whole reply is one {"name", "parameters"} object, and `start` is optional."""

    def match_block(self, builder: LarkBuilder, tools: Sequence[Tool]) -> str:
        return _match_call(builder, tools, "parameters")

    def match_reply(self, builder: LarkBuilder, tools: Sequence[Tool], answer: str | None) -> str:
        if not tools:
            return super().match_reply(builder, tools, answer)
        call = f"({builder.match_trigger(self.start)})? {self.match_block(builder, tools)}"
        if answer == ANY_TEXT:
            answer = r"/[^{\s](?s:.*)/?"
        return builder.match_any([call, answer] if answer else [call])


@dataclass(frozen=True)
class MistralFormat(CallFormat):
    """[TOOL_CALLS]name[ARGS]{...}, in which Mistral Small 3.2 writes an id before [ARGS]."""

    inner_markers = ("[CALL_ID]", "[ARGS]")

    def parse_block(self, scanner: Scanner, sink: CallSink) -> Parsing[None]:
        name = yield from scanner.read_run(FUNCTION_NAME)
        if (yield from scanner.accept_literal("[CALL_ID]")):
            yield from scanner.read_run(FUNCTION_NAME)
        yield from scanner.accept_literal("[ARGS]")
        yield from parse_arguments(scanner, sink, name)

    def match_block(self, builder: LarkBuilder, tools: Sequence[Tool]) -> str:
        call_id = f"({builder.match_marker('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)?"
        infix = f"{call_id} {builder.match_marker('[ARGS]')}"
        return builder.match_any(
            f"{builder.match_text(tool.name)} {infix} {match_arguments(builder, tool)}"
            for tool in tools
        )

    def render_calls(self, functions: Sequence[Mapping[str, Json]]) -> str:
        return "".join(
            f"{self.start}{function['name']}[ARGS]"
            + json.dumps(function["arguments"], ensure_ascii=False)
            for function in functions
        )


def parse_json_calls(scanner: Scanner, sink: CallSink, is_tagged: bool) -> Parsing[None]:
    """Read one call object, or several, with or without a list's brackets."""
    is_list = yield from scanner.accept_after_whitespace("[")
    while True:
        yield from _parse_call_object(scanner, sink, is_tagged)
        if not (yield from scanner.accept_after_whitespace(",", ";")):
            break
    if is_list:
        yield from scanner.accept_literal("]")


def parse_arguments(scanner: Scanner, sink: CallSink, name: str) -> Parsing[None]:
    """Stream a call whose name has been read, and whose argument object comes next."""
    sink.start_call(name)
    yield from read_value(scanner, sink.add_arguments)
    sink.end_call()


def match_arguments(builder: LarkBuilder, tool: Tool) -> str:
    return builder.match_schema({"type": "object"} | tool.parameters, tool.is_strict)


def _parse_call_object(scanner: Scanner, sink: CallSink, is_tagged: bool) -> Parsing[None]:
    """Without a tag, only an object that has a name and arguments is a call."""
    yield from scanner.expect_literal("{")
    fields: Json = {}
    is_streamed = False
    while True:
        key = json.loads((yield from read_key(scanner, ":")))
        if not (is_tagged or is_streamed or key in ("name", "type", "id", *_ARGUMENT_KEYS)):
            raise MalformedCallError
        yield from scanner.skip_whitespace()
        can_stream = key in _ARGUMENT_KEYS and "name" in fields and not is_streamed
        if can_stream and (yield from scanner.peek_literal("{")):
            yield from parse_arguments(scanner, sink, str(fields["name"]))
            is_streamed = True
        else:
            fields["arguments" if key in _ARGUMENT_KEYS else key] = yield from _read_field(scanner)
        if (yield from scanner.accept_after_whitespace(",", "}")) != ",":
            break
    if is_streamed:
        return
    if "arguments" not in fields and not is_tagged:
        raise MalformedCallError
    arguments = fields.get("arguments") or {}
    sink.start_call(str(fields.get("name")))
    if not isinstance(arguments, str):  # A string is already JSON, as in OpenAI's messages.
        arguments = json.dumps(arguments, ensure_ascii=False)
    sink.add_arguments(arguments)
    sink.end_call()


def _read_field(scanner: Scanner) -> Parsing[object]:
    fragments: list[str] = []
    yield from read_value(scanner, fragments.append)
    try:
        return json.loads("".join(fragments))
    except ValueError:  # An integer has too many digits.
        raise MalformedCallError from None


def _match_call(
    builder: LarkBuilder, tools: Sequence[Tool], arguments_key: str, has_ids: bool = False
) -> str:
    alternatives = []
    for tool in tools:
        fields = {"name": {"const": tool.name}, arguments_key: {"type": "object", "$ref": "#"}}
        properties = fields | {"id": _ID_SCHEMA} if has_ids else fields
        schema = {"type": "object", "properties": properties, "required": list(fields)}
        alternatives.append(
            builder.match_tool_schema(schema | {"additionalProperties": False}, tool)
        )
    return builder.match_any(alternatives)
