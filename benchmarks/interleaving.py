"""Compares engines in one process. They take turns step by step, to cancel noise."""

import time
from collections import Counter
from typing import NamedTuple

from harness import WARM_UP_PROMPT_IDS, Json

import forerun


class Case(NamedTuple):
    llm: forerun.LLM  # of its own, so that it never drafts from another case's replies
    options: Json


def compare_cases(
    cases: dict[str, Case], batches: list[list[list[int]]], resets_drafters: bool = False
) -> Json:
    """Return each case's speed: over a batch's whole time, or after a lone prompt's prefill."""
    totals = {name: Counter() for name in cases}
    for llm, options in cases.values():
        llm.generate(WARM_UP_PROMPT_IDS, **options)
    for prompts in batches:
        for case in cases.values():
            case.llm.forget(clear_learned_state=resets_drafters)
        for name, counts in _run_batch(cases, prompts).items():
            totals[name].update(counts)
    speeds = {name: counts["tokens"] / counts["seconds"] for name, counts in totals.items()}
    return {
        name: {
            "tokens_per_second": round(speeds[name], 1),
            "tokens_per_pass": round(counts["tokens"] / counts["passes"], 2),
            "ratio_to_first": round(speeds[name] / next(iter(speeds.values())), 3),
        }
        for name, counts in totals.items()
    }


def _run_batch(cases: dict[str, Case], prompts: list[list[int]]) -> dict[str, Json]:
    requests = {
        name: [llm.request(prompt, **options) for prompt in prompts]
        for name, (llm, options) in cases.items()
    }
    for name, case in cases.items():
        for request in requests[name]:
            case.llm.engine.submit(request)

    def count_tokens(name: str) -> int:
        return sum(request.stats.new_tokens for request in requests[name])

    is_lone_prompt = len(prompts) == 1
    seconds = Counter()
    while names := [name for name in cases if not all(x.is_done for x in requests[name])]:
        name = min(names, key=count_tokens)
        is_timed = not is_lone_prompt or count_tokens(name) > 0
        start = time.perf_counter()
        cases[name].llm.engine.step()
        seconds[name] += is_timed * (time.perf_counter() - start)
    return {
        name: {
            "seconds": seconds[name],
            "tokens": count_tokens(name) - is_lone_prompt,
            "passes": sum(request.stats.passes for request in requests[name]),
        }
        for name in cases
    }
