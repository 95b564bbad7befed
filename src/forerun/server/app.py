"""The ASGI application: its routes, middleware and start-up."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from forerun.defaults import DEFAULT_MAX_QUEUE_SIZE
from forerun.llm import LLM
from forerun.protocols.errors import ApiError
from forerun.protocols.routes import JOB_TYPES_BY_URL
from forerun.server.access import AccessPolicy
from forerun.server.chat_page import get_chat_page
from forerun.server.errors import handle_error
from forerun.server.service import Service


def create_app(
    llm: LLM,
    served_name: str,
    access: AccessPolicy,
    max_queue: int = DEFAULT_MAX_QUEUE_SIZE,
    defaults: Mapping[str, Any] | None = None,
) -> FastAPI:
    """`defaults` are options of `LLM.generate`, for the requests that don't set them."""
    if llm.tokenizer is None:
        raise ValueError(f"{served_name} has no tokenizer, so it can't be served")
    if defaults:  # Report a default that this model can't apply now, not in every response.
        llm.request(llm.create_user_prompt("a"), **defaults)
    _warm_up(llm)
    service = Service(llm, served_name, access, max_queue, defaults or {})

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        llm.async_engine.close()

    async def check_source(request: Request) -> None:
        access.check_source(request.headers, request.scope.get("scheme", "http"))

    app = FastAPI(openapi_url=None, lifespan=lifespan, dependencies=[Depends(check_source)])
    app.state.is_busy = service.is_busy
    for url, job_type in JOB_TYPES_BY_URL.items():
        app.post(url)(partial(service.generate, job_type))
    app.post("/v1/messages/count_tokens")(service.count_tokens)
    app.post("/tokenize")(service.tokenize)
    app.post("/detokenize")(service.detokenize)
    for url in ("/v1/responses/{path:path}", "/v1/conversations{path:path}"):
        app.api_route(url, methods=["GET", "POST", "DELETE"])(service.reject_stateful_route)
    app.get("/v1/models")(service.list_models)
    app.get("/v1/models/{model:path}")(service.get_model)
    app.get("/health")(service.get_health)
    app.get("/metrics")(service.get_metrics)
    app.api_route("/", methods=["GET", "HEAD"])(get_chat_page)
    for error_type in (ApiError, HTTPException):
        app.add_exception_handler(error_type, handle_error)
    if access.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )
    return app


def _warm_up(llm: LLM) -> None:
    """Load the compiled kernels and the grammar tables before the first request."""
    max_tokens = min(8, llm.context - 1)
    llm.generate([0], max_tokens=max_tokens, temperature=1, logprobs=1)
    with suppress(ValueError):  # If llguidance cannot load the tokenizer, only grammars fail.
        llm.generate([0], max_tokens=max_tokens, regex=".{9}")
    llm.forget()
