"""Runs a program: from a CUDA graph for its bucket of rows, or kernel by kernel for a prompt."""

import functools
from collections.abc import Callable, Mapping, Sequence

import torch

from forerun.backends.base import Rows, SequenceMetadata
from forerun.backends.cuda import graphs
from forerun.backends.cuda.matmul import WeightStreams
from forerun.backends.cuda.metadata import PassMetadata
from forerun.backends.cuda.ops import TritonOps


class TritonProgram:
    """Its inputs and results are float32, so a pass in stages has the bits of a whole one."""

    def __init__(
        self,
        function: Callable[..., list[Rows]],
        input_widths: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        metadata: Mapping[int, PassMetadata],
    ) -> None:
        """`metadata` is by state group."""
        self._function = function
        self._metadata = metadata
        self._create_ops = functools.partial(TritonOps, dtype, device)
        self._device = device
        self._row_buckets = graphs.list_row_buckets(device)
        max_row_count = max(self._row_buckets, default=0)
        self._inputs = [torch.zeros(max_row_count, width, device=device) for width in input_widths]
        self._graph_pool = graphs.GraphPool(device)
        self._graphs: dict[int, graphs.Graph] = {}  # by bucket
        self._weight_order: list[WeightStreams] = []

    @torch.no_grad()
    def __call__(
        self, sequences: Sequence[SequenceMetadata], *inputs: torch.Tensor
    ) -> list[torch.Tensor]:
        row_count = sum(len(sequence.tokens) for sequence in sequences) or len(inputs[0])
        bucket = next((size for size in self._row_buckets if size >= row_count), None)
        metadata = self._metadata if sequences else {}
        with torch.cuda.device(self._device if self._device.type == "cuda" else -1):
            for group_metadata in metadata.values():
                group_metadata.upload(sequences, bucket or row_count)
            if bucket is None:
                return self._launch(row_count, metadata, [x.float().contiguous() for x in inputs])
            for buffer, rows in zip(self._inputs, inputs, strict=True):
                buffer[:row_count] = rows
            if bucket not in self._graphs:
                buffers = [buffer[:bucket] for buffer in self._inputs]
                launch = functools.partial(self._launch, bucket, metadata, buffers)
                # Kernels can't be compiled during a capture. This only writes the same KV twice.
                launch()
                self._graphs[bucket] = self._graph_pool.capture_graph(launch)
            replay, results = self._graphs[bucket]
            replay()
            return [result[:row_count].clone() for result in results]

    def _launch(
        self, row_count: int, metadata: Mapping[int, PassMetadata], inputs: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        ops = self._create_ops(row_count, metadata, self._weight_order)
        results = [ops.materialize(rows).float() for rows in self._function(ops, *inputs)]
        self._weight_order = ops.weight_order
        return results
