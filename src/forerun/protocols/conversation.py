"""Builds chat messages for the APIs that list reasoning, text and tool calls as separate items."""

from collections.abc import Iterable

from forerun.protocols.base import Json


class ConversationBuilder:
    """Consecutive assistant items form one message, as they came from one completion."""

    def __init__(self) -> None:
        self.messages: list[Json] = []

    def add_texts(self, role: str, texts: Iterable[str]) -> None:
        parts = build_text_parts(texts)
        if role == "assistant":
            self._get_or_create_assistant_message()["content"] += parts
        else:
            self.messages.append({"role": role, "content": parts})

    def add_reasoning(self, text: str) -> None:
        if text:
            message = self._get_or_create_assistant_message()
            previous_text = message.get("reasoning_content")
            message["reasoning_content"] = f"{previous_text}\n{text}" if previous_text else text

    def add_tool_call(self, call_id: str, name: str, arguments: Json | str) -> None:
        function = {"name": name, "arguments": arguments}
        tool_call = {"id": call_id, "type": "function", "function": function}
        self._get_or_create_assistant_message().setdefault("tool_calls", []).append(tool_call)

    def add_tool_result(self, call_id: str | None, texts: Iterable[str]) -> None:
        parts = build_text_parts(texts)
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": parts})

    def _get_or_create_assistant_message(self) -> Json:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": []})
        return self.messages[-1]


def build_text_parts(texts: Iterable[str]) -> list[Json]:
    return [{"type": "text", "text": text} for text in texts]
