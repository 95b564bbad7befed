"""The process's worker threads, and the table of ops that they run."""

import ctypes
import functools
import os
import threading
from collections.abc import Iterable
from typing import Any

import numpy as np
from joblib import cpu_count

from forerun.backends.cpu.compiler import get_kernel_address
from forerun.backends.cpu.isa import ISAS
from forerun.backends.cpu.kernels import dispatch
from forerun.backends.cpu.memory import allocate_aligned, get_address

_Kernel = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


class OpTable:
    """Recorded ops, with references that keep the arrays in their fields alive."""

    def __init__(self) -> None:
        self._records: list[list[int]] = []
        self._arrays: list[np.ndarray] = []
        self.weight_counts: list[int] = []  # per op, to estimate its duration

    def __len__(self) -> int:
        return len(self._records)

    def add(
        self,
        kernel: int,
        item_count: int | np.ndarray,
        fields: Iterable[Any],
        weight_count: int = 0,
    ) -> None:
        """Append an op. If `item_count` is a one-element array, it is read again on every run.

        `weight_count` is the number of weights that the op multiplies for each row.
        """
        count_array = (
            np.array([item_count], np.int64) if isinstance(item_count, int) else item_count
        )
        record = [kernel, *map(self._encode_field, (count_array, *fields))]
        self._records.append(record + [0] * (dispatch.OP_WORDS - len(record)))
        self.weight_counts.append(weight_count)
        assert len(self) < dispatch.MAX_OPS and count_array[0] < dispatch.MAX_ITEMS

    @functools.cached_property
    def address(self) -> int:
        """The address of the finished table. No op may be added after this is read."""
        return self._encode_field(np.array(self._records, np.int64))

    def encode_record(self, fields: Iterable[Any]) -> np.ndarray:
        """Return a nested record, to be the field of an op."""
        return np.array([self._encode_field(field) for field in fields], np.int64)

    def _encode_field(self, field: np.ndarray | int | None) -> int:
        if isinstance(field, np.ndarray):
            self._arrays.append(field)
            return get_address(field)
        return field or 0


class Pool:
    """The calling thread and `thread_count - 1` workers, which block after a short idle spin."""

    def __init__(self, thread_count: int) -> None:
        self.thread_count = thread_count
        self._dispatch_kernel = _Kernel(
            get_kernel_address(dispatch.run_dispatch_loop, ISAS["generic"])
        )
        self._start_workers()
        os.register_at_fork(after_in_child=self._start_workers)

    def run(self, table: OpTable, first_op: int = 0, end_op: int | None = None) -> None:
        """Run the ops in [first_op, end_op) in one native call, without the GIL."""
        with self._lock:
            self._state[dispatch.TABLE_OFFSET] = table.address
            self._state[dispatch.END_OP_OFFSET] = len(table) if end_op is None else end_op
            for wake_lock in self._wake_locks:
                if wake_lock.locked():
                    wake_lock.release()
            self._dispatch_kernel(self._state_address, 0, first_op)

    def run_once(self, kernel: int, item_count: int, fields: Iterable[Any]) -> None:
        table = OpTable()
        table.add(kernel, item_count, fields)
        self.run(table)

    def _start_workers(self) -> None:
        self._lock = threading.Lock()
        self._state = allocate_aligned(
            dispatch.CURSORS_OFFSET + self.thread_count * dispatch.LINE_WORDS, np.int64
        )
        self._state[dispatch.THREAD_COUNT_OFFSET] = self.thread_count
        self._state_address = get_address(self._state)
        self._wake_locks = [threading.Lock() for _ in range(1, self.thread_count)]
        for thread_index, wake_lock in enumerate(self._wake_locks, 1):
            name = f"forerun-{thread_index}"
            threading.Thread(
                target=self._run_worker, args=(thread_index, wake_lock), name=name, daemon=True
            ).start()

    def _run_worker(self, thread_index: int, wake_lock: threading.Lock) -> None:
        while wake_lock.acquire():
            self._dispatch_kernel(self._state_address, thread_index, 0)


def get_shared_pool(thread_count: int | None = None) -> Pool:
    """One pool per thread count, so target and draft models never compete for cores."""
    return _get_pool(thread_count or cpu_count(only_physical_cores=True))


_get_pool = functools.cache(Pool)
