"""Assembles a grammar in llguidance's Lark syntax. Methods return expressions for rule bodies."""

import itertools
import json
from collections.abc import Callable, Iterable, Sequence

from forerun.chat.parameter_schemas import rebase_references
from forerun.chat.scanner import TokenSymbols
from forerun.chat.tools import Json, Tool

ANY_TEXT = "/(?s:.*)/"
OPTIONAL_NEWLINE = '"\\n"?'
_ROOT_POINTER = "#/$defs/parameters"


class LarkBuilder:
    def __init__(self, symbols: TokenSymbols, convert_schema: Callable[[Json, bool], Json]) -> None:
        """`convert_schema(schema, is_strict)` prepares a schema for llguidance."""
        self._symbols = symbols
        self._token_ids = {symbol: token for token, symbol in symbols.by_token.items()}
        self._convert_schema = convert_schema
        self._rule_names: dict[str, str] = {}  # by definition

    def build_grammar(self, start: str) -> str:
        rules = [name + definition for definition, name in self._rule_names.items()]
        return "\n".join([f"start: {start}", *rules, ""])

    def add_rule(self, body: str, is_lazy: bool = False) -> str:
        """A lazy rule is one lexeme, which ends at its first match and wins over longer ones."""
        definition = f"{'[lazy]' if is_lazy else ''}: {body}"
        return self._rule_names.setdefault(definition, f"rule_{len(self._rule_names)}")

    def match_any(self, alternatives: Iterable[str]) -> str:
        return self.add_rule(" | ".join(alternatives))

    def match_text(self, text: str) -> str:
        """Match `text` as ordinary tokens."""
        # JSON allows an unescaped DEL, and llguidance's lexer doesn't.
        return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")

    def match_marker(self, marker: str) -> str:
        """Match `marker`, in which a special token's string stands for that token."""
        return " ".join(self._split_marker(marker)) or '""'

    def match_trigger(self, marker: str, preceding: str = "") -> str:
        """Match the regex `preceding` up to the first `marker`, where other text could match."""
        first, *rest = self._split_marker(marker)
        is_text = first.startswith('"')
        head = f"{preceding} {first}"
        return " ".join([self.add_rule(head, is_lazy=True) if is_text else head, *rest])

    def match_schema(self, schema: Json, is_strict: bool = True) -> str:
        return self.add_rule(f"%json {json.dumps(self._convert_schema(schema, is_strict))}")

    def match_tool_schema(self, schema: Json, tool: Tool) -> str:
        """Match JSON for `schema`, whose references are relative to the tool's parameters."""
        rebased_schema = rebase_references(schema, _ROOT_POINTER)
        if rebased_schema != schema:
            parameters = rebase_references(tool.parameters, _ROOT_POINTER)
            rebased_schema["$defs"] = {"parameters": parameters}
        return self.match_schema(rebased_schema, tool.is_strict)

    def match_sequence(self, items: Sequence[tuple[str, bool]], separator: str) -> str:
        """Match (expression, is_required) items in order, with `separator` between them."""
        tail = ""  # the items after this one, each with a separator before it
        alternatives = ['""']  # by the first item that is present
        for expression, is_required in reversed(items):
            item = self.add_rule(expression)
            alternatives = [f"{item} {tail}", *([] if is_required else alternatives)]
            tail = self.add_rule(f"({separator} {item}){'' if is_required else '?'} {tail}")
        return self.match_any(alternatives)

    def _split_marker(self, marker: str) -> list[str]:
        expressions = []
        characters = self._symbols.encode_text(marker)
        for is_special, group in itertools.groupby(characters, self._token_ids.__contains__):
            if is_special:
                expressions += [f"<[{self._token_ids[symbol]}]>" for symbol in group]
            else:
                expressions.append(self.match_text("".join(group)))
        return expressions
