"""Each interface's speed over the library's, for whole requests of several kinds.

    python benchmarks/interfaces.py spec-bench.jsonl --features greedy tools --sizes short

The model is small, so that an interface's own time weighs most. Each interface has its own engine
or API key, so that none drafts from another's replies.
"""

import argparse
import asyncio
import itertools
import json
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import anthropic
import openai
import torch
from engines import create_client, run_forerun_server
from harness import (
    DRAFT_MODEL_ID,
    WARM_UP_PROMPT_IDS,
    Json,
    Prompt,
    alternate_order,
    create_long_prompts,
    read_prompts,
)
from transformers import AutoModelForCausalLM, TemperatureLogitsWarper

import forerun
from forerun import hf, stepwise
from forerun.batch.lines import BatchTask, generate_answers
from forerun.prompt_files import Line

GREEDY = {"temperature": 0, "top_p": 1}
SAMPLED = {"temperature": 0.8, "top_p": 0.9, "seed": 0}
SCHEMA = {
    "type": "object",
    "properties": {
        "answer": {"type": "string"},
        "keywords": {"type": "array", "items": {"type": "string"}, "minItems": 3},
    },
    "required": ["answer", "keywords"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": text, "parameters": SCHEMA}}
    for name, text in {"reply": "Reply to the user.", "save_note": "Save a note."}.items()
]
FEATURES = {
    "greedy": GREEDY,
    "sampled": SAMPLED,
    "schema": GREEDY | {"json_schema": SCHEMA},
    "tools": GREEDY | {"tools": TOOLS, "tool_choice": "required"},
    "logprobs": GREEDY | {"logprobs": 5},
    "guidance": GREEDY | {"guidance_scale": 1.5},
}
MAX_TOKENS = {"short": 96, "long": 960}
# The interfaces that don't have each setting.
_UNSUPPORTED = {
    "json_schema": {"stepwise", "drop-in"},
    "tools": {"stepwise", "drop-in", "completions"},
    "logprobs": {"stepwise", "drop-in", "command line", "messages"},
}
# The server gets these with each request, and other settings from its flags.
_REQUEST_SETTINGS = ("tools", "tool_choice", "logprobs")
_SERVER_APIS = ("completions", "chat", "responses", "messages")
_WARM_UP_PROMPT = Prompt("", "Count to twenty.", WARM_UP_PROMPT_IDS)

# Runs one request to its end, and returns the number of new tokens.
Interface = Callable[[Prompt], int]


def create_messages(prompt: Prompt) -> list[Json]:
    return [{"role": "user", "content": prompt.text}]


def call_library(llm: forerun.LLM, options: Json, prompt: Prompt) -> int:
    return len(llm.generate(create_messages(prompt), **options).tokens)


def call_stream(llm: forerun.LLM, options: Json, prompt: Prompt) -> int:
    return len(list(llm.stream(create_messages(prompt), **options)))


def call_async_stream(llm: forerun.LLM, options: Json, prompt: Prompt) -> int:
    async def count_chunks() -> int:
        return len([chunk async for chunk in llm.stream_async(create_messages(prompt), **options)])

    return asyncio.run(count_chunks())


def call_batch_line(llm: forerun.LLM, options: Json, prompt: Prompt) -> int:
    line = Line(1, json.dumps({"messages": create_messages(prompt)}), True)
    (record,) = generate_answers(llm, BatchTask("", "", options, False), [(1, line)])
    return len(record["tokens"])


def call_stepwise(llm: forerun.LLM, options: Json, prompt: Prompt) -> int:
    length = len(prompt.token_ids)
    criteria = [
        stepwise.MaxLength(length + options["max_tokens"]),
        stepwise.StopOnEOS(llm.tokenizer.eos_token_id, length),
    ]
    parts = {"token_selector": stepwise.Argmax()}
    if options["temperature"]:
        parts = {
            "logits_processors": [TemperatureLogitsWarper(options["temperature"])],
            "probability_processors": [stepwise.TopP(options["top_p"])],
        }
    rows = [prompt.token_ids]
    if scale := options.get("guidance_scale"):
        rows.append(prompt.token_ids[-1:])
        parts = {
            "logits_processors": [stepwise.Guidance(scale)],
            "token_selector": stepwise.Replicated(stepwise.Argmax(), 2),
            "alignment": stepwise.AlignRight(0),
        }
    return stepwise.run_generation(llm, rows, criteria, **parts).shape[1] - length


def call_drop_in(model: object, options: Json, prompt: Prompt) -> int:
    input_ids = torch.tensor([prompt.token_ids])
    settings = {"max_new_tokens": options["max_tokens"], "do_sample": options["temperature"] > 0}
    if settings["do_sample"]:
        settings |= {"temperature": options["temperature"], "top_p": options["top_p"], "top_k": 0}
    settings["guidance_scale"] = options.get("guidance_scale")
    output = hf.generate(model, input_ids, attention_mask=torch.ones_like(input_ids), **settings)
    return output.shape[1] - input_ids.shape[1]


def call_cli(process: subprocess.Popen[str], prompt: Prompt) -> int:
    print("/new", prompt.text, sep="\n", file=process.stdin, flush=True)
    matches = (re.match(r"(\d+) tokens, ", line) for line in process.stderr)
    return int(next(filter(None, matches))[1])


def call_completions(client: openai.OpenAI, options: Json, prompt: Prompt) -> int:
    stream = client.completions.create(
        model="m",
        prompt=prompt.token_ids,
        max_tokens=options["max_tokens"],
        logprobs=options.get("logprobs"),
        stream=True,
        stream_options={"include_usage": True},
    )
    return list(stream)[-1].usage.completion_tokens


def call_chat(client: openai.OpenAI, options: Json, prompt: Prompt) -> int:
    request = {"model": "m", "messages": create_messages(prompt)}
    if "tools" in options:
        request |= {"tools": options["tools"], "tool_choice": "required"}
    if "logprobs" in options:
        request |= {"logprobs": True, "top_logprobs": options["logprobs"]}
    stream = client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    return list(stream)[-1].usage.completion_tokens


def call_responses(client: openai.OpenAI, options: Json, prompt: Prompt) -> int:
    request = {"model": "m", "input": prompt.text}
    if "tools" in options:
        tools = [
            {"type": "function", "strict": False} | tool["function"] for tool in options["tools"]
        ]
        request |= {"tools": tools, "tool_choice": "required"}
    if "logprobs" in options:
        request["include"] = ["message.output_text.logprobs"]
        request["top_logprobs"] = options["logprobs"]
    events = list(client.responses.create(**request, stream=True))
    return events[-1].response.usage.output_tokens


def call_messages(client: anthropic.Anthropic, options: Json, prompt: Prompt) -> int:
    request = {"model": "m", "messages": create_messages(prompt)}
    if "tools" in options:
        request["tool_choice"] = {"type": "any"}
        request["tools"] = [
            {"name": x["name"], "description": x["description"], "input_schema": x["parameters"]}
            for x in (tool["function"] for tool in options["tools"])
        ]
    with client.messages.stream(**request, max_tokens=options["max_tokens"]) as stream:
        return stream.get_final_message().usage.output_tokens


def format_flags(options: Json, excluded_names: Collection[str]) -> list[str]:
    return [
        f"--{name.replace('_', '-')}={value if isinstance(value, str) else json.dumps(value)}"
        for name, value in options.items()
        if name not in excluded_names
    ]


def open_interfaces(stack: ExitStack, options: Json) -> dict[str, Interface]:
    """Return the interfaces that have every setting in `options`."""
    server_flags = format_flags(options, _REQUEST_SETTINGS)
    server_flags += [f"--api-key={api}" for api in _SERVER_APIS]
    server = run_forerun_server(DRAFT_MODEL_ID, "--weights=auto", *server_flags)
    _, port = stack.enter_context(server)
    command = [sys.executable, "-m", "forerun", "chat", "-m", DRAFT_MODEL_ID]
    command += format_flags(options, ["logprobs"])
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "stdout": subprocess.DEVNULL}
    cli_process = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
    library_calls = {
        "library": call_library,
        "stream": call_stream,
        "async stream": call_async_stream,
        "batch line": call_batch_line,
        "stepwise": call_stepwise,
    }
    anthropic_client = anthropic.Anthropic(base_url=f"http://127.0.0.1:{port}", api_key="messages")
    interfaces = {
        **{
            name: partial(call, forerun.load(DRAFT_MODEL_ID), options)
            for name, call in library_calls.items()
        },
        "drop-in": partial(
            call_drop_in, AutoModelForCausalLM.from_pretrained(DRAFT_MODEL_ID), options
        ),
        "command line": partial(call_cli, cli_process),
        "completions": partial(call_completions, create_client(port, "completions"), options),
        "chat": partial(call_chat, create_client(port, "chat"), options),
        "responses": partial(call_responses, create_client(port, "responses"), options),
        "messages": partial(call_messages, anthropic_client, options),
    }
    excluded_names = {name for setting in options for name in _UNSUPPORTED.get(setting, ())}
    return {name: call for name, call in interfaces.items() if name not in excluded_names}


def measure_relative_speeds(prompts: list[Prompt], options: Json) -> Json:
    token_counts = Counter()
    seconds = Counter()
    with ExitStack() as stack:
        interfaces = open_interfaces(stack, options)
        for call_interface in interfaces.values():
            call_interface(_WARM_UP_PROMPT)
        for index, prompt in enumerate(prompts):
            for name in alternate_order(interfaces, index):
                start = time.perf_counter()
                token_counts[name] += interfaces[name](prompt)
                seconds[name] += time.perf_counter() - start
    speeds = {name: token_counts[name] / seconds[name] for name in interfaces}
    ratios = {name: round(speed / speeds["library"], 2) for name, speed in speeds.items()}
    return ratios | {"library": f"{token_counts['library']} tokens at {speeds['library']:.0f}/s"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--features", nargs="+", choices=FEATURES, default=list(FEATURES))
    parser.add_argument("--sizes", nargs="+", choices=MAX_TOKENS, default=list(MAX_TOKENS))
    arguments = parser.parse_args()
    path = arguments.prompts
    # `forerun chat` reads one line for each message.
    prompts = read_prompts(path, DRAFT_MODEL_ID, 6, for_tuning=False)
    short_prompts = [x for x in prompts if len(x.token_ids) < 110 and "\n" not in x.text][:12]
    long_prompts = create_long_prompts(path, DRAFT_MODEL_ID, 1000, 2)
    for size, feature in itertools.product(arguments.sizes, arguments.features):
        options = FEATURES[feature] | {"max_tokens": MAX_TOKENS[size]}
        speeds = measure_relative_speeds(long_prompts if size == "long" else short_prompts, options)
        print(feature, size, speeds, flush=True)


if __name__ == "__main__":
    main()
