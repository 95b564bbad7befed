"""Reads request bodies within limits on size and time, and writes response bodies."""

import asyncio
import json

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from forerun.protocols.base import Json
from forerun.protocols.errors import ApiError

MAX_BODY_BYTES = 4 << 20
BODY_TIMEOUT_SECONDS = 30.0  # For the whole body, so that a slow sender cannot extend it.


async def read_body(request: Request) -> bytes:
    size_error = ApiError(413, f"a body may have at most {MAX_BODY_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise size_error
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise size_error
    except ClientDisconnect:
        raise ApiError(400, "the client disconnected before the body was complete") from None
    except TimeoutError:
        message = f"the body did not arrive within {BODY_TIMEOUT_SECONDS:g} seconds"
        raise ApiError(408, message, code="request_timeout") from None
    return bytes(body)


def build_json_response(content: Json, status: int = 200) -> Response:
    """Starlette's JSONResponse fails on a lone surrogate, which an error message may quote."""
    return Response(json.dumps(content), status, media_type="application/json")
