"""Aligned allocation and raw addresses for native code."""

from __future__ import annotations

import contextlib
import math
import mmap

import numpy as np
from numpy.typing import DTypeLike

from forerun.lazy import torch

_HUGE_PAGE_SIZE = 2 << 20


def allocate_aligned(
    shape: int | tuple[int, ...], dtype: DTypeLike, huge: bool = False
) -> np.ndarray:
    """Allocate zeros on a cache-line boundary. Large arrays commit memory only when written."""
    size = math.prod(np.atleast_1d(shape).tolist()) * np.dtype(dtype).itemsize
    alignment = _HUGE_PAGE_SIZE if huge and size >= _HUGE_PAGE_SIZE else 128
    if size < 1 << 18:
        buffer = np.zeros(size + alignment, np.uint8)
    else:
        region = mmap.mmap(-1, size + alignment, flags=mmap.MAP_PRIVATE)
        buffer = np.frombuffer(region, np.uint8)
    start = -get_address(buffer) % alignment
    if alignment == _HUGE_PAGE_SIZE:
        # Only Linux has transparent huge pages, and they may be disabled.
        with contextlib.suppress(AttributeError, OSError):
            region.madvise(mmap.MADV_HUGEPAGE, start, size)
    return buffer[start : start + size].view(dtype).reshape(shape)


def get_address(array: np.ndarray) -> int:
    return int(array.ctypes.data)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def view_as_bytes(tensor: torch.Tensor) -> np.ndarray:
    """A tensor's memory as uint8, since NumPy has no bfloat16."""
    return tensor.detach().cpu().contiguous().view(torch.uint8).numpy()


class Arena:
    """A bump allocator over large blocks, so that small matrices also get huge pages."""

    def __init__(self) -> None:
        self.allocated_bytes = 0
        self._free_block = np.empty(0, np.uint8)

    def allocate(self, size: int) -> np.ndarray:
        if size > len(self._free_block):
            self._free_block = allocate_aligned(
                max(size, min(4 * self.allocated_bytes, 1 << 30)), np.uint8, huge=True
            )
        allocation = self._free_block[:size]
        self._free_block = self._free_block[round_up(size, 64) :]
        self.allocated_bytes += size
        return allocation
