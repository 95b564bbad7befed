"""gpt-oss's Harmony format, in which a reply is a series of messages with headers."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from forerun.chat.formats.base import CallFormat, CallSink
from forerun.chat.formats.json_calls import match_arguments, parse_arguments
from forerun.chat.lark_builder import ANY_TEXT, LarkBuilder
from forerun.chat.scanner import Parsing, Scanner
from forerun.chat.tools import Tool

NEXT_MESSAGE = "<|start|>assistant"
_RECIPIENT = re.compile(r"to=functions\.([\w./-]+)")


class Header(NamedTuple):
    is_reasoning: bool
    function_name: str | None


class HarmonyFormat(CallFormat):
    inner_markers = (NEXT_MESSAGE, "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")

    def parse_header(self, scanner: Scanner) -> Parsing[Header | None]:
        """Return None, and consume nothing, if no header comes next."""
        if not (yield from scanner.peek_literal(NEXT_MESSAGE, "<|channel|>", " to=")):
            return None
        pieces: list[str] = []
        yield from scanner.read_until(["<|message|>"], pieces.append)
        yield from scanner.accept_literal("<|message|>")
        header = "".join(pieces).translate(scanner.symbols.strings)
        recipient = _RECIPIENT.search(header)
        return Header("<|channel|>analysis" in header, recipient[1] if recipient else None)

    def parse_block(self, scanner: Scanner, sink: CallSink) -> Parsing[None]:
        """Read a call's header and arguments."""
        header = yield from self.parse_header(scanner)
        yield from parse_arguments(scanner, sink, str(header and header.function_name))

    def match_block(self, builder: LarkBuilder, tools: Sequence[Tool]) -> str:
        channel = f'{builder.match_marker("<|channel|>")} "commentary"'
        content_type = f'(" " ({builder.match_marker("<|constrain|>")})? "json")?'
        suffix = f"{content_type} {builder.match_marker('<|message|>')}"
        calls = []
        for tool in tools:
            recipient = f'" " {builder.match_text(f"to=functions.{tool.name}")}'
            header = f"({channel} {recipient} | {recipient} {channel}) {suffix}"
            calls.append(f"{header} {match_arguments(builder, tool)}")
        return builder.match_any(calls)

    def match_reply(self, builder: LarkBuilder, tools: Sequence[Tool], answer: str | None) -> str:
        def match_header(channel: str) -> str:
            markers = ("<|channel|>", channel, "<|message|>")
            return " ".join(map(builder.match_marker, markers))

        alternatives = [f"{match_header('final')} {answer}"] if answer else []
        if tools:
            text = builder.match_trigger("<|end|>", ANY_TEXT)
            preamble = f"{match_header('commentary')} {text} {builder.match_marker(NEXT_MESSAGE)}"
            call = self.match_block(builder, tools)
            alternatives.append(f"({preamble})? {call}" if answer == ANY_TEXT else call)
        return builder.match_any(alternatives)
