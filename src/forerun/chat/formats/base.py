"""A call format is one family's syntax for tool calls: its parser, grammar and rendering."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

from forerun.chat.lark_builder import ANY_TEXT, OPTIONAL_NEWLINE, LarkBuilder
from forerun.chat.scanner import Parsing, Scanner
from forerun.chat.tools import Json, Tool

FUNCTION_NAME = re.compile(r"[\w./-]*")


class CallSink(Protocol):
    has_grammar: bool  # whether a grammar constrains the calls

    def start_call(self, name: str) -> Tool:
        """Raises MalformedCallError if no callable tool has that name."""

    def add_arguments(self, fragment: str) -> None:
        """The fragments of one call join to a JSON object."""

    def end_call(self) -> None: ...


@dataclass(frozen=True)
class CallFormat(ABC):
    """A block of one or more calls, between two markers."""

    start: str
    end: str = ""
    inner_markers: ClassVar[Sequence[str]] = ()  # that may be special tokens

    @abstractmethod
    def parse_block(self, scanner: Scanner, sink: CallSink) -> Parsing[None]:
        """Read what is between `start` and `end`."""

    @abstractmethod
    def match_block(self, builder: LarkBuilder, tools: Sequence[Tool]) -> str:
        """Return the grammar of what is between `start` and `end`."""

    def match_reply(self, builder: LarkBuilder, tools: Sequence[Tool], answer: str | None) -> str:
        """Return the grammar of calls or `answer`. With ANY_TEXT, text may surround the calls."""
        if not tools:
            assert answer
            return answer
        block = builder.add_rule(
            f"{self.match_block(builder, tools)} {builder.match_marker(self.end)}"
        )
        if answer == ANY_TEXT:
            return f"({builder.match_trigger(self.start, ANY_TEXT)} {block})* {ANY_TEXT}"
        first_block = f"{builder.match_trigger(self.start)} {block}"
        calls = f"{first_block} ({OPTIONAL_NEWLINE} {first_block})*"
        return builder.match_any([calls, answer]) if answer else f"{OPTIONAL_NEWLINE} {calls}"

    def render_calls(self, functions: Sequence[Mapping[str, Json]]) -> str:
        """Write {"name", "arguments"} objects as text, for a template that omits them."""
        objects = (json.dumps(function, ensure_ascii=False) for function in functions)
        blocks = "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in objects)
        # Many templates delete whatever precedes this tag in a message, so it is escaped.
        return blocks.replace("</think>", "<\\/think>")
