"""The product of a tile of queries with one page of keys, or of its weights with one of values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from forerun.backends.cpu.builder import I8, Pointer, Value
from forerun.backends.cpu.isa import Isa
from forerun.backends.cpu.kernels.kv_cache import KVLayout
from forerun.backends.cpu.kernels.tile import Tile, multiply_add

MAX_TILE_QUERIES = 6


class StridedRows(NamedTuple):
    """A float32 row for each query of a tile."""

    start: Pointer
    stride: Value | int

    def get_row(self, query_index: Value | int) -> Pointer:
        return self.start + self.stride * query_index


@dataclass(frozen=True)
class PageProduct:
    isa: Isa
    layout: KVLayout
    query_count: Value

    def accumulate(
        self,
        sums: StridedRows,
        x: StridedRows,
        matrix: Pointer,
        width: int,
        steps: tuple[Value, Value],
        next_matrix_address: Value,
    ) -> None:
        """sums[query] += x[query][step] * matrix[step], for a cached matrix `width` wide.

        The matrix at `next_matrix_address` is prefetched.
        """
        builder = matrix.builder
        lane_count = self.isa.lane_count

        def create_input_loader(step: Value) -> Callable[[int], Value]:
            return lambda query_index: x.get_row(query_index)[step]

        for query_count in builder.switch(self.query_count, range(1, MAX_TILE_QUERIES + 1)):
            vector_count = self._choose_vector_count(query_count, width)
            column_count = vector_count * lane_count
            step_bytes = column_count * self.layout.element_bytes
            prefetch_address = builder.create_variable(next_matrix_address)
            for column in builder.range(0, width, column_count):
                totals = sums.start + column
                tile = Tile.load(totals, sums.stride, query_count, vector_count, lane_count)
                for step in builder.range(*steps):
                    for line in range(0, step_bytes, 64):
                        (prefetch_address.value.to_pointer(I8) + line).prefetch()
                    prefetch_address.value += step_bytes
                    weights = [
                        self.layout.load_elements(
                            matrix, step * width + column + offset, lane_count
                        )
                        for offset in range(0, column_count, lane_count)
                    ]
                    tile.accumulate(multiply_add, create_input_loader(step), weights)
                tile.store(totals, sums.stride)

    def _choose_vector_count(self, query_count: int, width: int) -> int:
        """The most vectors across a tile whose accumulators fit in registers."""
        max_count = self.isa.max_tile_rows * self.isa.vector_count // query_count
        return max(
            count
            for count in (1, 2, 4, 8)
            if count <= max_count and width // self.isa.lane_count % count == 0
        )
