"""The base of the integer formats, which have a scale per group of weights and of inputs.

A group of weights is its words, then a bfloat16 scale per column. A group of inputs is its words,
one word with the accumulators' initial value, and a float32 scale.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace

from forerun.backends.cpu.builder import F32, I16, I32, Builder, Pointer, Value
from forerun.backends.cpu.formats.base import (
    QUANTIZATION_GROUP_SIZE,
    PanelProduct,
    load_panel_words,
    scatter_column,
)
from forerun.backends.cpu.isa import Isa
from forerun.backends.cpu.kernels.numerics import load_floats, to_bfloat16
from forerun.backends.cpu.kernels.tile import Tile

_UNROLL_COUNT = 2  # input steps per iteration of the inner loop


class ScaledFormat(ABC):
    bits: int  # of a weight
    input_bits: int

    @abstractmethod
    def dot(self, isa: Isa, total: Value, x: Value, w: Value) -> Value: ...

    def has_int16_sums(self, isa: Isa) -> bool:
        """Whether sums have two 16-bit lanes per column, rather than one of 32 bits."""
        return False

    def unpack(self, isa: Isa, words: Value, part: int) -> Value:
        """Expand one `part` of the packed `words` to `input_bits` per weight."""
        return words

    def get_weight_group_bytes(self, isa: Isa) -> int:
        return (QUANTIZATION_GROUP_SIZE * self.bits // 8 + 2) * isa.panel_width

    def get_input_group_bytes(self, isa: Isa) -> int:
        return QUANTIZATION_GROUP_SIZE * self.input_bits // 8 + 8

    def multiply(self, builder: Builder, isa: Isa, product: PanelProduct) -> None:
        for row_count, tile_product in product.iterate_tiles(isa.max_tile_rows):
            for group in builder.range(0, tile_product.group_count):
                x = tile_product.x + group * self.get_input_group_bytes(isa)
                self._multiply_group(
                    isa, row_count, tile_product.weights[group], replace(tile_product, x=x)
                )

    def store_weights(
        self, isa: Isa, codes: Value, scale: Value, group: Pointer, column: Value
    ) -> None:
        scatter_column(codes.view(I32), group, column, isa)
        self.get_scale_pointer(isa, group).view(I16)[column] = to_bfloat16(scale)

    def store_inputs(self, codes: Value, initial_sum: Value, scale: Value, group: Pointer) -> None:
        code_bytes = QUANTIZATION_GROUP_SIZE * self.input_bits // 8
        group[0] = codes
        group[code_bytes] = initial_sum
        group[code_bytes + 4] = scale

    def get_scale_pointer(self, isa: Isa, group: Pointer) -> Pointer:
        return group + QUANTIZATION_GROUP_SIZE * self.bits // 8 * isa.panel_width

    @property
    def input_word_count(self) -> int:
        """32-bit words of codes in a group of inputs."""
        return QUANTIZATION_GROUP_SIZE * self.input_bits // 32

    def sum_group(
        self, isa: Isa, row_count: int, group: Pointer, product: PanelProduct
    ) -> Iterable[tuple[int, int, Value]]:
        """The integer sums of one tile over one group, as (row, vector, sums)."""
        builder = group.builder
        part_count = self.input_bits // self.bits
        load_initial_sum = product.create_input_loader(I32, self.input_word_count)
        sum_type = I16 if self.has_int16_sums(isa) else I32
        tile = Tile(
            builder,
            row_count,
            isa.vector_count,
            lambda row, _: load_initial_sum(row).splat(isa.lane_count).view(sum_type),
        )
        for iteration in builder.range(0, self.input_word_count // _UNROLL_COUNT):
            for offset in range(0, _UNROLL_COUNT, part_count):
                product.prefetch(4 * isa.panel_width)
                step = iteration * (_UNROLL_COUNT // part_count) + offset // part_count
                for part in range(part_count):
                    packed = load_panel_words(group + step * (4 * isa.panel_width), isa)
                    x = product.create_input_loader(I32, iteration * _UNROLL_COUNT + offset + part)
                    weights = [self.unpack(isa, w, part) for w in packed]
                    tile.accumulate(lambda *operands: self.dot(isa, *operands), x, weights)
                    tile.pin_to_registers()
        return tile

    def _multiply_group(
        self, isa: Isa, row_count: int, group: Pointer, product: PanelProduct
    ) -> None:
        builder = group.builder
        sums = self.sum_group(isa, row_count, group, product)
        product.prefetch(2 * isa.panel_width)
        scale_pointer = self.get_scale_pointer(isa, group)
        starts = range(0, isa.panel_width, isa.lane_count)
        scales = [load_floats(scale_pointer, "bfloat16", start, isa.lane_count) for start in starts]
        load_input_scale = product.create_input_loader(F32, self.input_word_count + 1)
        for row, vector, total in sums:
            if self.has_int16_sums(isa):
                total = isa.dot_int16(total, builder.constant([1] * total.lane_count, I16))
            target = product.totals + (row * isa.panel_width + vector * isa.lane_count)
            scaled_total = total.to(F32) * scales[vector]
            target[0] = scaled_total.fma(load_input_scale(row), target.load(isa.lane_count))


def round_to_int32(x: Value) -> Value:
    return x.call_intrinsic("rint").to(I32)
