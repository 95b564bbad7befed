"""Shares one engine between threads: any thread that needs a token steps all requests.

KeyboardInterrupt can be raised between acquiring a lock and entering the block that releases it,
so no lock is used. Callers join a FIFO queue whose head owns the engine, and an entry that was
never removed is recognized by its caller's frame having exited.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from queue import Empty, SimpleQueue
from types import FrameType

from forerun.engine.engine import Engine
from forerun.engine.results import Chunk
from forerun.engine.sequence import SequenceState

_POLL_SECONDS = 0.1  # bounds the wait behind a claim whose release was interrupted


class SynchronizedEngine:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._claims: list[_Claim] = []

    def iterate_chunks(self, request: SequenceState) -> Iterator[Chunk]:
        """Yield the chunks of a submitted request."""
        while True:
            while not request.output_queue:
                self._step_for_request(request)
            item = request.output_queue.popleft()
            if isinstance(item, BaseException):
                raise item
            yield item
            if item.finish_reason:
                return

    def acquire_engine(self) -> AbstractContextManager[Engine]:
        """Acquire the engine between two steps. Use the result directly in a `with` statement."""
        return _Claim(self.engine, self._claims, lambda: False)

    def _step_for_request(self, request: SequenceState) -> None:
        with _Claim(self.engine, self._claims, lambda: bool(request.output_queue)):
            if request.output_queue:  # from another thread's step; this one may not own the engine
                return
            if request.is_done:
                raise ValueError("the request was canceled, or its result has already been read")
            if not self.engine.step() and not request.output_queue:
                raise ValueError("the request was not submitted; call engine.submit(request) first")


class _Claim:
    """Blocks on entry until it owns the engine or `is_satisfied()` is true."""

    def __init__(
        self, engine: Engine, claims: list["_Claim"], is_satisfied: Callable[[], bool]
    ) -> None:
        self._engine = engine
        self._claims = claims  # shared between threads; each list operation is atomic
        self._is_satisfied = is_satisfied
        self._thread_id = threading.get_ident()
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._frame: FrameType | None = None

    def __enter__(self) -> Engine:
        for claim in self._claims.copy():
            if claim._thread_id == self._thread_id and not claim._release_if_stale():
                raise RuntimeError("a logits processor can't call the LLM that is running it")
        self._frame = sys._getframe(1)
        self._claims.append(self)
        while (owner := self._claims[0]) is not self and not self._is_satisfied():
            if not owner._release_if_stale():
                with suppress(Empty):
                    self._wakeups.get(timeout=_POLL_SECONDS)
        return self._engine

    def __exit__(self, *_: object) -> None:
        self._release()

    def _release(self) -> None:
        with suppress(ValueError):  # several threads may release one stale claim
            self._claims.remove(self)
        self._frame = None
        for index, claim in enumerate(self._claims.copy()):
            if index == 0 or claim._is_satisfied():
                claim._wakeups.put(None)

    def _release_if_stale(self) -> bool:
        if frame := self._frame:
            try:
                frame.clear()
            except RuntimeError:  # raised if and only if the frame is still executing
                return False
        self._release()
        return True
