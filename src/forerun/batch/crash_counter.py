"""Counts crashed attempts. A separate module, so that its Ray actor has no expensive imports."""

from collections import Counter


class CrashCounter:
    """Runs as an actor, which outlives the workers."""

    def __init__(self) -> None:
        self._unfinished_counts: Counter[str] = Counter()

    def start_attempt(self, name: str) -> int:
        """Return the number of earlier attempts at `name` that never finished."""
        self._unfinished_counts[name] += 1
        return self._unfinished_counts[name] - 1

    def finish_attempt(self, name: str) -> None:
        del self._unfinished_counts[name]
