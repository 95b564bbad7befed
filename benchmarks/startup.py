"""Times a new process to its first token beside llama-server, and decoding from a mapped file.

    python benchmarks/startup.py --llama "path/to/llama-server -m model.Q8_0.gguf -md draft.gguf"

Forerun runs its default model at 8 bits, with its draft. The first round only warms the caches.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from unittest import mock

from engines import create_peer_engine, run_peer_server
from harness import alternate_order

import forerun

ROUND_COUNT = 6
_MESSAGES = [{"role": "user", "content": "Why is the sky blue?"}]
_FIRST_TOKEN_SCRIPT = f"""import sys, forerun
next(forerun.load(weights="int8").stream({_MESSAGES}))
print("torch" in sys.modules, flush=True)"""


def time_forerun() -> float:
    start = time.perf_counter()
    command = [sys.executable, "-c", _FIRST_TOKEN_SCRIPT]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        print("imported torch:", process.stdout.readline().strip())
        return time.perf_counter() - start


def time_llama_server(command: str, prompt_ids: list[int]) -> tuple[float, float]:
    """Return the times to a first token after a one-token prompt, and after `prompt_ids`."""
    start = time.perf_counter()
    with run_peer_server(command) as port:
        ready_seconds = time.perf_counter() - start
        create_peer_engine(port)(prompt_ids, 1)
        return ready_seconds, time.perf_counter() - start


def measure_mapped_speed() -> float:
    """Return the speed of plain decoding from the packed file, over that from anonymous memory."""
    with mock.patch.dict(os.environ, FORERUN_CACHE_GB="0"):
        llms = {"anonymous": forerun.load(weights="int8", draft=None)}
    llms["mapped"] = forerun.load(weights="int8", draft=None)
    ratios = []
    for round_index in range(24):
        seconds = {}
        for name in alternate_order(llms, round_index):
            result = llms[name].generate([100 + round_index], min_tokens=9, max_tokens=9)
            seconds[name] = result.stats.decode_seconds
        ratios.append(seconds["anonymous"] / seconds["mapped"])
    return statistics.median(ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--llama", required=True, help="a llama-server command")
    arguments = parser.parse_args()
    prompt_ids = forerun.load(weights="int8").encode(_MESSAGES)
    rounds = [
        (time_forerun(), *time_llama_server(arguments.llama, prompt_ids))
        for _ in range(ROUND_COUNT)
    ]
    labels = ("Forerun", "llama-server, one-token prompt", "llama-server, same prompt")
    for label, seconds in zip(labels, zip(*rounds[1:], strict=True), strict=True):
        print(f"{label}: {statistics.median(seconds):.2f} s", flush=True)
    print(f"mapped weights: {measure_mapped_speed():.3f} of the speed")


if __name__ == "__main__":
    main()
