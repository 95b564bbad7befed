"""Checks and times the Triton back end on a card. Nothing is downloaded.

Each test file and each part of gpu_timings.py has its own process, since a CUDA error makes a
process unusable. A failure is reported, and the rest still runs.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OWN_PARTS = ["8B", "8B-int8", "8B-int4", "1B", "trees", "dflash", "eagle", "throughput"]
PEER_PARTS = ["transformers-8B", "transformers-1B"]
GPT_FAST_PARTS = ["gpt-fast-8B", "gpt-fast-1B"]
PART_TIMEOUT_SECONDS = 120
TEST_TIMEOUT_SECONDS = 200
MAX_FAILURE_LINES = 40


class Runner:
    def __init__(
        self, timeout_seconds: float, search_paths: list[Path], log_directory: Path | None
    ) -> None:
        self._deadline = time.monotonic() + timeout_seconds
        self._log_directory = log_directory
        paths = [*map(str, search_paths), *filter(None, [os.environ.get("PYTHONPATH")])]
        self._environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
        self.failed_names: list[str] = []

    def run_python(self, arguments: list[str], timeout_seconds: float) -> tuple[str | None, str]:
        """Return why it failed, if it did, and its output."""
        timeout_seconds = min(timeout_seconds, self._deadline - time.monotonic())
        if timeout_seconds <= 0:
            return "not started before --timeout", ""
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=self._environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            process_group=0,
        )
        try:
            output, _ = process.communicate(timeout=timeout_seconds)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # with its compiler's workers
            return f"timed out after {timeout_seconds:.0f} s", process.communicate()[0]
        return f"exit status {process.returncode}" if process.returncode else None, output

    def run_and_report(self, name: str, arguments: list[str], timeout_seconds: float) -> None:
        start_time = time.monotonic()
        failure, output = self.run_python(arguments, timeout_seconds)
        if self._log_directory:
            (self._log_directory / f"{name}.log").write_text(output)
        lines = output.splitlines()
        report = [line for line in lines if line.startswith("{")]
        if failure:
            self.failed_names.append(name)
            report += [line for line in lines[-MAX_FAILURE_LINES:] if line not in report]
        header = f"== {name}: {failure or 'ok'} ({time.monotonic() - start_time:.0f} s)"
        print("\n".join([header, *(report or lines[-1:])]), flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="'tests', or parts of gpu_timings.py")
    parser.add_argument("--gpt-fast", type=Path, help="a checkout of gpt-fast, to time it too")
    parser.add_argument("--log-directory", type=Path, help="for each process's whole output")
    parser.add_argument("--timeout", type=float, default=570, help="seconds for everything")
    parser.add_argument("--tiny", action="store_true", help="check the timings, on any machine")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    peer_parts = PEER_PARTS + (GPT_FAST_PARTS if arguments.gpt_fast else [])
    parts = arguments.parts or ["tests", *OWN_PARTS, *peer_parts]
    if arguments.log_directory:
        arguments.log_directory.mkdir(parents=True, exist_ok=True)
    search_paths = [ROOT / "src", *([arguments.gpt_fast.resolve()] if arguments.gpt_fast else [])]
    runner = Runner(arguments.timeout, search_paths, arguments.log_directory)
    timings = ["benchmarks/gpu_timings.py", *(["--tiny"] if arguments.tiny else [])]
    if "tests" in parts:
        parts.remove("tests")
        test_paths = sorted(ROOT.glob("tests/cuda/test_*.py"))
        with ThreadPoolExecutor(len(test_paths) + len(peer_parts)) as executor:
            for path in test_paths:
                pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", str(path)]
                executor.submit(runner.run_and_report, path.stem, pytest, TEST_TIMEOUT_SECONDS)
            # Meanwhile the peers fill torch.compile's cache. These times are discarded.
            for part in set(parts) & set(peer_parts):
                executor.submit(runner.run_python, [*timings, part], TEST_TIMEOUT_SECONDS)
    for part in parts:
        runner.run_and_report(part, [*timings, part], PART_TIMEOUT_SECONDS)
    if runner.failed_names:
        sys.exit(f"Failed: {', '.join(runner.failed_names)}")


if __name__ == "__main__":
    main()
