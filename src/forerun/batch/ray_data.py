"""Answers a batch on a Ray cluster, with an engine in each worker.

Ray retries a lost block indefinitely. Workers count the attempts, so that a line that crashes its
worker is isolated and recorded as failed.
"""

import itertools
import json
import logging
import pickle
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow
import ray
import ray.data
from ray.exceptions import RayError

from forerun.backends.device_config import requires_cpu
from forerun.batch.crash_counter import CrashCounter
from forerun.batch.lines import BatchTask, NumberedLine, build_failed_answer, generate_answers
from forerun.batch.provenance import compute_provenance
from forerun.loading import load
from forerun.protocols.base import Json

_LINES_PER_BLOCK = 128  # Large enough to keep a worker's batch full most of the time.
_MAX_LOAD_CRASHES = 2


class _Worker:
    def __init__(self, load_arguments: Json, task: BatchTask, crash_counter: Any) -> None:
        self._task = task
        self._crash_counter = crash_counter
        attempt_name = f"load {ray.get_runtime_context().get_actor_id()}"  # Stable across restarts.
        if self._start_attempt(attempt_name) >= _MAX_LOAD_CRASHES:
            raise MemoryError("it crashed repeatedly while loading the model; is it out of memory?")
        self._llm = load(**load_arguments)
        self._provenance = compute_provenance(load_arguments)
        self._finish_attempt(attempt_name)

    def __call__(self, block: Any) -> Any:
        lines = [pickle.loads(row) for row in block["line"].to_pylist()]
        attempt_name = f"block {lines[0][0]}"
        if self._start_attempt(attempt_name):
            results = [self._answer_in_isolation(numbered_line) for numbered_line in lines]
        else:
            results = list(generate_answers(self._llm, self._task, lines, self._provenance))
        self._finish_attempt(attempt_name)
        return pyarrow.table({"answer": list(map(json.dumps, results))})

    def _answer_in_isolation(self, numbered_line: NumberedLine) -> Json:
        index, line = numbered_line
        attempt_name = f"line {index}"
        if self._start_attempt(attempt_name):
            message = "the Ray worker died while it answered this line alone"
            return build_failed_answer(self._task, index, line, "worker_crashed", message)
        (answer,) = generate_answers(self._llm, self._task, [numbered_line], self._provenance)
        self._finish_attempt(attempt_name)
        return answer

    def _start_attempt(self, attempt_name: str) -> int:
        return int(ray.get(self._crash_counter.start_attempt.remote(attempt_name)))

    def _finish_attempt(self, attempt_name: str) -> None:
        ray.get(self._crash_counter.finish_attempt.remote(attempt_name))


def generate_answers_on_ray(
    requested_worker_count: int | None,
    load_arguments: Json,
    task: BatchTask,
    lines: Iterable[NumberedLine],
) -> Iterator[Json]:
    """Ray must be connected. By default there is a worker for each GPU, or else for each node."""
    try:
        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.enable_progress_bars = False
        context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        # Blocks wait in Ray's store, which spills to disk, so workers need no file access.
        blocks: list[Any] = [
            ray.put(pyarrow.table({"line": list(rows)}))
            for rows in itertools.batched(map(pickle.dumps, lines), _LINES_PER_BLOCK)
        ]
        worker_count, thread_count, gpus_per_worker = _allocate_resources(
            requested_worker_count, load_arguments
        )
        remote_decorator: Any = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)
        crash_counter = remote_decorator(CrashCounter).remote()
        results: Any = ray.data.from_arrow_refs(blocks).map_batches(
            _Worker,
            fn_constructor_args=(load_arguments | {"threads": thread_count}, task, crash_counter),
            compute=ray.data.ActorPoolStrategy(size=min(worker_count, len(blocks))),
            batch_size=None,
            batch_format="pyarrow",
            num_cpus=thread_count,
            num_gpus=gpus_per_worker,
        )
        for batch in results.iter_batches(batch_size=None, batch_format="pyarrow"):
            yield from map(json.loads, batch["answer"].to_pylist())
    except RayError as error:
        raise ValueError(f"a Ray worker failed: {str(error).strip().splitlines()[-1]}") from error


def _allocate_resources(
    requested_worker_count: int | None, load_arguments: Json
) -> tuple[int, int, int]:
    """Return the number of workers, the CPUs per worker and the GPUs per worker."""
    node_resources = [
        node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")
    ]
    is_cpu_only = requires_cpu(
        load_arguments["backend"], load_arguments["weights"], load_arguments["kv_cache_dtype"]
    )
    gpu_count = 0
    if load_arguments["device"] != "cpu" and not is_cpu_only:
        gpu_count = int(sum(resources.get("GPU", 0) for resources in node_resources))
    worker_count = requested_worker_count or gpu_count or len(node_resources)
    cpu_counts = [int(resources["CPU"]) for resources in node_resources]
    thread_candidates: Iterable[int]
    if load_arguments["threads"]:
        thread_candidates = [load_arguments["threads"]]
    else:
        thread_candidates = range(max(cpu_counts, default=0), 0, -1)
    # Select the largest thread count at which all workers fit on the nodes.
    thread_count = None
    for candidate in thread_candidates:
        worker_capacity = sum(cpu_count // candidate for cpu_count in cpu_counts)
        if worker_capacity >= worker_count:
            thread_count = candidate
            break
    if thread_count is None or 0 < gpu_count < worker_count:
        raise ValueError(f"the Ray cluster has too few CPUs or GPUs for {worker_count} workers")
    return worker_count, thread_count, int(gpu_count > 0)
