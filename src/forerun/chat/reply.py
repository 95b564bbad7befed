"""Decodes a reply's tokens to text and to an assistant message, and applies stop strings."""

import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from forerun.chat.messages import decode_arguments
from forerun.chat.reply_parser import parse_reply
from forerun.chat.scanner import MalformedCallError, Scanner, TokenSymbols
from forerun.chat.stop_strings import split_at_stop_string
from forerun.chat.syntax import ReplySyntax
from forerun.chat.token_decoder import TokenDecoder
from forerun.chat.tools import Json, Tool


@dataclass
class ToolCallDelta:
    """A call's first delta has its `id` and `name`. Its `arguments` join to JSON text."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None


@dataclass
class ReplyDelta:
    text: str = ""
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)


@dataclass(frozen=True)
class TextOptions:
    special_tokens: Mapping[int, str]
    hidden_ids: Collection[int]  # tokens that add nothing to the text
    stop_strings: Sequence[str] = ()
    includes_stop_string: bool = False


class ReplyDecoder:
    def __init__(
        self, token_decoder: TokenDecoder, syntax: ReplySyntax, options: TextOptions
    ) -> None:
        self._token_decoder = token_decoder
        self._hidden_ids = options.hidden_ids
        symbols = TokenSymbols(options.special_tokens, [*syntax.markers, *options.stop_strings])
        self._scanner = Scanner(symbols)
        self._builder = _MessageBuilder(self._scanner, syntax, options)
        self._parser = parse_reply(self._scanner, self._builder, syntax)
        self.reasoning_token_count = 0
        self._parse_text("")

    @property
    def is_stopped(self) -> bool:
        """Whether a stop string, or the last permitted tool call, has ended the reply."""
        return self._builder.is_stopped

    @property
    def stop_string(self) -> str | None:
        return self._builder.stop_string

    def append_token(self, token: int) -> None:
        was_reasoning = self._builder.is_reasoning
        if symbol := self._scanner.symbols.by_token.get(token):
            self._parse_text(self._token_decoder.flush_text() + symbol)
        elif token not in self._hidden_ids:
            self._parse_text(self._token_decoder.decode_token(token))
        self.reasoning_token_count += was_reasoning or self._builder.is_reasoning

    def finish_message(self) -> Json:
        """Release the text that is held back, and return the whole message."""
        self._parse_text(self._token_decoder.flush_text())
        self._scanner.is_final = True
        self._parse_text("")
        self._parser.close()
        return self._builder.finish_message()

    def take_delta(self) -> ReplyDelta:
        """Return what has become final since the previous call."""
        return self._builder.take_delta()

    def _parse_text(self, text: str) -> None:
        if self._builder.is_stopped:
            return
        self._scanner.text += text
        self._builder.unreleased_text += text
        has_returned = next(self._parser, True)
        if has_returned and not self._scanner.is_final:
            self._builder.is_stopped = True


class _MessageBuilder:
    """Receives the parser's output. Text has token symbols until it is added to a delta."""

    def __init__(self, scanner: Scanner, syntax: ReplySyntax, options: TextOptions) -> None:
        self._scanner = scanner
        self._tools = syntax.tools
        self.has_grammar = syntax.has_grammar
        self._includes_stop_string = options.includes_stop_string
        symbols = scanner.symbols
        self._symbol_table = {
            ord(symbol): "" if token in options.hidden_ids else symbols.strings[ord(symbol)]
            for token, symbol in symbols.by_token.items()
        }
        # A stop string matches a special token, and also text that spells it.
        encoded_strings = map(symbols.encode_text, options.stop_strings)
        self._stop_strings = list({*options.stop_strings, *encoded_strings})
        self._stop_prefix = ""  # content that may be the start of a stop string
        # Under a grammar the text omits the reasoning, so that it fits the grammar.
        self._withholds_text = syntax.is_answer_constrained
        self.unreleased_text = ""  # ends with `_stop_prefix` and the scanner's text
        self._delta = ReplyDelta()
        self._reasoning = _TrimmedText()
        self._content = _TrimmedText()
        self._calls: list[tuple[ToolCallDelta, list[str]]] = []  # first delta, and all arguments
        self.stop_string: str | None = None
        self.is_stopped = False
        self.is_reasoning = False
        self.is_call_open = False
        self.call_count = 0

    def add_reasoning(self, text: str) -> None:
        self._scanner.take_consumed()
        self._release_stop_prefix()
        text = text.translate(self._symbol_table)
        self._delta.reasoning += self._reasoning.append_text(text, strips_start=True)

    def start_answer(self) -> None:
        if self._withholds_text:
            self.unreleased_text = self._scanner.text
            self._withholds_text = False

    def add_content(self, text: str) -> None:
        self._scanner.take_consumed()
        if self.is_stopped:
            return
        if self._stop_strings:
            text, stop, remainder = split_at_stop_string(
                self._stop_prefix + text, self._stop_strings
            )
            self._stop_prefix = "" if stop else remainder
            if stop:
                self.stop_string = stop.translate(self._scanner.symbols.strings)
                self._cut_text(len(stop) + len(remainder))
                if self._includes_stop_string:
                    self.unreleased_text += self.stop_string
                    text += self.stop_string
        self._append_content(text)

    def start_call(self, name: str) -> Tool:
        if self._calls and not self._tools.allows_parallel_calls:
            self._cut_text(0)
        if name not in self._tools.callable_tools or self.is_stopped:
            raise MalformedCallError
        self._scanner.take_consumed()
        self._release_stop_prefix()
        call_id = f"call_{secrets.token_hex(12)}"
        self._delta.tool_calls.append(ToolCallDelta(self.call_count, "", call_id, name))
        self._calls.append((self._delta.tool_calls[-1], []))
        self.call_count += 1
        self.is_call_open = True
        return self._tools.callable_tools[name]

    def add_arguments(self, fragment: str) -> None:
        self._scanner.take_consumed()
        if not self._delta.tool_calls:
            self._delta.tool_calls.append(ToolCallDelta(self.call_count - 1))
        self._delta.tool_calls[-1].arguments += fragment
        self._calls[-1][1].append(fragment)

    def end_call(self) -> None:
        self._scanner.take_consumed()
        self.is_call_open = False

    def take_delta(self) -> ReplyDelta:
        delta = self._delta
        self._delta = ReplyDelta()
        if self._withholds_text:
            return delta
        length = len(self.unreleased_text)
        if self._stop_strings and not (self.is_stopped or self._scanner.is_final):
            length -= len(self._stop_prefix) + len(self._scanner.text)
        delta.text = self.unreleased_text[: max(length, 0)].translate(self._symbol_table)
        self.unreleased_text = self.unreleased_text[max(length, 0) :]
        return delta

    def finish_message(self) -> Json:
        self._release_stop_prefix()
        if not self._calls:
            self._delta.content += self._content.release_whitespace()
        message: Json = {"role": "assistant", "content": "".join(self._content.pieces)}
        if self._reasoning.pieces:
            message["reasoning_content"] = "".join(self._reasoning.pieces)
        for delta, fragments in self._calls:
            function = {"name": delta.name, "arguments": decode_arguments("".join(fragments))}
            call = {"id": delta.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
        return message

    def _append_content(self, text: str) -> None:
        text = text.translate(self._symbol_table)
        self._delta.content += self._content.append_text(text, strips_start=bool(self._calls))
        if not self._tools.callable_tools:  # Only whitespace before a call is dropped.
            self._delta.content += self._content.release_whitespace()

    def _release_stop_prefix(self) -> None:
        if self._stop_prefix:
            self._append_content(self._stop_prefix)
            self._stop_prefix = ""

    def _cut_text(self, length: int) -> None:
        """End the reply `length` characters before the scanner's text."""
        if not self.is_stopped:
            end = len(self.unreleased_text) - len(self._scanner.text) - length
            self.unreleased_text = self.unreleased_text[: max(end, 0)]
            self.is_stopped = True


class _TrimmedText:
    """Holds back trailing whitespace until more text follows it."""

    def __init__(self) -> None:
        self.pieces: list[str] = []  # none is empty
        self._whitespace = ""

    def append_text(self, text: str, strips_start: bool) -> str:
        text = self._whitespace + text
        if strips_start and not self.pieces:
            text = text.lstrip()
        piece = text.rstrip()
        self._whitespace = text[len(piece) :]
        return self._add_piece(piece)

    def release_whitespace(self) -> str:
        piece = self._whitespace
        self._whitespace = ""
        return self._add_piece(piece)

    def _add_piece(self, piece: str) -> str:
        if piece:
            self.pieces.append(piece)
        return piece
