"""Kernels of a linear layer: pack its weights once, then encode and multiply in every pass."""

from typing import Any, NamedTuple

from forerun.backends.base import ACTIVATIONS, MAX_ROWS
from forerun.backends.cpu.builder import F32, I8, I32, I64, Builder, Pointer, Value
from forerun.backends.cpu.formats import fixed, precision
from forerun.backends.cpu.formats.base import (
    GROUPS_PER_CHUNK,
    QUANTIZATION_GROUP_SIZE,
    PanelProduct,
    WeightGroups,
    compute_input_index,
)
from forerun.backends.cpu.formats.quantized import Int8Format
from forerun.backends.cpu.formats.registry import FORMATS, FormatKey, get_format
from forerun.backends.cpu.isa import Isa
from forerun.backends.cpu.kernels.numerics import DTYPE_BYTES, apply_activation, load_floats

_MIN_PREFETCH_DISTANCE = 4096  # bytes between the weights in use and those being prefetched


class PackFields(NamedTuple):
    sources: Any  # the address of each column's weights, padded to whole groups
    group_count: Any
    balance: Any  # float32 factor per input
    center: Any  # float32 per input, which encoding will subtract
    bias: Any  # float32 per column; the center's product is added to it
    packed: Any
    stream_stride: Any  # see `WeightGroups`
    residuals: Any  # for the fixed-point format: int32 [panel, capacity, column]
    capacity: Any
    residual_counts: Any  # int64 [panel, column]
    noise_models: Any  # float32 [panel, noise model]; see formats/precision.py


def pack(builder: Builder, isa: Isa, format_name: str, dtype: str) -> None:
    """A work item is a panel."""
    op = builder.load_fields(builder.parameters[0], PackFields)
    panel = builder.parameters[1]
    weight_format = FORMATS[format_name]
    group_size = QUANTIZATION_GROUP_SIZE
    packed = WeightGroups(
        op.packed.to_pointer(I8),
        weight_format.get_weight_group_bytes(isa),
        op.stream_stride,
        panel * op.group_count,
    )
    for group in builder.range(0, op.group_count):
        packed_group = packed[group]
        for column in builder.range(0, isa.panel_width):
            source = op.sources.to_pointer(I64)[panel * isa.panel_width + column].to_pointer(I8)
            (source + (group + 2) * (group_size * DTYPE_BYTES[dtype])).prefetch()
            w = load_floats(source, dtype, group * group_size, group_size)
            if isinstance(weight_format, Int8Format):
                bias = op.bias.to_pointer(F32) + panel * isa.panel_width + column
                bias[0] += (w * _load_group(op.center.to_pointer(F32), group)).sum()
                w *= _load_group(op.balance.to_pointer(F32), group)
            residuals = weight_format.pack(isa, w, packed_group, column)
            if residuals is not None:
                output = (
                    op.residuals.to_pointer(I32) + panel * op.capacity * isa.panel_width + column
                )
                count = op.residual_counts.to_pointer(I64) + panel * isa.panel_width + column
                count[0] = fixed.record_residuals(
                    builder, residuals, group, output, isa.panel_width, count[0], op.capacity
                )
    if isinstance(weight_format, fixed.FixedPointFormat):
        precision.build_noise_model(
            builder, isa, packed, op.group_count, _get_noise_model(isa, op, panel)
        )


def _load_group(pointer: Pointer, group: Value) -> Value:
    return (pointer + group * QUANTIZATION_GROUP_SIZE).load(QUANTIZATION_GROUP_SIZE)


def _get_noise_model(isa: Isa, op: "PackFields | MultiplyFields", panel: Value) -> Pointer:
    size = isa.panel_width + precision.pad_group_count(op.group_count)
    noise_model: Pointer = op.noise_models.to_pointer(F32) + panel * size
    return noise_model


class EncodeFields(NamedTuple):
    row_count_address: Any
    x: Any  # float32 [rows, group_count * QUANTIZATION_GROUP_SIZE], zero past `width`
    group_count: Any
    width: Any
    gain: Any  # float32 per input: the norm's gain / balance
    bias: Any  # float32 per input: (the norm's bias - center) / balance
    epsilon: Any  # address of a float32
    encoded: Any
    input_version: Any  # address of a counter, incremented each time `encoded` is written
    float_inputs: Any  # fixed-point format only: the unquantized inputs, shaped like `x`
    squared_steps: Any  # fixed-point format only: float32 [rows, padded group count]


def encode(
    builder: Builder, isa: Isa, format_name: FormatKey | None, norm_type: str | None
) -> None:
    """A work item is a row. `norm_type` is "rms", "layer" or None. Without `format_name`, the
    result has the layout of the input."""
    op = builder.load_fields(builder.parameters[0], EncodeFields)
    row = builder.parameters[1]
    with builder.if_then(row.equals(0)):
        op.input_version.to_pointer(I64)[0] += 1
    encode_row(builder, isa, format_name, norm_type, op, row)


def encode_row(
    builder: Builder,
    isa: Isa,
    format_name: FormatKey | None,
    norm_type: str | None,
    op: EncodeFields,
    row: Value,
) -> None:
    x = op.x.to_pointer(F32) + row * op.group_count * QUANTIZATION_GROUP_SIZE
    row_count = op.row_count_address.to_pointer(I64)[0]
    mean, scale = (
        _compute_moments(builder, op, x, norm_type == "layer") if norm_type else (0.0, 1.0)
    )
    for group in builder.range(0, op.group_count):
        values, gain, bias = (
            _load_group(pointer, group)
            for pointer in (x, op.gain.to_pointer(F32), op.bias.to_pointer(F32))
        )
        result = ((values - mean) * scale).fma(gain, bias)
        if format_name is None:
            output = op.encoded.to_pointer(F32)
            output[(row * op.group_count + group) * QUANTIZATION_GROUP_SIZE] = result
        else:
            group_bytes = get_format(format_name).get_input_group_bytes(isa)
            offset = compute_input_index(row_count, row, group) * group_bytes
            get_format(format_name).encode(isa, result, op.encoded.to_pointer(I8) + offset)
        if format_name == "fixed":
            float_inputs = op.float_inputs.to_pointer(F32)
            float_inputs[(row * op.group_count + group) * QUANTIZATION_GROUP_SIZE] = result
            step = fixed.FixedPointFormat().compute_step(result)
            index = row * precision.pad_group_count(op.group_count) + group
            op.squared_steps.to_pointer(F32)[index] = step * step


def _compute_moments(
    builder: Builder, op: EncodeFields, x: Pointer, is_centered: bool
) -> tuple[Value, Value]:
    """A row's mean (zero unless `is_centered`) and the reciprocal of its RMS deviation."""
    lane_count = QUANTIZATION_GROUP_SIZE // 2
    count = op.width.to(F32)
    mean = builder.constant(0.0, F32)
    if is_centered:
        total = builder.create_variable(builder.zeros(lane_count))
        for i in builder.range(0, op.width, lane_count):
            total.value += (x + i).load(lane_count)
        mean = total.value.sum() / count
    squares = builder.create_variable(builder.zeros(lane_count))
    for i in builder.range(0, op.width, lane_count):
        deviation = (x + i).load(lane_count)
        if is_centered:
            lane_indices = builder.constant([float(lane) for lane in range(lane_count)], F32)
            is_in_bounds = lane_indices < (op.width - i).to(F32)
            deviation = is_in_bounds.select(deviation - mean, 0.0)
        squares.value = deviation.fma(deviation, squares.value)
    variance = squares.value.sum() / count + op.epsilon.to_pointer(F32)[0]
    return mean, builder.constant(1.0, F32) / variance.call_intrinsic("sqrt")


class MultiplyFields(NamedTuple):
    row_count_address: Any
    encoded: Any
    group_count: Any
    packed: Any
    stream_stride: Any  # see `WeightGroups`
    bias: Any  # float32 per column
    activation: Any  # 0, or 1 + its index in ACTIVATIONS
    is_gated: Any  # whether a panel's first half gates its second
    residual: Any  # shaped like `output`, or 0
    output: Any  # float32 [rows, stride]
    stride: Any
    weight_residuals: Any  # this and the remaining fields are for the fixed-point format
    residual_offsets: Any  # int64 [panels + 1]: each panel's first entry, then the total
    noise_models: Any  # as in `PackFields`
    input_version: Any  # this and the next two as in `EncodeFields`
    float_inputs: Any
    squared_steps: Any
    # Per thread: its `input_version` in a separate cache line, then its inputs.
    transposed_inputs: Any
    transposed_stride: Any  # bytes per thread


def multiply(builder: Builder, isa: Isa, format_name: FormatKey) -> None:
    """A work item is a panel: all rows times `isa.panel_width` columns."""
    op = builder.load_fields(builder.parameters[0], MultiplyFields)
    panel = builder.parameters[1]
    write_outputs(builder, isa, op, panel, multiply_panel(builder, isa, format_name, op, panel))


def multiply_panel(
    builder: Builder, isa: Isa, format_name: FormatKey, op: MultiplyFields, panel: Value
) -> Pointer:
    """Return the products plus the bias, as float32 [row][column] on the stack."""
    weight_format = get_format(format_name)
    row_count = op.row_count_address.to_pointer(I64)[0]
    totals = builder.allocate_array(F32, MAX_ROWS * isa.panel_width)
    padded_row_count = (row_count + fixed.RESIDUAL_BLOCK_SIZE - 1) & -fixed.RESIDUAL_BLOCK_SIZE
    for row in builder.range(0, padded_row_count):
        bias = op.bias.to_pointer(F32) + panel * isa.panel_width
        totals[row * isa.panel_width] = bias.load(isa.panel_width)

    if isinstance(weight_format, fixed.FixedPointFormat):
        for offset in builder.range(0, op.group_count + 2 * isa.panel_width, 16):
            (_get_noise_model(isa, op, panel) + offset).prefetch()

    # Tiles have near-equal sizes, since a tile of one or two rows cannot saturate the multipliers.
    tile_count = (row_count + isa.max_tile_rows - 1) // isa.max_tile_rows
    tile_rows = (row_count + tile_count - 1) // tile_count
    group_bytes = weight_format.get_weight_group_bytes(isa)
    row_bytes = GROUPS_PER_CHUNK * weight_format.get_input_group_bytes(isa)
    packed = WeightGroups(
        op.packed.to_pointer(I8), group_bytes, op.stream_stride, panel * op.group_count
    )
    # Each tile prefetches part of the next chunk, alternating between the two streams, so memory
    # transfers overlap with all tiles.
    prefetch_address = builder.create_variable(0)
    alternate_address = builder.create_variable(0)
    prefetch_stride = (tile_count + 31) // tile_count

    def prefetch(byte_count: int) -> None:
        for start in range(0, byte_count, 64):
            prefetch_address.value.to_pointer(I8).prefetch()
            next_address = prefetch_address.value + prefetch_stride * (
                min(byte_count - start, 64) // 32
            )
            prefetch_address.value, alternate_address.value = alternate_address.value, next_address

    for group in builder.range(0, op.group_count, GROUPS_PER_CHUNK):
        chunk = packed.skip_groups(group)
        prefetch_distance = max(_MIN_PREFETCH_DISTANCE, GROUPS_PER_CHUNK * group_bytes) // 2
        prefetch_address.value, alternate_address.value = (
            chunk[stream].to_address() + prefetch_distance for stream in (0, 1)
        )
        x = op.encoded.to_pointer(I8) + group // GROUPS_PER_CHUNK * row_count * row_bytes
        group_count = (op.group_count - group).min(GROUPS_PER_CHUNK)
        product = PanelProduct(
            row_count,
            group_count,
            chunk,
            x,
            totals,
            isa.panel_width,
            row_bytes,
            prefetch,
            tile_rows,
        )
        weight_format.multiply(builder, isa, product)
    if isinstance(weight_format, fixed.FixedPointFormat):
        _correct_noisy_rows(builder, isa, op, panel, row_count, totals, packed)
        _add_residuals(builder, isa, op, panel, row_count, totals)
    return totals


def write_outputs(
    builder: Builder, isa: Isa, op: MultiplyFields, panel: Value, totals: Pointer
) -> None:
    """Apply the activation, the gate and the residual to the result of `multiply_panel`."""
    row_count = op.row_count_address.to_pointer(I64)[0]
    for is_gated in builder.switch(op.is_gated, (0, 1)):
        _write_rows(builder, op, totals, row_count, panel, isa.panel_width, bool(is_gated))


def _correct_noisy_rows(
    builder: Builder,
    isa: Isa,
    op: MultiplyFields,
    panel: Value,
    row_count: Value,
    totals: Pointer,
    weights: WeightGroups,
) -> None:
    noise_model = _get_noise_model(isa, op, panel)
    squared_steps = op.squared_steps.to_pointer(F32)
    noisy_rows = precision.find_noisy_rows(
        builder, isa, totals, row_count, op.group_count, squared_steps, noise_model
    )
    inputs = op.float_inputs.to_pointer(F32)
    bias = op.bias.to_pointer(F32) + panel * isa.panel_width
    precision.recompute_rows(
        builder, isa, totals, noisy_rows, op.group_count, inputs, weights, bias
    )


def _add_residuals(
    builder: Builder, isa: Isa, op: MultiplyFields, panel: Value, row_count: Value, totals: Pointer
) -> None:
    thread = builder.parameters[2]
    # Each thread transposes its own copy of the inputs, which is faster than sharing between cores.
    cached_version = (op.transposed_inputs + thread * op.transposed_stride).to_pointer(I64)
    inputs = (cached_version + 8).view(F32)
    input_version = op.input_version.to_pointer(I64)[0]
    with builder.if_then(cached_version[0].not_equals(input_version)):
        fixed.transpose_inputs(
            builder,
            op.float_inputs.to_pointer(F32),
            row_count,
            op.group_count * QUANTIZATION_GROUP_SIZE,
            inputs,
        )
        cached_version[0] = input_version
    first, end = (op.residual_offsets.to_pointer(I64)[panel + i] for i in (0, 1))
    residuals = op.weight_residuals.to_pointer(I32) + first * isa.panel_width
    # Prefetch the next panel's residuals, assuming that it has about as many.
    for entry in builder.range(end - first, 2 * (end - first) + 4):
        (residuals + entry * isa.panel_width).prefetch()
    for row in builder.range(0, row_count, fixed.RESIDUAL_BLOCK_SIZE):
        x = inputs + row * op.group_count * QUANTIZATION_GROUP_SIZE
        fixed.accumulate_residuals(
            builder, isa, residuals, end - first, x, totals + row * isa.panel_width
        )


def _write_rows(
    builder: Builder,
    op: MultiplyFields,
    totals: Pointer,
    row_count: Value,
    panel: Value,
    column_count: int,
    is_gated: bool,
) -> None:
    width = column_count // 2 if is_gated else column_count
    for row in builder.range(0, row_count):
        result = builder.create_variable((totals + row * column_count).load(width))
        for activation_code in builder.switch(op.activation, range(1, len(ACTIVATIONS) + 1)):
            result.value = apply_activation(ACTIVATIONS[activation_code - 1], result.value)
        if is_gated:
            result.value *= (totals + row * column_count + width).load(width)
        offset = row * op.stride + panel * width
        with builder.if_then(op.residual.not_equals(0)):
            result.value += (op.residual.to_pointer(F32) + offset).load(width)
        op.output.to_pointer(F32)[offset] = result.value
