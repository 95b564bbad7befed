"""Renders a conversation so that none of it is dropped, by probing what the template renders."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from forerun.chat.formats.base import CallFormat
from forerun.chat.reasoning_effort import REASONING_EFFORTS
from forerun.chat.rewrites import Rewrite, rewrite_conversation
from forerun.chat.syntax import CALL_FORMATS, HARMONY, HERMES, REASONING_FORMATS, THINK_TAGS
from forerun.chat.tools import Json
from forerun.errors import InputValueError

# Probes are digits, which pass unchanged through a template's filters.
_PROBE_PATTERN = re.compile(r"73914[0-9]{7}58")
_AS_PLAIN_TURNS = Rewrite.CALLS_AS_TEXT | Rewrite.RESULTS_AS_USER | Rewrite.ALTERNATE_ROLES
# Tried in order, for a conversation whose particular shape the template drops or refuses.
_FALLBACK_REWRITES = (
    Rewrite.NONE,
    Rewrite.COMPLETE_TOOLS,
    Rewrite.COMPLETE_TOOLS | Rewrite.ALTERNATE_ROLES,
    Rewrite.COMPLETE_TOOLS | Rewrite.SYSTEM_AS_USER,
    Rewrite.COMPLETE_TOOLS | _AS_PLAIN_TURNS,
    Rewrite.COMPLETE_TOOLS | _AS_PLAIN_TURNS | Rewrite.SYSTEM_AS_USER,
    Rewrite.TOOLS_AS_TEXT | _AS_PLAIN_TURNS,
    Rewrite.TOOLS_AS_TEXT | _AS_PLAIN_TURNS | Rewrite.SYSTEM_AS_USER,
)


def _create_probe(index: int) -> str:
    return f"73914{index:07d}58"


_PROBE = _create_probe(0)
_USER = {"role": "user", "content": "question"}
_ANSWER = {"role": "assistant", "content": "answer"}


class ChatTemplate:
    """Messages are in the form that `normalize_messages` returns."""

    def __init__(self, source: str, apply_template: Callable[..., str]) -> None:
        """`apply_template(messages, **variables)` raises InputValueError if it refuses them."""
        self._apply_template = apply_template
        formats = (item for text, item in REASONING_FORMATS.items() if text in source)
        reasoning_format = next(formats, None)
        self.has_reasoning = reasoning_format is not None
        self.reasoning_format = reasoning_format or THINK_TAGS
        self.reads_effort = "reasoning_effort" in source
        self._is_harmony = "<|channel|>final" in source

    @cached_property
    def thinking_variable(self) -> str | None:
        """The variable that turns reasoning on and off."""
        for name in ("enable_thinking", "thinking"):
            prompts = {
                self._try_render([_USER], Rewrite.NONE, **{name: value}) for value in (False, True)
            }
            if len(prompts) > 1:
                return name
        return None

    @cached_property
    def accepted_efforts(self) -> list[str]:
        """The efforts that the template doesn't refuse while its reasoning is on."""
        switch = {self.thinking_variable: True} if self.thinking_variable else {}
        return [
            effort
            for effort in REASONING_EFFORTS
            if self._try_render([_USER], Rewrite.NONE, reasoning_effort=effort, **switch)
        ]

    @cached_property
    def needs_effort_to_reason(self) -> bool:
        """Whether the template has no switch, and its default effort is "none"."""
        if not self.reads_effort or self.thinking_variable:
            return False
        return self._try_render([_USER]) == self._try_render([_USER], reasoning_effort="none")

    def render_prompt(
        self, messages: list[Json], tools: list[Json], variables: Mapping[str, Any]
    ) -> tuple[str, CallFormat]:
        """Return the prompt, and the format in which the model will write its calls."""
        rewrites = Rewrite.NONE
        call_format: CallFormat = HARMONY if self._is_harmony else HERMES
        if tools or any("tool_calls" in item or item["role"] == "tool" for item in messages):
            rewrites |= self._tool_rewrites
            call_format = self._call_format
        if any("reasoning_content" in message for message in messages):
            rewrites |= self._reasoning_rewrites
        probe_messages, probe_tools, probes = _replace_texts(messages, tools)
        errors = []
        for fallback in _FALLBACK_REWRITES:
            if Rewrite.TOOLS_AS_TEXT in fallback and not self._is_harmony:
                call_format = HERMES
            options = (rewrites | fallback, call_format, variables)
            try:
                probe_prompt = self._render(probe_messages, probe_tools, *options)
                if dropped_probes := probes.keys() - _PROBE_PATTERN.findall(probe_prompt):
                    part = probes[min(dropped_probes)]
                    raise InputValueError(f"the chat template would drop {part}")
                return self._render(messages, tools, *options), call_format
            except InputValueError as error:
                errors.append(error)
        raise errors[0]

    def _render(
        self,
        messages: list[Json],
        tools: list[Json],
        rewrites: Rewrite,
        call_format: CallFormat,
        variables: Mapping[str, Any],
    ) -> str:
        messages, tools = rewrite_conversation(
            messages, tools, rewrites, call_format, self.reasoning_format
        )
        return self._apply_template(messages, tools=tools or None, **variables)

    def _try_render(
        self, messages: list[Json], rewrites: Rewrite = Rewrite.NONE, **variables: Any
    ) -> str:
        """Return an empty string if the template refuses the messages."""
        tools = variables.pop("tools", [])
        try:
            return self._render(messages, tools, rewrites, HERMES, variables)
        except InputValueError:
            return ""

    def _renders_probe(self, messages: list[Json], rewrites: Rewrite = Rewrite.NONE) -> bool:
        return _PROBE in self._try_render(messages, rewrites, tools=[_create_tool()])

    @cached_property
    def _tool_placement(self) -> Rewrite:
        for rewrite in (Rewrite.NONE, Rewrite.TOOLS_AS_SYSTEM_FIELD):
            if _PROBE in self._try_render([_USER], rewrite, tools=[_create_tool(_PROBE)]):
                return rewrite
        return Rewrite.TOOLS_AS_TEXT

    @cached_property
    def _call_format(self) -> CallFormat:
        if self._is_harmony:
            return HARMONY
        if self._tool_placement is Rewrite.TOOLS_AS_TEXT:
            return HERMES
        prompt = "".join(
            self._try_render(messages, self._tool_placement, tools=[_create_tool()])
            for messages in ([_USER], _create_exchange())
        )
        return next((item for text, item in CALL_FORMATS.items() if text in prompt), HERMES)

    @cached_property
    def _tool_rewrites(self) -> Rewrite:
        rewrites = self._tool_placement
        if rewrites is Rewrite.TOOLS_AS_TEXT:
            return rewrites | Rewrite.CALLS_AS_TEXT | Rewrite.RESULTS_AS_USER
        if not self._renders_probe(_create_exchange(result=_PROBE)):
            return rewrites | Rewrite.CALLS_AS_TEXT | Rewrite.RESULTS_AS_USER
        if not self._renders_probe(_create_exchange([{"key": _PROBE}])):
            return rewrites | Rewrite.CALLS_AS_TEXT
        if not self._renders_probe(_create_exchange(result=_PROBE, id_prefix="call_with_long_id")):
            rewrites |= Rewrite.SHORT_CALL_IDS
        if not self._renders_probe(_create_exchange([f"{{{_PROBE}"])):
            rewrites |= Rewrite.WRAP_INVALID_ARGUMENTS
        if not self._renders_probe(_create_exchange([{}, {"key": _PROBE}])):
            rewrites |= Rewrite.ONE_CALL_PER_MESSAGE
        result = _create_probe(1)
        prompt = self._try_render(
            [*_create_exchange(result=result, content=_PROBE), _ANSWER, _USER]
        )
        if _PROBE not in prompt.partition(result)[0]:
            rewrites |= Rewrite.CONTENT_BEFORE_CALLS
        return rewrites

    @cached_property
    def _reasoning_rewrites(self) -> Rewrite:
        """A template that renders the current turn's reasoning decides about earlier turns'."""
        conversations = (
            _create_exchange(reasoning_content=_PROBE),
            [_USER, _ANSWER | {"reasoning_content": _PROBE}],
        )
        is_rendered = any(map(self._renders_probe, conversations))
        return Rewrite.NONE if is_rendered else Rewrite.REASONING_AS_TEXT


def _create_tool(description: str = "description") -> Json:
    properties = {"key": {"type": "string", "description": "description"}}
    parameters = {"type": "object", "properties": properties, "required": ["key"]}
    function = {"name": "probe", "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def _create_exchange(
    arguments: Sequence[Any] = ({"key": "value"},),
    result: str = "result",
    id_prefix: str = "abcdefgh",
    **assistant_fields: str,
) -> list[Json]:
    """Return a question, a message with one call for each of `arguments`, and their results."""
    calls = []
    results = []
    for index, item in enumerate(arguments):
        call_id = f"{id_prefix}{index}"
        function = {"name": "probe", "arguments": item}
        calls.append({"id": call_id, "type": "function", "function": function})
        results.append(
            {"role": "tool", "content": result, "tool_call_id": call_id, "name": "probe"}
        )
    assistant = {"role": "assistant", "content": "", "tool_calls": calls, **assistant_fields}
    return [_USER, assistant, *results]


def _replace_texts(
    messages: list[Json], tools: list[Json]
) -> tuple[list[Json], list[Json], dict[str, str]]:
    """Put a probe in each content, call and tool. Also return what each probe stands for."""
    unused_probes = map(_create_probe, itertools.count())
    probes = {}

    def add_probe(description: str) -> str:
        probe = next(unused_probes)
        probes[probe] = description
        return probe

    replaced_messages = []
    for index, original in enumerate(messages):
        message = dict(original)
        label = f"messages[{index}], whose role is {message['role']!r:.40}"
        if message["content"]:
            message["content"] = add_probe(label)
        calls = []
        for call in message.get("tool_calls", ()):
            arguments = {"key": add_probe(f"a tool call of {label}")}
            calls.append(call | {"function": call["function"] | {"arguments": arguments}})
        replaced_messages.append(message | {"tool_calls": calls} if calls else message)
    replaced_tools = [
        tool | {"function": tool["function"] | {"description": add_probe(f"tools[{index}]")}}
        for index, tool in enumerate(tools)
    ]
    return replaced_messages, replaced_tools, probes
