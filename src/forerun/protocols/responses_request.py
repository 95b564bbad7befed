"""The request schema of OpenAI's `/v1/responses`, without its stateful features."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from forerun.chat.reasoning_effort import ReasoningEffort
from forerun.protocols.base import (
    MAX_TOOL_COUNT,
    FailFastList,
    FunctionName,
    Json,
    StrictModel,
    TemplateOptions,
)
from forerun.protocols.chat_completions import RefusalPart
from forerun.protocols.conversation import ConversationBuilder
from forerun.protocols.errors import ApiError
from forerun.protocols.openai import Function, OpenAIRequest, Schema

_STATEFUL_KEYS = ("previous_response_id", "conversation", "prompt", "store", "background")
_LOGPROBS_FIELD = "message.output_text.logprobs"
# Except for logprobs, these select data that no response of this server has.
_IncludedField = Literal[
    "message.output_text.logprobs",
    "reasoning.encrypted_content",
    "file_search_call.results",
    "web_search_call.results",
    "web_search_call.action.sources",
    "message.input_image.image_url",
    "computer_call_output.output.image_url",
    "code_interpreter_call.outputs",
]


def create_stateful_error(feature: str, param: str | None = None) -> ApiError:
    advice = "this server stores no responses, so send the whole conversation in input"
    return ApiError(400, f"{feature} isn't supported: {advice}", param, "unsupported_parameter")


class TextPart(StrictModel):
    ignored_keys = frozenset({"annotations", "logprobs", "parsed", "prompt_cache_breakpoint"})

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


_ContentPart = Annotated[TextPart | RefusalPart, Field(discriminator="type")]


def _get_texts(content: str | Sequence[TextPart | RefusalPart]) -> list[str]:
    return [content] if isinstance(content, str) else [part.text for part in content]


class MessageItem(StrictModel):
    ignored_keys = frozenset({"id", "status", "phase"})

    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: FailFastList[_ContentPart] | str

    def append_to(self, conversation: ConversationBuilder) -> None:
        conversation.add_texts(self.role, _get_texts(self.content))


class ReasoningItem(StrictModel):
    ignored_keys = frozenset({"id", "status", "encrypted_content"})

    type: Literal["reasoning"]
    content: FailFastList[TextPart] = Field(default=[])
    summary: FailFastList[TextPart] = Field(default=[])

    def append_to(self, conversation: ConversationBuilder) -> None:
        conversation.add_reasoning("\n".join(_get_texts(self.content or self.summary)))


class FunctionCallItem(StrictModel):
    ignored_keys = frozenset({"id", "status", "caller", "parsed_arguments"})

    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str

    def append_to(self, conversation: ConversationBuilder) -> None:
        conversation.add_tool_call(self.call_id, self.name, self.arguments)


class FunctionOutputItem(StrictModel):
    ignored_keys = frozenset({"id", "status", "caller", "name"})

    type: Literal["function_call_output"]
    call_id: str | None = None
    output: FailFastList[_ContentPart] | str

    def append_to(self, conversation: ConversationBuilder) -> None:
        conversation.add_tool_result(self.call_id, _get_texts(self.output))


def _add_item_type(item: Any) -> Any:
    """A message and an item reference may omit their type."""
    if not isinstance(item, dict):
        return item
    is_bare_reference = item.keys() - {"type"} == {"id"}
    item_type = item.get("type") or ("item_reference" if is_bare_reference else "message")
    if item_type == "item_reference":
        raise create_stateful_error("an input item of type item_reference", "input")
    return item | {"type": item_type}


_InputItem = Annotated[
    MessageItem | ReasoningItem | FunctionCallItem | FunctionOutputItem,
    Field(discriminator="type"),
    BeforeValidator(_add_item_type),
]


class FunctionTool(Function):
    ignored_keys = frozenset({"defer_loading", "allowed_callers", "output_schema"})

    type: Literal["function"]


class FunctionChoice(StrictModel):
    type: Literal["function"]
    name: FunctionName

    def to_tool_choice(self) -> Json:
        return {"type": "function", "function": {"name": self.name}}


class AllowedToolsChoice(StrictModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: FailFastList[FunctionChoice] = Field(max_length=MAX_TOOL_COUNT)

    def to_tool_choice(self) -> Json:
        tools = [tool.to_tool_choice() for tool in self.tools]
        return {"type": "allowed_tools", "allowed_tools": {"mode": self.mode, "tools": tools}}


class PlainFormat(StrictModel):
    type: Literal["text", "json_object"]

    def to_options(self) -> Json:
        return {} if self.type == "text" else Schema().to_options()


class SchemaFormat(Schema):
    ignored_keys = frozenset()

    type: Literal["json_schema"]
    # These are only repeated in the response, where `name` is required.
    name: str = "response"
    strict: bool | None = None


class TextConfig(StrictModel):
    ignored_keys = frozenset({"verbosity"})

    format: PlainFormat | SchemaFormat = Field(
        default=PlainFormat(type="text"), discriminator="type"
    )


class ReasoningConfig(StrictModel):
    # The full reasoning is returned, and the chat template decides which turns' is rendered.
    ignored_keys = frozenset({"summary", "generate_summary", "context"})

    effort: ReasoningEffort | None = None
    mode: Literal["standard"] = "standard"


# The discriminator makes the error for a hosted tool name that tool's type.
_Tool = Annotated[FunctionTool, Field(discriminator="type")]
_ToolSelection = Annotated[FunctionChoice | AllowedToolsChoice, Field(discriminator="type")]


class ResponsesRequest(OpenAIRequest, TemplateOptions):
    ignored_keys = OpenAIRequest.ignored_keys - {"metadata"}
    ignored_keys |= {"stream_options", "client_metadata"}
    ignored_keys |= {"max_tool_calls"}  # It limits only hosted tools, which are rejected.

    input: FailFastList[_InputItem] | str = Field(default=[])
    instructions: str | None = None
    metadata: Json = Field(default={})
    max_output_tokens: int | None = Field(None, ge=0)
    include: FailFastList[_IncludedField] = Field(default=[])
    top_logprobs: int | None = Field(None, ge=0, le=20)
    tools: FailFastList[_Tool] = Field(default=[], max_length=MAX_TOOL_COUNT)
    tool_choice: _ToolSelection | Literal["none", "auto", "required"] = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningConfig = ReasoningConfig()
    text: TextConfig = TextConfig()
    truncation: Literal["disabled"] = "disabled"
    store: Literal[False] = False
    background: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _reject_stateful_keys(cls, content: Any) -> Any:
        for key in _STATEFUL_KEYS:
            if isinstance(content, dict) and content.get(key):
                raise create_stateful_error(key, key)
        return content

    def to_prompts(self) -> list[Any]:
        conversation = ConversationBuilder()
        if self.instructions:
            conversation.add_texts("system", [self.instructions])
        if isinstance(self.input, str):
            conversation.add_texts("user", [self.input])
        else:
            for item in self.input:
                item.append_to(conversation)
        if not conversation.messages:
            raise ApiError(400, "input must have at least one message", "input")
        return [conversation.messages]

    def to_options(self) -> Json:
        has_logprobs = self.top_logprobs or _LOGPROBS_FIELD in self.include
        options = super().to_options() | self.to_template_options() | self.text.format.to_options()
        if "tool_choice" in self.model_fields_set:
            choice = self.tool_choice
            options["tool_choice"] = choice if isinstance(choice, str) else choice.to_tool_choice()
        return options | {
            "max_tokens": self.resolve_max_tokens("max_output_tokens"),
            "logprobs": (self.top_logprobs or 0) if has_logprobs else None,
            "tools": [tool.to_tool() for tool in self.tools] or None,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort,
        }
