"""Unquantized weights, multiplied in floating point."""

from dataclasses import dataclass, replace

from forerun.backends.cpu.builder import F32, I16, I32, Builder, Pointer, Value
from forerun.backends.cpu.formats.base import (
    QUANTIZATION_GROUP_SIZE,
    PanelProduct,
    load_panel_words,
    scatter_column,
)
from forerun.backends.cpu.isa import Isa
from forerun.backends.cpu.kernels.numerics import DTYPE_BYTES, load_floats, to_bfloat16, to_float16
from forerun.backends.cpu.kernels.tile import Tile, multiply_add


@dataclass(frozen=True)
class FloatFormat:
    """Sums are float32. So are inputs, except that AVX-512's bfloat16 dot product rounds them."""

    dtype: str

    def get_weight_group_bytes(self, isa: Isa) -> int:
        return QUANTIZATION_GROUP_SIZE * isa.panel_width * DTYPE_BYTES[self.dtype]

    def get_input_group_bytes(self, isa: Isa) -> int:
        return QUANTIZATION_GROUP_SIZE * (2 if self._uses_bf16_dot(isa) else 4)

    def pack(self, isa: Isa, w: Value, group: Pointer, column: Value) -> None:
        if self.dtype == "bfloat16":
            w = (w.view(I32) >> 16).to(I16).view(I32)
        scatter_column(to_float16(w) if self.dtype == "float16" else w, group, column, isa)

    def encode(self, isa: Isa, x: Value, group: Pointer) -> None:
        group[0] = to_bfloat16(x) if self._uses_bf16_dot(isa) else x

    def multiply(self, builder: Builder, isa: Isa, product: PanelProduct) -> None:
        pair_bytes = 2 * isa.panel_width * DTYPE_BYTES[self.dtype]
        for row_count, tile_product in product.iterate_tiles(isa.max_tile_rows):
            # Each chunk is summed from zero, which rounds less than one long running sum.
            tile = Tile(
                builder,
                row_count,
                isa.vector_count,
                lambda row, vector: builder.zeros(isa.lane_count),
            )
            for group in builder.range(0, tile_product.group_count):
                weights = tile_product.weights[group]
                x = tile_product.x + group * self.get_input_group_bytes(isa)
                for pair in builder.range(0, QUANTIZATION_GROUP_SIZE // 2):
                    tile_product.prefetch(pair_bytes)
                    self._accumulate_pair(
                        isa, tile, weights + pair * pair_bytes, replace(tile_product, x=x), pair
                    )
            for row, vector, total in tile:
                target = tile_product.totals + (row * isa.panel_width + vector * isa.lane_count)
                target[0] = target.load(isa.lane_count) + total

    def _accumulate_pair(
        self, isa: Isa, tile: Tile, weights: Pointer, tile_product: PanelProduct, pair: Value
    ) -> None:
        if self._uses_bf16_dot(isa):
            tile.accumulate(
                isa.dot_bf16,
                tile_product.create_input_loader(I32, pair),
                load_panel_words(weights, isa),
            )
        else:
            for parity in (0, 1):
                widened = self._load_as_float32(isa, weights, parity)
                tile.accumulate(
                    multiply_add, tile_product.create_input_loader(F32, pair * 2 + parity), widened
                )

    def _load_as_float32(self, isa: Isa, pair: Pointer, parity: int) -> list[Value]:
        if self.dtype == "bfloat16":
            return [
                (w & -65536 if parity else w << 16).view(F32) for w in load_panel_words(pair, isa)
            ]
        starts = range(parity * isa.panel_width, (parity + 1) * isa.panel_width, isa.lane_count)
        return [load_floats(pair, self.dtype, start, isa.lane_count) for start in starts]

    def _uses_bf16_dot(self, isa: Isa) -> bool:
        return self.dtype == "bfloat16" and isa.has_bf16_dot
