"""Checks of KV cache memory that conftest.py applies to every test."""

import sys
import threading
import time
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from forerun.backends.block_pool import BlockPool
from forerun.engine.scheduler import Scheduler
from forerun.kv_cache.manager import KVCacheManager
from forerun.kv_cache.sequence_cache import SequenceKVCache

# These packages create caches only for their callers, who must release them.
LOW_LEVEL_PACKAGES = ("forerun.kv_cache", "forerun.models", "forerun.speculation")
STEP_TIMEOUT = 2  # seconds


def wrap_method(monkeypatch, cls, name, callback):
    """Call `callback(instance, result)` after each call of the method."""
    method = getattr(cls, name)

    def call_method(self, *arguments, **options):
        result = method(self, *arguments, **options)
        callback(self, result)
        return result

    monkeypatch.setattr(cls, name, call_method)


def poison_blocks(monkeypatch):
    def fill_with_nan(pool, block_id):
        block = pool.blocks[block_id]
        # A native block holds floats as unsigned integers, and all ones is NaN in every format.
        block[...] = np.iinfo(block.dtype).max if isinstance(block, np.ndarray) else np.nan

    wrap_method(monkeypatch, BlockPool, "find_free_block", fill_with_nan)


def interrupt_at_each_line(function, module_prefixes):
    """Call `function` repeatedly, and yield after raising KeyboardInterrupt at each new line."""
    visited_lines = set()

    def trace(frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith(module_prefixes):
            return None
        if event == "line" and (frame.f_code, frame.f_lineno) not in visited_lines:
            visited_lines.add((frame.f_code, frame.f_lineno))
            raise KeyboardInterrupt
        return trace

    previous_trace = sys.gettrace()
    while True:
        sys.settrace(trace)
        try:
            function()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(previous_trace)
        yield
    assert len(visited_lines) > 100


def is_called_by_test():
    frame = sys._getframe()
    while frame := frame.f_back:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("forerun.") and not module.startswith(LOW_LEVEL_PACKAGES):
            return False
    return True


class CacheTracker:
    """Finds the caches and block tables that Forerun created and did not release.

    It releases those that a test created itself, and ignores those of wider-scoped fixtures.
    """

    def __init__(self, monkeypatch):
        self._managers = WeakSet()
        self._stepping_threads = WeakKeyDictionary()  # by scheduler
        self._fixture_caches = WeakSet()
        self._test_caches = []
        self._retained = []  # so that garbage collection hides no leak
        wrap_method(monkeypatch, KVCacheManager, "__init__", self._track_manager)
        wrap_method(monkeypatch, Scheduler, "schedule_batch", self._track_scheduler)
        wrap_method(monkeypatch, SequenceKVCache, "__init__", self._track_cache)

    def begin_test(self):
        self._fixture_caches.update(self._test_caches)
        self._test_caches = []

    def end_test(self):
        """Cancel unfinished requests, and then return and release the leaks."""
        for scheduler, thread in list(self._stepping_threads.items()):
            cancel_requests(scheduler, thread)
        while self._test_caches:
            cache = self._test_caches.pop()
            if cache in cache._active_caches:
                cache.release()
        kept_caches = list(self._fixture_caches)
        kept_tables = {state.table for cache in kept_caches for state in cache.storage.paged_states}
        leaks = []
        for manager in list(self._managers):
            leaks += manager.active_caches.difference(kept_caches)
            for pool in manager.pools:
                leaks += [table for table in pool.tables - kept_tables if not table.is_evictable]
            manager.release_orphans(kept_caches)
            assert kept_tables or manager.active_bytes == 0
        self._retained = []
        return leaks

    def _track_manager(self, manager, _):
        self._managers.add(manager)
        self._retained.append(manager)

    def _track_scheduler(self, scheduler, _):
        if scheduler not in self._stepping_threads:
            self._retained.append(scheduler)
        self._stepping_threads[scheduler] = threading.current_thread()

    def _track_cache(self, cache, _):
        if is_called_by_test():
            self._test_caches.append(cache)


def cancel_requests(scheduler, stepping_thread):
    for sequence in list(scheduler._sequences):
        sequence.is_done = True
    if stepping_thread is not threading.current_thread():  # A server may be in a step.
        deadline = time.monotonic() + STEP_TIMEOUT
        while scheduler._sequences and stepping_thread.is_alive() and time.monotonic() < deadline:
            time.sleep(0.001)
    if scheduler._sequences:
        scheduler.release_finished()
