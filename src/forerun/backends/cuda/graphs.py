"""Captures CUDA graphs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

ROW_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 192, 256)


class Graph(NamedTuple):
    replay: Callable[[], None]
    results: list[torch.Tensor]  # valid until a graph of the same pool is next replayed


def list_row_buckets(device: torch.device) -> tuple[int, ...]:
    """The row counts to which passes are padded, each with a graph. The interpreter has none."""
    return ROW_BUCKETS if device.type == "cuda" else ()


class GraphPool:
    """Graphs that run one at a time, and so share their memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._handle: Any = None

    def capture_graph(self, launch: Callable[[], list[torch.Tensor]]) -> Graph:
        self._handle = self._handle or torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would collect garbage and empty the allocator's cache each time, and
        # its default stream belongs to whichever GPU captured first.
        with torch.cuda.stream(_get_capture_stream(self._device)):
            graph.capture_begin(self._handle, capture_error_mode="thread_local")
            try:
                results = launch()
            finally:
                graph.capture_end()
        return Graph(graph.replay, results)


@functools.cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
