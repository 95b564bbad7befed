"""Converts exceptions to error responses, and logs those that are the server's fault."""

import logging
import traceback
from collections.abc import Mapping
from typing import Any

from fastapi import Request, Response
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from forerun.chat.tokenizer import PromptTooLong
from forerun.errors import InputError, NanLogitsError
from forerun.protocols.errors import ApiError
from forerun.server.bodies import build_json_response

# A constant, because an estimate would reveal the lengths of other owners' requests.
RETRY_AFTER_SECONDS = 10
_logger = logging.getLogger("forerun")


def report_error(error: Exception) -> ApiError:
    """Return the response for `error`. A server error is logged with its traceback but without
    its message, which might quote a prompt."""
    if isinstance(error, ApiError | ValidationError):
        return ApiError.from_exception(error)
    if isinstance(error, MemoryError):
        _logger.error("a request ran out of memory: %s", error)
        return ApiError(503, str(error) or "the server is out of memory", code="out_of_memory")
    if isinstance(error, InputError):
        code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
        return ApiError(400, str(error), code=code)
    stack_trace = "".join(traceback.format_tb(error.__traceback__))
    _logger.error("%s in a request:\n%s", type(error).__name__, stack_trace)
    if isinstance(error, NanLogitsError):
        return ApiError(500, str(error))
    return ApiError(500, f"the request failed with {type(error).__name__}")


async def handle_error(request: Request, error: Any) -> Response:
    headers: Mapping[str, str] = {}
    if isinstance(error, HTTPException):
        headers = error.headers or {}  # A 405 has `Allow`.
        error = ApiError(error.status_code, error.detail)
    is_anthropic = "anthropic-version" in request.headers or "/v1/messages" in request.scope["path"]
    body = error.anthropic_body if is_anthropic else error.body
    response = build_json_response(body, error.status)
    response.headers.update(headers)
    if error.status == 408:  # The rest of the body is never read.
        response.headers["Connection"] = "close"
    if error.status == 429:
        response.headers["Retry-After"] = str(RETRY_AFTER_SECONDS)
    return response
