"""Validates chat messages, and gives them one form for the rest of the chat layer."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from forerun.bounded_json import parse_json
from forerun.chat.tools import Json
from forerun.errors import InputValueError

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def normalize_messages(messages: Sequence[Any]) -> list[Json]:
    """Return copies in which content is a string, reasoning is under "reasoning_content", and
    each call has an id. Results have their call's id and name, and come in the calls' order."""
    normalized = [_normalize_message(index, message) for index, message in enumerate(messages)]
    for index, message in enumerate(normalized):
        if calls := message.get("tool_calls"):
            end = find_results_end(normalized, index)
            normalized[index + 1 : end] = _link_results(calls, normalized[index + 1 : end])
    return normalized


def find_results_end(messages: Sequence[Json], call_index: int) -> int:
    """Return the index after the tool messages that follow `messages[call_index]`."""
    end = call_index + 1
    while end < len(messages) and messages[end]["role"] == "tool":
        end += 1
    return end


def decode_arguments(text: str) -> Json | str:
    """Return the object that `text` encodes, or else `text` itself."""
    try:
        arguments = parse_json(text)
    except ValueError:
        return text
    return arguments if isinstance(arguments, dict) else text


def append_system_text(messages: list[Json], text: str) -> list[Json]:
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    content = join_texts(messages[0]["content"], text)
    return [messages[0] | {"content": content}, *messages[1:]]


def join_texts(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _normalize_message(index: int, message: Any) -> Json:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputValueError(f"a message needs a 'role' and a 'content': {message!r:.60}")
    result = {key: value for key, value in message.items() if value is not None}
    if result["role"] == "developer":
        result["role"] = "system"
    reasonings = [result.pop(key, None) for key in REASONING_KEYS]
    if reasoning := next(filter(None, reasonings), None):
        if not isinstance(reasoning, str):
            raise InputValueError(f"a message's reasoning must be a string: {message!r:.60}")
        result["reasoning_content"] = reasoning
    if calls := result.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise InputValueError(f"a message's 'tool_calls' must be a list: {message!r:.60}")
        result["tool_calls"] = [
            _normalize_call(call, f"call_{index}_{call_index}")
            for call_index, call in enumerate(calls)
        ]
    content = result.get("content", "" if result["role"] == "assistant" else None)
    result["content"] = _convert_content(content, message)
    return result


def _convert_content(content: Any, message: Mapping[str, Any]) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(map(_is_text_part, content)):
        return "\n".join(part["text"] for part in content)
    if message["role"] == "tool" and isinstance(content, dict | int | float):
        return json.dumps(content, ensure_ascii=False, default=str)
    raise InputValueError(
        f"a message's 'content' must be a string or a list of text parts: {message!r:.60}"
    )


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def _normalize_call(call: Any, default_id: str) -> Json:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputValueError(f"a tool call needs a 'function' with a 'name': {call!r:.60}")
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        arguments = decode_arguments(arguments) if arguments.strip() else {}
    elif not isinstance(arguments, Mapping):
        arguments = {} if arguments is None else json.dumps(arguments, default=str)
    return {
        "id": str(call.get("id") or default_id),
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _link_results(calls: list[Json], results: list[Json]) -> list[Json]:
    """Most templates omit ids, so that only the order tells which call a result belongs to."""
    indices = {call["id"]: index for index, call in enumerate(calls)}
    for result, call in zip(results, calls, strict=False):
        result.setdefault("tool_call_id", call["id"])
    if len(indices) < len(calls):  # Some clients give every call the same id.
        return results

    def get_call_index(result: Json) -> int:
        return indices.get(str(result.get("tool_call_id")), len(calls))

    for result in results:
        if (index := get_call_index(result)) < len(calls):
            result.setdefault("name", calls[index]["function"]["name"])
    return sorted(results, key=get_call_index)
