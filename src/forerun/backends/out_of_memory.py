"""Translates the allocators' errors."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

_HOST_ADVICE = "free memory, raise the container's limit, or load with weights='int8'"
_HOST_ALLOCATION_ERROR = re.compile("DefaultCPUAllocator|Cannot allocate memory|std::bad_alloc")


@contextmanager
def translate_out_of_memory(
    subject: str, advice: str, host_advice: str = _HOST_ADVICE
) -> Iterator[None]:
    """Replace any allocator's error with a one-line MemoryError. `advice` is for a GPU."""
    try:
        yield
    except (MemoryError, OSError, RuntimeError) as error:
        # Only CUDA's allocator has an exception class of its own.
        is_cuda_error = type(error).__name__ == "OutOfMemoryError"
        if is_cuda_error or "MPS backend out of memory" in str(error):
            raise MemoryError(f"{subject} doesn't fit in the GPU's memory; {advice}") from None
        if isinstance(error, MemoryError) or _HOST_ALLOCATION_ERROR.search(str(error)):
            raise MemoryError(
                f"{subject} doesn't fit in the host's memory; {host_advice}"
            ) from None
        raise
