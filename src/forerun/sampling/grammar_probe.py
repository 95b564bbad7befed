"""Compiles a grammar in a child process, under limits on CPU time, memory and stack.

llguidance's own limits don't cover its compiler, which a short grammar can make overflow the
stack or run for minutes. Neither can be caught in the process where it happens.

This file is also the child's script, so it imports only the standard library.
"""

import importlib
import os
import resource
import signal
import sys
import threading

MAX_CPU_SECONDS = 0.7
_MAX_DATA_BYTES = 512 << 20
_STACK_BYTES = 2 << 20  # less than any caller's thread has


def check_compile_cost(grammar: str, library_directory: str) -> None:
    """Raise ValueError if compiling `grammar` would fail or exceed a limit."""
    import subprocess  # The child starts faster without it.

    command = [sys.executable, "-I", "-S", __file__, library_directory]
    child = subprocess.run(command, input=grammar.encode(), capture_output=True, check=False)
    if child.returncode == -signal.SIGPROF:
        raise ValueError(f"too complex: compiling takes over {MAX_CPU_SECONDS} s of CPU time")
    if -child.returncode in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL):
        raise ValueError("too complex: it is nested too deeply or needs too much memory to compile")
    if child.returncode:
        details = child.stderr.decode(errors="replace")[-300:]
        raise RuntimeError(f"the grammar check exited with status {child.returncode}: {details}")
    if child.stdout:  # The limits weren't tested, and the model's tokenizer might get further.
        raise ValueError(" ".join(child.stdout.decode(errors="replace").split())[:300])


def _compile_standard_input(library_directory: str) -> None:
    sys.path.append(library_directory)
    llguidance = importlib.import_module("_lib")  # the extension, without the package's imports
    grammar = sys.stdin.buffer.read().decode()

    def compile_grammar() -> None:
        limits = llguidance.LLParserLimits(verbose_errors=False)
        tokenizer = llguidance.LLTokenizer("byte")
        matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
        os.write(1, matcher.get_error().encode()[:4096])
        matcher.compute_bitmask()

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":  # macOS rejects this limit
        hard_limit = resource.getrlimit(resource.RLIMIT_DATA)[1]
        if not 0 <= hard_limit <= _MAX_DATA_BYTES:
            resource.setrlimit(resource.RLIMIT_DATA, (_MAX_DATA_BYTES, hard_limit))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=compile_grammar)
    thread.start()
    thread.join()
    os._exit(0)


if __name__ == "__main__":
    _compile_standard_input(sys.argv[1])
