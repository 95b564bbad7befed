"""Packs int4 weights with error feedback: see backends/error_feedback.py.

A work item is BLOCK_WIDTH output columns. Each is a lane of every vector, so its codes depend on
no other column, panel width or thread. Arrays on the stack are float32 [input or rank][column].
"""

from typing import Any, NamedTuple

from forerun.backends.cpu.builder import F32, I8, I16, I32, I64, Builder, Pointer, Value
from forerun.backends.cpu.formats.base import WeightGroups
from forerun.backends.cpu.formats.quantized import INT4_LEVELS, Int4Format, select_by_nearest_level
from forerun.backends.cpu.isa import Isa
from forerun.backends.cpu.kernels.linear import PackFields
from forerun.backends.cpu.kernels.numerics import apply_hadamard, load_floats, to_bfloat16
from forerun.backends.cpu.kernels.tile import Tile, multiply_add
from forerun.backends.error_feedback import GROUP_SIZE, MAX_RANK, RANK_ALIGNMENT

BLOCK_WIDTH = 64
# Candidate values for a group's largest-magnitude weight after scaling.
_PEAK_LEVELS = (-34.0, -31.5, -29.5, -27.5, -25.5, 32.0, 29.5, 27.5, 25.5)
# Further candidates, as multiples of the best scale so far. The last leaves that scale's levels.
_SCALE_FACTORS = (1.02, 0.98, 1.0)


class RoundingFields(NamedTuple):
    pack_fields: Any  # address of the `PackFields`
    rank: Any
    components: Any  # this and the remaining fields are `FeedbackMatrices`
    gains: Any
    couplings: Any
    costs: Any


def pack_with_feedback(builder: Builder, isa: Isa, dtype: str) -> None:
    op = builder.load_fields(builder.parameters[0], RoundingFields)
    matrix = builder.load_fields(op.pack_fields, PackFields)
    first_column = builder.parameters[1] * BLOCK_WIDTH
    state = builder.allocate_array(F32, MAX_RANK * BLOCK_WIDTH)
    errors, targets, levels = (
        builder.allocate_array(F32, GROUP_SIZE * BLOCK_WIDTH) for _ in range(3)
    )
    for index in builder.range(0, op.rank):
        state[index * BLOCK_WIDTH] = builder.zeros(BLOCK_WIDTH)
    for group in builder.range(0, matrix.group_count):
        gains, components, couplings, costs = (
            address.to_pointer(F32) + group * GROUP_SIZE * width
            for address, width in (
                (op.gains, op.rank),
                (op.components, op.rank),
                (op.couplings, GROUP_SIZE),
                (op.costs, 1),
            )
        )
        _load_weights(matrix, dtype, first_column, group, targets)
        for index in builder.range(0, GROUP_SIZE):
            errors[index * BLOCK_WIDTH] = _load_row(targets, index) * -1.0
        _accumulate_product(isa, targets, gains, state, GROUP_SIZE, op.rank)
        scale = _search_scale(targets, couplings, costs, levels)
        for index in builder.range(0, GROUP_SIZE):
            error = _load_row(levels, index).fma(scale, _load_row(errors, index))
            errors[index * BLOCK_WIDTH] = error
        _accumulate_product(isa, state, components, errors, op.rank, GROUP_SIZE)
        _store_group(isa, matrix, first_column, group, levels, scale)


def _load_row(array: Pointer, index: Value | int) -> Value:
    return (array + index * BLOCK_WIDTH).load(BLOCK_WIDTH)


def _load_weights(
    matrix: PackFields, dtype: str, first_column: Value, group: Value, output: Pointer
) -> None:
    """Transform a group's weights and add to the bias, as `linear.pack` does."""
    builder = output.builder
    center, balance = (
        load_floats(address.to_pointer(F32), "float32", group * GROUP_SIZE, GROUP_SIZE)
        for address in (matrix.center, matrix.balance)
    )
    for column in builder.range(0, BLOCK_WIDTH):
        source = matrix.sources.to_pointer(I64)[first_column + column].to_pointer(I8)
        w = load_floats(source, dtype, group * GROUP_SIZE, GROUP_SIZE)
        matrix.bias.to_pointer(F32)[first_column + column] += (w * center).sum()
        w = apply_hadamard(w * balance) * (1 / GROUP_SIZE)
        for index in range(GROUP_SIZE):
            (output + column)[index * BLOCK_WIDTH] = w[index]


def _accumulate_product(
    isa: Isa,
    output: Pointer,
    coefficients: Pointer,
    x: Pointer,
    output_count: Value | int,
    input_count: Value | int,
) -> None:
    """output += coefficients @ x, where `coefficients` is [output_count, input_count]."""
    builder = output.builder
    for row in builder.range(0, output_count, RANK_ALIGNMENT):
        row_coefficients = [coefficients + (row + i) * input_count for i in range(RANK_ALIGNMENT)]
        for column in builder.range(0, BLOCK_WIDTH, isa.panel_width):
            totals = output + row * BLOCK_WIDTH + column
            tile = Tile.load(totals, BLOCK_WIDTH, RANK_ALIGNMENT, 1, isa.panel_width)
            for index in builder.range(0, input_count):
                factors = [pointer[index] for pointer in row_coefficients]
                values = (x + index * BLOCK_WIDTH + column).load(isa.panel_width)
                tile.accumulate(multiply_add, factors.__getitem__, [values])
            tile.store(totals, BLOCK_WIDTH)


def _search_scale(targets: Pointer, couplings: Pointer, costs: Pointer, levels: Pointer) -> Value:
    """Return each column's bfloat16 scale of least cost, and leave its rounding in `levels`."""
    builder = targets.builder
    peak = builder.create_variable(builder.constant([1e-18] * BLOCK_WIDTH, F32))
    for index in builder.range(0, GROUP_SIZE):
        target = _load_row(targets, index)
        # A NaN fills its group, so it is the result here, and reaches the logits.
        peak.value = (abs(peak.value) > abs(target)).select(peak.value, target)
    peak.value = (abs(peak.value) < 1e-18).select(builder.constant(1e-18, F32), peak.value)
    factors = [*(1 / level for level in _PEAK_LEVELS), *_SCALE_FACTORS]
    factor_table = builder.allocate_array(F32, len(factors))
    factor_table[0] = builder.constant(factors, F32)
    best_scale = builder.create_variable(peak.value)
    best_cost = builder.create_variable(builder.constant([float("inf")] * BLOCK_WIDTH, F32))
    for trial in builder.range(0, len(factors)):
        base = (trial < len(_PEAK_LEVELS)).select(peak.value, best_scale.value)
        scale = (to_bfloat16(base * factor_table[trial]).zero_extend(I32) << 16).view(F32)
        cost = _round_group(targets, scale, couplings, costs, levels)
        is_better = cost < best_cost.value
        best_scale.value = is_better.select(scale, best_scale.value)
        best_cost.value = is_better.select(cost, best_cost.value)
    return best_scale.value


def _round_group(
    targets: Pointer, scale: Value, couplings: Pointer, costs: Pointer, levels: Pointer
) -> Value:
    """Write each weight's level, and return each column's cost."""
    builder = targets.builder
    inverse_scale = builder.constant(1.0, F32) / scale
    deficits = builder.allocate_array(F32, GROUP_SIZE * BLOCK_WIDTH)  # in units of `scale`
    cost = builder.create_variable(builder.zeros(BLOCK_WIDTH))
    for index in builder.range(0, GROUP_SIZE):
        target = _load_row(targets, index) * inverse_scale
        value = builder.create_variable(target)
        for earlier in builder.range(0, index):
            coupling = couplings[index * GROUP_SIZE + earlier]
            value.value = _load_row(deficits, earlier).fma(coupling, value.value)
        level = select_by_nearest_level(value.value.min(63.0).max(-63.0), INT4_LEVELS).to(F32)
        levels[index * BLOCK_WIDTH] = level
        deficits[index * BLOCK_WIDTH] = target - level
        error = value.value - level
        cost.value = (error * error).fma(costs[index], cost.value)
    return cost.value * scale * scale


def _store_group(
    isa: Isa, matrix: PackFields, first_column: Value, group: Value, levels: Pointer, scale: Value
) -> None:
    builder = levels.builder
    weight_format = Int4Format()
    packed = WeightGroups(
        matrix.packed.to_pointer(I8),
        weight_format.get_weight_group_bytes(isa),
        matrix.stream_stride,
        first_column // isa.panel_width * matrix.group_count + group,
    )
    panels = [
        (packed[matrix.group_count * index], slice(start, start + isa.panel_width))
        for index, start in enumerate(range(0, BLOCK_WIDTH, isa.panel_width))
    ]
    for step in builder.range(0, GROUP_SIZE // 8):
        words = builder.create_variable(builder.zeros(BLOCK_WIDTH, I32))
        for index in builder.range(0, 8):
            codes = select_by_nearest_level(_load_row(levels, step * 8 + index), range(16))
            words.value |= codes << (index % 4 * 8 + index // 4 * 4).to(I32)
        for panel, columns in panels:
            panel.view(I32)[step * isa.panel_width] = words.value[columns]
    for panel, columns in panels:
        weight_format.get_scale_pointer(isa, panel).view(I16)[0] = to_bfloat16(scale)[columns]
