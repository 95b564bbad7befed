"""Starts Forerun and its peers. Each takes token ids, and reuses no KV cache between prompts."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import openai
from harness import Json

import forerun

_POLL_SECONDS = 0.02


class Run(NamedTuple):
    prompt_token_count: int
    new_token_count: int
    prefill_seconds: float  # until the first token
    decode_seconds: float  # after it
    text: str


# (prompt_ids, max_tokens) -> one greedy completion.
Engine = Callable[[list[int], int], Run]


def create_forerun_engine(model: str, **load_options: object) -> Engine:
    llm = forerun.load(model, **load_options)

    def generate(prompt_ids: list[int], max_tokens: int) -> Run:
        llm.forget(clear_learned_state=False)
        start = time.perf_counter()
        result = llm.generate(prompt_ids, max_tokens=max_tokens, temperature=0)
        prefill_seconds = result.stats.prefill_seconds
        decode_seconds = time.perf_counter() - start - prefill_seconds
        token_count = len(result.tokens)
        return Run(len(prompt_ids), token_count, prefill_seconds, decode_seconds, result.text)

    return generate


def create_peer_engine(port: int) -> Engine:
    def generate(prompt_ids: list[int], max_tokens: int) -> Run:
        start = time.perf_counter()
        body = {"prompt": prompt_ids, "n_predict": max_tokens}
        response = _post_completion(port, body | {"temperature": 0, "cache_prompt": False})
        timings = response["timings"]
        decode_seconds = timings["predicted_ms"] / 1e3
        prefill_seconds = time.perf_counter() - start - decode_seconds
        token_count = timings["predicted_n"]
        text = response["content"]
        return Run(len(prompt_ids), token_count, prefill_seconds, decode_seconds, text)

    return generate


def _post_completion(port: int, body: Json) -> Json:
    url = f"http://127.0.0.1:{port}/completion"
    with urllib.request.urlopen(url, json.dumps(body).encode()) as response:
        return json.load(response)


@contextmanager
def run_peer_server(command: str) -> Iterator[int]:
    """Yield the port of a server with llama-server's flags, once it has generated a token."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"-t {len(os.sched_getaffinity(0))} --host 127.0.0.1 --port {port}"
    arguments = shlex.split(f"{command} {flags}")
    with subprocess.Popen(
        arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            while not _is_serving(port):
                if server.poll() is not None:
                    raise RuntimeError(f"exit status {server.returncode} from: {command}")
                time.sleep(_POLL_SECONDS)
            yield port
        finally:
            server.terminate()


def _is_serving(port: int) -> bool:
    try:
        _post_completion(port, {"prompt": [1], "n_predict": 1})
    except OSError:
        return False
    return True


@contextmanager
def run_forerun_server(model: str, *flags: str) -> Iterator[tuple[subprocess.Popen[str], int]]:
    command = [sys.executable, "-m", "forerun", "serve", "-m", model, "--weights", "int8"]
    command += ["--port", "0", "--served-name", "m", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if "Serving" in line)
            yield process, int(re.findall(r":(\d+)/v1", line)[0])
        finally:
            process.terminate()


def create_client(port: int, api_key: str = "none") -> openai.OpenAI:
    return openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=api_key, max_retries=0)
