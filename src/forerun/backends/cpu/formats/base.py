"""A weight format defines how to pack weights, encode inputs and multiply the two.

A matrix is a sequence of panels, each `isa.panel_width` output columns wide. A panel is a sequence
of quantization groups of QUANTIZATION_GROUP_SIZE inputs. A group is [step][column] 32-bit words.
A word holds one column's weights for 1, 2, 4 or 8 consecutive inputs.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol

from llvmlite import ir

from forerun.backends.cpu.builder import I32, Builder, Pointer, Value
from forerun.backends.cpu.isa import Isa

QUANTIZATION_GROUP_SIZE = 64
# Inputs are encoded as [chunk][row][group]. A panel's weights for one chunk stay in the L1 cache
# while every tile of rows uses them.
GROUPS_PER_CHUNK = 4


@dataclass(frozen=True)
class WeightGroups:
    """Addresses packed weights by group. Groups alternate between two sequential memory streams,
    since a core fetches two streams faster than one."""

    start: Pointer  # bytes
    group_bytes: int
    stream_stride: Value | int  # bytes from the first stream to the second
    first_group: Value  # the absolute index of `self[0]`

    def __getitem__(self, group: Value | int) -> Pointer:
        group_index = self.first_group + group
        return self.start + (
            (group_index >> 1) * self.group_bytes + (group_index & 1) * self.stream_stride
        )

    def skip_groups(self, count: Value) -> "WeightGroups":
        return replace(self, first_group=self.first_group + count)


@dataclass(frozen=True)
class PanelProduct:
    """The work of one panel on one chunk: totals[row][column] += x[row] . weights[column]."""

    row_count: Value
    group_count: Value
    weights: WeightGroups
    x: Pointer  # bytes
    totals: Pointer
    column_count: int
    row_bytes: int  # from one row of x to the next
    prefetch: Callable[[int], None]  # A tile calls it with each count of weight bytes it reads.
    tile_rows: Value

    def iterate_tiles(self, max_rows: int) -> Iterator[tuple[int, "PanelProduct"]]:
        """Builds a loop over tiles of rows, with a body for each size up to `max_rows`."""
        builder = self.row_count.builder
        for row in builder.range(0, self.row_count, self.tile_rows):
            x = self.x + row * self.row_bytes
            totals = self.totals + row * self.column_count
            for tile_row_count in builder.switch(
                (self.row_count - row).min(self.tile_rows), range(1, max_rows + 1)
            ):
                yield tile_row_count, replace(self, x=x, totals=totals)

    def create_input_loader(
        self, element_type: ir.Type, word_index: Value | int
    ) -> Callable[[int], Value]:
        """A function that loads one 32-bit word of x for a given row of a tile."""
        return lambda row: (self.x.view(element_type) + word_index)[row * self.row_bytes // 4]


class WeightFormat(Protocol):
    def get_weight_group_bytes(self, isa: Isa) -> int:
        """Bytes of one panel's weights for one group."""

    def get_input_group_bytes(self, isa: Isa) -> int:
        """Bytes of one row's encoded inputs for one group."""

    def encode(self, isa: Isa, x: Value, group: Pointer) -> None: ...

    def multiply(self, builder: Builder, isa: Isa, product: PanelProduct) -> None: ...


class PackableFormat(WeightFormat, Protocol):
    """A format that a kernel packs from floating-point weights."""

    def pack(self, isa: Isa, w: Value, group: Pointer, column: Value) -> Value | None:
        """Returns the residuals (exact minus packed weights), if the format stores them."""


def compute_input_index(row_count: Value, row: Value, group: Value) -> Value:
    """The index of a row's group in the encoded inputs, in units of groups."""
    chunk_row = group // GROUPS_PER_CHUNK * row_count + row
    return chunk_row * GROUPS_PER_CHUNK + group % GROUPS_PER_CHUNK


def scatter_column(words: Value, pointer: Pointer, column: Value, isa: Isa) -> None:
    """Write one column's words, one per step of the group at `pointer`."""
    target = pointer.view(words.element_type) + column
    for step in range(words.lane_count):
        target[step * isa.panel_width] = words[step]


def load_panel_words(pointer: Pointer, isa: Isa) -> list[Value]:
    """Load one step of a group, as `isa.vector_count` vectors."""
    return [
        (pointer.view(I32) + vector * isa.lane_count).load(isa.lane_count)
        for vector in range(isa.vector_count)
    ]
