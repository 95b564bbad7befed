"""Steps the engine on a background thread, for requests that event loops submit and cancel."""

import asyncio
import contextlib
import threading
import time
from collections.abc import AsyncIterator, Sequence
from typing import Self

from forerun.engine.results import Chunk
from forerun.engine.sequence import SequenceState
from forerun.engine.synchronized import SynchronizedEngine

# An event loop competes with the engine for a core, so streamed tokens are buffered this long.
_FLUSH_INTERVAL_SECONDS = 0.05


class RequestGroup:
    """Requests that are read and canceled together. Iteration yields each one's new chunks."""

    def __init__(self, requests: Sequence[SequenceState], is_streaming: bool) -> None:
        self.requests = requests
        self._is_streaming = is_streaming
        self._loop = asyncio.get_running_loop()
        self._output_event = asyncio.Event()
        self._unfinished_count = len(requests)  # whose last chunk has not been yielded

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    async def __aiter__(self) -> AsyncIterator[list[list[Chunk]]]:
        while self._unfinished_count > 0:
            await self._output_event.wait()
            self._output_event.clear()
            outputs = list(map(self._drain_chunks, self.requests))
            if any(outputs):
                yield outputs

    def cancel(self) -> None:
        """The engine drops the requests at its next step."""
        self._unfinished_count = 0
        for request in self.requests:
            request.is_done = True
        self._wake_reader()

    def notify_reader(self, is_flush_due: bool) -> bool:
        """Wake the reader if there is output to send, and return whether the requests are done.

        The first token and the end of a reply don't wait for a flush.
        """
        is_done = all(request.is_done for request in self.requests)
        for request in self.requests:
            is_due = self._is_streaming and (is_flush_due or not request.stats.passes)
            if request.output_queue and (request.is_done or is_due):
                if not self._wake_reader():
                    self.cancel()
                break
        return is_done

    def _wake_reader(self) -> bool:
        """Return False if the event loop is closed."""
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._output_event.set)
            return True
        return False

    def _drain_chunks(self, request: SequenceState) -> list[Chunk]:
        chunks = []
        for _ in range(len(request.output_queue)):
            output = request.output_queue.popleft()
            if isinstance(output, BaseException):
                self.cancel()
                raise output
            chunks.append(output)
            self._unfinished_count -= bool(output.finish_reason)
        return chunks


class AsyncEngine:
    """The thread exists only while there are requests, so an idle model can be freed or forked."""

    def __init__(self, synchronized_engine: SynchronizedEngine) -> None:
        self._synchronized_engine = synchronized_engine
        self._groups: list[RequestGroup] = []
        self._lock = threading.Lock()  # guards `_groups` and `_thread`
        self._thread: threading.Thread | None = None
        # (running count, waiting count, KV cache bytes). A snapshot, because only the thread that
        # owns the engine may read the scheduler.
        self.load = (0, 0, 0)

    def submit(self, requests: Sequence[SequenceState], is_streaming: bool = True) -> RequestGroup:
        """Call it on the event loop that will read the group."""
        group = RequestGroup(requests, is_streaming)
        for request in requests:
            self._synchronized_engine.engine.submit(request)
        with self._lock:
            self._groups.append(group)
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._run_engine_loop, daemon=True)
                self._thread.start()
        return group

    def close(self) -> None:
        """Cancel every group, and wait for the step in progress."""
        with self._lock:
            thread = self._thread
            for group in self._groups:
                group.cancel()
        if thread:
            thread.join()

    def _run_engine_loop(self) -> None:
        next_flush_time = 0.0
        while True:
            self._step_engine()
            is_flush_due = time.monotonic() >= next_flush_time
            if is_flush_due:
                next_flush_time = time.monotonic() + _FLUSH_INTERVAL_SECONDS
            with self._lock:
                if not self._groups:  # That step released the last requests.
                    self._thread = None
                    return
                self._groups = [
                    group for group in self._groups if not group.notify_reader(is_flush_due)
                ]

    def _step_engine(self) -> None:
        with self._synchronized_engine.acquire_engine() as engine:
            try:
                engine.step()
            except Exception as error:  # Not specific to one request, so all state is suspect.
                engine.scheduler.fail_all_requests(error)
            self.load = engine.scheduler.load
