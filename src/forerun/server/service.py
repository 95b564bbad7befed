"""The handlers of the API's routes."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Mapping
from datetime import UTC, datetime
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.concurrency import run_in_threadpool

from forerun.bounded_json import parse_json
from forerun.engine.asynchronous import RequestGroup
from forerun.llm import LLM
from forerun.protocols import tokenization
from forerun.protocols.anthropic_request import MessagesRequest
from forerun.protocols.base import ApiRequest, Json
from forerun.protocols.errors import ApiError
from forerun.protocols.job import Job
from forerun.protocols.responses_request import create_stateful_error
from forerun.server.access import AccessPolicy
from forerun.server.bodies import build_json_response, read_body
from forerun.server.errors import report_error
from forerun.server.job_queue import JobQueue

# Maximum number of bodies per owner that are parsed and tokenized concurrently. This bounds their
# memory use and leaves worker threads for other owners.
_MAX_CONCURRENT_PREPARATIONS = 4
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Service:
    def __init__(
        self,
        llm: LLM,
        served_name: str,
        access: AccessPolicy,
        max_queue: int,
        defaults: Mapping[str, Any],
    ) -> None:
        self._llm = llm
        self._served_name = served_name
        self._access = access
        self._defaults = defaults
        self._queue = JobQueue(llm.async_engine, max_queue, access.owners)
        self._model_card = _build_model_card(served_name, llm.context)
        self._disconnect_watchers: set[asyncio.Task[None]] = set()
        self._semaphores = {
            owner: asyncio.Semaphore(_MAX_CONCURRENT_PREPARATIONS) for owner in access.owners
        }
        self._worker_call_count = 0

    def is_busy(self) -> bool:
        """Whether any request is waiting for the server, rather than for its client."""
        return self._worker_call_count > 0 or self._queue.is_generating

    async def generate(self, job_type: type[Job[Any]], request: Request) -> Response:
        owner = self._access.authenticate(request.headers)
        self._queue.check_capacity(owner)
        job = await self._process_body(
            request,
            job_type.request_type,
            lambda body: job_type(self._llm, self._served_name, body, self._defaults, owner),
        )
        group = self._queue.start_job(job)
        watcher = asyncio.create_task(self._watch_for_disconnect(request, job))
        self._disconnect_watchers.add(watcher)
        watcher.add_done_callback(self._disconnect_watchers.discard)
        if job.api_request.stream:
            events = self._stream_events(job, group)
            return StreamingResponse(events, 200, _STREAM_HEADERS, "text/event-stream")
        await self._wait_for_job(job, group)
        # A long prompt's logprobs take too long to format on the event loop.
        return await self._run_in_worker(owner, lambda: build_json_response(job.format_response()))

    async def count_tokens(self, request: Request) -> Response:
        return await self._respond(request, MessagesRequest, tokenization.count_tokens)

    async def tokenize(self, request: Request) -> Response:
        return await self._respond(request, tokenization.TokenizeRequest, tokenization.tokenize)

    async def detokenize(self, request: Request) -> Response:
        return await self._respond(request, tokenization.DetokenizeRequest, tokenization.detokenize)

    async def reject_stateful_route(self, request: Request) -> Response:
        self._access.authenticate(request.headers)
        raise create_stateful_error(f"{request.method} {request.scope['path'][:80]}")

    async def list_models(self, request: Request) -> Response:
        self._access.authenticate(request.headers)
        page = {"object": "list", "data": [self._model_card], "has_more": False}
        return build_json_response(page)

    async def get_model(self, request: Request, model: str) -> Response:
        self._access.authenticate(request.headers)
        self._check_model_name(model)
        return build_json_response(self._model_card)

    async def get_health(self) -> Response:
        return build_json_response({"status": "ok"})

    async def get_metrics(self, request: Request) -> Response:
        owner = self._access.get_metrics_owner(request.headers)
        metrics = self._queue.metrics if owner is None else self._queue.owner_metrics[owner]
        return Response(metrics.render_text(), media_type=CONTENT_TYPE_LATEST)

    async def _respond[RequestT: ApiRequest](
        self,
        request: Request,
        request_type: type[RequestT],
        handle: Callable[[LLM, RequestT, Mapping[str, Any]], Json],
    ) -> Response:
        return await self._process_body(
            request,
            request_type,
            lambda body: build_json_response(handle(self._llm, body, self._defaults)),
        )

    async def _process_body[RequestT: ApiRequest, ResultT](
        self, request: Request, request_type: type[RequestT], process: Callable[[RequestT], ResultT]
    ) -> ResultT:
        """Read the body, then validate and process it on a worker thread."""
        owner = self._access.authenticate(request.headers)
        body = await read_body(request)
        return await self._run_in_worker(owner, lambda: process(self._parse(body, request_type)))

    def _parse[RequestT: ApiRequest](self, body: bytes, request_type: type[RequestT]) -> RequestT:
        try:
            content = parse_json(body)
        except ValueError as error:
            raise ApiError(400, f"the body isn't valid JSON: {error}") from None
        api_request = request_type.model_validate(content)
        self._check_model_name(api_request.model or self._served_name)
        return api_request

    async def _run_in_worker[ResultT](self, owner: str, function: Callable[[], ResultT]) -> ResultT:
        self._worker_call_count += 1
        try:
            async with self._semaphores[owner]:
                return await run_in_threadpool(function)
        except Exception as error:
            raise report_error(error) from None
        finally:
            self._worker_call_count -= 1

    async def _wait_for_job(self, job: Job[Any], group: RequestGroup) -> None:
        try:
            async for outputs in group:
                for choice, chunks in zip(job.choices, outputs, strict=True):
                    choice.append_chunks(chunks)
        except Exception as error:
            raise report_error(error) from None
        finally:
            self._queue.finish_job(job)
        if not job.is_finished:
            raise ApiError(499, "the client disconnected before the response was complete")

    async def _stream_events(self, job: Job[Any], group: RequestGroup) -> AsyncIterator[str]:
        try:
            if events := job.start_stream():
                yield _encode_events(events)
            async for outputs in group:
                events = []
                for choice, chunks in zip(job.choices, outputs, strict=True):
                    events += job.convert_chunks(choice, chunks) if chunks else []
                if events:
                    yield _encode_events(events)
            if job.is_finished:
                yield _encode_events(job.finish_stream()) + job.stream_terminator
        except Exception as error:
            yield _encode_events([job.format_stream_error(report_error(error))])
        finally:
            self._queue.finish_job(job)

    async def _watch_for_disconnect(self, request: Request, job: Job[Any]) -> None:
        """`http.disconnect` arrives when the client disconnects or the response is complete."""
        try:
            while (await request.receive())["type"] != "http.disconnect":
                pass
        finally:
            self._queue.finish_job(job)

    def _check_model_name(self, model_name: str) -> None:
        if model_name != self._served_name:
            message = f"unknown model {model_name[:80]!r}; this server has {self._served_name!r}"
            raise ApiError(404, message, "model", "model_not_found")


def _encode_events(events: list[Json]) -> str:
    """Serialize server-sent events. One that has a type is named after it."""
    lines = []
    for event in events:
        if "type" in event:
            lines.append(f"event: {event['type']}\n")
        lines.append(f"data: {json.dumps(event)}\n\n")
    return "".join(lines)


def _build_model_card(name: str, context_length: int) -> Json:
    """The union of OpenAI's fields and Anthropic's, which share the route."""
    now = datetime.now(UTC).replace(microsecond=0)
    return {
        "id": name,
        "object": "model",
        "created": int(now.timestamp()),
        "owned_by": "forerun",
        "max_model_len": context_length,
        "type": "model",
        "display_name": name,
        "created_at": now.isoformat(),
        "lifecycle": "active",
        "max_input_tokens": context_length,
    }
