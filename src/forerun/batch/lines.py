"""Generates answers to the lines of a prompt file in input order, with continuous batching."""

import hashlib
import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass

from pydantic import ValidationError

from forerun.batch.provenance import Provenance
from forerun.batch.records import (
    is_api_request_record,
    parse_api_request_record,
    parse_prompt_record,
)
from forerun.chat.tokenizer import PromptTooLong
from forerun.engine.generation import GenerationSequence
from forerun.engine.results import Result
from forerun.llm import LLM
from forerun.prompt_files import Line
from forerun.protocols.base import Json
from forerun.protocols.errors import ApiError
from forerun.protocols.routes import JOB_TYPES_BY_URL
from forerun.sampling.settings import SETTING_FIELDS

# Failures that the line itself doesn't cause. Forerun 0.3.0 stored them all as server_error.
RETRYABLE_CODES = ("out_of_memory", "worker_crashed", "server_error")
_PERFORMANCE_ONLY_SETTINGS = ("speculate", "tree")
_MAX_PENDING_LINES = 2048  # Bounds the lines buffered while an earlier line is unfinished.
NumberedLine = tuple[int, Line]  # The 1-based index counts only non-blank lines.
# A line's requests, and a function that builds its answer once they are done.
_PendingLine = tuple[list[GenerationSequence], Callable[[], Json]]


@dataclass(frozen=True)
class BatchTask:
    """The configuration that all lines of a batch job share."""

    model: str
    weights: str
    options: Json
    raw: bool
    revision: str | None = None
    lora: str | None = None
    kv_cache_dtype: str = "auto"

    def compute_key(self, line: Line) -> str:
        """Hash `line` and this task, so that a resumed job can identify its stored answers.

        Stored output files depend on this hash, so it must not change.
        """
        hashed_options = {
            name: value
            for name, value in self.options.items()
            if value is not None
            and not (value is False and SETTING_FIELDS[name].default is False)
            and name not in _PERFORMANCE_ONLY_SETTINGS
        }
        fields = [self.model, self.weights, sorted(hashed_options.items()), self.raw, line.text]
        if self.revision or self.lora:
            fields += [self.revision, self.lora]
        if self.kv_cache_dtype != "auto":
            fields.append(self.kv_cache_dtype)
        content = json.dumps(fields)
        return hashlib.sha256(content.encode()).hexdigest()[:16]


def generate_answers(
    llm: LLM, task: BatchTask, lines: Iterable[NumberedLine], provenance: Provenance | None = None
) -> Iterator[Json]:
    processor = _LineProcessor(llm, task, provenance)
    max_batch_size = llm.engine.model.limits.max_sequences
    lines = iter(lines)
    pending_lines: deque[_PendingLine] = deque()
    running_requests: list[GenerationSequence] = []
    while True:
        while len(running_requests) <= max_batch_size and len(pending_lines) < _MAX_PENDING_LINES:
            numbered_line = next(lines, None)
            if numbered_line is None:
                break
            requests, build_answer = processor.start_line(*numbered_line)
            pending_lines.append((requests, build_answer))
            running_requests += requests
            for request in requests:
                llm.engine.submit(request)
        if not pending_lines:
            return
        llm.engine.step()
        running_requests = [request for request in running_requests if not request.is_done]
        while pending_lines and all(request.is_done for request in pending_lines[0][0]):
            _, build_answer = pending_lines.popleft()
            yield build_answer()


def build_failed_answer(task: BatchTask, index: int, line: Line, code: str, message: str) -> Json:
    try:
        record = line.parse_record()
    except ValueError:
        record = {}
    error = {"code": code, "message": message, "line": line.number}
    return _build_identifier_fields(task, index, line, record) | {"error": error}


def _build_identifier_fields(task: BatchTask, index: int, line: Line, record: Json) -> Json:
    if not is_api_request_record(record):
        return {"key": task.compute_key(line), "id": record.get("id", index)}
    identifiers = {"id": f"batch_req_{index}", "custom_id": record.get("custom_id")}
    return {"key": task.compute_key(line), **identifiers, "response": None}


class _LineProcessor:
    def __init__(self, llm: LLM, task: BatchTask, provenance: Provenance | None) -> None:
        self._llm = llm
        self._task = task
        self._provenance = provenance

    def start_line(self, index: int, line: Line) -> _PendingLine:
        """Return the line's requests, and a function that builds its answer once they are done."""

        def build_failure(error: Exception) -> Json:
            return build_failed_answer(self._task, index, line, *_describe_error(error))

        def build_answer() -> Json:
            try:
                return (
                    identifier_fields
                    | build_content()
                    | self._get_provenance(requests)
                    | {"error": None}
                )
            except Exception as error:
                return build_failure(error)

        try:
            record = line.parse_record()
            identifier_fields = _build_identifier_fields(self._task, index, line, record)
            if is_api_request_record(record):
                requests, build_content = self._start_api_request(record, identifier_fields["key"])
            else:
                record.pop("id", None)
                requests, build_content = self._start_prompt(record)
        except Exception as error:
            failure = build_failure(error)
            return [], lambda: failure
        return requests, build_answer

    def _get_provenance(self, requests: list[GenerationSequence]) -> Json:
        if self._provenance is None:
            return {}
        used_early_exit = any(request.exit_threshold for request in requests)
        return {"provenance": self._provenance.to_json(used_early_exit)}

    def _start_api_request(self, record: Json, key: str) -> _PendingLine:
        parsed_record = parse_api_request_record(record, self._task.options)
        job_type = JOB_TYPES_BY_URL[parsed_record.url]
        api_request = job_type.request_type.model_validate(parsed_record.body)
        job = job_type(self._llm, self._task.model, api_request, parsed_record.defaults)

        def build_content() -> Json:
            response = {"status_code": 200, "request_id": key, "body": job.build_response()}
            return {"response": response} | _drop_empty({"extra": parsed_record.extra})

        return job.requests, build_content

    def _start_prompt(self, record: Json) -> _PendingLine:
        use_template = self._llm.has_chat_template and not self._task.raw
        parsed_record = parse_prompt_record(record, self._task.options, use_template)
        requests = self._llm.create_requests(
            parsed_record.prompt, parsed_record.choice_count, **parsed_record.options
        )

        def build_content() -> Json:
            choices = [_format_result(self._llm.result(request)) for request in requests]
            optional_fields = {
                "choices": choices if len(choices) > 1 else [],
                "extra": parsed_record.extra,
            }
            return choices[0] | _drop_empty(optional_fields)

        return requests, build_content


def _format_result(result: Result) -> Json:
    has_parts = bool(result.message.keys() & {"reasoning_content", "tool_calls"})
    optional_fields = {
        "message": result.message if has_parts else None,
        "logprobs": list(map(asdict, result.logprobs)),
        "exit_layers": result.exit_layers,
    }
    return {
        "text": result.text,
        "tokens": result.tokens,
        "finish_reason": result.finish_reason,
        "prompt_tokens": result.stats.prompt_tokens,
        **_drop_empty(optional_fields),
    }


def _drop_empty(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value}


def _describe_error(error: Exception) -> tuple[str, str]:
    """Return the `code` and `message` of a failed line."""
    if isinstance(error, MemoryError):
        return "out_of_memory", str(error) or "out of memory"
    if isinstance(error, ApiError | ValidationError):
        cause = ApiError.from_exception(error).body["error"]
        return str(cause["code"] or cause["type"]), str(cause["message"])
    if isinstance(error, PromptTooLong):
        return "context_length_exceeded", str(error)
    if isinstance(error, ValueError | TypeError | RecursionError):
        return "invalid_request_error", str(error)
    return "server_error", f"the request failed with {error!r:.300}"
