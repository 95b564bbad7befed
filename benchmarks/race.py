"""Compares Forerun with any `llama-server` binary on one model, after tuning the peer.

python benchmarks/race.py spec-bench.jsonl --model ORG/MODEL --weights int8 \\
    --peer "llama.cpp/llama-server -m model.gguf | -fa on | -fa off" \\
    --peer "ik_llama.cpp/llama-server -m model.gguf -rtr | | --spec-type suffix:n_max=3"

A peer is a command, with alternative flags after each bar. Every candidate runs the tuning prompts.
The fastest at decoding then takes turns with Forerun on other prompts. With `--context`,
every candidate is raced, since short prompts can't tune attention.
"""

import argparse
import contextlib
import json
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from engines import Engine, Run, create_forerun_engine, create_peer_engine, run_peer_server
from harness import (
    WARM_UP_PROMPT_IDS,
    Json,
    Prompt,
    alternate_order,
    create_long_prompts,
    read_prompts,
)

_TUNING_TOKEN_COUNT = 40
_TUNING_PROMPT_LENGTH = 200
_TEMPLATE_SUFFIX_LENGTH = 16


def compute_speeds(runs: list[Run]) -> Json:
    """Tokens a second, and the whole time. Each run's first token belongs to its prefill."""
    prefill_seconds = sum(run.prefill_seconds for run in runs)
    decode_seconds = sum(run.decode_seconds for run in runs)
    return {
        "decode": round(sum(run.new_token_count - 1 for run in runs) / decode_seconds, 2),
        "prefill": round(sum(run.prompt_token_count for run in runs) / prefill_seconds, 1),
        "seconds": round(prefill_seconds + decode_seconds, 1),
        "new_tokens": sum(run.new_token_count for run in runs),
    }


def expand_alternatives(peers: Iterable[str]) -> list[str]:
    return [
        f"{command.strip()} {flags.strip()}".strip()
        for command, *alternatives in (peer.split("|") for peer in peers)
        for flags in alternatives or [""]
    ]


def read_tuning_prompts(path: Path, model: str) -> list[list[int]]:
    """The middle of a long prompt is removed, since tuning would otherwise be mostly prefill."""
    prompts = [prompt.token_ids for prompt in read_prompts(path, model, 1, for_tuning=True)[::2]]
    for token_ids in prompts:
        del token_ids[_TUNING_PROMPT_LENGTH - _TEMPLATE_SUFFIX_LENGTH : -_TEMPLATE_SUFFIX_LENGTH]
    return prompts


def measure_candidate(command: str, prompts: list[list[int]]) -> Json:
    with run_peer_server(command) as port:
        generate = create_peer_engine(port)
        generate(WARM_UP_PROMPT_IDS, 6)
        runs = [generate(token_ids, _TUNING_TOKEN_COUNT) for token_ids in prompts]
    # A peer that writes nonsense for this model is no peer, so show a reply.
    print(compute_speeds(runs), command, repr(runs[0].text[:60]), flush=True)
    return compute_speeds(runs)


def run_race(engines: dict[str, Engine], prompts: list[Prompt], max_tokens: int) -> Json:
    """Return each engine's speeds, with its decode speed by task."""
    runs = {name: defaultdict(list) for name in engines}
    for generate in engines.values():
        generate(WARM_UP_PROMPT_IDS, 6)
    for index, prompt in enumerate(prompts):
        for name in alternate_order(engines, index):
            runs[name][prompt.task].append(engines[name](prompt.token_ids, max_tokens))
            run = runs[name][prompt.task][-1]
            print(prompt.task, name[:24], compute_speeds([run]), repr(run.text[:200]), flush=True)
    return {
        name: {
            **compute_speeds([run for task_runs in by_task.values() for run in task_runs]),
            "tasks": {task: compute_speeds(x)["decode"] for task, x in by_task.items()},
        }
        for name, by_task in runs.items()
    }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("prompts", type=Path, help='JSON Lines with "id", "task" and "prompt"')
    parser.add_argument("--model", required=True, help="its tokenizer encodes the prompts")
    parser.add_argument("--checkpoint", help="what Forerun loads instead, such as the peer's file")
    parser.add_argument("--draft", nargs="+", default="auto")
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--kv-cache-dtype", nargs="+", default=["auto"], help="a Forerun for each")
    parser.add_argument("--peer", action="append", required=True)
    parser.add_argument("--per-task", type=int, default=2, help="prompts of each task")
    parser.add_argument("--context", type=int, help="race on summaries of so many tokens")
    parser.add_argument("--max-tokens", type=int, default=96)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    path = arguments.prompts
    commands = expand_alternatives(arguments.peer)
    if len(commands) > 1 and not arguments.context:
        tuning_prompts = read_tuning_prompts(path, arguments.model)
        commands = [max(commands, key=lambda x: measure_candidate(x, tuning_prompts)["decode"])]
    if arguments.context:
        prompts = create_long_prompts(path, arguments.model, arguments.context, arguments.per_task)
    else:
        prompts = read_prompts(path, arguments.model, arguments.per_task, for_tuning=False)
    engines = {
        f"forerun, kv_cache_dtype={dtype}": create_forerun_engine(
            arguments.checkpoint or arguments.model,
            draft=arguments.draft,
            weights=arguments.weights,
            kv_cache_dtype=dtype,
        )
        for dtype in arguments.kv_cache_dtype
    }
    with contextlib.ExitStack() as stack:
        for command in commands:
            engines[command] = create_peer_engine(stack.enter_context(run_peer_server(command)))
        print(json.dumps(run_race(engines, prompts, arguments.max_tokens), indent=1))


if __name__ == "__main__":
    main()
