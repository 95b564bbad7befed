"""The lossy formats: 8-bit or 4-bit weights against 8-bit inputs.

Both operands are first rotated by a Hadamard transform over each group. That preserves their
product and distributes an outlier over the group, so it no longer forces a coarse scale.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from forerun.backends.cpu.builder import F32, I8, I16, I32, I64, Builder, Pointer, Value
from forerun.backends.cpu.formats.base import (
    GROUPS_PER_CHUNK,
    QUANTIZATION_GROUP_SIZE,
    PanelProduct,
    WeightGroups,
    load_panel_words,
)
from forerun.backends.cpu.formats.scaled import ScaledFormat
from forerun.backends.cpu.isa import Isa
from forerun.backends.cpu.kernels.numerics import apply_hadamard
from forerun.backends.cpu.kernels.tile import Tile

# AVX2 sums byte products in 16-bit lanes, two lanes to a column. By Cauchy-Schwarz a lane's sum
# fits if the L2 norms of its 32 weights and of its 32 inputs are each at most sqrt(32767) = 181.
# Rounding adds under 3 to a norm.
_MAX_LANE_NORM = 178.0
# Levels for 4-bit weights, spaced for the near-Gaussian distribution after the transform.
# 31 * sqrt(32) is within _MAX_LANE_NORM.
INT4_LEVELS = (-31, -24, -19, -15, -11, -8, -5, -2, 1, 4, 7, 10, 14, 18, 23, 29)
# Candidate values for a group's largest-magnitude weight after scaling. The best fit is kept.
_PEAK_LEVELS = (-34.0, -31.0, -28.0, 29.0, 26.0)
_MIN_I8MM_ROWS = 3  # With fewer, interleaving the weights costs as much as `smmla` saves.


class Int8Format(ScaledFormat):
    bits = input_bits = 8

    def dot(self, isa: Isa, total: Value, x: Value, w: Value) -> Value:
        return isa.dot_bytes(total, x, w)

    def has_int16_sums(self, isa: Isa) -> bool:
        return isa.byte_dot == "pairs"

    def pack(self, isa: Isa, w: Value, group: Pointer, column: Value) -> None:
        w = apply_hadamard(w) * (1 / QUANTIZATION_GROUP_SIZE)
        # Rounded up to a bfloat16, so that the usual group's scale is stored without error.
        step = ((self._compute_step(isa, w).view(I32) + 0xFFFF) & -65536).view(F32)
        codes, scale = quantize_group(w, step)
        self.store_weights(isa, (codes + isa.byte_offset).to(I8), scale, group, column)

    def encode(self, isa: Isa, x: Value, group: Pointer) -> None:
        x = apply_hadamard(x)
        step = self._compute_step(isa, x)
        if self.has_int16_sums(isa):  # 255 * (|a| + |b|) must not saturate
            pair_magnitudes = abs(x) + abs(x).shuffle(
                lane ^ 1 for lane in range(QUANTIZATION_GROUP_SIZE)
            )
            step = (pair_magnitudes.reduce(Value.max) * (1 / 127)).max(step)
        codes, scale = quantize_group(x, step)
        # The initial sum cancels the contribution of the weights' zero point, `isa.byte_offset`.
        offset_correction = codes.sum(4) * -isa.byte_offset
        if self.has_int16_sums(isa):
            initial_sum = (offset_correction[0::2] + offset_correction[1::2]).to(I16)
        else:
            initial_sum = offset_correction.sum()
        self.store_inputs(codes.to(I8), initial_sum, scale, group)

    def sum_group(
        self, isa: Isa, row_count: int, group: Pointer, product: PanelProduct
    ) -> Iterable[tuple[int, int, Value]]:
        if "i8mm" in isa.features and self.bits == 8 and row_count >= _MIN_I8MM_ROWS:
            return _sum_group_with_i8mm(isa, row_count, group, product)
        return super().sum_group(isa, row_count, group, product)

    def _compute_step(self, isa: Isa, values: Value) -> Value:
        """The finest scale that keeps a group's 8-bit codes, and sums of them, in range."""
        step = abs(values).reduce(Value.max) * (1 / 127)
        if self.has_int16_sums(isa):
            squares = (values * values).sum(4)
            max_norm = (squares[0::2] + squares[1::2]).reduce(Value.max).call_intrinsic("sqrt")
            step = step.max(max_norm * (1 / _MAX_LANE_NORM))
        return step + 1e-18


class Int4Format(Int8Format):
    """A word's low nibbles are its first four weights, and its high nibbles the next four."""

    bits = 4

    def pack(self, isa: Isa, w: Value, group: Pointer, column: Value) -> None:
        levels, scale = _fit_levels(apply_hadamard(w) * (1 / QUANTIZATION_GROUP_SIZE))
        low_lanes = [lane for lane in range(QUANTIZATION_GROUP_SIZE) if lane % 8 < 4]
        codes = levels.shuffle(low_lanes) | levels.shuffle(lane + 4 for lane in low_lanes) << 4
        self.store_weights(isa, codes.to(I8), scale, group, column)

    def unpack(self, isa: Isa, words: Value, part: int) -> Value:
        table = [(level + isa.byte_offset + 128) % 256 - 128 for level in INT4_LEVELS]
        return isa.lookup_bytes(table, (words >> 4 * part & 0x0F0F0F0F).view(I8)).view(I32)

    def multiply(self, builder: Builder, isa: Isa, product: PanelProduct) -> None:
        """Small batches unpack weights in the inner loop. Larger ones unpack to int8 once."""
        # A full tile leaves no registers for the unpacking.
        has_few_rows = (product.tile_rows < isa.max_tile_rows) & (
            product.row_count < 2 * isa.max_tile_rows
        )
        with builder.if_then(has_few_rows):
            super().multiply(builder, isa, product)
        with builder.if_then(has_few_rows.equals(0)):
            int8_format = Int8Format()
            step_bytes = 4 * isa.panel_width
            group_bytes = int8_format.get_weight_group_bytes(isa)
            buffer = builder.allocate_array(I8, GROUPS_PER_CHUNK * group_bytes)
            unpacked = WeightGroups(
                buffer, group_bytes, GROUPS_PER_CHUNK // 2 * group_bytes, builder.to_value(0)
            )
            for group in builder.range(0, product.group_count):
                source = product.weights[group]
                target = unpacked[group]
                for step in range(QUANTIZATION_GROUP_SIZE // 8):
                    for vector, words in enumerate(
                        load_panel_words(source + step * step_bytes, isa)
                    ):
                        for part in (0, 1):
                            offset = (2 * step + part) * step_bytes + 4 * vector * isa.lane_count
                            target[offset] = self.unpack(isa, words, part)
                scales = self.get_scale_pointer(isa, source).load(2 * isa.panel_width)
                int8_format.get_scale_pointer(isa, target)[0] = scales
            is_even_step = itertools.cycle([True, False])

            def prefetch(byte_count: int) -> None:
                # Two int8 steps correspond to one int4 step.
                if byte_count < step_bytes or next(is_even_step):
                    product.prefetch(byte_count)

            int8_format.multiply(
                builder, isa, replace(product, weights=unpacked, prefetch=prefetch)
            )


def _sum_group_with_i8mm(
    isa: Isa, row_count: int, group: Pointer, product: PanelProduct
) -> list[tuple[int, int, Value]]:
    """An accumulator is 2 rows by 2 columns. An odd last row is paired with itself."""
    builder = group.builder
    step_bytes = 4 * isa.panel_width
    row_pairs = [(row, min(row + 1, row_count - 1)) for row in range(0, row_count, 2)]
    column_pair_count = isa.panel_width // 2
    tile = Tile(builder, len(row_pairs), column_pair_count, lambda *_: builder.zeros(4, I32))
    for step in builder.range(0, QUANTIZATION_GROUP_SIZE // 4, 2):
        product.prefetch(2 * step_bytes)
        rows = [
            (product.x + row * product.row_bytes + 4 * step).view(I64).load(1)
            for row in range(row_count)
        ]
        inputs = [rows[first].shuffle((0, 1), rows[second]) for first, second in row_pairs]
        even, odd = (load_panel_words(group + (step + i) * step_bytes, isa) for i in (0, 1))
        for column_pair in range(column_pair_count):
            vector, lane = divmod(2 * column_pair, 4)
            w = even[vector].shuffle((lane, lane + 4, lane + 1, lane + 5), odd[vector])
            for row_pair, x in enumerate(inputs):
                total = tile[row_pair, column_pair]
                total.value = isa.multiply_byte_matrices(total.value, x, w)
    sums = []
    for row, vector in itertools.product(range(row_count), range(isa.vector_count)):
        left, right = (tile[row // 2, 2 * vector + i].value for i in (0, 1))
        lanes = [2 * (row % 2) + lane for lane in (0, 1, 4, 5)]
        sums.append((row, vector, left.shuffle(lanes, right)))
    return sums


def quantize_group(values: Value, step: Value) -> tuple[Value, Value]:
    """The int32 codes of `values` in units of `step`, and their least-squares scale.

    The transform maps a single outlier to values of equal magnitude, which all round in the same
    direction. Only a fitted scale cancels that error.
    """
    codes = (values * (values.builder.constant(1.0, F32) / step)).call_intrinsic("rint")
    return codes.to(I32), (codes * values).sum() / (codes * codes).sum().max(1.0)


def select_by_nearest_level(values: Value, choices: Sequence[int]) -> Value:
    """The int32 entry of `choices` for each value's nearest of INT4_LEVELS. |values| <= 63."""
    # The midpoints between levels are multiples of 0.5, so doubled values compare as int8.
    halves = (values * 2.0).call_intrinsic("ceil").to(I32).to(I8)
    result = values.builder.constant(choices[0], I8)
    for (below, above), choice in zip(itertools.pairwise(INT4_LEVELS), choices[1:], strict=True):
        result = (halves > below + above).select(values.builder.constant(choice, I8), result)
    return result.to(I32)


def _fit_levels(values: Value) -> tuple[Value, Value]:
    """Each weight's index in INT4_LEVELS, and the scale, of either sign, with the least error."""
    builder = values.builder
    maximum = values.reduce(Value.max)
    minimum = values.reduce(Value.min)
    peak = (maximum + minimum > 0.0).select(maximum + 1e-18, minimum - 1e-18)

    peak_levels = builder.allocate_array(F32, len(_PEAK_LEVELS))
    peak_levels[0] = builder.constant(_PEAK_LEVELS, F32)
    best_gain = builder.create_variable(builder.constant(-1.0, F32))
    best_factor = builder.create_variable(builder.constant(0.0, F32))
    # The initial value remains only if it is NaN, which must reach the logits.
    scale = builder.create_variable(peak)
    for trial in builder.range(0, len(_PEAK_LEVELS)):
        factor = peak_levels[trial] / peak
        fitted = select_by_nearest_level(values * factor, INT4_LEVELS).to(F32)
        correlation = (fitted * values).sum()
        energy = (fitted * fitted).sum()
        with builder.if_then(correlation * correlation / energy > best_gain.value):
            best_gain.value = correlation * correlation / energy
            best_factor.value = factor
            scale.value = correlation / energy
    return select_by_nearest_level(values * best_factor.value, range(16)), scale.value
