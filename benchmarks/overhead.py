"""Measures the engine's own time for each token, on a model so small that little else remains.

The figure is the calling thread's CPU time, which excludes waiting for a core. The model's
kernels, which run on that thread too, are reported separately.

    python benchmarks/overhead.py [--profile]
"""

import argparse
import cProfile
import pstats
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers

import forerun
from forerun.backends.cpu.pool import Pool

VOCABULARY_SIZE = 512
TOKEN_COUNT = 400
REPEAT_COUNT = 7
WORKLOADS = {
    "plain": {"speculate": False},
    "lookup, greedy": {},
    "lookup, sampled": {"temperature": 1.0},
}
kernel_durations: list[float] = []


def save_model(model_directory: Path) -> None:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY_SIZE,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.2,
        eos_token_id=None,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(model_directory)


def record_kernel_seconds() -> None:
    run = Pool.run

    def run_timed(*arguments: object) -> None:
        start_time = time.perf_counter()
        run(*arguments)
        kernel_durations.append(time.perf_counter() - start_time)

    Pool.run = run_timed


def measure_token_seconds(llm: forerun.LLM, options: dict, seed: int) -> tuple[float, ...]:
    """Return the CPU seconds for each token, those of the kernels, and the tokens for each pass."""
    kernel_durations.clear()
    prompt = np.random.default_rng(seed).integers(0, VOCABULARY_SIZE, 16).tolist()
    start_time = time.thread_time()
    result = llm.generate(prompt, max_tokens=TOKEN_COUNT, seed=seed, **options)
    seconds = np.array([time.thread_time() - start_time, sum(kernel_durations)])
    return *seconds / len(result.tokens), result.stats.tokens_per_pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", action="store_true", help="also profile greedy lookup")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as model_directory:
        save_model(Path(model_directory))
        llm = forerun.load(model_directory, draft="lookup", threads=1)
    record_kernel_seconds()
    for name, options in WORKLOADS.items():
        runs = [measure_token_seconds(llm, options, seed) for seed in range(1 + REPEAT_COUNT)]
        # The first run compiles kernels.
        seconds, kernel_seconds, tokens_per_pass = np.median(runs[1:], axis=0)
        print(
            f"{name:16} {(seconds - kernel_seconds) * 1e3:.3f} ms a token in Python, "
            f"{kernel_seconds * 1e3:.3f} in kernels, {tokens_per_pass:.2f} tokens a pass"
        )
    if arguments.profile:
        profile = cProfile.Profile(time.thread_time)
        profile.runcall(measure_token_seconds, llm, {}, 1 + REPEAT_COUNT)
        pstats.Stats(profile).strip_dirs().sort_stats("cumulative").print_stats(90)


if __name__ == "__main__":
    main()
