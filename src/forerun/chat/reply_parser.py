"""Splits a reply into reasoning, content and tool calls while it is being generated."""

import re
from typing import Protocol

from forerun.chat.formats.base import CallSink
from forerun.chat.formats.json_calls import LlamaFormat, parse_json_calls
from forerun.chat.scanner import MalformedCallError, Parsing, Scanner
from forerun.chat.syntax import HARMONY, ReplySyntax

_NEWLINES = re.compile("\n*")


class ReplySink(CallSink, Protocol):
    """Each `add_` and `end_` method takes the scanner's consumed text."""

    is_reasoning: bool
    is_call_open: bool
    call_count: int

    def add_reasoning(self, text: str) -> None: ...

    def start_answer(self) -> None: ...

    def add_content(self, text: str) -> None: ...


def parse_reply(scanner: Scanner, sink: ReplySink, syntax: ReplySyntax) -> Parsing[None]:
    """Returns at the end of the text, or earlier if the reply must end there."""
    if syntax.has_headers:
        yield from _parse_harmony_messages(scanner, sink, syntax)
        return
    yield from _parse_reasoning(scanner, sink, syntax)
    sink.start_answer()
    if syntax.tools.callable_tools:
        yield from _parse_content_and_calls(scanner, sink, syntax)
    else:
        yield from scanner.read_until([], sink.add_content)


def _parse_reasoning(scanner: Scanner, sink: ReplySink, syntax: ReplySyntax) -> Parsing[None]:
    if syntax.reasoning == "none" or (syntax.reasoning == "unexpected" and syntax.has_grammar):
        return
    if syntax.reasoning != "open":
        if syntax.reasoning == "expected":
            yield from scanner.skip_whitespace()
        if not (yield from scanner.accept_literal(syntax.reasoning_format.start)):
            scanner.position = 0
            return
    sink.is_reasoning = True
    yield from scanner.read_until([syntax.reasoning_format.end], sink.add_reasoning)
    yield from scanner.accept_literal(syntax.reasoning_format.end)
    sink.is_reasoning = False
    if syntax.is_answer_constrained:  # Its grammar may require leading spaces.
        yield from scanner.read_run(_NEWLINES)
    else:
        yield from scanner.skip_whitespace()
    scanner.take_consumed()


def _parse_content_and_calls(
    scanner: Scanner, sink: ReplySink, syntax: ReplySyntax
) -> Parsing[None]:
    call_format = syntax.call_format
    # Some models omit the markers. A grammar could not enforce such a call's arguments.
    if isinstance(call_format, LlamaFormat) or not syntax.has_grammar:
        try:
            yield from parse_json_calls(scanner, sink, is_tagged=False)
            scanner.take_consumed()
        except MalformedCallError:
            if sink.is_call_open:
                yield from _recover_call(scanner, sink, call_format.end)
            scanner.position = 0
    if syntax.is_answer_constrained and not (yield from scanner.peek_literal(call_format.start)):
        yield from scanner.read_until([], sink.add_content)
    while syntax.tools.allows_parallel_calls or not sink.call_count:
        if not (yield from scanner.read_until([call_format.start], sink.add_content)):
            return
        yield from scanner.accept_literal(call_format.start)
        try:
            yield from call_format.parse_block(scanner, sink)
        except MalformedCallError:
            if not sink.is_call_open:
                sink.add_content(scanner.text[: scanner.position])
                continue
            yield from _recover_call(scanner, sink, call_format.end or call_format.start)
        yield from scanner.accept_after_whitespace(call_format.end)
        scanner.take_consumed()


def _recover_call(scanner: Scanner, sink: ReplySink, end_marker: str) -> Parsing[None]:
    """Pass on the rest of a call as it was written, so that its arguments are invalid JSON."""

    def add_text(text: str) -> None:
        sink.add_arguments(text.translate(scanner.symbols.strings))

    scanner.position = 0
    yield from scanner.read_until([end_marker] if end_marker else [], add_text)
    sink.end_call()


def _parse_harmony_messages(
    scanner: Scanner, sink: ReplySink, syntax: ReplySyntax
) -> Parsing[None]:
    is_reasoning = syntax.reasoning == "open"
    needs_header = not (is_reasoning or syntax.continues_content)
    while True:
        if needs_header:
            header = yield from HARMONY.parse_header(scanner)
            is_reasoning = bool(header and header.is_reasoning)
            if header and header.function_name in syntax.tools.callable_tools:
                scanner.position = 0
                sink.start_answer()
                try:
                    yield from HARMONY.parse_block(scanner, sink)
                except MalformedCallError:
                    yield from _recover_call(scanner, sink, HARMONY.end)
                yield from scanner.accept_after_whitespace(HARMONY.end)
                return
        scanner.take_consumed()
        sink.is_reasoning = is_reasoning
        if not is_reasoning:
            sink.start_answer()
        emit = sink.add_reasoning if is_reasoning else sink.add_content
        end_marker = yield from scanner.read_until(["<|end|>", HARMONY.end], emit)
        if end_marker != "<|end|>":
            return
        yield from scanner.accept_literal(end_marker)
        sink.is_reasoning = False
        scanner.take_consumed()
        needs_header = True
