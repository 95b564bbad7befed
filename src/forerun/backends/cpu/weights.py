"""Packs a checkpoint's matrices into panels."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from forerun.backends.base import ACTIVATIONS, InputProfile, Linear, Tensor
from forerun.backends.cpu.compiler import get_kernel_address
from forerun.backends.cpu.formats.base import QUANTIZATION_GROUP_SIZE
from forerun.backends.cpu.formats.fixed import FixedPointFormat
from forerun.backends.cpu.formats.precision import pad_group_count
from forerun.backends.cpu.formats.registry import FormatKey, get_format
from forerun.backends.cpu.formats.stored_layout import ONE_COLUMN_ISA, StoredLayout
from forerun.backends.cpu.isa import Isa
from forerun.backends.cpu.kernels import linear as kernels
from forerun.backends.cpu.kernels import rounding
from forerun.backends.cpu.memory import (
    Arena,
    allocate_aligned,
    get_address,
    round_up,
    view_as_bytes,
)
from forerun.backends.cpu.pool import OpTable, Pool
from forerun.backends.cpu.stored_weights import write_panels
from forerun.backends.error_feedback import CovarianceProfile, FeedbackMatrices, compute_balance
from forerun.backends.quantization import (
    QuantizedTensor,
    can_share_format,
    dequantize_to_torch,
    widen_to_common_format,
)
from forerun.lazy import torch


@dataclass(frozen=True)
class PackedLinear:
    format: FormatKey
    input_count: int
    output_count: int
    panel_count: int
    packed: np.ndarray
    stream_stride: int  # see `WeightGroups`
    bias: np.ndarray  # float32, in the panels' column order
    center: np.ndarray  # float32: subtracted from the inputs; `bias` includes its product
    balance: np.ndarray  # float32: the weights were multiplied by it, so inputs are divided by it
    activation: int
    is_gated: bool
    residuals: np.ndarray  # see formats/fixed.py
    residual_offsets: np.ndarray
    noise_models: np.ndarray  # see formats/precision.py


@dataclass(frozen=True)
class Embedding:
    table: np.ndarray  # the bytes of [entries, padded width]
    dtype: FormatKey
    width: int
    # If `dtype` is "int8", `table` is the `PackedLinear.packed` of a tied head, and these are its.
    stream_stride: int = 0
    balance: np.ndarray | None = None


def pack_embedding(table: Tensor | PackedLinear) -> Embedding:
    if isinstance(table, PackedLinear):
        assert table.format == "int8"
        return Embedding(
            table.packed, "int8", table.input_count, table.stream_stride, table.balance
        )
    if can_share_format([table]):
        group_count = -(-table.column_count // QUANTIZATION_GROUP_SIZE)
        row_bytes = group_count * StoredLayout(table.format).column_bytes
        packed = np.empty(len(table) * row_bytes, np.uint8)
        write_panels([table], np.arange(len(table)), ONE_COLUMN_ISA, [packed])
        return Embedding(packed, table.format, table.column_count)
    table = dequantize_to_torch(table)
    table_bytes = view_as_bytes(_pad_to_whole_groups(table)).copy()
    return Embedding(table_bytes, get_dtype_name(table), table.shape[1])


def pack_linear(
    linear: Linear,
    requested_format: str,
    isa: Isa,
    pool: Pool,
    arena: Arena,
    balance: np.ndarray | None = None,
) -> PackedLinear:
    """`requested_format` is a key of FORMATS, or "auto" for the checkpoint's own values.

    Quantized parts are never rounded, whichever format is requested.
    `balance` is that of a matrix with the same profile, whose encoded inputs this one shares.
    """
    if requested_format != "float32" and not linear.exact and can_share_format(linear.parts):
        return _pack_quantized_linear(linear, isa, arena)
    if any(isinstance(part, QuantizedTensor) for part in linear.parts):
        linear = replace(linear, parts=list(map(dequantize_to_torch, linear.parts)))
        requested_format = "float32"
    has_single_dtype = len({part.dtype for part in linear.parts}) == 1
    parts = [
        _pad_to_whole_groups(part if has_single_dtype else part.float()) for part in linear.parts
    ]
    dtype = get_dtype_name(parts[0])
    input_count = linear.parts[0].shape[1]
    padded_input_count = parts[0].shape[1]
    format_name = _select_format(requested_format, dtype, linear, isa)

    matrices = [view_as_bytes(part) for part in parts]
    zero_row = np.zeros(matrices[0].shape[1], np.uint8)
    row_addresses = [
        get_address(matrix) + np.arange(len(matrix), dtype=np.int64) * matrix.shape[1]
        for matrix in matrices
    ]
    sources = _arrange_columns(row_addresses, get_address(zero_row), linear.gated, isa)
    bias = _arrange_biases(linear, isa)
    center = np.zeros(padded_input_count, np.float32)
    profile = linear.profile if format_name.startswith("int") else None
    if profile:
        center[:input_count] = profile.mean
    if balance is None or not profile:
        balance = np.ones(padded_input_count, np.float32)
        if profile:
            balance[:input_count] = _compute_balance(linear, profile)

    panel_count = len(sources) // isa.panel_width
    group_count = padded_input_count // QUANTIZATION_GROUP_SIZE
    packed, stream_stride = _allocate_streams(format_name, panel_count * group_count, isa, arena)
    capacity = 16 + padded_input_count // 12 if format_name == "fixed" else 0
    residuals = allocate_aligned((panel_count, capacity, isa.panel_width), np.int32)
    residual_counts = np.zeros((panel_count, isa.panel_width), np.int64)
    noise_model_size = (
        isa.panel_width + pad_group_count(group_count) if format_name == "fixed" else 0
    )
    noise_models = allocate_aligned((panel_count, noise_model_size), np.float32)
    fields = kernels.PackFields(
        sources=sources,
        group_count=group_count,
        balance=balance,
        center=center,
        bias=bias,
        packed=packed,
        stream_stride=stream_stride,
        residuals=residuals,
        capacity=capacity,
        residual_counts=residual_counts,
        noise_models=noise_models,
    )
    if format_name == "int4" and isinstance(profile, CovarianceProfile):
        _pack_with_feedback(fields, profile.feedback, dtype, isa, pool)
    else:
        pack_kernel = get_kernel_address(kernels.pack, isa, format_name, dtype)
        pool.run_once(pack_kernel, panel_count, fields)
    if residual_counts.max() > capacity:
        # With this many residuals, fixed point is no faster than floating point.
        format_name = dtype
        residual_counts[:] = 0
        pool.run_once(
            get_kernel_address(kernels.pack, isa, format_name, dtype), panel_count, fields
        )
    entry_counts = residual_counts.max(axis=1)
    return replace(
        _create_packed_linear(linear, format_name, packed, stream_stride, bias, isa),
        center=center,
        balance=balance,
        residuals=_compact_residuals(residuals, entry_counts, arena),
        residual_offsets=np.append(0, entry_counts.cumsum()),
        noise_models=noise_models,
    )


def _pack_with_feedback(
    fields: kernels.PackFields, feedback: FeedbackMatrices, dtype: str, isa: Isa, pool: Pool
) -> None:
    table = OpTable()
    rank = feedback.components.shape[1]
    table.add(
        get_kernel_address(rounding.pack_with_feedback, isa, dtype),
        len(fields.sources) // rounding.BLOCK_WIDTH,
        rounding.RoundingFields(table.encode_record(fields), rank, *feedback),
    )
    pool.run(table)


def _pack_quantized_linear(linear: Linear, isa: Isa, arena: Arena) -> PackedLinear:
    parts = widen_to_common_format(linear.parts)
    row_ends = np.cumsum([len(part) for part in parts])
    part_rows = np.split(np.arange(row_ends[-1]), row_ends[:-1])
    row_indices = _arrange_columns(part_rows, -1, linear.gated, isa)
    panel_count = len(row_indices) // isa.panel_width
    group_count = -(-parts[0].column_count // QUANTIZATION_GROUP_SIZE)
    packed, stream_stride = _allocate_streams(
        parts[0].format, panel_count * group_count, isa, arena
    )
    write_panels(parts, row_indices, isa, [packed, packed[stream_stride:]])
    bias = _arrange_biases(linear, isa)
    return _create_packed_linear(linear, parts[0].format, packed, stream_stride, bias, isa)


def _create_packed_linear(
    linear: Linear,
    format_key: FormatKey,
    packed: np.ndarray,
    stream_stride: int,
    bias: np.ndarray,
    isa: Isa,
) -> PackedLinear:
    """A matrix with no input transform and no residuals."""
    input_count = linear.parts[0].shape[1]
    padded_input_count = round_up(input_count, QUANTIZATION_GROUP_SIZE)
    return PackedLinear(
        format=format_key,
        input_count=input_count,
        output_count=len(linear.parts[0]) if linear.gated else sum(map(len, linear.parts)),
        panel_count=len(bias) // isa.panel_width,
        packed=packed,
        stream_stride=stream_stride,
        bias=bias,
        center=np.zeros(padded_input_count, np.float32),
        balance=np.ones(padded_input_count, np.float32),
        activation=1 + ACTIVATIONS.index(linear.activation) if linear.activation else 0,
        is_gated=linear.gated,
        residuals=np.zeros(0, np.int32),
        residual_offsets=np.zeros(0, np.int64),
        noise_models=np.zeros(0, np.float32),
    )


def _allocate_streams(
    format_key: FormatKey, group_count: int, isa: Isa, arena: Arena
) -> tuple[np.ndarray, int]:
    """The bytes for `group_count` packed groups, and their `WeightGroups.stream_stride`."""
    stream_bytes = -(-group_count // 2) * get_format(format_key).get_weight_group_bytes(isa)
    # The extra 2048 bytes map the two streams to different cache sets.
    stream_stride = round_up(stream_bytes, 4096) + 2048
    return arena.allocate(stream_stride + stream_bytes), stream_stride


def _arrange_biases(linear: Linear, isa: Isa) -> np.ndarray:
    biases = linear.biases or [np.zeros(len(part)) for part in linear.parts]
    return _arrange_columns([to_float32_array(vector) for vector in biases], 0, linear.gated, isa)


def _select_format(requested_format: str, dtype: str, linear: Linear, isa: Isa) -> str:
    if linear.exact:  # The bfloat16 dot product would round the inputs.
        return "float32" if isa.has_bf16_dot else dtype
    if requested_format != "auto":
        return "int8" if requested_format == "int4" and linear.sensitive else requested_format
    input_count = linear.parts[0].shape[1]
    if (
        dtype == "bfloat16"
        and isa.uses_fixed_point
        and input_count <= FixedPointFormat.max_input_count
    ):
        return "fixed"
    return dtype


def _compact_residuals(residuals: np.ndarray, entry_counts: np.ndarray, arena: Arena) -> np.ndarray:
    """Concatenate the first `entry_counts[panel]` entries of each panel's residuals."""
    column_count = residuals.shape[2]
    byte_count = int(entry_counts.sum()) * column_count * 4
    compacted = arena.allocate(byte_count).view(np.int32).reshape(-1, column_count)
    used_entries = [residuals[panel, :count] for panel, count in enumerate(entry_counts.tolist())]
    np.concatenate(used_entries, out=compacted)
    return compacted


def get_dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def to_float32_array(tensor: torch.Tensor | np.ndarray) -> np.ndarray:
    """Converts with NumPy, since torch's threads would keep spinning on the workers' cores."""
    if isinstance(tensor, np.ndarray):
        return tensor.astype(np.float32)
    if tensor.dtype == torch.bfloat16:
        return (tensor.cpu().view(torch.uint16).numpy().astype(np.uint32) << 16).view(np.float32)
    return tensor.detach().cpu().numpy().astype(np.float32)


def _pad_to_whole_groups(matrix: torch.Tensor) -> torch.Tensor:
    padding = -matrix.shape[1] % QUANTIZATION_GROUP_SIZE
    return torch.nn.functional.pad(matrix, (0, padding)) if padding else matrix


def _arrange_columns(
    parts: list[np.ndarray], fill_value: int, is_gated: bool, isa: Isa
) -> np.ndarray:
    """One entry per output of each part, in the order of the panels' columns."""

    def pad_entries(entries: np.ndarray) -> np.ndarray:
        padding = round_up(len(entries), QUANTIZATION_GROUP_SIZE) - len(entries)
        return np.pad(entries, (0, padding), constant_values=fill_value)

    if is_gated:
        half_panels = [pad_entries(part).reshape(-1, isa.panel_width // 2) for part in parts]
        return np.stack(half_panels, 1).ravel()
    return pad_entries(np.concatenate(parts))


def _compute_balance(linear: Linear, profile: InputProfile) -> np.ndarray:
    if isinstance(profile, CovarianceProfile):
        return profile.balance[: len(profile.mean)]
    sample = np.concatenate(
        [to_float32_array(part[:: len(part) // 64 + 1]) for part in linear.parts]
    )
    # The first token is included because every later token attends to it.
    input_rms = np.hypot(profile.deviation, 0.05 * profile.first_token_magnitude)
    return compute_balance(input_rms, np.sqrt(np.square(sample).mean(axis=0)))
