"""One-line descriptions of the errors that a user can act on."""

import errno
import re

# torch raises plain RuntimeError from its CPU and MPS allocators, and from mmap.
_ALLOCATION_FAILURE = re.compile(r"out of memory|can(no|')t allocate memory|bad_alloc", re.I)
_MEMORY_ADVICE = "use a smaller model, --weights int8, or shorter prompts and replies"


def describe_error(error: BaseException) -> str | None:
    """None if `error` isn't caused by the input or the machine, and so needs its traceback."""
    message = " ".join(str(error).split())
    if type(error) is MemoryError and ";" in message:  # Raised by Forerun, with advice.
        return message
    if (
        isinstance(error, MemoryError)
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or (isinstance(error, RuntimeError) and _ALLOCATION_FAILURE.search(message))
    ):
        detail = f" ({message:.200})" if message else ""
        return f"out of memory{detail}; {_MEMORY_ADVICE}"
    if isinstance(error, ValueError | TypeError | OSError):
        return message or type(error).__name__
    return None
