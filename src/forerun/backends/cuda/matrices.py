"""Moves a `Linear`'s values to the device: as floats, as a checkpoint's codes, or quantized.

weight = scale * subscale * level(code) + offset * suboffset
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from forerun.backends.base import Linear, Tensor
from forerun.backends.cpu import weights as cpu_weights
from forerun.backends.cpu.formats.base import QUANTIZATION_GROUP_SIZE
from forerun.backends.cpu.formats.quantized import INT4_LEVELS
from forerun.backends.cpu.isa import ISAS
from forerun.backends.cpu.memory import Arena
from forerun.backends.cpu.pool import get_shared_pool
from forerun.backends.quantization import (
    SUPERBLOCK_SIZE,
    QuantizedTensor,
    QuantizedValues,
    can_share_format,
    compute_group_terms,
    dequantize_to_torch,
    widen_to_common_format,
)

# Runs on any host, and doesn't coarsen 8-bit steps as AVX2's 16-bit sums require.
_PACKING_ISA = ISAS["generic"]


class CodeFormat(NamedTuple):
    """The constants of the kernel's dequantization. See `QuantizationFormat`."""

    bits: int  # of a code's field: 4 or 8
    group_size: int  # inputs that share a subscale and a suboffset
    scale_span: int  # inputs that share a scale and an offset
    zero_point: int
    codebook: int  # 0, or 16 bytes, the lowest first: level = byte[code] - zero_point
    is_float8: bool = False
    # Groups of 64 with only a bfloat16 scale, and a zero point of 128. At 4 bits, a codebook.
    has_bfloat16_path: bool = False


class Terms(NamedTuple):
    """Each is [outputs, count]. An absent offset is 0, and an absent factor is 1."""

    scales: torch.Tensor | None = None
    subscales: torch.Tensor | None = None
    offsets: torch.Tensor | None = None
    suboffsets: torch.Tensor | None = None


class DeviceMatrix(NamedTuple):
    """The concatenated parts of a `Linear`."""

    values: torch.Tensor  # [outputs, inputs]: floats, or uint8 codes
    bias: torch.Tensor | None  # float32
    code_format: CodeFormat | None = None
    terms: Terms = Terms()
    # float32 [1, (center, balance), inputs]. The weights multiply the orthonormal Hadamard
    # transform of each group of (x - center) / balance.
    input_transform: torch.Tensor | None = None


def load_matrix(
    linear: Linear,
    weight_format: str,
    dtype: torch.dtype,
    device: torch.device,
    balance: np.ndarray | None = None,
) -> DeviceMatrix:
    """`weight_format` is one of WEIGHT_FORMATS. Quantized parts are never quantized again.

    `balance` is that of a matrix with the same profile, whose transformed inputs this one shares.
    """
    bias = torch.cat(list(linear.biases)).to(device, torch.float32) if linear.biases else None
    if not linear.exact and weight_format != "float32":
        if any(isinstance(part, QuantizedTensor) for part in linear.parts):
            if matrix := _load_stored_codes(list(linear.parts), device):
                return matrix._replace(bias=bias)
        elif weight_format != "auto":
            return _quantize_matrix(linear, weight_format, device, balance)
    parts = [dequantize_to_torch(part).to(device, dtype) for part in linear.parts]
    return DeviceMatrix(torch.cat(parts), bias)


def _load_stored_codes(parts: list[Tensor], device: torch.device) -> DeviceMatrix | None:
    """Return None unless one format holds all parts, in the order of the inputs."""
    if not can_share_format(parts):
        return None
    parts = widen_to_common_format(parts)
    quantization = parts[0].format
    values = QuantizedValues._make(
        None if arrays[0] is None else np.concatenate(arrays)
        for arrays in zip(*(part.decode() for part in parts), strict=True)
    )

    def upload(array: np.ndarray | None) -> Tensor:
        if array is None:
            return None
        tensor = torch.from_numpy(array)
        return (tensor.view(torch.bfloat16) if array.dtype == np.uint16 else tensor).to(device)

    codes, scales, offsets, subscales, suboffsets = map(upload, values)
    if quantization.scale_dtype == "e8m0":  # bfloat16 holds each power of 2 exactly
        scales = upload(compute_group_terms(quantization, values)[0]).bfloat16()
    if quantization.offset_dtype == "uint8":  # zero points
        offsets, suboffsets = -scales, offsets
    code_format = CodeFormat(
        bits=4 if quantization.bits == 4 else 8,
        group_size=quantization.group_size,
        scale_span=quantization.group_size if subscales is None else SUPERBLOCK_SIZE,
        zero_point=128 if quantization.codebook else quantization.zero_point,
        codebook=_encode_codebook(quantization.codebook or ()),
        is_float8=quantization.is_float8,
    )
    return DeviceMatrix(codes, None, code_format, Terms(scales, subscales, offsets, suboffsets))


def _quantize_matrix(
    linear: Linear, weight_format: str, device: torch.device, balance: np.ndarray | None
) -> DeviceMatrix:
    """The native back end's packer chooses the codes, so a format names the same weights."""
    linear = replace(linear, parts=[part.cpu() for part in linear.parts], gated=False)
    packed = cpu_weights.pack_linear(
        linear, weight_format, _PACKING_ISA, get_shared_pool(None), Arena(), balance
    )
    bits = {"int8": 8, "int4": 4}[str(packed.format)]
    codes, scales = _unpack_native_panels(packed, bits, device)
    levels = INT4_LEVELS if bits == 4 else ()
    group_size = QUANTIZATION_GROUP_SIZE
    transform = np.stack([packed.center, packed.balance])[None]
    return DeviceMatrix(
        values=codes,
        bias=torch.tensor(packed.bias[: packed.output_count], device=device),
        code_format=CodeFormat(
            bits, group_size, group_size, 128, _encode_codebook(levels), has_bfloat16_path=True
        ),
        # The native transform isn't normalized. Its gain of 8 could overflow float16 inputs.
        terms=Terms(scales * group_size**0.5),
        input_transform=torch.from_numpy(transform).to(device),
    )


def _unpack_native_panels(
    packed: cpu_weights.PackedLinear, bits: int, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the codes and the bfloat16 scales. See backends/cpu/formats for the layout."""
    panel_width = _PACKING_ISA.panel_width
    data = torch.from_numpy(packed.packed).to(device)
    streams = data[: len(data) - packed.stream_stride], data[packed.stream_stride :]
    code_bytes = panel_width * QUANTIZATION_GROUP_SIZE * bits // 8
    group_bytes = code_bytes + 2 * panel_width
    groups = torch.stack([stream.view(-1, group_bytes) for stream in streams], 1)
    groups = groups.view(packed.panel_count, -1, group_bytes)
    # [panel, group, step, column, byte] to [panel, column, group, step, byte]
    codes = groups[..., :code_bytes].unflatten(2, (-1, panel_width, 4)).movedim(3, 1)
    codes = torch.cat([codes & 15, codes >> 4], 4) if bits == 4 else codes ^ 128
    scales = groups[..., code_bytes:].contiguous().view(torch.bfloat16).mT
    rows = slice(packed.output_count)
    return codes.flatten(0, 1).flatten(1)[rows], scales.flatten(0, 1)[rows]


def _encode_codebook(levels: tuple[int, ...]) -> int:
    return int.from_bytes(bytes(level + 128 for level in levels), "little")
