"""What OpenAI's APIs share: request fields, tools, and the response format that has `choices`."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, ClassVar, Literal

from pydantic import FailFast, Field

from forerun.engine.results import Chunk
from forerun.protocols.base import (
    FunctionName,
    GenerationRequest,
    Json,
    StopString,
    StopStrings,
    StrictModel,
)
from forerun.protocols.choice import Choice
from forerun.protocols.errors import ApiError
from forerun.protocols.job import Job
from forerun.protocols.logprobs import LogprobFormatter

_MAX_CHOICE_COUNT = 128
_MAX_LOGIT_BIAS_COUNT = 1024
_LogitBias = Annotated[dict[str, Annotated[float, Field(ge=-100, le=100)]], FailFast()]


class Function(StrictModel):
    name: FunctionName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def to_tool(self) -> Json:
        function = self.model_dump(include=set(Function.model_fields), exclude_none=True)
        return {"type": "function", "function": function}


class Schema(StrictModel):
    ignored_keys = frozenset({"name", "strict"})  # The schema is always enforced.

    content: Json = Field(default={"type": "object"}, alias="schema")
    description: str | None = None

    def to_options(self) -> Json:
        return {"json_schema": self.content, "schema_description": self.description}


class ResponseFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None

    def to_options(self) -> Json:
        if (self.type == "json_schema") != (self.json_schema is not None):
            message = "response_format needs a json_schema if and only if its type is json_schema"
            raise ApiError(400, message, "response_format")
        return {} if self.type == "text" else (self.json_schema or Schema()).to_options()


class StreamOptions(StrictModel):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] = False


class OpenAIRequest(GenerationRequest):
    # These affect only OpenAI's billing, monitoring and caches.
    ignored_keys = frozenset(
        {"user", "metadata", "service_tier", "safety_identifier"}
        | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
    )

    # The API's ranges and formats for these settings differ from the library's.
    temperature: float = Field(0.0, ge=0, le=2)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: _LogitBias = Field(default={}, max_length=_MAX_LOGIT_BIAS_COUNT)
    stop: StopStrings | StopString | None = None

    def to_options(self) -> Json:
        if not all(token.isdecimal() and len(token) < 10 for token in self.logit_bias):
            raise ApiError(400, "the keys of logit_bias must be token ids", "logit_bias")
        logit_bias = {int(token): bias for token, bias in self.logit_bias.items()}
        return super().to_options() | {"logit_bias": logit_bias or None, "stop": self.stop}

    def resolve_max_tokens(self, alias: str) -> int | None:
        """`alias` is the API's own field for `max_tokens`."""
        limits: set[int | None] = {self.max_tokens, getattr(self, alias)} - {None}
        if len(limits) > 1:
            raise ApiError(400, f"max_tokens and {alias} differ", "max_tokens")
        return next(iter(limits), None)


class ChoicesRequest(OpenAIRequest):
    """The fields that chat completions and text completions share."""

    ignored_keys = OpenAIRequest.ignored_keys | {"store", "prediction"}

    n: int = Field(1, ge=1, le=_MAX_CHOICE_COUNT)
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_token_sources: bool = False

    @property
    def choice_count(self) -> int:
        return self.n

    def to_options(self) -> Json:
        return super().to_options() | self.response_format.to_options()


class ChoicesJob[RequestT: ChoicesRequest](Job[RequestT]):
    stream_terminator = "data: [DONE]\n\n"
    object_type: ClassVar[str]
    chunk_object_type: ClassVar[str]

    @cached_property
    def logprob_formatter(self) -> LogprobFormatter:
        return LogprobFormatter(self.llm, self.api_request.return_tokens_as_token_ids)

    @abstractmethod
    def convert_to_deltas(self, choice: Choice, chunks: Sequence[Chunk]) -> list[Json]:
        """Append `chunks` to `choice`, and return one `choices` item for each stream event."""

    @abstractmethod
    def format_choice(self, choice: Choice) -> Json: ...

    def convert_chunks(self, choice: Choice, chunks: Sequence[Chunk]) -> list[Json]:
        # With one token in each event, a client can attribute the event's text to a source.
        is_per_token = self.api_request.return_token_sources
        groups = [[chunk] for chunk in chunks] if is_per_token else [chunks]
        deltas = [delta for group in groups for delta in self.convert_to_deltas(choice, group)]
        return [self._format_event([{"index": choice.index} | delta]) for delta in deltas]

    def finish_stream(self) -> list[Json]:
        if not self.api_request.stream_options.include_usage:
            return []
        return [self._format_event([]) | {"usage": self._format_usage()}]

    def format_stream_error(self, error: ApiError) -> Json:
        return error.body

    def format_response(self) -> Json:
        choices = [{"index": choice.index} | self.format_choice(choice) for choice in self.choices]
        return self._format_envelope(self.object_type, choices) | {"usage": self._format_usage()}

    def format_token_fields(self, chunks: Sequence[Chunk]) -> Json:
        fields: Json = {}
        if self.api_request.return_token_ids:
            fields["token_ids"] = [token for chunk in chunks for token in chunk.tokens]
        if self.api_request.return_token_sources:
            fields["token_sources"] = [chunk.source for chunk in chunks for _ in chunk.tokens]
        return fields

    def format_prompt_ids(self, choice: Choice) -> Json:
        return {"prompt_token_ids": choice.prompt_ids} if self.api_request.return_token_ids else {}

    def _format_event(self, choices: list[Json]) -> Json:
        event = self._format_envelope(self.chunk_object_type, choices)
        return event | {"usage": None} if self.api_request.stream_options.include_usage else event

    def _format_envelope(self, object_type: str, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "created": self.created_time,
            "model": self.model_name,
            "object": object_type,
            "choices": choices,
        }

    def _format_usage(self) -> Json:
        usage = self.compute_usage()
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
