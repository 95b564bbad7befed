"""Reads training prompts and chats in the common public dataset formats."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from forerun.prompt_files import is_missing, normalize_role, prepend_system_message, read_lines

_ROLE_ALIASES = {
    "system": "system",
    **dict.fromkeys(("tool", "observation"), "tool"),
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "assistant"), "assistant"),
}
_CHAT_KEYS = ("messages", "conversations")
_TEXT_KEYS = ("prompt", "instruction", "text")
_TEMPLATE_KEYS = ("name", "tool_calls", "tool_call_id", "reasoning_content")


class Example(NamedTuple):
    location: str  # File path and line number, for error messages.
    prompt: str | list[dict[str, Any]]


def read_examples(path: Path) -> Iterator[Example]:
    for line in read_lines(path):
        location = f"{path}, line {line.number}"
        try:
            yield Example(location, _parse_prompt(line.parse_record()))
        except ValueError as error:
            raise ValueError(f"{location}: {error}") from None


def _parse_prompt(record: dict[str, Any]) -> str | list[dict[str, Any]]:
    """Chat keys take precedence: a record with a chat often repeats its first turn as a prompt."""
    record = {key: value for key, value in record.items() if not is_missing(value)}
    prompt_key = next((key for key in (*_CHAT_KEYS, *_TEXT_KEYS) if record.get(key)), "")
    prompt = record.get(prompt_key)
    system = record.get("system") or record.get("system_prompt")
    if isinstance(prompt, str) and prompt_key in _TEXT_KEYS:
        context = record.get("input") or record.get("context")
        if prompt_key == "instruction" and context:
            prompt += f"\n\n{context}"
        if not system:
            return prompt
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list) or not all(isinstance(turn, dict) for turn in prompt):
        raise ValueError('needs a "prompt" that is a non-empty string, or a list of "messages"')
    messages = [_parse_message(turn) for turn in prompt]
    return prepend_system_message(messages, system) if system else messages


def _parse_message(turn: dict[str, Any]) -> dict[str, Any]:
    role = turn.get("role", turn.get("from"))
    content = turn.get("content", turn.get("value"))
    if is_missing(content) and turn.get("tool_calls"):  # OpenAI's form of a call without text
        content = ""
    if isinstance(content, list) and all(
        isinstance(part, dict) and "text" in part for part in content
    ):
        content = "\n".join(str(part["text"]) for part in content)
    if not isinstance(role, str) or not isinstance(content, str):
        raise ValueError('each message needs a "role" and a "content", both strings')
    if "role" not in turn and normalize_role(role) not in _ROLE_ALIASES:
        raise ValueError(f'"from" must be human, gpt, system or tool, not {role!r:.40}')
    template_fields = {key: turn[key] for key in _TEMPLATE_KEYS if turn.get(key)}
    role = _ROLE_ALIASES.get(normalize_role(role), role)
    return {"role": role, "content": content, **template_fields}
