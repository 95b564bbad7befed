"""Rewrites of a conversation, each for something that a chat template would drop or refuse."""

import hashlib
import json
from collections.abc import Iterator
from enum import Flag, auto
from typing import Any

from forerun.chat.formats.base import CallFormat
from forerun.chat.messages import REASONING_KEYS, append_system_text, find_results_end, join_texts
from forerun.chat.syntax import ReasoningFormat
from forerun.chat.tools import Json

_TOOL_INSTRUCTIONS = (
    "You can call these functions:\n<tools>\n{}\n</tools>\nTo call one, reply with\n"
    '<tool_call>\n{{"name": "its name", "arguments": {{...}}}}\n</tool_call>'
)


class Rewrite(Flag):
    NONE = 0
    TOOLS_AS_TEXT = auto()  # in the system message, with instructions
    TOOLS_AS_SYSTEM_FIELD = auto()  # Phi-4-mini reads the system message's "tools"
    COMPLETE_TOOLS = auto()  # add a missing description or parameters
    SHORT_CALL_IDS = auto()  # nine letters or digits
    WRAP_INVALID_ARGUMENTS = auto()  # in an object
    ONE_CALL_PER_MESSAGE = auto()
    CONTENT_BEFORE_CALLS = auto()  # in a message of its own
    CALLS_AS_TEXT = auto()
    RESULTS_AS_USER = auto()
    REASONING_AS_TEXT = auto()
    SYSTEM_AS_USER = auto()
    ALTERNATE_ROLES = auto()  # at most one system message, which is first; then user, assistant...


def rewrite_conversation(
    messages: list[Json],
    tools: list[Json],
    rewrites: Rewrite,
    call_format: CallFormat,
    reasoning_format: ReasoningFormat,
) -> tuple[list[Json], list[Json]]:
    """Return the `messages` and `tools` to give to the template. The inputs are not modified."""
    messages, tools = _place_tools(messages, tools, rewrites)
    messages = [_rewrite_calls(message, rewrites) for message in messages]
    if Rewrite.CALLS_AS_TEXT in rewrites:
        messages = [_inline_calls(message, call_format) for message in messages]
    if Rewrite.CONTENT_BEFORE_CALLS in rewrites:
        messages = [part for message in messages for part in _split_content(message)]
    if Rewrite.ONE_CALL_PER_MESSAGE in rewrites:
        messages = list(_split_calls(messages))
    if Rewrite.RESULTS_AS_USER in rewrites:
        messages = list(map(_convert_result, messages))
    if rewrites & (Rewrite.ALTERNATE_ROLES | Rewrite.SYSTEM_AS_USER):
        messages = _alternate_roles(messages, Rewrite.SYSTEM_AS_USER not in rewrites)
    inline_format = reasoning_format if Rewrite.REASONING_AS_TEXT in rewrites else None
    return [_place_reasoning(message, inline_format) for message in messages], tools


def _place_tools(
    messages: list[Json], tools: list[Json], rewrites: Rewrite
) -> tuple[list[Json], list[Json]]:
    functions = [tool["function"] for tool in tools]
    if tools and Rewrite.TOOLS_AS_TEXT in rewrites:
        lines = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
        return append_system_text(messages, _TOOL_INSTRUCTIONS.format(lines)), []
    if tools and Rewrite.TOOLS_AS_SYSTEM_FIELD in rewrites:
        system, *rest = append_system_text(messages, "")
        return [system | {"tools": json.dumps(functions, ensure_ascii=False)}, *rest], []
    if Rewrite.COMPLETE_TOOLS in rewrites:
        tools = [{"type": "function", "function": _complete_function(item)} for item in functions]
    return messages, tools


def _complete_function(function: Json) -> Json:
    parameters = {"type": "object", "properties": {}} | dict(function.get("parameters") or {})
    return function | {"description": function.get("description") or "", "parameters": parameters}


def _rewrite_calls(message: Json, rewrites: Rewrite) -> Json:
    message = dict(message)
    if Rewrite.SHORT_CALL_IDS in rewrites and message["role"] == "tool":
        message["tool_call_id"] = _shorten_id(message.get("tool_call_id"))
    calls = []
    for call in message.get("tool_calls", ()):
        function = call["function"]
        if Rewrite.WRAP_INVALID_ARGUMENTS in rewrites and isinstance(function["arguments"], str):
            function = function | {"arguments": {"arguments": function["arguments"]}}
        call_id = _shorten_id(call["id"]) if Rewrite.SHORT_CALL_IDS in rewrites else call["id"]
        calls.append(call | {"id": call_id, "function": function})
    return message | {"tool_calls": calls} if calls else message


def _shorten_id(call_id: Any) -> str:
    text = str(call_id)
    if len(text) == 9 and text.isascii() and text.isalnum():
        return text
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]


def _inline_calls(message: Json, call_format: CallFormat) -> Json:
    if "tool_calls" not in message:
        return message
    message = _rewrite_calls(message, Rewrite.WRAP_INVALID_ARGUMENTS)
    text = call_format.render_calls([call["function"] for call in message.pop("tool_calls")])
    return message | {"content": "\n".join(filter(None, [message["content"], text]))}


def _split_content(message: Json) -> list[Json]:
    if not (message["content"] and "tool_calls" in message):
        return [message]
    return [{"role": message["role"], "content": message["content"]}, message | {"content": ""}]


def _split_calls(messages: list[Json]) -> Iterator[Json]:
    """Follow each call with its own result."""
    index = 0
    while index < len(messages):
        message = messages[index]
        end = find_results_end(messages, index)
        results = messages[index + 1 : end]
        result_ids = {str(result.get("tool_call_id")) for result in results}
        result_index = 0
        if "tool_calls" not in message:
            yield message
        for call in message.get("tool_calls", ()):
            yield message | {"tool_calls": [call]}
            message = {"role": message["role"], "content": ""}
            if call["id"] in result_ids:
                yield from results[result_index : result_index + 1]
                result_index += 1
        yield from results[result_index:]
        index = end


def _convert_result(message: Json) -> Json:
    if message["role"] != "tool":
        return message
    return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}


def _alternate_roles(messages: list[Json], allows_system: bool) -> list[Json]:
    groups: list[list[Json]] = []  # of consecutive messages that become one
    for message in messages:
        previous = groups[-1][-1] if groups else {"role": "system"}
        is_leading = previous["role"] == "system"
        if message["role"] == "system" and not (allows_system and is_leading):
            message = message | {"role": "user"}
        if message["role"] == "assistant" and is_leading:
            groups.append([{"role": "user", "content": ""}])
        has_calls = "tool_calls" in previous or "tool_calls" in message
        if groups and previous["role"] == message["role"] != "tool" and not has_calls:
            groups[-1].append(message)
        else:
            groups.append([message])
    return list(map(_merge_messages, groups))


def _merge_messages(messages: list[Json]) -> Json:
    merged = messages[0] | {"content": join_texts(*(message["content"] for message in messages))}
    if reasoning := join_texts(*(message.get("reasoning_content", "") for message in messages)):
        merged["reasoning_content"] = reasoning
    return merged


def _place_reasoning(message: Json, inline_format: ReasoningFormat | None) -> Json:
    if "reasoning_content" not in message:
        return message
    message = dict(message)
    reasoning = message.pop("reasoning_content")
    if inline_format:
        return message | {"content": inline_format.render_reasoning(reasoning) + message["content"]}
    return message | dict.fromkeys(REASONING_KEYS, reasoning)
