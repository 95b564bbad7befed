"""A job maps one API request to engine requests, and their output to that API's response."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from forerun.engine.results import Chunk
from forerun.llm import LLM
from forerun.protocols.base import GenerationRequest, Json
from forerun.protocols.choice import Choice
from forerun.protocols.errors import ApiError
from forerun.sampling.settings import override_options

# Either one turns reasoning on or off, so a request's replaces the defaults of both.
_REASONING_OPTIONS = {"enable_thinking", "reasoning_effort"}


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int


class Job[RequestT: GenerationRequest](ABC):
    request_type: ClassVar[type[GenerationRequest]]
    id_prefix: ClassVar[str]
    stream_terminator: ClassVar[str] = ""

    def __init__(
        self,
        llm: LLM,
        model_name: str,
        api_request: RequestT,
        defaults: Mapping[str, Any],
        owner: str = "",
    ) -> None:
        """Invalid input raises here, before any request is submitted to the engine.

        `defaults` are options that apply unless `api_request` overrides them.
        """
        self.llm = llm
        self.model_name = model_name
        self.api_request = api_request
        self.owner = owner
        self.id = self.id_prefix + secrets.token_hex(12)
        self.created_time = int(time.time())
        self.prompts = api_request.to_prompts()
        options = resolve_options(self.select_defaults(defaults), api_request.to_options())
        generates = options.get("max_tokens") != 0
        if not generates:
            options["max_tokens"] = 1  # The library's minimum; `prepare_request` overrides it.
        self.choices: list[Choice] = []
        for prompt_index, prompt in enumerate(self.prompts):
            for request in llm.create_requests(prompt, api_request.choice_count, **options):
                request.owner = owner
                self.choices.append(Choice(request, len(self.choices), prompt_index))
                self.prepare_request(self.choices[-1], generates)
        self.requests = [choice.request for choice in self.choices]

    @property
    def is_finished(self) -> bool:
        return all(choice.finish_reason for choice in self.choices)

    def select_defaults(self, defaults: Mapping[str, Any]) -> Mapping[str, Any]:
        return defaults

    def prepare_request(self, choice: Choice, generates: bool) -> None:
        if not generates:
            choice.request.score_continuation([])

    def start_stream(self) -> list[Json]:
        """Return the stream events that precede any output."""
        return []

    @abstractmethod
    def convert_chunks(self, choice: Choice, chunks: Sequence[Chunk]) -> list[Json]:
        """Append `chunks` to `choice`, and return their stream events."""

    @abstractmethod
    def finish_stream(self) -> list[Json]:
        """Return the stream events that follow the end of the last choice."""

    @abstractmethod
    def format_stream_error(self, error: ApiError) -> Json: ...

    @abstractmethod
    def format_response(self) -> Json:
        """Return the non-streaming response. All choices must be finished."""

    def build_response(self) -> Json:
        """For a caller that steps the engine itself. Raises the error of a failed request."""
        for choice in self.choices:
            for output in choice.request.output_queue:
                if isinstance(output, BaseException):
                    raise output
                choice.append_chunks([output])
        return self.format_response()

    def compute_usage(self) -> Usage:
        stats = [request.stats for request in self.requests]
        prompt_stats = stats[:: self.api_request.choice_count]  # Each prompt is counted once.
        return Usage(
            prompt_tokens=sum(entry.prompt_tokens for entry in prompt_stats),
            cached_tokens=sum(entry.cached_tokens for entry in prompt_stats),
            completion_tokens=sum(entry.new_tokens for entry in stats),
            reasoning_tokens=sum(entry.reasoning_tokens for entry in stats),
        )


def resolve_options(defaults: Mapping[str, Any], options: Mapping[str, Any]) -> Json:
    overrides = drop_nulls(options)
    if overrides.keys() & _REASONING_OPTIONS:
        defaults = {name: defaults[name] for name in defaults.keys() - _REASONING_OPTIONS}
    return override_options(drop_nulls(defaults), overrides)


def drop_nulls(fields: Mapping[str, Any]) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
