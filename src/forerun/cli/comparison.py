"""Measures drafters against plain decoding, for `forerun bench` and `forerun train`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from forerun.chat.tokenizer import Prompt
    from forerun.engine.results import Result
    from forerun.llm import LLM

_DEFAULT_OPTIONS = {"max_tokens": 128, "seed": 0}
_PLAIN_OPTIONS = {"speculate": False, "early_exit": False, "trace": False}
_WARMUP_OPTIONS = {"max_tokens": 16, "ignore_eos": True}


@dataclass
class Measurement:
    """Sums over prompts. They exclude each reply's first token, which prefill produces."""

    prompt_count: int = 0
    same_text_count: int = 0  # of replies that equal plain decoding's
    plain_token_count: int = 0
    plain_seconds: float = 0.0
    token_count: int = 0
    seconds: float = 0.0
    pass_count: int = 0
    # Draft tokens. The root's children have depth 1.
    drafted_by_depth: Counter[int] = field(default_factory=Counter)
    accepted_by_depth: Counter[int] = field(default_factory=Counter)
    drafted_by_source: Counter[str] = field(default_factory=Counter)
    accepted_by_source: Counter[str] = field(default_factory=Counter)

    @classmethod
    def from_results(cls, plain: Result, traced: Result) -> Self:
        measurement = cls(
            prompt_count=1,
            same_text_count=int(plain.tokens == traced.tokens),
            plain_token_count=plain.stats.new_tokens - 1,
            plain_seconds=plain.stats.decode_seconds,
            token_count=traced.stats.new_tokens - 1,
            seconds=traced.stats.decode_seconds,
            pass_count=traced.stats.passes,
        )
        for step in traced.trace:
            depths = [0]
            for node in step.nodes[1:]:
                depths.append(depths[node.parent] + 1)
                measurement.drafted_by_depth[depths[-1]] += 1
                measurement.drafted_by_source[node.source] += 1
            for index in step.accepted_path:
                measurement.accepted_by_depth[depths[index]] += 1
                measurement.accepted_by_source[step.nodes[index].source] += 1
        return measurement

    @classmethod
    def combine(cls, measurements: Iterable[Self]) -> Self:
        totals = vars(cls())
        for measurement in measurements:
            for name, value in vars(measurement).items():
                totals[name] += value
        return cls(**totals)

    @property
    def plain_tokens_per_second(self) -> float:
        return self.plain_token_count / (self.plain_seconds or 1)

    @property
    def tokens_per_second(self) -> float:
        return self.token_count / (self.seconds or 1)

    @property
    def speedup(self) -> float:
        return self.tokens_per_second / (self.plain_tokens_per_second or 1)

    @property
    def tokens_per_pass(self) -> float:
        return self.token_count / (self.pass_count or 1)

    def compute_depth_rate(self, depth: int) -> float:
        """Return the fraction of passes that accepted a draft token at `depth`."""
        return self.accepted_by_depth[depth] / (self.pass_count or 1)


def measure_drafters(
    llms: Sequence[LLM],
    prompts: Sequence[Prompt],
    options: Mapping[str, Any],
    report_progress: Callable[[float, str], None] = lambda completed, description: None,
) -> list[list[Measurement]]:
    """Return a measurement for each LLM and prompt. `llms` differ only in their drafters.

    Each prompt runs plainly and on every LLM, in an order that rotates between prompts, so
    that a drift in the machine's speed affects all alike. `report_progress` counts prompts.
    """
    from forerun.chat.tokenizer import is_chat

    given_options = {name: value for name, value in options.items() if value is not None}
    traced_options: Any = _DEFAULT_OPTIONS | given_options | {"trace": True}
    runs = [(llms[0], traced_options | _PLAIN_OPTIONS), *((llm, traced_options) for llm in llms)]
    # The warm-up takes page faults and loads compiled code. Chat settings need a chat prompt.
    warmup_prompt: Prompt = llms[0].create_user_prompt("Hi") if is_chat(prompts[0]) else [0]
    for llm in llms:
        llm.generate(warmup_prompt, **traced_options | _WARMUP_OPTIONS)

    measurements: list[list[Measurement]] = [[] for _ in llms]
    for prompt_index, prompt in enumerate(prompts):
        results = {}
        for offset in range(len(runs)):
            report_progress(prompt_index + offset / len(runs), "Timing")
            run_index = (prompt_index + offset) % len(runs)
            llm, run_options = runs[run_index]
            llm.forget()  # Lookup's tables would otherwise hold the reply of an earlier run.
            results[run_index] = llm.generate(prompt, **run_options)
        for run_index, llm_measurements in enumerate(measurements, 1):
            llm_measurements.append(Measurement.from_results(results[0], results[run_index]))
    return measurements
