"""Parses JSON with a nesting limit that doesn't depend on the interpreter or its stack size."""

import json
from typing import Any

MAX_JSON_DEPTH = 128
_DEPTH_ERROR_MESSAGE = (
    f"it exceeds the recursion limit of {MAX_JSON_DEPTH} nested arrays and objects"
)


def parse_json(document: bytes | str) -> Any:
    """Raises ValueError for invalid JSON and for excessive nesting."""
    try:
        value = json.loads(document)
    except RecursionError:
        raise ValueError(_DEPTH_ERROR_MESSAGE) from None
    opening_brackets: Any = b"[{" if isinstance(document, bytes) else "[{"
    # The bracket count bounds the depth, which avoids traversing a long flat array.
    if sum(map(document.count, opening_brackets)) <= MAX_JSON_DEPTH:
        return value
    containers: list[Any] = [[value]]
    for _ in range(MAX_JSON_DEPTH + 1):
        containers = [
            child
            for container in containers
            for child in (container.values() if type(container) is dict else container)
            if type(child) in (list, dict)
        ]
        if not containers:
            return value
    raise ValueError(_DEPTH_ERROR_MESSAGE)
