"""The response and stream events of OpenAI's `/v1/responses`."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from forerun.engine.results import Chunk
from forerun.protocols.base import Json
from forerun.protocols.choice import Block, BlockEvent, Choice
from forerun.protocols.errors import ApiError
from forerun.protocols.job import Job
from forerun.protocols.logprobs import LogprobFormatter
from forerun.protocols.responses_request import ResponsesRequest

_ITEM_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "tool_call": "fc"}
_TEXT_TYPES = {
    "reasoning": "reasoning_text",
    "content": "output_text",
    "tool_call": "function_call_arguments",
}
_ECHOED_FIELDS = {"instructions", "tools", "tool_choice", "parallel_tool_calls", "reasoning"}
_ECHOED_FIELDS |= {"max_output_tokens", "top_logprobs", "truncation", "store", "background"}
_ECHOED_FIELDS |= {"text", "metadata"}


class ResponsesJob(Job[ResponsesRequest]):
    request_type = ResponsesRequest
    id_prefix = "resp_"

    def start_stream(self) -> list[Json]:
        response = self._format_snapshot("in_progress")
        names = ("created", "in_progress")
        return [self._create_event(name, response=response) for name in names]

    def convert_chunks(self, choice: Choice, chunks: Sequence[Chunk]) -> list[Json]:
        block_events = choice.append_chunks(chunks)
        return [event for block_event in block_events for event in self._convert_event(block_event)]

    def finish_stream(self) -> list[Json]:
        response = self.format_response()
        return [self._create_event(response["status"], response=response)]

    def format_stream_error(self, error: ApiError) -> Json:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        fields = {"error": {"code": code, "message": error.message}}
        return self._create_event("failed", response=self._format_snapshot("failed") | fields)

    def format_response(self) -> Json:
        (choice,) = self.choices
        usage = self.compute_usage()
        response = self._format_snapshot("completed")
        if choice.finish_reason == "length":
            response["status"] = "incomplete"
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        response["output"] = list(map(self._format_finished_item, choice.blocks))
        response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        return response

    @cached_property
    def _sequence_numbers(self) -> Iterator[int]:
        return itertools.count()

    def _create_event(self, name: str, /, **fields: Any) -> Json:
        sequence_number = next(self._sequence_numbers)
        return {"type": f"response.{name}", "sequence_number": sequence_number, **fields}

    def _convert_event(self, event: BlockEvent) -> Iterator[Json]:
        block = event.block
        has_part = block.kind != "tool_call"
        item_location = {"output_index": block.index}
        location: Json = item_location | {"item_id": self._get_item_id(block)}
        if has_part:
            location["content_index"] = 0
        text_type = _TEXT_TYPES[block.kind]
        if event.type == "start":
            yield self._create_event(
                "output_item.added", **item_location, item=self._format_empty_item(block)
            )
            if has_part:
                part = self._format_part(block, "", [])
                yield self._create_event("content_part.added", **location, part=part)
        elif event.type == "delta":
            fields = self._format_logprobs(block, event.chunks)
            yield self._create_event(f"{text_type}.delta", **location, delta=event.text, **fields)
        else:
            item = self._format_finished_item(block)
            if has_part:
                fields = {"text": block.text} | self._format_logprobs(block, block.chunks)
            else:
                fields = {"name": block.name, "arguments": block.text}
            yield self._create_event(f"{text_type}.done", **location, **fields)
            if has_part:
                yield self._create_event("content_part.done", **location, part=item["content"][0])
            yield self._create_event("output_item.done", **item_location, item=item)

    def _format_snapshot(self, status: str) -> Json:
        settings = self.requests[0].sampler.settings
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created_time,
            "model": self.model_name,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            **self.api_request.model_dump(include=_ECHOED_FIELDS, by_alias=True),
        }

    def _get_item_id(self, block: Block) -> str:
        suffix = self.id.removeprefix(self.id_prefix)
        return f"{_ITEM_ID_PREFIXES[block.kind]}_{suffix}{block.index}"

    def _format_empty_item(self, block: Block) -> Json:
        item: Json = {"id": self._get_item_id(block), "status": "in_progress"}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": []}
        if block.kind == "content":
            return item | {"type": "message", "role": "assistant", "content": []}
        call = {"call_id": block.call_id, "name": block.name, "arguments": ""}
        return item | {"type": "function_call"} | call

    def _format_finished_item(self, block: Block) -> Json:
        (choice,) = self.choices
        is_truncated = choice.finish_reason == "length" and block is choice.blocks[-1]
        item = self._format_empty_item(block)
        item["status"] = "incomplete" if is_truncated else "completed"
        if block.kind == "tool_call":
            return item | {"arguments": block.text}
        return item | {"content": [self._format_part(block, block.text, block.chunks)]}

    def _format_part(self, block: Block, text: str, chunks: Sequence[Chunk]) -> Json:
        part: Json = {"type": _TEXT_TYPES[block.kind], "text": text}
        if block.kind == "content":
            part["annotations"] = []
        return part | self._format_logprobs(block, chunks)

    def _format_logprobs(self, block: Block, chunks: Sequence[Chunk]) -> Json:
        if block.kind != "content":
            return {}
        return {"logprobs": LogprobFormatter(self.llm).format_entries(chunks)}
