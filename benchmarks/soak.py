"""Sends `forerun serve` valid, malformed and cut-off requests, and watches its memory.

python benchmarks/soak.py spec-bench.jsonl
"""

import argparse
import json
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.request import urlopen

import psutil
from engines import run_forerun_server
from harness import DRAFT_MODEL_ID, Json, Prompt, read_prompts
from prometheus_client.parser import text_string_to_metric_families

_GET_PATHS = ("/", "/health", "/metrics", "/v1/models", "/v1/models/m", "/v1/responses/resp_1")
_SCHEMA = {"type": "object", "additionalProperties": False, "required": ["topic", "answer", "sure"]}
_SCHEMA["properties"] = {
    "topic": {"type": "string"},
    "answer": {"type": "string"},
    "sure": {"type": "boolean"},
}


def run_soak_test(
    prompts: list[Prompt], request_count: int = 2000, model: str = DRAFT_MODEL_ID
) -> Json:
    """Send mixed requests to every route from 8 clients.

    Returns the outcome counts, the RSS in MB after every 10%, and the final gauges.
    """
    with run_forerun_server(model, "--prefix-cache-gb", "0.05") as (process, port):
        status_counts = Counter()
        rss_megabytes = []
        with ThreadPoolExecutor(8) as pool:
            for first_seed in range(0, request_count, request_count // 10):
                seeds = range(first_seed, first_seed + request_count // 10)
                status_counts.update(
                    pool.map(lambda seed: _send_random_request(port, prompts, seed), seeds)
                )
                rss_megabytes.append(round(psutil.Process(process.pid).memory_info().rss / 1e6))
                print(dict(status_counts), rss_megabytes, flush=True)
        time.sleep(1)  # For the last disconnects to be noticed.
        gauges = _read_gauges(port)
    print(gauges)
    return {"statuses": status_counts, "memory": rss_megabytes, "gauges": gauges}


def _read_gauges(port: int) -> dict[str, float]:
    with urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    values = {family.name: family.samples[0].value for family in families if family.samples}
    return {name: values[f"forerun_{name}"] for name in ("running", "waiting", "cache_bytes")}


def _build_route_bodies(text: str) -> dict[str, tuple[Json, Json]]:
    """Return the required and the optional fields of each POST route's body."""
    user_message = {"role": "user", "content": text}
    function = {"name": "answer", "parameters": _SCHEMA, "strict": True}
    call = {"name": "answer", "arguments": "{}"}
    chat = [
        user_message,
        {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "1", "content": text},
    ]
    items = [
        user_message,
        {"type": "function_call", "call_id": "1", **call},
        {"type": "function_call_output", "call_id": "1", "output": text},
    ]
    tool_use = {"type": "tool_use", "id": "1", "name": "answer", "input": {}}
    tool_result = {"type": "tool_result", "tool_use_id": "1", "content": text}
    blocks = [
        user_message,
        {"role": "assistant", "content": [{"type": "thinking", "thinking": text}, tool_use]},
        {"role": "user", "content": [tool_result]},
        {"role": "assistant", "content": "So"},
    ]
    common = {"stream": True, "temperature": 1.0, "presence_penalty": 1.0, "ignore_eos": True}
    choices = common | {"n": 2, "stop": ["."], "return_token_ids": True}
    choices["response_format"] = {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}
    chat_fields = {"messages": chat, "tools": [{"type": "function", "function": function}]}
    responses = common | {"input": items, "tools": [{"type": "function", **function}]}
    responses |= {"top_logprobs": 2, "text": {"format": {"type": "json_object"}}}
    messages = common | {"messages": blocks, "system": text, "stop_sequences": ["."]}
    messages |= {"tools": [{"name": "answer", "input_schema": _SCHEMA}]}
    messages |= {"tool_choice": {"type": "any"}, "thinking": {"type": "adaptive"}}
    return {
        "/v1/chat/completions": (
            {"messages": [user_message]},
            choices | chat_fields | {"logprobs": True, "tool_choice": "required"},
        ),
        "/v1/completions": (
            {"prompt": text},
            choices | {"prompt": [text, text[:3]], "logprobs": 2, "echo": True},
        ),
        "/v1/responses": ({"input": text}, responses),
        "/v1/messages": ({"messages": [user_message]}, messages),
        "/v1/messages/count_tokens": ({"messages": [user_message]}, messages),
        "/tokenize": ({"messages": [user_message]}, chat_fields),
        "/detokenize": ({"tokens": list(text.encode())}, {"skip_special_tokens": True}),
    }


def _corrupt_value(value: object, rng: random.Random) -> object:
    """Replace one value, at a random depth."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.2:
        return rng.choice([-1, "", [], {}, [{}], 1e99, 10**30, None, True, "\ud800"])
    corrupted = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    corrupted[key] = _corrupt_value(value[key], rng)
    return corrupted


def _send_random_request(port: int, prompts: list[Prompt], seed: int) -> str:
    rng = random.Random(seed)
    text = rng.choice(prompts).text[: rng.randrange(5, 120)]
    bodies = _build_route_bodies(text)
    (path,) = rng.choices(list(bodies), weights=[4, 3, 3, 3, 1, 1, 1])
    body, optional_fields = bodies[path]
    body |= {name: value for name, value in optional_fields.items() if rng.random() < 0.3}
    if "tool_choice" in body:
        body["tools"] = optional_fields["tools"]
    scenario = rng.choices(
        ["valid", "corrupted", "invalid_json", "partial_upload", "disconnected", "get"],
        weights=[57, 20, 3, 2, 15, 3],
    )[0]
    if path.startswith("/v1/"):
        body["max_tokens"] = 4000 if scenario == "disconnected" else rng.randrange(16)
    content = json.dumps(_corrupt_value(body, rng) if scenario == "corrupted" else body)
    partial_content = content[: rng.randrange(len(content))]
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        if scenario == "get":
            connection.request("GET", rng.choice(_GET_PATHS))
        elif scenario == "partial_upload":
            connection.request("POST", path, partial_content, {"Content-Length": len(content)})
        else:
            is_truncated = scenario == "invalid_json"
            connection.request("POST", path, partial_content if is_truncated else content)
        if scenario in ("partial_upload", "disconnected"):
            time.sleep(rng.random() / 5)
            return "disconnected"
        response = connection.getresponse()
        # A stream reports a server error after its status line.
        has_server_error = re.search(rb'"(server|api|overloaded)_error"', response.read())
        return "500" if has_server_error else str(response.status)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", type=Path)
    run_soak_test(read_prompts(parser.parse_args().prompts, DRAFT_MODEL_ID, 4, for_tuning=False))
