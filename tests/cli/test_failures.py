"""Out-of-memory errors and SIGINT each print one line and no traceback."""

import contextlib
import ctypes
import errno
import signal
import time

import numpy as np
import pytest
import torch


def raise_error(error):
    raise error


def convert_interrupt():
    """As Numba's dispatcher does, though here without chaining the cause."""
    with contextlib.suppress(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    raise SystemError("returned a result with an exception set")


def swallow_interrupt():
    """llvmlite's callbacks are ctypes functions, which can't propagate an exception."""
    ctypes.CFUNCTYPE(None)(lambda: signal.raise_signal(signal.SIGINT))()
    for _ in range(3000):
        time.sleep(0.01)


@pytest.fixture
def run_with_failing_load(run, monkeypatch):
    def run_command(trigger_failure):
        monkeypatch.setattr("forerun.loading.load", lambda **_: trigger_failure())
        return run("generate", "Hi")

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield run_command
    signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.parametrize(
    "trigger_failure",
    [
        lambda: torch.empty(1 << 60, dtype=torch.uint8),
        lambda: np.empty(1 << 60, np.uint8),
        lambda: bytearray(1 << 60),
        lambda: raise_error(OSError(errno.ENOMEM, "Cannot allocate memory")),
        lambda: raise_error(torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate 2 GiB")),
        lambda: raise_error(RuntimeError("MPS backend out of memory")),
    ],
)
def test_out_of_memory_prints_one_line_with_advice(run_with_failing_load, trigger_failure):
    exit_code, _, stderr = run_with_failing_load(trigger_failure)
    assert (exit_code, len(stderr.splitlines())) == (1, 1)
    assert "out of memory" in stderr and "--weights int8" in stderr


@pytest.mark.parametrize(
    "trigger_failure",
    [lambda: signal.raise_signal(signal.SIGINT), convert_interrupt, swallow_interrupt],
)
def test_sigint_prints_one_line(run_with_failing_load, trigger_failure):
    assert run_with_failing_load(trigger_failure) == (130, "", "forerun: interrupted\n")


def test_internal_error_propagates(run_with_failing_load):
    with pytest.raises(SystemError):
        run_with_failing_load(lambda: raise_error(SystemError("a bug")))
