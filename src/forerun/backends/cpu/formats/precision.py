"""Keeps the fixed-point format's error within that of bfloat16 arithmetic.

A group of inputs shares one quantization step, so an outlier coarsens its neighbors. That matters
only where the weights cancel the outlier, which shows in the outputs: they are small against the
quantization noise. So each row's outputs in a panel are compared with that noise, and recomputed
from the float32 inputs if bfloat16's rounding would add less. The decision depends on that row and
panel alone, which keeps results batch invariant.

The noise variance of an output is sum(step[group] ** 2 * energy[group, column]) / 12, where an
energy is a sum of squared weights. A panel's noise model bounds energy[group, column] by
column_energy[column] * group_fraction[group], and stores those two float32 vectors in that order.
"""

from forerun.backends.base import MAX_ROWS
from forerun.backends.cpu.builder import F32, I64, Builder, Pointer, Value
from forerun.backends.cpu.formats.base import (
    QUANTIZATION_GROUP_SIZE,
    WeightGroups,
    load_panel_words,
)
from forerun.backends.cpu.formats.fixed import FixedPointFormat
from forerun.backends.cpu.isa import Isa
from forerun.backends.cpu.kernels.numerics import load_floats
from forerun.backends.cpu.kernels.tile import Tile, multiply_add

GROUP_VECTOR_LANES = 8  # Vectors with one entry per group are zero-padded to a multiple of this.
# Rounding y to bfloat16 has a variance of 0.54 * 2 ** -14 * y ** 2 / 12, averaged over
# significands. A bfloat16 product rounds twice: its inputs and its output.
_BFLOAT16_VARIANCE = 2 * 0.54 * 2.0**-14
# Some outputs are near zero by chance. The limit is under half a panel, since a gated panel
# holds the columns of two matrices.
_MAX_NOISY_FRACTION = 3 / 8
_MIN_ENERGY = 1e-30  # Added to each energy, so that underflow overestimates the noise.
_TILE_ROWS = 2


def pad_group_count[Count: (int, Value)](group_count: Count) -> Count:
    return (group_count + (GROUP_VECTOR_LANES - 1)) & -GROUP_VECTOR_LANES


def build_noise_model(
    builder: Builder, isa: Isa, weights: WeightGroups, group_count: Value, noise_model: Pointer
) -> None:
    """Write the noise model of one packed panel."""
    column_energy = builder.create_variable(builder.zeros(isa.panel_width))
    energies = builder.allocate_array(
        F32, FixedPointFormat.max_input_count // QUANTIZATION_GROUP_SIZE * isa.panel_width
    )
    for group in builder.range(0, group_count):
        sums = [
            builder.create_variable(builder.zeros(isa.lane_count)) for _ in range(isa.vector_count)
        ]
        for pair in builder.range(0, QUANTIZATION_GROUP_SIZE // 2):
            for vectors in _decode_pair(isa, weights[group], pair):
                for total, codes in zip(sums, vectors, strict=True):
                    total.value = codes.fma(codes, total.value)
        for vector, scale in enumerate(_load_scales(isa, weights[group])):
            energy = sums[vector].value * scale * scale + _MIN_ENERGY
            energies[group * isa.panel_width + vector * isa.lane_count] = energy
        column_energy.value += (energies + group * isa.panel_width).load(isa.panel_width)
    noise_model[0] = column_energy.value
    for group in builder.range(0, group_count):
        fractions = (energies + group * isa.panel_width).load(isa.panel_width) / column_energy.value
        noise_model[isa.panel_width + group] = fractions.reduce(Value.max)


def find_noisy_rows(
    builder: Builder,
    isa: Isa,
    totals: Pointer,
    row_count: Value,
    group_count: Value,
    squared_steps: Pointer,
    noise_model: Pointer,
) -> tuple[Pointer, Value]:
    """The indices of the rows of totals[row][column] that exceed the bound, and their count."""
    indices = builder.allocate_array(I64, MAX_ROWS)
    count = builder.create_variable(0)
    stride = pad_group_count(group_count)
    for row in builder.range(0, row_count):
        weighted = builder.create_variable(builder.zeros(GROUP_VECTOR_LANES))
        for group in builder.range(0, stride, GROUP_VECTOR_LANES):
            steps = (squared_steps + (row * stride + group)).load(GROUP_VECTOR_LANES)
            fractions = (noise_model + (group + isa.panel_width)).load(GROUP_VECTOR_LANES)
            weighted.value = steps.fma(fractions, weighted.value)
        noise = noise_model.load(isa.panel_width) * weighted.value.sum()
        outputs = (totals + row * isa.panel_width).load(isa.panel_width)
        # Strict, so that an overflow, an underflow or a NaN on both sides counts as noisy.
        is_precise = noise < outputs * outputs * _BFLOAT16_VARIANCE
        noisy_count = (is_precise ^ 1).count_true()
        with builder.if_then(noisy_count > int(_MAX_NOISY_FRACTION * isa.panel_width)):
            indices[count.value] = row
            count.value += 1
    return indices, count.value


def recompute_rows(
    builder: Builder,
    isa: Isa,
    totals: Pointer,
    rows: tuple[Pointer, Value],
    group_count: Value,
    inputs: Pointer,
    weights: WeightGroups,
    bias: Pointer,
) -> None:
    """totals[row] = bias + inputs[row] . weights in float32, for `rows` as (indices, count)."""
    indices, count = rows
    for tile_start in builder.range(0, count, _TILE_ROWS):
        # A partial tile repeats its last row.
        tile_indices = [indices[(tile_start + row).min(count - 1)] for row in range(_TILE_ROWS)]
        sources = [inputs + index * group_count * QUANTIZATION_GROUP_SIZE for index in tile_indices]
        results = Tile.load(bias, 0, _TILE_ROWS, isa.vector_count, isa.lane_count)
        for group in builder.range(0, group_count):
            # Even and odd inputs have separate sums, to hide the multiply-add's latency.
            even, odd = (
                Tile(
                    builder,
                    _TILE_ROWS,
                    isa.vector_count,
                    lambda row, vector: builder.zeros(isa.lane_count),
                )
                for _ in range(2)
            )
            for pair in builder.range(0, QUANTIZATION_GROUP_SIZE // 2):
                for parity, codes in enumerate(_decode_pair(isa, weights[group], pair)):
                    x = [
                        source[group * QUANTIZATION_GROUP_SIZE + pair * 2 + parity]
                        for source in sources
                    ]
                    tile = odd if parity else even
                    tile.accumulate(multiply_add, x.__getitem__, codes)
            scales = _load_scales(isa, weights[group])
            for (row, vector, even_sum), (_, _, odd_sum) in zip(even, odd, strict=True):
                results[row, vector].value = (even_sum + odd_sum).fma(
                    scales[vector], results[row, vector].value
                )
        for row, vector, total in results:
            totals[tile_indices[row] * isa.panel_width + vector * isa.lane_count] = total


def _load_scales(isa: Isa, group: Pointer) -> list[Value]:
    """The factors from `_decode_pair`'s codes to weights."""
    scales = FixedPointFormat().get_scale_pointer(isa, group)
    starts = range(0, isa.panel_width, isa.lane_count)
    return [load_floats(scales, "bfloat16", start, isa.lane_count) * 2.0**-16 for start in starts]


def _decode_pair(isa: Isa, group: Pointer, pair: Value) -> list[list[Value]]:
    """2 ** 16 times the codes of inputs 2 * pair and 2 * pair + 1, as float32 [input][vector]."""
    words = load_panel_words(group + pair * (4 * isa.panel_width), isa)
    return [[(word << 16).to(F32) for word in words], [(word & -65536).to(F32) for word in words]]
