"""The clock of reported times. It excludes compilation, which would dominate a first reply."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class PausableClock:
    """Monotonic in every thread, including one that reads it during another's pause."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pause_count = 0
        # The seconds excluded so far, and the time shown while paused. Replaced atomically.
        self._state: tuple[float, float | None] = (0.0, None)

    def read_seconds(self) -> float:
        excluded_seconds, paused_time = self._state
        return time.perf_counter() - excluded_seconds if paused_time is None else paused_time

    @contextmanager
    def exclude_duration(self) -> Iterator[None]:
        with self._lock:
            self._pause_count += 1
            paused_time = self.read_seconds()
            self._state = (0.0, paused_time)
        try:
            yield
        finally:
            with self._lock:
                self._pause_count -= 1
                if not self._pause_count:
                    self._state = (time.perf_counter() - paused_time, None)


clock = PausableClock()
