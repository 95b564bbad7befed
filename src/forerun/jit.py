"""Just-in-time compilation: Numba's decorator, and what it shares with the kernel compiler."""

import functools
import hashlib
import logging
import pickle
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.registry import CPUDispatcher

from forerun.clock import clock
from forerun.storage import is_cache_writable, read_cache_entry, write_cache_entry

KERNEL_CACHE_KIND = "kernels"
_NUMBA_CACHE_KIND = "numba"
_PACKAGE_DIRECTORY = Path(__file__).parent
# Groups: the module, and the names imported from it. Parsing each file would slow start-up.
_IMPORT = re.compile(r"^ *(?:from|import) (forerun[\w.]*)(?: import (\([^)]*\)|.*))?", re.MULTILINE)


def jit[Function: Callable[..., Any]](function: Function) -> Function:
    """`numba.njit` with Forerun's cache and interrupt handling, keeping the function's type."""
    return cast(Function, _create_dispatcher(function, Path(function.__code__.co_filename)))


@functools.cache
def log_compilation_notice() -> None:
    if is_cache_writable(KERNEL_CACHE_KIND) and is_cache_writable(_NUMBA_CACHE_KIND):
        outcome = "the code is kept"
    else:
        outcome = "to keep the code, set FORERUN_CACHE to a writable directory"
    logging.getLogger("forerun").info("Compiling for this processor; %s.", outcome)


def log_notice_if_cache_is_cold() -> None:
    """Log the compilation notice if the disk cache is cold.

    Numba compiles on first use, during generation, which is too late for the notice. So an empty
    probe function, keyed by the sources of all JIT functions, is compiled first.
    """
    if _compile_probe().stats.cache_misses:
        log_compilation_notice()


@functools.cache
def hash_sources(*paths: Path) -> str:
    """A digest of the files at `paths` and of every Forerun module that they import, transitively.

    Compiled code inlines functions and constants from any of those, wherever they are defined.
    """
    digests: dict[Path, bytes] = {}
    pending = list(paths)
    while pending:
        path = pending.pop()
        if path not in digests:
            digests[path], imported_paths = _scan_source(path)
            pending += imported_paths
    return hashlib.sha256(b"".join(digests.values())).hexdigest()


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Deliver SIGINT at the end of the block.

    LLVM's bindings run Python in ctypes callbacks, argument converters and finalizers, which drop
    a KeyboardInterrupt or replace it with another exception.
    """
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    received_signals = []
    signal.signal(
        signal.SIGINT, lambda signal_number, frame: received_signals.append((signal_number, frame))
    )
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received_signals:
            handler(*received_signals[0])


class _Dispatcher(CPUDispatcher):  # type: ignore[misc]
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            return super().__call__(*arguments, **keywords)
        except SystemError as error:
            # Boxing an array runs Python code, and so any pending signal handler. Numba doesn't
            # check for its exception, which CPython then wraps once per boxed array.
            cause: BaseException = error
            while isinstance(cause, SystemError) and cause.__cause__:
                cause = cause.__cause__
            raise cause from None

    def _compile_for_args(self, *arguments: Any) -> Any:
        with defer_interrupts(), clock.exclude_duration():
            return super()._compile_for_args(*arguments)


class _OverloadCache(NullCache):  # type: ignore[misc]
    """Replaces Numba's disk cache, which raises on a corrupt file or an unwritable directory, and
    misses changes outside a function's own file."""

    def __init__(self, function: Callable[..., Any], source_digest: str) -> None:
        versions = (sys.version, numba.__version__, np.__version__)
        self._identity = (function.__module__, function.__qualname__, source_digest, versions)

    def load_overload(self, signature: Any, target_context: Any) -> CompileResult | None:
        target_context.refresh()
        key = self._build_key(signature, target_context.codegen())
        data = read_cache_entry(_NUMBA_CACHE_KIND, key)
        return None if data is None else CompileResult._rebuild(target_context, *pickle.loads(data))

    def save_overload(self, signature: Any, result: CompileResult) -> None:
        if not result.library.has_dynamic_globals:  # Those are addresses in this process.
            key = self._build_key(signature, result.codegen)
            write_cache_entry(_NUMBA_CACHE_KIND, key, serialize.dumps(result._reduce()))

    def _build_key(self, signature: Any, codegen: Any) -> str:
        return repr((self._identity, signature, codegen.magic_tuple()))


def _create_dispatcher(function: Callable[..., Any], *source_paths: Path) -> _Dispatcher:
    dispatcher = _Dispatcher(function, targetoptions={"nopython": True, "error_model": "numpy"})
    dispatcher._cache = _OverloadCache(function, hash_sources(*source_paths))
    return dispatcher


@functools.cache
def _scan_source(path: Path) -> tuple[bytes, list[Path]]:
    """A file's digest, and the files of the Forerun modules that it imports."""
    source = path.read_bytes()
    candidates = []
    for module, names in _IMPORT.findall(source.decode()):
        base = _PACKAGE_DIRECTORY.joinpath(*module.split(".")[1:])
        for stem in (base, *(base / name for name in re.findall(r"\w+", names))):
            candidates += [stem.with_suffix(".py"), stem / "__init__.py"]
    return hashlib.sha256(source).digest(), list(filter(Path.is_file, candidates))


@functools.cache
def _compile_probe() -> _Dispatcher:
    paths = sorted(_PACKAGE_DIRECTORY.rglob("*.py"))
    jit_paths = (path for path in paths if b"\n@jit" in path.read_bytes())
    probe = _create_dispatcher(lambda: None, *jit_paths)
    probe()
    return probe
