"""Computes a pass's critical path on many cores, from the time of each work item on one.

    python benchmarks/critical_path.py [--weights int8] [--context 1000] [--rows 1 8]

Ops run in order, and each one's items go to the core that is free first. The result is the pass's
length over the work divided by the core count. It ignores memory bandwidth and cache coherence, so
it finds serial work and is not a speed.
"""

import argparse
import ctypes
import heapq
import time
from collections import Counter
from collections.abc import Callable
from unittest import mock

import numpy as np
from shapes import load_random_model

from forerun.backends.cpu import compiler
from forerun.backends.cpu.kernels.dispatch import OP_WORDS
from forerun.backends.cpu.pool import OpTable, Pool
from forerun.models.base import SequenceInput

# Llama-3.1-8B's layers. Two are timed, and each stands for half of them.
LAYER_COUNT = 32
SHAPE = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
CORE_COUNTS = (8, 32, 64)
ROUND_COUNT = 3
_Kernel = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)

# A kernel's address, and the seconds of each of its work items.
OpTimes = tuple[int, np.ndarray]


def time_work_items(action: Callable[[], object]) -> list[OpTimes]:
    """Each item's least time over several runs of `action`, which includes a ctypes call."""
    ops: list[OpTimes] = []

    def run_table(_: Pool, table: OpTable, first_op: int, end_op: int) -> None:
        for op_index in range(first_op, end_op):
            record = table.address + 8 * OP_WORDS * op_index
            address, count_address = (ctypes.c_int64 * 2).from_address(record)
            kernel = _Kernel(address)
            times = [time.thread_time()]
            for item in range(ctypes.c_int64.from_address(count_address).value):
                kernel(record + 16, item, 0)
                times.append(time.thread_time())
            ops.append((address, np.diff(times)))

    with mock.patch.object(Pool, "run", run_table):
        for _ in range(ROUND_COUNT):
            action()
    op_count = len(ops) // ROUND_COUNT
    return [
        (ops[index][0], np.min([seconds for _, seconds in ops[index::op_count]], axis=0))
        for index in range(op_count)
    ]


def compute_makespan(item_seconds: np.ndarray, core_count: int) -> float:
    end_times = [0.0] * core_count
    for seconds in item_seconds:
        heapq.heapreplace(end_times, end_times[0] + seconds)
    return max(end_times)


def report_pass(ops: list[OpTimes], kernel_names: dict[int, str]) -> None:
    """The last two ops are the LM head's."""
    layer_weight = LAYER_COUNT / SHAPE["num_hidden_layers"]
    weights = [1, *[layer_weight] * (len(ops) - 3), 1, 1]
    work = np.dot(weights, [seconds.sum() for _, seconds in ops])
    for core_count in (1, *CORE_COUNTS):
        shares = Counter()
        for weight, (address, seconds) in zip(weights, ops, strict=True):
            makespan = weight * compute_makespan(seconds, core_count)
            shares[kernel_names[address]] += makespan / (work / core_count)
        parts = ", ".join(f"{name} {share:.3f}" for name, share in shares.most_common(4))
        print(f"  {core_count:2} cores: {shares.total():.2f} ({parts})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--weights", choices=["auto", "int8", "int4"], default="int8")
    parser.add_argument("--context", type=int, nargs="+", default=[1000])
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8])
    arguments = parser.parse_args()
    kernel_names = {}
    load_kernel = compiler._load_kernel

    def load_named_kernel(generator: Callable[..., None], *options: object) -> int:
        address = load_kernel(generator, *options)
        kernel_names[address] = generator.__name__
        return address

    with mock.patch.object(compiler, "_load_kernel", load_named_kernel):
        model = load_random_model(SHAPE, arguments.weights)
    for context_length in arguments.context:
        cache = model.create_kv_cache()
        token_ids = list(range(context_length))
        # Attention's time doesn't depend on the cache's values, so they are never computed.
        with mock.patch.object(Pool, "run"):
            model.prefill(cache, token_ids)
        for row_count in arguments.rows:
            rows = SequenceInput(cache, [0] * row_count, logit_count=row_count)

            def run_pass(rows: SequenceInput = rows) -> None:
                model.compute_logits([rows])
                rows.cache.commit_accepted_tokens([])

            print(f"{row_count} rows after {context_length} tokens")
            report_pass(time_work_items(run_pass), kernel_names)
        cache.release()


if __name__ == "__main__":
    main()
