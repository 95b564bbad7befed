"""From messages and chat settings to a prompt, and to the syntax of the reply that follows it."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from forerun.chat.messages import append_system_text, normalize_messages
from forerun.chat.reasoning_effort import enables_reasoning, select_nearest_effort
from forerun.chat.syntax import ReasoningFormat, ReplySyntax
from forerun.chat.template import ChatTemplate
from forerun.chat.tokenizer import Tokenizer
from forerun.chat.tools import Json, ToolSet
from forerun.errors import InputValueError


@dataclass(frozen=True)
class ChatOptions:
    tools: ToolSet = field(default_factory=lambda: ToolSet([], {}))
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    continue_final_message: bool = False
    system_text: str = ""  # to add to the system message


class ChatRenderer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # A tokenizer can have one template for tools and another, and a user can replace them.
        self._get_template = functools.lru_cache(maxsize=4)(self._create_template)

    def render_chat(self, messages: Sequence[Any], options: ChatOptions) -> tuple[str, ReplySyntax]:
        """Return the text for `Tokenizer.encode_rendered`, and the reply's syntax."""
        escape = self._tokenizer.escape_special_tokens
        template = self._get_template(
            self._tokenizer.get_template_source(options.tools.definitions)
        )
        self._tokenizer.check_template_variables(options.template_variables)
        normalized = normalize_messages(messages)
        if options.system_text:
            normalized = append_system_text(normalized, options.system_text)
        # Rewrites come after escaping, since the markers that they add are special tokens.
        normalized = escape(normalized)
        variables = escape(_select_variables(template, options))
        final_message = _get_final_message(normalized) if options.continue_final_message else {}
        if final_message.get("content"):
            variables |= {"continue_final_message": True, "add_generation_prompt": False}
        elif final_message:
            normalized.pop()
        text, call_format = template.render_prompt(
            normalized, escape(options.tools.definitions), variables
        )
        syntax = ReplySyntax(call_format, options.tools, template.reasoning_format)
        if final_message.get("content"):
            is_open = _ends_in_reasoning(final_message["content"], template.reasoning_format)
            return text, replace(syntax, reasoning="open" if is_open else "none")
        reasoning = final_message.get("reasoning_content", "")
        return _start_reply(text, reasoning, template, options, syntax)

    def _create_template(self, source: str) -> ChatTemplate:
        return ChatTemplate(source, functools.partial(self._tokenizer.apply_template, source))


def _select_variables(template: ChatTemplate, options: ChatOptions) -> Json:
    variables: Json = {}
    enable_thinking = options.enable_thinking
    effort = options.reasoning_effort
    if enable_thinking and not effort and template.needs_effort_to_reason:
        effort = "medium"
    if effort and template.reads_effort:
        variables["reasoning_effort"] = select_nearest_effort(effort, template.accepted_efforts)
    if effort and enable_thinking is None and template.thinking_variable:
        enable_thinking = enables_reasoning(effort)
    if enable_thinking is not None and template.thinking_variable:
        variables[template.thinking_variable] = enable_thinking
    elif enable_thinking and not template.has_reasoning:
        raise InputValueError("enable_thinking: this model's chat template has no reasoning")
    return variables | dict(options.template_variables)


def _get_final_message(messages: list[Json]) -> Json:
    message = messages[-1]
    if message["role"] != "assistant" or "tool_calls" in message or len(messages) < 2:
        raise InputValueError(
            "continue_final_message needs an assistant message without tool calls, "
            "after at least one other message"
        )
    return message


def _ends_in_reasoning(text: str, reasoning_format: ReasoningFormat) -> bool:
    return text.lstrip().startswith(reasoning_format.start) and reasoning_format.end not in text


def _start_reply(
    text: str, reasoning: str, template: ChatTemplate, options: ChatOptions, syntax: ReplySyntax
) -> tuple[str, ReplySyntax]:
    """`text` ends with the generation prompt, and the model is to continue `reasoning`."""
    markers = template.reasoning_format
    is_open = text.rstrip().endswith(markers.start.rstrip())
    is_closed = text.rstrip().endswith(markers.end)
    opening = "" if is_open else markers.start + markers.padding
    syntax = replace(syntax, continues_content=False)
    if reasoning:
        return text + opening + reasoning, replace(syntax, reasoning="open")
    if is_closed or not template.has_reasoning:
        return text, replace(syntax, reasoning="unexpected")
    if options.enable_thinking is False and not template.thinking_variable:
        empty_reasoning = opening + markers.padding + markers.end + markers.suffix
        return text + empty_reasoning, replace(syntax, reasoning="unexpected")
    return text, replace(syntax, reasoning="open" if is_open else "expected")
