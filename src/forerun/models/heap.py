"""Keeps the peak memory of a first load low."""

import ctypes


def trim_heap() -> None:
    """glibc keeps freed blocks of up to 32 MB resident, hundreds of megabytes after calibration."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
