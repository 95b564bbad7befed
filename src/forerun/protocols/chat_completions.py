"""OpenAI's `/v1/chat/completions`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from forerun.chat.reasoning_effort import ReasoningEffort
from forerun.engine.results import Chunk
from forerun.protocols.base import MAX_TOOL_COUNT, FailFastList, Json, StrictModel, TemplateOptions
from forerun.protocols.choice import Block, BlockEvent, Choice
from forerun.protocols.conversation import build_text_parts
from forerun.protocols.errors import ApiError
from forerun.protocols.openai import ChoicesJob, ChoicesRequest, Function

_TEXT_FIELDS = {"reasoning": "reasoning_content", "content": "content"}


class TextPart(StrictModel):
    ignored_keys = frozenset({"cache_control", "prompt_cache_breakpoint"})

    type: Literal["text"]
    text: str


class RefusalPart(StrictModel):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class FunctionCall(StrictModel):
    ignored_keys = frozenset({"parsed_arguments"})

    name: str
    arguments: str


class ToolCall(StrictModel):
    ignored_keys = frozenset({"index"})

    id: str
    type: Literal["function"] = "function"
    function: FunctionCall


_ContentPart = Annotated[TextPart | RefusalPart, Field(discriminator="type")]


class Message(StrictModel):
    # Clients add these keys to an assistant message, and include them in later requests.
    ignored_keys = frozenset({"annotations", "parsed", "provider_specific_fields", "cache_control"})
    ignored_keys |= {"type"}  # lm-evaluation-harness adds "text" to every message.

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: FailFastList[_ContentPart] | str | None = None
    refusal: str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: FailFastList[ToolCall] | None = None
    tool_call_id: str | None = None

    def to_chat_message(self) -> Json:
        if self.content is None and self.role != "assistant":
            raise ApiError(400, f"a message with role {self.role!r} needs content", "messages")
        if isinstance(self.content, list):
            texts = [part.text for part in self.content]
        else:
            texts = [self.content] if self.content else []
        if self.refusal:
            texts.append(self.refusal)
        fields = self.model_dump(exclude={"content", "refusal"}, exclude_none=True)
        return fields | {"content": build_text_parts(texts)}


class Tool(StrictModel):
    ignored_keys = frozenset({"cache_control"})

    type: Literal["function"]
    function: Function


Tools = Annotated[FailFastList[Tool], Field(max_length=MAX_TOOL_COUNT)]


class AllowedTools(StrictModel):
    mode: Literal["auto", "required"]
    tools: Tools


class AllowedToolsChoice(StrictModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


_ToolSelection = Annotated[Tool | AllowedToolsChoice, Field(discriminator="type")]


class ChatFields(TemplateOptions):
    """The fields that determine the prompt, which `/tokenize` also takes."""

    messages: FailFastList[Message] = Field(min_length=1)
    tools: Tools = Field(default=[])
    tool_choice: _ToolSelection | Literal["none", "auto", "required"] | None = None
    reasoning_effort: ReasoningEffort | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    def to_messages(self) -> list[Json]:
        return [message.to_chat_message() for message in self.messages]

    def to_chat_options(self) -> Json:
        if self.add_generation_prompt is bool(self.continue_final_message):
            message = "add_generation_prompt must be the opposite of continue_final_message"
            raise ApiError(400, message, "add_generation_prompt")
        if isinstance(self.tool_choice, Tool):
            selector = self.tool_choice.function.model_dump(exclude_none=True).items()
            if not any(selector <= vars(tool.function).items() for tool in self.tools):
                message = "tool_choice matches no function that is in tools"
                raise ApiError(400, message, "tool_choice")
        names = {"tool_choice", "reasoning_effort", "continue_final_message"}
        options = self.to_template_options() | self.model_dump(include=names, exclude_none=True)
        return options | {"tools": [tool.function.to_tool() for tool in self.tools] or None}


class ChatCompletionRequest(ChoicesRequest, ChatFields):
    ignored_keys = ChoicesRequest.ignored_keys | {"verbosity"}

    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int | None = Field(None, ge=0, le=20)
    parallel_tool_calls: bool | None = None
    modalities: FailFastList[Literal["text"]] = Field(default=["text"])

    def to_prompts(self) -> list[Any]:
        return [self.to_messages()]

    def to_options(self) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        options = super().to_options() | self.to_chat_options()
        return options | {
            "max_tokens": self.resolve_max_tokens("max_completion_tokens"),
            "logprobs": (self.top_logprobs or 0) if self.logprobs else None,
            "parallel_tool_calls": self.parallel_tool_calls,
        }


class ChatCompletionJob(ChoicesJob[ChatCompletionRequest]):
    request_type = ChatCompletionRequest
    id_prefix = "chatcmpl-"
    object_type = "chat.completion"
    chunk_object_type = "chat.completion.chunk"

    def convert_chunks(self, choice: Choice, chunks: Sequence[Chunk]) -> list[Json]:
        prompt_fields = {} if choice.chunks else self.format_prompt_ids(choice)
        events = super().convert_chunks(choice, chunks)
        events[:1] = [event | prompt_fields for event in events[:1]]
        return events

    def convert_to_deltas(self, choice: Choice, chunks: Sequence[Chunk]) -> list[Json]:
        empty_item: Json = {"delta": {}, "logprobs": None, "finish_reason": None}
        items = []
        if not choice.chunks:
            items.append(empty_item | {"delta": {"role": "assistant", "content": ""}})
        delta = _merge_events(choice.append_chunks(chunks))
        logprobs = self._format_logprobs(choice, chunks)
        token_fields = self.format_token_fields(chunks)
        if delta or logprobs or token_fields:
            items.append(empty_item | {"delta": delta, "logprobs": logprobs} | token_fields)
        if choice.finish_reason:
            items.append(empty_item | {"finish_reason": choice.finish_reason})
        return items

    def format_choice(self, choice: Choice) -> Json:
        message: Json = {"role": "assistant", "content": "", "refusal": None}
        for block in choice.blocks:
            if block.kind == "tool_call":
                message.setdefault("tool_calls", []).append(_format_tool_call(block, block.text))
            else:
                field_name = _TEXT_FIELDS[block.kind]
                message[field_name] = message.get(field_name, "") + block.text
        if "tool_calls" in message:
            message["content"] = message["content"] or None
        return {
            "message": message,
            "logprobs": self._format_logprobs(choice, choice.chunks),
            "finish_reason": choice.finish_reason,
            **self.format_token_fields(choice.chunks),
        }

    def format_response(self) -> Json:
        return super().format_response() | self.format_prompt_ids(self.choices[0])

    def _format_logprobs(self, choice: Choice, chunks: Sequence[Chunk]) -> Json | None:
        if choice.request.sampler.settings.logprobs is None:
            return None
        return {"content": self.logprob_formatter.format_entries(chunks), "refusal": None}


def _merge_events(events: Sequence[BlockEvent]) -> Json:
    delta: Json = {}
    tool_calls: dict[int, Json] = {}  # By block index.
    for event in events:
        block = event.block
        if block.kind != "tool_call":
            if event.text:
                field_name = _TEXT_FIELDS[block.kind]
                delta[field_name] = delta.get(field_name, "") + event.text
        elif event.type == "start":
            tool_calls[block.index] = {"index": block.call_index} | _format_tool_call(block, "")
        elif event.type == "delta":
            continuation = {"index": block.call_index, "function": {"arguments": ""}}
            tool_calls.setdefault(block.index, continuation)["function"]["arguments"] += event.text
    return delta | {"tool_calls": list(tool_calls.values())} if tool_calls else delta


def _format_tool_call(block: Block, arguments: str) -> Json:
    function = {"name": block.name, "arguments": arguments}
    return {"id": block.call_id, "type": "function", "function": function}
