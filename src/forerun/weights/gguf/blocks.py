"""Rearranges GGML's quantized blocks into a `QuantizedTensor`'s terms, with no rounding."""

from collections.abc import Callable
from functools import partial

import gguf
import numpy as np
from gguf import GGMLQuantizationType

from forerun.backends.quantization import (
    FLOAT4_LEVELS,
    QuantizationFormat,
    QuantizedTensor,
    QuantizedValues,
)

_IQ4_LEVELS = gguf.quants.IQ4_NL.kvalues
# Every weight of a widened type is a multiple of this.
_WIDENED_UNIT = 2.0**-27
_WIDENED_FORMAT = QuantizationFormat(8, 16, "float32", zero_point=128)
_WIDENED_TYPES = (
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"),
    *("TQ1_0", "TQ2_0", "NVFP4"),
)


def unpack_fields(data: np.ndarray, bits: int, run_length: int) -> np.ndarray:
    """Split the bytes of [rows, bytes] into fields of `bits`, a byte each.

    Each run of `run_length` bytes gives the lowest field of every byte, then the next, and so on.
    """
    runs = np.ascontiguousarray(data).reshape(-1, run_length)
    fields = np.empty((len(runs), 8 // bits), f"V{run_length}")
    for index in range(8 // bits):
        fields[:, index] = (runs >> index * bits & (1 << bits) - 1).view(fields.dtype)[:, 0]
    return fields.view(np.uint8).reshape(len(data), -1)


def _read_float16(blocks: np.ndarray, offset: int) -> np.ndarray:
    return blocks[:, offset : offset + 2].view(np.float16)


def _decode_nibbles(blocks: np.ndarray, has_offset: bool, has_fifth_bit: bool) -> QuantizedValues:
    codes = unpack_fields(blocks[:, -16:], 4, 16)
    if has_fifth_bit:
        codes |= np.unpackbits(blocks[:, -20:-16], axis=1, bitorder="little") * 16
    offsets = _read_float16(blocks, 2) if has_offset else None
    return QuantizedValues(codes, _read_float16(blocks, 0), offsets)


def _decode_q8_0(blocks: np.ndarray) -> QuantizedValues:
    return QuantizedValues(blocks[:, 2:] ^ 128, _read_float16(blocks, 0))


def _decode_mxfp4(blocks: np.ndarray) -> QuantizedValues:
    return QuantizedValues(unpack_fields(blocks[:, 1:], 4, 16), blocks[:, :1])


def _decode_q2_k(blocks: np.ndarray) -> QuantizedValues:
    codes = unpack_fields(blocks[:, 16:80], 2, 32)
    subscales, suboffsets = np.hsplit(unpack_fields(blocks[:, :16], 4, 16).view(np.int8), 2)
    scales, minimums = _read_float16(blocks, 80), _read_float16(blocks, 82)
    return QuantizedValues(codes, scales, -minimums, subscales, suboffsets)


def _decode_q3_k(blocks: np.ndarray) -> QuantizedValues:
    codes = unpack_fields(blocks[:, 32:96], 2, 32) | unpack_fields(blocks[:, :32], 1, 32) * 4
    subscales = (
        unpack_fields(blocks[:, 96:104], 4, 8) | unpack_fields(blocks[:, 104:108], 2, 4) << 4
    )
    return QuantizedValues(codes, _read_float16(blocks, 108), None, subscales.view(np.int8) - 32)


def _decode_q4_k(blocks: np.ndarray, has_fifth_bit: bool = False) -> QuantizedValues:
    codes = unpack_fields(blocks[:, -128:], 4, 32)
    if has_fifth_bit:
        codes |= unpack_fields(blocks[:, 16:48], 1, 32) * 16
    subscales, suboffsets = gguf.quants.Q4_K.get_scale_min(blocks[:, 4:16])
    scales, minimums = _read_float16(blocks, 0), _read_float16(blocks, 2)
    return QuantizedValues(
        codes, scales, -minimums, subscales.view(np.int8), suboffsets.view(np.int8)
    )


def _decode_q6_k(blocks: np.ndarray) -> QuantizedValues:
    codes = unpack_fields(blocks[:, :128], 4, 64) | unpack_fields(blocks[:, 128:192], 2, 32) * 16
    subscales = blocks[:, 192:208].view(np.int8)
    return QuantizedValues(codes, _read_float16(blocks, 208), None, subscales)


def _decode_iq4_xs(blocks: np.ndarray) -> QuantizedValues:
    codes = unpack_fields(blocks[:, 8:], 4, 16)
    subscales = unpack_fields(blocks[:, 4:8], 4, 1) | unpack_fields(blocks[:, 2:4], 2, 1) << 4
    return QuantizedValues(codes, _read_float16(blocks, 0), None, subscales.view(np.int8) - 32)


def _decode_by_factoring(blocks: np.ndarray, type_name: str) -> QuantizedValues:
    """A group's weights are small multiples of their greatest common divisor."""
    with np.errstate(invalid="ignore"):
        weights = gguf.dequantize(blocks, GGMLQuantizationType[type_name]).reshape(-1, 16)
        integers = (weights / _WIDENED_UNIT).astype(np.int64)
    divisors = np.gcd.reduce(integers, axis=1, keepdims=True).clip(min=1)
    is_finite = np.isfinite(weights).all(axis=1, keepdims=True)
    scales = np.where(is_finite, divisors * _WIDENED_UNIT, np.nan).astype(np.float32)
    return QuantizedValues((integers // divisors + 128).astype(np.uint8), scales)


_decode_q4_0 = partial(_decode_nibbles, has_offset=False, has_fifth_bit=False)
_BLOCK_TYPES: dict[str, tuple[QuantizationFormat, Callable[[np.ndarray], QuantizedValues]]] = {
    "Q4_0": (QuantizationFormat(4, zero_point=8), _decode_q4_0),
    "Q4_1": (QuantizationFormat(4, offset_dtype="float16"), partial(_decode_q4_0, has_offset=True)),
    "Q5_0": (QuantizationFormat(5, zero_point=16), partial(_decode_q4_0, has_fifth_bit=True)),
    "Q5_1": (
        QuantizationFormat(5, offset_dtype="float16"),
        partial(_decode_nibbles, has_offset=True, has_fifth_bit=True),
    ),
    "Q8_0": (QuantizationFormat(8, zero_point=128), _decode_q8_0),
    "Q2_K": (QuantizationFormat(4, 16, offset_dtype="float16", subscale_bits=8), _decode_q2_k),
    "Q3_K": (QuantizationFormat(4, 16, subscale_bits=6, zero_point=4), _decode_q3_k),
    "Q4_K": (QuantizationFormat(4, offset_dtype="float16", subscale_bits=6), _decode_q4_k),
    "Q5_K": (
        QuantizationFormat(5, offset_dtype="float16", subscale_bits=6),
        partial(_decode_q4_k, has_fifth_bit=True),
    ),
    "Q6_K": (QuantizationFormat(6, 16, subscale_bits=8, zero_point=32), _decode_q6_k),
    "IQ4_NL": (QuantizationFormat(4, codebook=_IQ4_LEVELS), _decode_q4_0),
    "IQ4_XS": (QuantizationFormat(4, subscale_bits=6, codebook=_IQ4_LEVELS), _decode_iq4_xs),
    "MXFP4": (QuantizationFormat(4, scale_dtype="e8m0", codebook=FLOAT4_LEVELS), _decode_mxfp4),
    **{
        name: (_WIDENED_FORMAT, partial(_decode_by_factoring, type_name=name))
        for name in _WIDENED_TYPES
    },
}
QUANTIZED_TYPE_NAMES = tuple(_BLOCK_TYPES)


def create_quantized_tensor(data: np.ndarray, type_name: str) -> QuantizedTensor:
    """`data` is uint8, and its last axis is a row's blocks."""
    quantization, decode_blocks = _BLOCK_TYPES[type_name]
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[GGMLQuantizationType[type_name]]

    def decode_rows(rows: np.ndarray) -> QuantizedValues:
        codes, scales, *terms = decode_blocks(rows.reshape(-1, block_bytes))
        shape = len(rows), -1
        other_terms = (None if array is None else array.reshape(shape) for array in terms)
        return QuantizedValues(codes.reshape(shape), scales.reshape(shape), *other_terms)

    column_count = data.shape[-1] // block_bytes * block_size
    return QuantizedTensor(quantization, column_count, (data,), decode_rows)
