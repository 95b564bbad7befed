"""The request schema of Anthropic's `/v1/messages` and `/v1/messages/count_tokens`."""

import itertools
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from forerun.protocols.base import (
    MAX_TOOL_COUNT,
    FailFastList,
    FunctionName,
    GenerationRequest,
    Json,
    StopStrings,
    StrictModel,
    TemplateOptions,
)
from forerun.protocols.conversation import ConversationBuilder
from forerun.protocols.errors import ApiError
from forerun.protocols.job import drop_nulls

# Claude Code sends this header as a line of the system prompt. Its value differs in each request,
# so rendering it would prevent all prefix reuse.
_BILLING_HEADER_PREFIX = "x-anthropic-billing-header:"
_MAX_BUDGETS_BY_EFFORT = {"low": 2048, "medium": 16384}


class TextBlock(StrictModel):
    ignored_keys = frozenset({"cache_control", "citations", "parsed_output"})

    type: Literal["text"]
    text: str


_TextContent = FailFastList[Annotated[TextBlock, Field(discriminator="type")]] | str


def _get_texts(content: str | Sequence[TextBlock]) -> list[str]:
    return [content] if isinstance(content, str) else [block.text for block in content]


class ThinkingBlock(StrictModel):
    ignored_keys = frozenset({"signature", "data", "cache_control"})

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(StrictModel):
    ignored_keys = frozenset({"cache_control", "caller"})

    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResultBlock(StrictModel):
    ignored_keys = frozenset({"cache_control"})

    type: Literal["tool_result"]
    tool_use_id: str
    content: _TextContent = ""
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def to_texts(self) -> list[str]:
        """Templates have no error flag, so a failure is labeled in the text."""
        has_failed = self.is_error or self.status == "failed"
        return (["Error:"] if has_failed else []) + _get_texts(self.content)


_ContentBlock = Annotated[
    TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")
]


class Message(StrictModel):
    role: Literal["system", "user", "assistant"]
    content: FailFastList[_ContentBlock] | str

    def append_to(self, conversation: ConversationBuilder) -> None:
        if isinstance(self.content, str):
            conversation.add_texts(self.role, [self.content])
            return
        for is_text, group in itertools.groupby(self.content, lambda block: block.type == "text"):
            blocks: list[Any] = list(group)
            if is_text:
                conversation.add_texts(self.role, _get_texts(blocks))
            else:
                for block in blocks:
                    self._append_block(conversation, block)

    def _append_block(
        self,
        conversation: ConversationBuilder,
        block: ThinkingBlock | ToolUseBlock | ToolResultBlock,
    ) -> None:
        expected_role = "user" if isinstance(block, ToolResultBlock) else "assistant"
        if self.role != expected_role:
            message = f"a {block.type} block needs the role {expected_role!r}, not {self.role!r}"
            raise ApiError(400, message, "messages")
        if isinstance(block, ThinkingBlock):
            conversation.add_reasoning(block.thinking)
        elif isinstance(block, ToolUseBlock):
            conversation.add_tool_call(block.id, block.name, block.input)
        else:
            conversation.add_tool_result(block.tool_use_id, block.to_texts())


class Tool(StrictModel):
    ignored_keys = frozenset(
        {"cache_control", "eager_input_streaming", "defer_loading", "allowed_callers"}
    )

    type: Literal["custom"] = "custom"
    name: FunctionName
    description: str | None = None
    input_schema: Json
    input_examples: FailFastList[Json] = Field(default=[])
    strict: bool | None = None

    def to_tool(self) -> Json:
        examples = {"examples": self.input_examples} if self.input_examples else {}
        function = {
            "name": self.name,
            "description": self.description,
            "parameters": self.input_schema | examples,
            "strict": self.strict,
        }
        return {"type": "function", "function": drop_nulls(function)}


class ToolChoice(StrictModel):
    type: Literal["auto", "any", "tool", "none"]
    name: FunctionName | None = None
    disable_parallel_tool_use: bool = False

    def to_options(self) -> Json:
        if (self.type == "tool") != (self.name is not None):
            message = "tool_choice needs a name if and only if its type is tool"
            raise ApiError(400, message, "tool_choice")
        tool_choices = {
            "any": "required",
            "tool": {"type": "function", "function": {"name": self.name}},
        }
        return {
            "tool_choice": tool_choices.get(self.type, self.type),
            "parallel_tool_calls": not self.disable_parallel_tool_use,
        }


class Thinking(StrictModel):
    ignored_keys = frozenset({"display", "block_binding"})

    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: int | None = Field(None, ge=0)


class OutputFormat(StrictModel):
    type: Literal["json_schema"]
    content: Json = Field(alias="schema")


class OutputConfig(StrictModel):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class AllThinkingTurns(StrictModel):
    type: Literal["all"]


class KeepThinkingEdit(StrictModel):
    """The only context edit that is accepted, because it removes nothing."""

    type: Literal["clear_thinking_20251015"]
    keep: Annotated[AllThinkingTurns, Field(discriminator="type")] | Literal["all"]


class ContextManagement(StrictModel):
    edits: FailFastList[Annotated[KeepThinkingEdit, Field(discriminator="type")]] = Field(
        default=[]
    )


class MessagesRequest(GenerationRequest, TemplateOptions):
    # These affect only Anthropic's billing, routing and caches.
    ignored_keys = frozenset(
        {"metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics"}
    )

    messages: FailFastList[Message] = Field(min_length=1)
    system: _TextContent = ""
    stop_sequences: StopStrings | None = None
    tools: FailFastList[Tool] = Field(default=[], max_length=MAX_TOOL_COUNT)
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    context_management: ContextManagement = ContextManagement()

    def to_prompts(self) -> list[Any]:
        conversation = ConversationBuilder()
        system_texts = list(filter(None, map(_remove_billing_header, _get_texts(self.system))))
        if system_texts:
            conversation.add_texts("system", system_texts)
        for message in self.messages:
            if message.content:
                message.append_to(conversation)
        if not conversation.messages:
            raise ApiError(400, "every message has empty content", "messages")
        return [conversation.messages]

    def to_options(self) -> Json:
        final_message = self.messages[-1]
        is_prefilled = final_message.role == "assistant" and bool(final_message.content)
        output_format = self.output_config.format
        options = super().to_options() | self.to_template_options()
        if self.tool_choice:
            options |= self.tool_choice.to_options()
        return options | {
            "stop": self.stop_sequences,
            "tools": [tool.to_tool() for tool in self.tools] or None,
            "json_schema": output_format and output_format.content,
            "reasoning_effort": self._get_reasoning_effort(),
            "continue_final_message": is_prefilled,
        }

    def _get_reasoning_effort(self) -> str | None:
        """Unlike `enable_thinking`, an effort is valid for a model that can't reason."""
        # Anthropic also substitutes "disabled" on a fallback model that lacks "between_tools".
        if self.thinking and self.thinking.type in ("disabled", "between_tools"):
            return "none"
        if self.output_config.effort or not self.thinking:
            return self.output_config.effort
        if self.thinking.budget_tokens is None:
            return "medium"
        for effort, max_budget in _MAX_BUDGETS_BY_EFFORT.items():
            if self.thinking.budget_tokens <= max_budget:
                return effort
        return "high"


def _remove_billing_header(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(_BILLING_HEADER_PREFIX) else text
