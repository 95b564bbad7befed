"""What speculation gains in a batch, and what sampling costs, on the default model at 8 bits.

python benchmarks/batches.py spec-bench.jsonl
"""

import argparse
from pathlib import Path

from harness import TARGET_MODEL_ID, Json, read_prompts
from interleaving import Case, compare_cases

import forerun

MAX_PROMPT_LENGTH = 110  # so that the time is mostly decoding
_LENGTH_OPTIONS = {"max_tokens": 64}
_GREEDY = {"temperature": 0}
_SPECULATION_CASES = {"plain": _GREEDY | {"speculate": False}, "speculative": _GREEDY}
_SAMPLING_CASES = {"greedy": _GREEDY, "sampled": {"temperature": 0.7, "top_p": 0.9, "seed": 0}}


def create_cases(options_by_name: dict[str, Json]) -> dict[str, Case]:
    return {
        name: Case(forerun.load(TARGET_MODEL_ID, weights="int8"), options | _LENGTH_OPTIONS)
        for name, options in options_by_name.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", type=Path)
    all_prompts = read_prompts(parser.parse_args().prompts, TARGET_MODEL_ID, 20, for_tuning=False)
    prompts = [x.token_ids for x in all_prompts if len(x.token_ids) <= MAX_PROMPT_LENGTH]
    for size, batch_count in ((8, 4), (32, 2)):
        batches = [prompts[size * index : size * (index + 1)] for index in range(batch_count)]
        speeds = compare_cases(create_cases(_SPECULATION_CASES), batches)
        print(f"batches of {size}:", speeds, flush=True)
    batches = [[prompt] for prompt in prompts[:24]]
    print("one prompt:", compare_cases(create_cases(_SAMPLING_CASES), batches))


if __name__ == "__main__":
    main()
