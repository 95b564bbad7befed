"""Stops torch's OpenMP threads from competing with the native backend or deadlocking a fork."""

import functools
import os
import sys
from contextlib import AbstractContextManager

from threadpoolctl import ThreadpoolController

from forerun.lazy import torch

_OMP_PAUSE_SOFT = 1


def limit_torch_to_one_thread() -> AbstractContextManager[object]:
    """After any parallel op, torch's OpenMP threads spin for longer than a pass lasts.

    The limit holds for the calling thread only, and ends with the block.
    """
    torch.get_num_threads()  # torch sets its own count on a thread's first use
    limit: AbstractContextManager[object] = _get_openmp_controller().limit(limits=1)
    return limit


@functools.cache
def _get_openmp_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")


def _stop_openmp_threads() -> None:
    """A forked child inherits libgomp's record of its threads but not the threads, so its first
    parallel op deadlocks. Once they are stopped, each process starts its own on demand."""
    if "torch" not in sys.modules:
        return
    for controller in _get_openmp_controller().select(prefix="libgomp").lib_controllers:
        # Other packages may bundle a libgomp that predates OpenMP 5.
        if hasattr(controller.dynlib, "omp_pause_resource_all"):
            controller.dynlib.omp_pause_resource_all(_OMP_PAUSE_SOFT)


os.register_at_fork(before=_stop_openmp_threads)
