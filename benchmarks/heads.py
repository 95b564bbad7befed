"""What trained heads add to lookup, at 8 bits, on prompts that nothing was tuned on.

python benchmarks/heads.py spec-bench.jsonl ORG/MODEL HEAD_DIRECTORY...
"""

import argparse
import json
from pathlib import Path

from harness import read_prompts
from interleaving import Case, compare_cases

import forerun

PROMPTS_PER_TASK = 8
_OPTIONS = {"temperature": 0, "max_tokens": 96}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", type=Path)
    parser.add_argument("model")
    parser.add_argument("heads", nargs="+")
    arguments = parser.parse_args()
    drafts = {"lookup": ["lookup"]} | {head: ["lookup", head] for head in arguments.heads}
    cases = {
        name: Case(forerun.load(arguments.model, weights="int8", draft=draft), _OPTIONS)
        for name, draft in drafts.items()
    }
    prompts = read_prompts(arguments.prompts, arguments.model, PROMPTS_PER_TASK, for_tuning=False)
    batches = [[prompt.token_ids] for prompt in prompts]
    print(json.dumps(compare_cases(cases, batches, resets_drafters=True), indent=1))


if __name__ == "__main__":
    main()
