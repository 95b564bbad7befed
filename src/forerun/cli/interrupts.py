"""Makes Ctrl-C surface as KeyboardInterrupt, whatever native code did with the exception."""

import _thread
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_REDELIVERY_SECONDS = 0.05


@contextmanager
def restore_interrupts() -> Iterator[Callable[[], None]]:
    """Yield a function that raises KeyboardInterrupt if SIGINT has arrived in this context.

    Numba and extension imports convert KeyboardInterrupt to SystemError or ImportError, so any
    error after SIGINT counts as the interrupt. ctypes callbacks and finalizers print it and
    continue, so it is delivered again.
    """
    interrupted = False
    previous_handler = signal.getsignal(signal.SIGINT)
    previous_hook = sys.unraisablehook

    def handle_signal(*_: Any) -> None:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    def handle_unraisable(unraisable: Any) -> None:
        if issubclass(unraisable.exc_type, KeyboardInterrupt):
            timers.append(threading.Timer(_REDELIVERY_SECONDS, _thread.interrupt_main))
            timers[-1].start()
        elif not interrupted:
            previous_hook(unraisable)

    def raise_if_interrupted() -> None:
        if interrupted:
            raise KeyboardInterrupt from None

    timers: list[threading.Timer] = []
    # A shell's background jobs ignore SIGINT, and only the main thread may set a handler.
    if not callable(previous_handler) or threading.current_thread() is not threading.main_thread():
        yield raise_if_interrupted
        return
    signal.signal(signal.SIGINT, handle_signal)
    sys.unraisablehook = handle_unraisable
    try:
        yield raise_if_interrupted
    except Exception:
        raise_if_interrupted()
        raise
    finally:
        for timer in timers:
            timer.cancel()
        sys.unraisablehook = previous_hook
        signal.signal(signal.SIGINT, previous_handler)
