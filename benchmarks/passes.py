"""Measures forward pass times against memory bandwidth."""

import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
from harness import TARGET_MODEL_ID, time_call

import forerun
from forerun.backends.cpu.memory import allocate_aligned
from forerun.models.base import SequenceInput

ROW_COUNTS = (1, 4, 6, 8, 12, 16, 32)
ROUND_COUNT = 5


@numba.njit(nogil=True)
def read_memory(words: np.ndarray) -> int:
    """Reads two sequential streams per thread, which achieves more bandwidth than one."""
    checksum = np.uint64(0)
    half_length = len(words) // 2
    first_half = words[:half_length]
    second_half = words[half_length:]
    for i in range(half_length):
        checksum ^= first_half[i] ^ second_half[i]
    return checksum


def measure_passes(weights: str) -> dict[str, float]:
    """Time passes with their LM head after 64 tokens, interleaved with reads of 2 GiB."""
    words = allocate_aligned(1 << 28, np.uint64, huge=True)
    words[:] = 1
    partitions = np.array_split(words, len(os.sched_getaffinity(0)))
    model = forerun.load(TARGET_MODEL_ID, draft=None, weights=weights, device="cpu").engine.model
    pass_seconds = {row_count: [] for row_count in ROW_COUNTS}
    read_seconds = []
    with model.create_kv_cache() as cache, ThreadPoolExecutor(len(partitions)) as pool:
        model.prefill(cache, list(range(100, 165)))
        for _ in range(ROUND_COUNT):
            read_seconds.append(time_call(lambda: list(pool.map(read_memory, partitions))))
            for row_count, samples in pass_seconds.items():
                start = time.perf_counter()
                hidden_states = model.forward([SequenceInput(cache, list(range(row_count)))])
                model.project_logits_to_host(hidden_states)
                samples.append(time.perf_counter() - start)
                cache.commit_accepted_tokens([])
    bandwidth = words.nbytes / statistics.median(read_seconds)
    medians = {count: statistics.median(samples) for count, samples in pass_seconds.items()}
    return {
        **{f"{count} rows, ms": round(1e3 * seconds) for count, seconds in medians.items()},
        "GB/s": round(bandwidth / 1e9, 1),
        "share at 1 row": round(model.nbytes / medians[1] / bandwidth, 2),
    }


if __name__ == "__main__":
    for weight_format in ("auto", "int8", "int4"):
        print(weight_format, measure_passes(weight_format), flush=True)
