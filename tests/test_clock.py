"""Reported times exclude compilation."""

from types import SimpleNamespace

import numba.core.dispatcher
import pytest

from forerun.clock import clock
from forerun.jit import jit


@pytest.fixture
def wall_clock(monkeypatch):
    wall_clock = SimpleNamespace(seconds=0)
    fake_time = SimpleNamespace(perf_counter=lambda: wall_clock.seconds)
    monkeypatch.setattr("forerun.clock.time", fake_time)
    monkeypatch.setattr(clock, "_state", (0.0, None))
    return wall_clock


def test_overlapping_pauses_are_excluded_once(wall_clock):
    first, second = clock.exclude_duration(), clock.exclude_duration()
    readings = []
    for action in (
        first.__enter__,
        second.__enter__,
        lambda: first.__exit__(None, None, None),
        lambda: second.__exit__(None, None, None),
        lambda: None,
    ):
        wall_clock.seconds += 1
        action()
        readings.append(clock.read_seconds())
    assert readings == [1, 1, 1, 1, 2]


def test_numba_compilation_is_excluded(wall_clock, monkeypatch):
    compile_signature = numba.core.dispatcher.Dispatcher.compile

    def compile_slowly(*arguments):
        wall_clock.seconds += 100
        return compile_signature(*arguments)

    monkeypatch.setattr(numba.core.dispatcher.Dispatcher, "compile", compile_slowly)
    assert jit(lambda number: number + 1)(1) == 2
    assert (wall_clock.seconds, clock.read_seconds()) == (100, 0)
