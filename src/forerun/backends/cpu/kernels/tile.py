"""The register tile used by every product: linear layers, attention scores and weighted values."""

from collections.abc import Callable, Iterator, Sequence

from forerun.backends.cpu.builder import F32, Builder, Pointer, Value, Variable

Dot = Callable[[Value, Value, Value], Value]  # (total, x, w) -> total + x . w


def multiply_add(total: Value, x: Value, w: Value) -> Value:
    return x.fma(w, total)


class Tile:
    """Accumulators, [rows][vectors]. Each lane is one output and sums its terms in order, so its
    value doesn't depend on the tile's shape."""

    def __init__(
        self,
        builder: Builder,
        row_count: int,
        vector_count: int,
        initial: Callable[[int, int], Value],
    ) -> None:
        self._totals = [
            [builder.create_variable(initial(row, vector)) for vector in range(vector_count)]
            for row in range(row_count)
        ]

    @classmethod
    def load(
        cls,
        pointer: Pointer,
        stride: Value | int,
        row_count: int,
        vector_count: int,
        lane_count: int,
    ) -> "Tile":
        assert pointer.element_type == F32
        return cls(
            pointer.builder,
            row_count,
            vector_count,
            lambda row, vector: (pointer + stride * row + vector * lane_count).load(lane_count),
        )

    def accumulate(self, dot: Dot, x: Callable[[int], Value], weights: Sequence[Value]) -> None:
        """One step: each row's scalar `x(row)` times each vector of weights."""
        for row, totals in enumerate(self._totals):
            broadcast_x = x(row).splat(weights[0].lane_count)
            for total, w in zip(totals, weights, strict=True):
                total.value = dot(total.value, broadcast_x, w)

    def pin_to_registers(self) -> None:
        """Prevent LLVM from reordering accumulation steps across this point.

        Integer sums may be reordered, and LLVM does so until the tile no longer fits in registers.
        """
        for totals in self._totals:
            for total in totals:
                total.value = total.value.pin_to_register()

    def __getitem__(self, index: tuple[int, int]) -> Variable:
        row, vector = index
        return self._totals[row][vector]

    def __iter__(self) -> Iterator[tuple[int, int, Value]]:
        for row, totals in enumerate(self._totals):
            for vector, total in enumerate(totals):
                yield row, vector, total.value

    def store(self, pointer: Pointer, stride: Value | int) -> None:
        for row, vector, total in self:
            (pointer + stride * row)[vector * total.lane_count] = total
