"""A checkpoint's quantized weights, independent of any device or file format.

    weight = scale * subscale * level(code) + offset * suboffset

Consecutive inputs of a row form a group, which shares all the terms but the code.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from forerun.lazy import torch

SUPERBLOCK_SIZE = 256  # inputs that share a scale and an offset, if groups have subscales
WEIGHTS_PER_BATCH = 1 << 20  # decoded at a time, so that NumPy's temporaries stay in cache
# Twice the values of the 4-bit float E2M1.
FLOAT4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@dataclass(frozen=True)
class QuantizationFormat:
    bits: int  # of a code: 4, 5, 6 or 8
    group_size: int = 32  # or 16
    # "float16", "bfloat16", "float32", or "e8m0", which is a byte e for the scale 2 ** (e - 128).
    scale_dtype: str = "float16"
    # None, the same as `scale_dtype`, or "uint8": a zero point z for the offset -z * scale.
    offset_dtype: str | None = None
    subscale_bits: int = 0  # 0, 6 or 8. Subscales are signed unless there are offsets.
    zero_point: int = 0  # level = code - zero_point
    codebook: tuple[int, ...] | None = None  # level = codebook[code], for 4-bit codes
    is_float8: bool = False  # level = the code's value as an E4M3 float

    def compute_levels(self) -> np.ndarray:
        """The float32 level of each code."""
        codes = np.arange(1 << self.bits)
        if not self.is_float8:
            return np.array(self.codebook or codes - self.zero_point, np.float32)
        # A float16 with the same exponent and mantissa fields is smaller by 2 ** 8.
        float16_bits = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).astype(np.uint16)
        return float16_bits.view(np.float16).astype(np.float32) * 256


class QuantizedValues(NamedTuple):
    """The terms of some rows, each [rows, count]. A bfloat16 scale is held as its uint16 bits."""

    codes: np.ndarray  # uint8, one for each weight
    scales: np.ndarray  # one for each group, or for each superblock if there are subscales
    offsets: np.ndarray | None = None  # likewise
    subscales: np.ndarray | None = None  # int8, one for each group
    suboffsets: np.ndarray | None = None  # likewise


@dataclass(frozen=True)
class QuantizedTensor:
    """A matrix [out, in], or a stack of them, as its file stores it.

    Indexing selects rows or matrices, as in NumPy. Nothing is decoded until it is needed.
    """

    format: QuantizationFormat
    column_count: int
    stored: tuple[np.ndarray, ...]  # each has the tensor's leading axes, and one more
    decode_rows: Callable[..., QuantizedValues] = QuantizedValues  # from rows of `stored`
    # int64: the input that each stored column multiplies, if not its own (GPTQ's `desc_act`).
    input_order: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.stored[0].shape[:-1], self.column_count)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.stored)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice | np.ndarray | tuple[slice, slice]) -> Any:
        if isinstance(index, tuple):
            return self[index[0]]._slice_columns(index[1])
        assert len(self.shape) > 2 or not isinstance(index, int)
        return replace(self, stored=tuple(array[index] for array in self.stored))

    def _slice_columns(self, columns: slice) -> Any:
        """Whole superblocks stay quantized. Any other slice is a float32 torch tensor."""
        *bounds, step = columns.indices(self.column_count)
        is_aligned = all(
            bound % SUPERBLOCK_SIZE == 0 and bound * array.shape[-1] % self.column_count == 0
            for bound in bounds
            for array in self.stored
        )
        if not is_aligned or step != 1 or self.input_order is not None:
            return dequantize_to_torch(self)[:, columns]
        stored = tuple(
            array[:, slice(*(bound * array.shape[-1] // self.column_count for bound in bounds))]
            for array in self.stored
        )
        return replace(self, column_count=bounds[1] - bounds[0], stored=stored)

    def chunk(self, count: int) -> list["QuantizedTensor"]:
        """Split the rows into `count` equal parts, as torch does."""
        size = len(self) // count
        return [self[start : start + size] for start in range(0, len(self), size)]

    def decode(self) -> QuantizedValues:
        """The terms of a matrix's rows."""
        return self.decode_rows(*map(np.ascontiguousarray, self.stored))

    def dequantize(self) -> np.ndarray:
        """The weights as float32."""
        if len(self.shape) > 2:
            return np.stack([self[index].dequantize() for index in range(len(self))])
        weights = np.empty(self.shape, np.float32)
        levels = self.format.compute_levels()
        batch_size = WEIGHTS_PER_BATCH // self.column_count + 1
        for start in range(0, len(self), batch_size):
            values = self[start : start + batch_size].decode()
            scales, offsets = (
                terms.repeat(self.format.group_size, axis=1)[:, : self.column_count]
                for terms in compute_group_terms(self.format, values)
            )
            weights[start : start + batch_size] = levels.take(values.codes) * scales + offsets
        return weights if self.input_order is None else weights[:, np.argsort(self.input_order)]


@dataclass(frozen=True)
class TransposedTensor:
    """For a reader that is asked for [in, out]. Its caller transposes that again."""

    T: QuantizedTensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.T.shape[::-1]


def dequantize_to_torch(tensor: Any) -> Any:
    """A torch tensor with the values of `tensor`, which may already be one."""
    if isinstance(tensor, TransposedTensor):
        return dequantize_to_torch(tensor.T).T
    return torch.from_numpy(tensor.dequantize()) if isinstance(tensor, QuantizedTensor) else tensor


def compute_group_terms(
    quantization: QuantizationFormat, values: QuantizedValues
) -> tuple[np.ndarray, np.ndarray]:
    """Each group's whole scale and offset, as float32, which holds the products exactly."""
    scales = _convert_to_float32(values.scales, quantization.scale_dtype)
    if values.offsets is None:
        offsets = np.zeros_like(scales)
    elif quantization.offset_dtype == "uint8":
        offsets = -scales * values.offsets
    else:
        offsets = _convert_to_float32(values.offsets, quantization.scale_dtype)
    if values.subscales is None:
        return scales, offsets
    group_count = SUPERBLOCK_SIZE // quantization.group_size
    suboffsets = 1 if values.suboffsets is None else values.suboffsets
    return (
        scales.repeat(group_count, axis=1) * values.subscales,
        offsets.repeat(group_count, axis=1) * suboffsets,
    )


def can_share_format(tensors: Sequence[Any]) -> bool:
    """Whether `widen_to_common_format` takes these tensors."""
    if not all(isinstance(t, QuantizedTensor) and t.input_order is None for t in tensors):
        return False
    formats = {tensor.format for tensor in tensors}
    return len(formats) == 1 or not any(quantization.is_float8 for quantization in formats)


def widen_to_common_format(tensors: Sequence[QuantizedTensor]) -> list[QuantizedTensor]:
    """The same weights in one format."""
    formats = {tensor.format for tensor in tensors}
    if len(formats) == 1:
        return list(tensors)
    common_format = QuantizationFormat(
        bits=8,
        group_size=min(quantization.group_size for quantization in formats),
        scale_dtype="float32",
        offset_dtype="float32" if any(entry.offset_dtype for entry in formats) else None,
        zero_point=128,
    )
    return [_widen_tensor(tensor, common_format) for tensor in tensors]


def _widen_tensor(tensor: QuantizedTensor, wide_format: QuantizationFormat) -> QuantizedTensor:
    levels = tensor.format.compute_levels()
    shift = 128 if levels.max() > 127 else 0  # Unsigned 8-bit levels always come with offsets.
    wide_codes = (levels - shift + 128).astype(np.uint8)

    def decode_rows(*stored: Any) -> QuantizedValues:
        values = tensor.decode_rows(*stored)
        scales, offsets = (
            terms.repeat(tensor.format.group_size // wide_format.group_size, axis=1)
            for terms in compute_group_terms(tensor.format, values)
        )
        wide_offsets = offsets + shift * scales if wide_format.offset_dtype else None
        return QuantizedValues(wide_codes.take(values.codes), scales, wide_offsets)

    return replace(tensor, format=wide_format, decode_rows=decode_rows)


def _convert_to_float32(array: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "bfloat16":
        return (array.astype(np.uint32) << 16).view(np.float32)
    if dtype == "e8m0":
        return np.asarray(np.ldexp(np.float32(1), array.astype(np.int32) - 128))
    return array.astype(np.float32)
