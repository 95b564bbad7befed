"""Multiplies a checkpoint's quantized weights as they are stored: see stored_layout.py.

The weights can't be transformed, so nothing spreads an input's outlier. Instead each block of 16
or 32 inputs has its own 8-bit scale. An encoded block is its codes, then three words: the
accumulators' initial value, the scale, and the sum of the rounded inputs.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from forerun.backends.cpu.builder import F32, I8, I16, I32, Builder, Pointer, Value
from forerun.backends.cpu.formats.base import (
    GROUPS_PER_CHUNK,
    QUANTIZATION_GROUP_SIZE,
    PanelProduct,
    WeightGroups,
    load_panel_words,
)
from forerun.backends.cpu.formats.floats import FloatFormat
from forerun.backends.cpu.formats.quantized import quantize_group
from forerun.backends.cpu.formats.stored_layout import ONE_COLUMN_ISA, STEPS_PER_GROUP, StoredLayout
from forerun.backends.cpu.isa import Isa
from forerun.backends.cpu.kernels.tile import Tile
from forerun.backends.quantization import QuantizationFormat

_MAX_INT16 = 32767
_INITIAL_SUM, _SCALE, _INPUT_SUM = range(3)  # the words after a block's codes
_INTERLEAVED_ORDER = [16 * (lane // 2 % 2) + 2 * (lane // 4) + lane % 2 for lane in range(32)]

# (group, first step of a block, step in the block) -> that step's vectors of weight bytes
WeightLoader = Callable[[Value, Value, int], list[Value]]


class StoredIntegerFormat:
    def __init__(self, quantization: QuantizationFormat) -> None:
        self._format = quantization
        self._layout = StoredLayout(quantization)
        # Unsigned codes of over 4 bits would overflow 16-bit sums. So the kernel multiplies
        # level - center, and adds center * scale to the offset.
        is_unsigned = quantization.offset_dtype and not quantization.zero_point
        self._center = 1 << quantization.bits - 1 if is_unsigned and quantization.bits > 4 else 0
        self._levels = (quantization.compute_levels().astype(int) - self._center).tolist()
        self._max_level = int(np.abs(self._levels).max())

    def get_weight_group_bytes(self, isa: Isa) -> int:
        return self._layout.column_bytes * isa.panel_width

    def get_input_group_bytes(self, isa: Isa) -> int:
        block_size = self._get_block_size(isa)
        return QUANTIZATION_GROUP_SIZE // block_size * (block_size + 12)

    def encode(self, isa: Isa, x: Value, group: Pointer) -> None:
        block_size = self._get_block_size(isa)
        for index, start in enumerate(range(0, QUANTIZATION_GROUP_SIZE, block_size)):
            values = x[start : start + block_size]
            if self._layout.interleaves_groups(isa):
                values = values.shuffle(_INTERLEAVED_ORDER)
            codes, scale = quantize_group(values, self._compute_step(isa, values))
            # The initial sum cancels the contribution of the weight bytes' zero point.
            correction = codes.sum(4) * -self._get_byte_offset(isa)
            block = group + index * (block_size + 12)
            block[0] = codes.to(I8)
            words = (block + block_size).view(I32)
            if isa.byte_dot == "pairs":
                words[_INITIAL_SUM] = (correction[0::2] + correction[1::2]).to(I16)
            else:
                words[_INITIAL_SUM] = correction.sum()
            words[_SCALE] = scale
            words[_INPUT_SUM] = codes.sum().to(F32)

    def multiply(self, builder: Builder, isa: Isa, product: PanelProduct) -> None:
        """A few tiles unpack codes in their inner loops. More share an unpacked copy."""
        max_rows = self._get_max_tile_rows(isa)
        tile_count = (product.row_count + (max_rows - 1)) // max_rows
        product = replace(product, tile_rows=(product.row_count + tile_count - 1) // tile_count)
        terms = self._decode_terms(builder, isa, product)

        def load_packed(group: Value, first_step: Value, step: int) -> list[Value]:
            codes = self._layout.load_codes(isa, product.weights[group], first_step, step)
            return [self._convert_to_bytes(isa, words) for words in codes]

        if self._format.bits == 8:
            self._multiply_tiles(isa, product, terms, load_packed)
            return
        has_few_tiles = tile_count <= (2 if self._format.bits == 4 else 1)
        with builder.if_then(has_few_tiles):
            self._multiply_tiles(isa, product, terms, load_packed)
        with builder.if_then(has_few_tiles.equals(0)):
            self._multiply_tiles(isa, product, terms, _unpack_chunk(isa, product, load_packed))

    def _get_max_tile_rows(self, isa: Isa) -> int:
        """4-bit codes are unpacked in the inner loop, for which a full tile has no registers."""
        return isa.max_tile_rows * 5 // 6 if self._format.bits == 4 else isa.max_tile_rows

    def _get_block_size(self, isa: Isa) -> int:
        """Inputs in one integer sum. With wide levels, 16-bit sums of 32 need coarse inputs."""
        if self._layout.interleaves_groups(isa):
            return 2 * self._format.group_size
        is_wide = isa.byte_dot == "pairs" and self._max_level > 16
        return 16 if is_wide else self._format.group_size

    def _get_inputs_per_term(self, isa: Isa) -> int:
        return max(self._format.group_size, self._get_block_size(isa))

    def _get_byte_offset(self, isa: Isa) -> int:
        """What a weight's byte exceeds its level by. x86 multiplies unsigned by signed bytes."""
        needs_all_bits = self._max_level > 64
        return 0 if needs_all_bits and not isa.byte_offset else -int(min(self._levels))

    def _convert_to_bytes(self, isa: Isa, codes: Value) -> Value:
        byte_offset = self._get_byte_offset(isa)
        if self._format.codebook:
            table = [(level + byte_offset + 128) % 256 - 128 for level in self._levels]
            return isa.lookup_bytes(table, codes.view(I8)).view(I32)
        is_signed = self._format.bits == 8 and not byte_offset
        return (codes.view(I8) ^ -128).view(I32) if is_signed else codes

    def _compute_step(self, isa: Isa, values: Value) -> Value:
        """The finest scale that keeps a block's 8-bit codes, and sums of them, in range."""
        step = abs(values).reduce(Value.max) * (1 / 127)
        if isa.byte_dot == "pairs":
            # Each bound leaves room for every code to be rounded up by a half.
            max_pair = _MAX_INT16 // (max(self._levels) + self._get_byte_offset(isa))
            if max_pair < 2 * 127:  # A pair's sum saturates, unless its products differ in sign.
                pairs = abs(values + values.shuffle(i ^ 1 for i in range(values.lane_count)))
                step = (pairs.reduce(Value.max) * (1 / (max_pair - 1))).max(step)
            lane_size = values.lane_count // 2
            max_norm = _MAX_INT16 // self._max_level
            if max_norm < lane_size * 127:  # A 16-bit lane sums half of a block.
                magnitudes = abs(values).sum(4)
                norm = (magnitudes[0::2] + magnitudes[1::2]).reduce(Value.max)
                step = (norm * (1 / (max_norm - lane_size / 2))).max(step)
        return step + 1e-18

    def _decode_terms(self, builder: Builder, isa: Isa, product: PanelProduct) -> Pointer:
        """A chunk's float32 [group][entry of `GroupTerms`][scale, offset][column]."""
        term_count = QUANTIZATION_GROUP_SIZE // self._get_inputs_per_term(isa)
        stride = 2 * isa.panel_width
        terms = builder.allocate_array(F32, GROUPS_PER_CHUNK * term_count * stride)
        loaders = [
            self._layout.create_term_loader(isa, product.weights, vector)
            for vector in range(isa.vector_count)
        ]
        for group in builder.range(0, product.group_count):
            for vector, load_terms in enumerate(loaders):
                for index, (scale, offset) in enumerate(load_terms(group)):
                    target = terms + (group * term_count + index) * stride + vector * isa.lane_count
                    target[0] = scale
                    if offset is not None:
                        shifted = scale.fma(float(self._center), offset) if self._center else offset
                        target[isa.panel_width] = shifted
        return terms

    def _multiply_tiles(
        self, isa: Isa, product: PanelProduct, terms: Pointer, load_weights: WeightLoader
    ) -> None:
        builder = terms.builder
        block_size = self._get_block_size(isa)
        block_count = QUANTIZATION_GROUP_SIZE // block_size
        for row_count, tile_product in product.iterate_tiles(self._get_max_tile_rows(isa)):
            for group in builder.range(0, product.group_count):
                product.prefetch(
                    (self._layout.column_bytes - self._layout.code_bytes) * isa.panel_width
                )
                for block in builder.range(0, block_count):
                    product.prefetch(self._layout.code_bytes * isa.panel_width // block_count)
                    index = group * block_count + block
                    inputs = replace(tile_product, x=tile_product.x + index * (block_size + 12))
                    tile = self._create_tile(isa, row_count, inputs)
                    for step in range(block_size // 4):
                        weights = load_weights(group, block * (block_size // 4), step)
                        x = inputs.create_input_loader(I32, step)
                        tile.accumulate(isa.dot_bytes, x, weights)
                        tile.pin_to_registers()
                    term_index = index // (self._get_inputs_per_term(isa) // block_size)
                    self._add_sums(isa, tile, inputs, terms + term_index * (2 * isa.panel_width))

    def _create_tile(self, isa: Isa, row_count: int, inputs: PanelProduct) -> Tile:
        builder = inputs.x.builder
        load_sum = inputs.create_input_loader(I32, self._get_block_size(isa) // 4 + _INITIAL_SUM)

        def load_initial_sum(row: int, vector: int) -> Value:
            word = load_sum(row) if self._get_byte_offset(isa) else builder.constant(0, I32)
            return word.splat(isa.lane_count).view(I16 if isa.byte_dot == "pairs" else I32)

        return Tile(builder, row_count, isa.vector_count, load_initial_sum)

    def _add_sums(self, isa: Isa, tile: Tile, inputs: PanelProduct, terms: Pointer) -> None:
        """totals += input scale * (scale * sum + offset * input sum)"""
        word_count = self._get_block_size(isa) // 4
        load_input_scale = inputs.create_input_loader(F32, word_count + _SCALE)
        load_input_sum = inputs.create_input_loader(F32, word_count + _INPUT_SUM)
        for row, vector, total in tile:
            if vector == 0:
                input_scale, input_sum = load_input_scale(row), load_input_sum(row)
            scales = terms + vector * isa.lane_count
            if self._layout.interleaves_groups(isa):
                total = isa.dot_int16(total, (scales + isa.panel_width).load(isa.lane_count))
            elif isa.byte_dot == "pairs":
                total = isa.dot_int16(total, total.builder.constant([1] * total.lane_count, I16))
            value = total.to(F32) * scales.load(isa.lane_count)
            if self._format.offset_dtype:
                value = (scales + isa.panel_width).load(isa.lane_count).fma(input_sum, value)
            target = inputs.totals + (row * isa.panel_width + vector * isa.lane_count)
            target[0] = value.fma(input_scale, target.load(isa.lane_count))


def _unpack_chunk(isa: Isa, product: PanelProduct, load_packed: WeightLoader) -> WeightLoader:
    """Copy a chunk's weight bytes to the stack, and return a loader of the copy."""
    builder = product.x.builder
    buffer = builder.allocate_array(I32, GROUPS_PER_CHUNK * STEPS_PER_GROUP * isa.panel_width)

    def locate_step(group: Value, first_step: Value, step: int) -> Pointer:
        return buffer + (group * STEPS_PER_GROUP + first_step + step) * isa.panel_width

    for group in builder.range(0, product.group_count):
        for first_step in builder.range(0, STEPS_PER_GROUP, 8):
            steps = [load_packed(group, first_step, step) for step in range(8)]
            for step, vectors in enumerate(steps):
                for vector, words in enumerate(vectors):
                    locate_step(group, first_step, step)[vector * isa.lane_count] = words
    return lambda *position: load_panel_words(locate_step(*position), isa)


@dataclass(frozen=True)
class StoredFloatFormat:
    """For levels that aren't small integers: dequantizes a chunk, and multiplies in float32."""

    quantization: QuantizationFormat

    def get_weight_group_bytes(self, isa: Isa) -> int:
        return StoredLayout(self.quantization).column_bytes * isa.panel_width

    def get_input_group_bytes(self, isa: Isa) -> int:
        return FloatFormat("float32").get_input_group_bytes(isa)

    def encode(self, isa: Isa, x: Value, group: Pointer) -> None:
        FloatFormat("float32").encode(isa, x, group)

    def multiply(self, builder: Builder, isa: Isa, product: PanelProduct) -> None:
        group_bytes = FloatFormat("float32").get_weight_group_bytes(isa)
        buffer = builder.allocate_array(I8, GROUPS_PER_CHUNK * group_bytes)
        dequantize_chunk(isa, self.quantization, product.weights, product.group_count, buffer)
        weights = WeightGroups(buffer, 2 * group_bytes, group_bytes, builder.to_value(0))
        # A quarter of the bytes is 8 bits a weight. `prefetch` rounds down to multiples of 32.
        float_product = replace(
            product, weights=weights, prefetch=lambda count: product.prefetch(max(count // 4, 32))
        )
        FloatFormat("float32").multiply(builder, isa, float_product)


def dequantize_chunk(
    isa: Isa,
    quantization: QuantizationFormat,
    chunk: WeightGroups,
    group_count: Value,
    output: Pointer,
) -> None:
    """Write the chunk's exact weights to `output`, as float32 [input][column]."""
    builder = output.builder
    layout = StoredLayout(quantization)
    loaders = [layout.create_term_loader(isa, chunk, vector) for vector in range(isa.vector_count)]
    for group in builder.range(0, group_count):
        terms = [load_terms(group) for load_terms in loaders]
        for step in range(STEPS_PER_GROUP):
            codes = layout.load_codes(isa, chunk[group], builder.to_value(0), step)
            for vector, words in enumerate(codes):
                scale, offset = terms[vector][4 * step // quantization.group_size]
                for byte in builder.range(0, 4):
                    code = words >> (byte * 8).to(I32) & 255
                    weight = _convert_to_level(isa, quantization, code) * scale
                    row = group * QUANTIZATION_GROUP_SIZE + byte + 4 * step
                    target = output.view(F32) + row * isa.panel_width + vector * isa.lane_count
                    target[0] = weight if offset is None else weight + offset


def dequantize_row(
    quantization: QuantizationFormat, table: Pointer, row: Value, width: Value, output: Pointer
) -> None:
    """Write `width` float32 weights of `table`, which is one stream of one-column panels."""
    group_bytes = StoredLayout(quantization).column_bytes
    group_count = width // QUANTIZATION_GROUP_SIZE
    groups = WeightGroups(table, 2 * group_bytes, group_bytes, row * group_count)
    for group in table.builder.range(0, group_count, GROUPS_PER_CHUNK):
        dequantize_chunk(
            ONE_COLUMN_ISA,
            quantization,
            groups.skip_groups(group),
            (group_count - group).min(GROUPS_PER_CHUNK),
            output + group * QUANTIZATION_GROUP_SIZE,
        )


def _convert_to_level(isa: Isa, quantization: QuantizationFormat, code: Value) -> Value:
    """`code` is int32."""
    if quantization.is_float8:
        # A float32 with the same exponent and mantissa fields is smaller by 2 ** 120.
        return ((code & 0x80) << 24 | (code & 0x7F) << 20).view(F32) * 2.0**120
    if quantization.codebook:
        return isa.lookup_bytes(list(quantization.codebook), code.view(I8))[0::4].to(F32)
    return (code - quantization.zero_point).to(F32)
