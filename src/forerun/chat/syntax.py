"""The markers of each family's reasoning and tool calls, and what one reply may contain."""

from dataclasses import dataclass, field
from typing import Literal

from forerun.chat.formats.base import CallFormat
from forerun.chat.formats.harmony import NEXT_MESSAGE, HarmonyFormat
from forerun.chat.formats.json_calls import JsonFormat, JsonListFormat, LlamaFormat, MistralFormat
from forerun.chat.formats.keyword_calls import GemmaFormat, GlmFormat, PythonicFormat, XmlFormat
from forerun.chat.lark_builder import ANY_TEXT, OPTIONAL_NEWLINE, LarkBuilder
from forerun.chat.tools import ToolSet


@dataclass(frozen=True)
class ReasoningFormat:
    start: str
    end: str
    padding: str = ""  # on each side of the reasoning, inside the markers
    suffix: str = ""  # between `end` and the answer

    def render_reasoning(self, text: str) -> str:
        return f"{self.start}{self.padding}{text}{self.padding}{self.end}{self.suffix}"


THINK_TAGS = ReasoningFormat("<think>", "</think>", "\n", "\n\n")
# By text that a template's source contains.
REASONING_FORMATS = {
    "<|channel|>analysis": ReasoningFormat(
        "<|channel|>analysis<|message|>", "<|end|>", suffix=NEXT_MESSAGE
    ),
    "<|channel>thought": ReasoningFormat("<|channel>thought\n", "<channel|>"),
    "[THINK]": ReasoningFormat("[THINK]", "[/THINK]"),
    "think>": THINK_TAGS,
}

HERMES = JsonFormat("<tool_call>", "</tool_call>")
HARMONY = HarmonyFormat("", "<|call|>")
_LFM2 = PythonicFormat("<|tool_call_start|>", "<|tool_call_end|>", is_list=True)
# By text that a template writes for a conversation with tools and a call. The first match wins.
CALL_FORMATS: dict[str, CallFormat] = {
    "<|tool_call>call:": GemmaFormat("<|tool_call>", "<tool_call|>"),
    "<parameter=": XmlFormat("<tool_call>", "</tool_call>"),
    "<arg_key>": GlmFormat("<tool_call>", "</tool_call>"),
    "[ARGS]": MistralFormat("[TOOL_CALLS]"),
    "[TOOL_CALLS]": JsonListFormat("[TOOL_CALLS]", has_ids=True),
    "<|tool_call_start|>": _LFM2,
    "List of tools: ": _LFM2,
    "<function_calls>": PythonicFormat("<function_calls>", "</function_calls>"),
    "<|/tool|>": JsonListFormat("<|tool_call|>", "<|/tool_call|>"),
    "<tool_call>": HERMES,
    "<|tool_call|>": JsonListFormat("<|tool_call|>"),
    "<|start_header_id|>ipython": LlamaFormat("<|python_tag|>"),
}


@dataclass(frozen=True)
class ReplySyntax:
    """The default describes a raw completion, all of which is content."""

    call_format: CallFormat = HERMES
    tools: ToolSet = field(default_factory=lambda: ToolSet([], {}))
    reasoning_format: ReasoningFormat = THINK_TAGS
    # "open": the prompt ends inside the reasoning. "expected": the model may start it.
    # "unexpected": it is parsed if the model starts it, and a grammar rules that out.
    reasoning: Literal["open", "expected", "unexpected", "none"] = "none"
    continues_content: bool = True  # whether the prompt ends inside the content
    is_answer_constrained: bool = False

    @property
    def markers(self) -> list[str]:
        """The strings that a parser or a grammar may look for."""
        if self.reasoning == "none" and not self.tools.callable_tools and not self.has_headers:
            return []
        call_format = self.call_format
        markers = [call_format.start, call_format.end, *call_format.inner_markers]
        return [self.reasoning_format.start, self.reasoning_format.end, *markers]

    @property
    def has_headers(self) -> bool:
        return self.call_format is HARMONY

    @property
    def has_grammar(self) -> bool:
        return self.is_answer_constrained or self.tools.needs_grammar

    def match_reply(self, builder: LarkBuilder, answer: str | None) -> str:
        """Return the grammar of the whole reply. `answer` is the content's, if it has one."""
        answer = None if self.tools.is_call_required else answer or ANY_TEXT
        tools = list(self.tools.callable_tools.values())
        if self.has_headers and self.continues_content and answer:
            return answer
        reply = self.call_format.match_reply(builder, tools, answer)
        if self.reasoning not in ("open", "expected"):
            return reply
        reasoning_format = self.reasoning_format
        suffix = r"/\n{1,2}/?"
        if self.has_headers:
            suffix = builder.match_marker(reasoning_format.suffix)
        reasoning = f"{builder.match_trigger(reasoning_format.end, ANY_TEXT)} {suffix}"
        if self.reasoning == "open":
            return f"{reasoning} {reply}"
        # GLM starts a new line first.
        start = builder.match_trigger(
            reasoning_format.start, "" if self.has_headers else OPTIONAL_NEWLINE
        )
        return f"({start} {reasoning})? {reply}"
