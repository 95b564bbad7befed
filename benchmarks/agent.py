"""Times a ten-turn coding agent session on `forerun serve` and on llama-server.

    python benchmarks/agent.py --llama "path/to/llama-server -m model.Q8_0.gguf -c 8192 -np 1"

The session is model-written, and its history is fixed: each turn's reply is timed, and then the
scripted one takes its place. Both servers get the same token ids on /v1/completions, because each
would render tools differently for a chat template that has none. A turn that calls a tool starts
with the call's opening, as a forced tool choice would. The servers alternate, one request at a
time, and keep their prompt caches.
"""

import argparse
import json
import random
import secrets
import shlex
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import openai
from engines import create_client, run_forerun_server, run_peer_server
from harness import TARGET_MODEL_ID, Json, alternate_order
from transformers import AutoTokenizer

SYSTEM_PROMPT_TOKENS = 3000
_CALL_END = "</tool_call>"
_NOUNS = (
    "order invoice parcel ticket sensor ledger booking payment shipment account coupon refund "
    "vendor contract meter route batch license voucher permit"
)
_VERBS = "parse validate export archive merge schedule audit render index import reconcile notify"
_MODULE_NOTES = (
    "It is called by the nightly job, so it must be idempotent.",
    "Its public functions are re-exported, and their names must not change.",
    "It reads from the replica and never writes.",
    "Its tests need no network and run in under a second.",
    "It retries a failed request three times with exponential backoff.",
    "Its output is cached, and the cache key includes the schema version.",
    "It is deprecated, and gets only bug fixes.",
)
_TOOLS = {
    "search_code": ("Find the lines that contain a string.", ["query"]),
    "read_file": ("Return the content of a file.", ["path"]),
    "write_file": ("Replace the whole content of a file.", ["path", "content"]),
    "run_command": ("Run a shell command and return its output.", ["command"]),
}
_INSTRUCTIONS = """You are a coding agent in the repository {project}. Read a file before you edit \
it. Change only what the user asks for, and keep the rest of a file as it is. Run the tests after \
each edit. Answer in one short sentence.

Call a tool in this form:
{example}

The tools are:
{tools}

The repository's modules are:
"""
_SOURCE_FILE = '''"""Totals of {noun} records."""


def {function}({noun}s, tax_rate={tax_rate}):
    """Return the total of all open {noun}s, including tax."""
    total = 0.0
    for {noun} in {noun}s:
        if {noun}.status != "open":
            continue
        total += {noun}.quantity * {noun}.unit_price
    return round(total * (1 + tax_rate), 2)


def format_{noun}_summary({noun}s):
    total = {function}({noun}s)
    return f"{{len({noun}s)}} {noun}s, total {{total:.2f}}"
'''


class Turn(NamedTuple):
    user_text: str  # A user's message or a tool's result.
    reply: str
    forced_prefix: str = ""  # The start of `reply`, which is part of the prompt.


def format_call(name: str, **arguments: str) -> str:
    parameters = "".join(
        f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items()
    )
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n{_CALL_END}"


def create_call_turn(user_text: str, name: str, **arguments: str) -> Turn:
    """The model writes the last argument."""
    call = format_call(name, **arguments)
    opening = f"<parameter={list(arguments)[-1]}>\n"
    return Turn(user_text, call, call[: call.index(opening) + len(opening)])


def format_result(output: str) -> str:
    return f"<tool_response>\n{output}\n</tool_response>"


def create_system_prompt(rng: random.Random, tokenizer: Any) -> str:
    tools = [
        {
            "name": name,
            "description": description,
            "parameters": {
                "type": "object",
                "properties": {key: {"type": "string"} for key in keys},
                "required": keys,
            },
        }
        for name, (description, keys) in _TOOLS.items()
    ]
    text = _INSTRUCTIONS.format(
        project=f"service-{rng.getrandbits(32):08x}",  # Prevents prefix reuse between sessions.
        example=format_call("read_file", path="README.md"),
        tools="\n".join(map(json.dumps, tools)),
    )
    modules = [(noun, verb) for noun in _NOUNS.split() for verb in _VERBS.split()]
    rng.shuffle(modules)
    while len(tokenizer.encode(text)) < SYSTEM_PROMPT_TOKENS:
        noun, verb = modules.pop()
        text += f"- src/{noun}/{verb}.py has the code to {verb} {noun}s. "
        text += f"{rng.choice(_MODULE_NOTES)}\n"
    return text


def create_turns(rng: random.Random) -> list[Turn]:
    noun = rng.choice(_NOUNS.split())
    path = f"src/{noun}/totals.py"
    old_name = f"calc_{noun}_sum"
    new_name = f"compute_{noun}_total"
    tax_rate = rng.randrange(5, 25) / 100
    source = _SOURCE_FILE.format(noun=noun, function=old_name, tax_rate=tax_rate)
    test_count = rng.randrange(20, 90)
    return [
        create_call_turn(f"Where is {old_name} defined?", "search_code", query=old_name),
        Turn(format_result(f"{path}:4: def {old_name}("), f"It is defined in {path}, on line 4."),
        create_call_turn("Read that file.", "read_file", path=path),
        Turn(format_result(source), f"It totals the open {noun}s and formats a summary of them."),
        create_call_turn(
            f"Rename {old_name} to {new_name}, and write the whole file.",
            "write_file",
            path=path,
            content=source.replace(old_name, new_name),
        ),
        create_call_turn(format_result("Written."), "run_command", command="pytest -q"),
        Turn(format_result(f"{test_count} passed"), f"It is renamed, and {test_count} tests pass."),
        create_call_turn("Is the old name still used anywhere?", "search_code", query=old_name),
        Turn(format_result("No matches."), f"No, {old_name} is no longer used."),
        Turn("Write a one-line commit message.", f"Rename {old_name} to {new_name}"),
    ]


def iterate_requests(seed: int, tokenizer: Any) -> Iterator[tuple[list[int], int]]:
    """Yield each turn's prompt ids, and its `max_tokens`: the length of the scripted reply."""
    rng = random.Random(seed)
    messages = [{"role": "system", "content": create_system_prompt(rng, tokenizer)}]
    for turn in create_turns(rng):
        messages.append({"role": "user", "content": turn.user_text})
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False, enable_thinking=False
        )
        prompt_ids, reply_ids = tokenizer(
            [prompt + turn.forced_prefix, turn.reply.removeprefix(turn.forced_prefix)],
            add_special_tokens=False,
        ).input_ids
        yield prompt_ids, len(reply_ids)
        messages.append({"role": "assistant", "content": turn.reply})


def time_request(client: openai.OpenAI, prompt_ids: list[int], max_tokens: int) -> Json:
    start = time.perf_counter()
    completion = client.completions.create(
        model="m", prompt=prompt_ids, max_tokens=max_tokens, temperature=0, stop=_CALL_END
    )
    seconds = time.perf_counter() - start
    usage = completion.usage
    assert usage.prompt_tokens == len(prompt_ids), "the server altered the prompt"
    return {
        "prefilled": usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens,
        "generated": usage.completion_tokens,
        "seconds": seconds,
        "text": completion.choices[0].text,
    }


def run_session(clients: dict[str, openai.OpenAI], seed: int, tokenizer: Any) -> Json:
    turns: Json = {name: [] for name in clients}
    print(f"Seed {seed}. For each server: tokens prefilled, tokens generated, and seconds.")
    print("turn  prompt" + "".join(f"{name:>22}" for name in clients))
    for index, (prompt_ids, max_tokens) in enumerate(iterate_requests(seed, tokenizer)):
        for name in alternate_order(clients, index):
            turns[name].append(time_request(clients[name], prompt_ids, max_tokens))
        cells = [_format_cells(runs[-1:]) for runs in turns.values()]
        print(f"{index + 1:4}{len(prompt_ids):8}{''.join(cells)}", flush=True)
    print("total       " + "".join(map(_format_cells, turns.values())))
    return turns


def _format_cells(runs: list[Json]) -> str:
    prefilled, generated, seconds = (
        sum(run[key] for run in runs) for key in ("prefilled", "generated", "seconds")
    )
    return f"{prefilled:8}{generated:6}{seconds:8.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=TARGET_MODEL_ID)
    parser.add_argument("--forerun", default="", help="More flags for `forerun serve`.")
    parser.add_argument("--llama", help="A llama-server command, without host, port or threads.")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(1 << 32))
    parser.add_argument("--output", help="A JSON file for every turn's figures and text.")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", DeprecationWarning)  # The client deprecates /v1/completions.
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    with ExitStack() as stack:
        forerun_server = run_forerun_server(arguments.model, *shlex.split(arguments.forerun))
        clients = {"forerun": create_client(stack.enter_context(forerun_server)[1])}
        if arguments.llama:
            port = stack.enter_context(run_peer_server(arguments.llama))
            clients["llama-server"] = create_client(port)
        for client in clients.values():
            time_request(client, tokenizer.encode("Count to ten. " * 40), 16)  # Warm-up.
        turns = run_session(clients, arguments.seed, tokenizer)
    seconds = {name: sum(run["seconds"] for run in runs) for name, runs in turns.items()}
    if arguments.llama:
        print(
            f"llama-server's time / Forerun's: {seconds['llama-server'] / seconds['forerun']:.2f}"
        )
    if arguments.output:
        with open(arguments.output, "w") as file:
            json.dump({"arguments": vars(arguments), "turns": turns}, file)


if __name__ == "__main__":
    main()
