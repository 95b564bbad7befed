"""Launches the dense matmuls of one pass."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from forerun.backends.cuda import tiling
from forerun.backends.cuda.kernels import linear as kernels
from forerun.backends.cuda.kernels.launch import divide_rounding_up, get_launch_options
from forerun.backends.cuda.weights import DeviceLinear, PackedLinear

_MAX_ROWS_WITH_PREFETCH = 64


class WeightStreams(NamedTuple):
    """A weight, as the contiguous ranges that its matmul's programs read."""

    address: int
    stream_count: int
    stream_bytes: int


class MatmulLauncher:
    def __init__(
        self,
        row_count: int,
        dtype: torch.dtype,
        device: torch.device,
        prefetch_order: Sequence[WeightStreams],
    ) -> None:
        """`prefetch_order` is the `weight_order` of an earlier run of the same program."""
        self._row_count = row_count
        self._dtype = dtype
        self._options = get_launch_options(device)
        self._prefetch_order = prefetch_order if row_count <= _MAX_ROWS_WITH_PREFETCH else ()
        self.weight_order: list[WeightStreams] = []

    def multiply(
        self, inputs: Sequence[torch.Tensor], linear: DeviceLinear, output_size: int
    ) -> torch.Tensor:
        """[splits, rows, output_size]: partial sums in float32, or else the activated result.

        `inputs` has an entry for each segment.
        """
        has_parallel_splits = self._row_count <= tiling.MAX_PARALLEL_SPLIT_ROWS
        shape = linear.split_count if has_parallel_splits else 1, self._row_count, output_size
        dtype = self._dtype if linear.segments[0].activation else torch.float32
        out = inputs[0].new_empty(shape, dtype=dtype)
        start = 0
        for x, segment in zip(inputs, linear.segments, strict=True):
            if start < output_size:
                columns = out[:, :, start : start + segment.output_size]
                self._multiply_segment(x, segment, linear.split_count, columns)
            start += segment.output_size
        return out

    def _multiply_segment(
        self, x: torch.Tensor, linear: PackedLinear, split_count: int, out: torch.Tensor
    ) -> None:
        parallel_split_count, row_count, output_size = out.shape
        tiles = tiling.choose_tiling(linear, row_count, self._dtype, split_count)
        row_tile_count = divide_rounding_up(row_count, tiles.block_m)
        output_tile_count = divide_rounding_up(output_size * (1 + linear.gated), tiles.block_n)
        stream_count = len(linear.weight) * split_count
        stream_bytes = linear.weight.nbytes // stream_count
        self.weight_order.append(
            WeightStreams(linear.weight.data_ptr(), stream_count, stream_bytes)
        )
        kernels.multiply[row_tile_count, output_tile_count, parallel_split_count](
            x,
            linear.weight,
            *linear.terms,
            linear.bias,
            out,
            row_count,
            linear.input_size,
            output_size,
            out.stride(1),
            linear.padded_input_size,
            linear.padded_input_size // split_count,
            split_count,
            *self._describe_prefetch(),
            linear.code_format,
            linear.activation,
            linear.gated,
            parallel_split_count < split_count,
            **tiles._asdict(),
            **self._options,
        )

    def _describe_prefetch(self) -> tuple[int, int, int, int]:
        """The next weight's `WeightStreams`, and the bytes to prefetch from each."""
        if len(self.weight_order) >= len(self._prefetch_order):
            return 0, 0, 0, 0
        streams = self._prefetch_order[len(self.weight_order)]
        byte_count = tiling.PREFETCH_BYTES // streams.stream_count // 1024 * 1024
        return *streams, min(byte_count, streams.stream_bytes)
