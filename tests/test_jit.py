"""Cache keys, corrupt caches and interrupts, for Numba functions and native kernels."""

import ast
import pickle
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import forerun.jit as jit_module
from forerun.backends.cpu import compiler
from forerun.backends.cpu.isa import ISAS
from forerun.backends.cpu.kernels import attention, linear
from forerun.jit import hash_sources, jit

PACKAGE_DIRECTORY = Path(jit_module.__file__).parent


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("FORERUN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def restore_default_sigint_handler():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def increment_number(number):
    return number + 1


def duplicate_array(array):
    return array, array


def call_with_new_dispatcher():
    """Returns whether the call was served from the disk cache."""
    compiled = jit(increment_number)
    assert compiled(41) == 42
    return bool(compiled.stats.cache_hits)


def test_numba_entries_are_stored_in_forerun_cache(cache_directory):
    assert [call_with_new_dispatcher() for _ in range(2)] == [False, True]
    assert len(list((cache_directory / "numba").iterdir())) == 1


@pytest.mark.parametrize("corrupt", [lambda data: b"", lambda data: data[:-99] + bytes(99)])
def test_corrupt_numba_entry_is_recompiled(cache_directory, corrupt):
    call_with_new_dispatcher()
    (path,) = (cache_directory / "numba").iterdir()
    path.write_bytes(corrupt(path.read_bytes()))
    assert [call_with_new_dispatcher() for _ in range(2)] == [False, True]


def test_compiled_function_is_picklable(monkeypatch):
    compiled = jit(increment_number)
    data = pickle.dumps(compiled)
    monkeypatch.setattr(type(compiled), "_memo", {})  # As in another process.
    assert pickle.loads(data)(41) == 42


def test_numba_runs_with_an_unwritable_cache(cache_directory):
    cache_directory.write_text("not a directory")
    assert not call_with_new_dispatcher()


@pytest.mark.parametrize(
    ("module", "constant"),
    [(linear, "MAX_ROWS"), (linear, "ACTIVATIONS"), (attention, "PAGE_SIZE")],
)
def test_cache_key_covers_imported_constants(module, constant, tmp_path, monkeypatch):
    digests = []
    for name in ("original", "relocated", "edited"):
        package = tmp_path / name
        shutil.copytree(PACKAGE_DIRECTORY, package, ignore=shutil.ignore_patterns("*.pyc"))
        if name == "edited":
            for path in package.rglob("*.py"):
                source = path.read_text()
                path.write_text(source.replace(f"\n{constant} = ", f"\n{constant} = 2 * "))
        monkeypatch.setattr(jit_module, "_PACKAGE_DIRECTORY", package)
        digests.append(hash_sources(package / Path(module.__file__).relative_to(PACKAGE_DIRECTORY)))
    assert digests[0] == digests[1] != digests[2]


def test_import_scan_matches_ast_parser():
    """Fails if a module uses a form of import, such as a relative one, that cache keys miss."""
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        modules = []
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0, path
                modules += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
            elif isinstance(node, ast.Import):
                modules += [alias.name for alias in node.names]
        files = (PACKAGE_DIRECTORY.parent / f"{name.replace('.', '/')}.py" for name in modules)
        expected = {file for file in files if file.is_relative_to(PACKAGE_DIRECTORY)}
        assert set(filter(Path.is_file, expected)) <= set(jit_module._scan_source(path)[1]), path


def call_with_interrupt(function, callee_name):
    """Call `function`, and raise SIGINT when it first enters a Python function `callee_name`."""

    def trace_call(frame, event, argument):
        if event == "call" and frame.f_code.co_name == callee_name:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(trace_call)
    try:
        function()
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("callee_name", ["_numba_unpickle", "_raw_object_cache_notify", "__del__"])
def test_sigint_in_numba_raises_keyboard_interrupt(cache_directory, callee_name):
    compiled = jit(duplicate_array)
    if callee_name == "_numba_unpickle":  # Called while the result is boxed.
        compiled(np.ones(1))
    with pytest.raises(KeyboardInterrupt):
        call_with_interrupt(lambda: compiled(np.ones(1)), callee_name)
    assert compiled(np.ones(1)) == (1, 1)


def test_sigint_in_kernel_compiler_raises_keyboard_interrupt(cache_directory):
    def build_empty_kernel(k, isa):
        pass

    def compile_kernel():
        return compiler.get_kernel_address(build_empty_kernel, ISAS["generic"])

    with pytest.raises(KeyboardInterrupt):
        call_with_interrupt(compile_kernel, "__del__")
    assert compile_kernel() > 0
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
