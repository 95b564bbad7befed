"""The packed layout of a checkpoint's quantized weights: written by NumPy, read by kernels.

A group of 64 inputs is a sequence of planes, each with one integer for each column of the panel:

- 32-bit words of codes. A byte belongs to one of the 4 inputs of a step. Below 8 bits, a word has
  the low nibbles of two steps, and further words have the high bits of 8 or 4 steps.
- The scales, offsets, subscales and suboffsets, in that order. With 6-bit subscales there is just
  one plane: its top quarter holds a quarter of the superblock's float16 scale and offset.

Where sums have two 16-bit lanes, Q6_K's groups are interleaved in pairs: see `interleaves_groups`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from forerun.backends.cpu.builder import F32, I8, I16, I32, Pointer, Value
from forerun.backends.cpu.formats.base import (
    GROUPS_PER_CHUNK,
    QUANTIZATION_GROUP_SIZE,
    WeightGroups,
)
from forerun.backends.cpu.isa import Isa
from forerun.backends.cpu.kernels.numerics import DTYPE_BYTES, from_float16, load_floats
from forerun.backends.quantization import SUPERBLOCK_SIZE, QuantizationFormat, QuantizedValues

STEPS_PER_GROUP = QUANTIZATION_GROUP_SIZE // 4
_FIELD_BYTES = DTYPE_BYTES | {"e8m0": 1, "uint8": 1, "int8": 1}
_EACH_BYTE = 0x01010101
# The layout of an embedding table, whose rows are read one at a time.
ONE_COLUMN_ISA = Isa("column", "", (), "", 1, 1, 1, is_portable=True)
assert GROUPS_PER_CHUNK * QUANTIZATION_GROUP_SIZE == SUPERBLOCK_SIZE

# The float32 scale and offset of each `format.group_size` inputs of a group. For interleaved
# groups: the scale of each pair, and its two int16 subscales.
GroupTerms = list[tuple[Value, Value | None]]


@dataclass(frozen=True)
class StoredLayout:
    format: QuantizationFormat

    @property
    def column_bytes(self) -> int:
        """Bytes of one column in a group."""
        if self.format.subscale_bits == 6:
            return self.code_bytes + self._subscale_count
        return self.code_bytes + sum(_FIELD_BYTES[dtype] * count for dtype, count in self._fields)

    @property
    def code_bytes(self) -> int:
        return QUANTIZATION_GROUP_SIZE * self.format.bits // 8

    @property
    def _term_count(self) -> int:
        return QUANTIZATION_GROUP_SIZE // self.format.group_size

    @property
    def _subscale_count(self) -> int:
        return self._term_count * (2 if self.format.offset_dtype else 1)

    @property
    def _fields(self) -> list[tuple[str, int]]:
        """The dtype and the plane count of each term that follows the codes."""
        dtypes = list(filter(None, (self.format.scale_dtype, self.format.offset_dtype)))
        if not self.format.subscale_bits:
            return [(dtype, self._term_count) for dtype in dtypes]
        return [(dtype, 1) for dtype in dtypes] + [("int8", self._term_count)] * len(dtypes)

    def interleaves_groups(self, isa: Isa) -> bool:
        """Whether each word has 2 inputs of one group of 16, then 2 of the next.

        Each 16-bit lane then sums one group, and the instruction that widens and adds the two
        lanes also applies their subscales. That halves the floating-point work.
        """
        has_signed_subscales = self.format.subscale_bits == 8 and not self.format.offset_dtype
        return isa.byte_dot == "pairs" and self.format.group_size == 16 and has_signed_subscales

    def create_planes(self, values: QuantizedValues, isa: Isa) -> list[np.ndarray]:
        """Arrays [row, group, plane], in their order in a group."""
        row_count, input_count = values.codes.shape
        group_count = -(-input_count // QUANTIZATION_GROUP_SIZE)

        def split_into_groups(array: np.ndarray, count: int) -> np.ndarray:
            if padding := group_count * count - array.shape[1]:
                array = np.pad(array, ((0, 0), (0, padding)))
            return array.reshape(row_count, group_count, count)

        codes = np.ascontiguousarray(split_into_groups(values.codes, QUANTIZATION_GROUP_SIZE))
        if self.interleaves_groups(isa):
            code_pairs = codes.view(np.uint16).reshape(-1, 2, 8).swapaxes(1, 2).copy()
            codes = code_pairs.view(np.uint8).reshape(codes.shape)
        planes = _pack_codes(codes.view(np.uint32), self.format.bits)
        terms = [array for array in values[1:] if array is not None]
        if not self.format.subscale_bits:
            return planes + [split_into_groups(array, self._term_count) for array in terms]
        scales = [array.repeat(GROUPS_PER_CHUNK, axis=1) for array in terms[: len(terms) // 2]]
        subscales = [split_into_groups(array, self._term_count) for array in terms[len(scales) :]]
        if self.format.subscale_bits == 6:
            return [*planes, self._pack_subscales(scales, np.concatenate(subscales, axis=2))]
        return planes + [array[..., None] for array in scales] + subscales

    def _pack_subscales(self, scales: list[np.ndarray], subscales: np.ndarray) -> np.ndarray:
        count = self._subscale_count
        scale_bits = np.zeros(scales[0].shape, np.uint32)
        for index, array in enumerate(scales):
            scale_bits |= array.view(np.uint16).astype(np.uint32) << 16 * index
        quarters = np.arange(scale_bits.shape[1], dtype=np.uint32) % GROUPS_PER_CHUNK
        words = scale_bits >> quarters * (2 * count) << 6 * count
        for index in range(count):
            words |= (subscales[..., index] & 63).astype(np.uint32) << 6 * index
        return words.astype(f"u{count}")[..., None]

    def load_codes(self, isa: Isa, group: Pointer, first_step: Value, step: int) -> list[Value]:
        """The codes of step `first_step + step`, a byte each, as `isa.vector_count` vectors.

        `first_step` is a multiple of 4, or of 8 for 5-bit codes.
        """
        bits = self.format.bits

        def load_fields(
            first_plane: int, field_bits: int, vector: int, target_shift: int = 0
        ) -> Value:
            plane_offset, field_index = divmod(step, 8 // field_bits)
            plane = first_step // (8 // field_bits) + (first_plane + plane_offset)
            pointer = group.view(I32) + plane * isa.panel_width + vector * isa.lane_count
            words = pointer.load(isa.lane_count)
            shift = field_index * field_bits - target_shift
            mask = ((1 << field_bits) - 1 << target_shift) * _EACH_BYTE
            shifted = words >> shift if shift >= 0 else words << -shift
            return words if field_bits == 8 else shifted & mask

        vectors = range(isa.vector_count)
        codes = [load_fields(0, 8 if bits == 8 else 4, vector) for vector in vectors]
        if bits in (4, 8):
            return codes
        return [
            codes[vector] | load_fields(STEPS_PER_GROUP // 2, bits - 4, vector, target_shift=4)
            for vector in vectors
        ]

    def create_term_loader(
        self, isa: Isa, chunk: WeightGroups, vector: int
    ) -> Callable[[Value], GroupTerms]:
        """A function from a group's index in `chunk` to the terms of one vector of its columns."""
        if self.format.subscale_bits == 6:
            return self._create_subscale_loader(isa, chunk, vector)

        def load_terms(group: Value) -> GroupTerms:
            plane = chunk[group] + self.code_bytes * isa.panel_width
            fields = []
            for dtype, count in self._fields:
                starts = range(vector * isa.lane_count, count * isa.panel_width, isa.panel_width)
                fields.append([_load_field(plane, dtype, i, isa.lane_count) for i in starts])
                plane += _FIELD_BYTES[dtype] * count * isa.panel_width
            if self.interleaves_groups(isa):
                (scale,), subscales = fields
                words = [subscale.to(I32) for subscale in subscales]
                return [(scale, words[i] & 0xFFFF | words[i + 1] << 16) for i in (0, 2)]
            if self.format.subscale_bits:
                scales = [field[0] for field in fields[: len(fields) // 2]]
                fields = [
                    [scale * subscale for subscale in subscales]
                    for scale, subscales in zip(scales, fields[len(scales) :], strict=True)
                ]
            if self.format.offset_dtype == "uint8":
                return [(scale, scale * zero * -1.0) for scale, zero in zip(*fields, strict=True)]
            offsets = fields[1] if self.format.offset_dtype else [None] * self._term_count
            return list(zip(fields[0], offsets, strict=True))

        return load_terms

    def _create_subscale_loader(
        self, isa: Isa, chunk: WeightGroups, vector: int
    ) -> Callable[[Value], GroupTerms]:
        count = self._subscale_count

        def load_words(group: Value | int) -> Value:
            plane = (chunk[group] + self.code_bytes * isa.panel_width).view({2: I16, 4: I32}[count])
            return (plane + vector * isa.lane_count).load(isa.lane_count).zero_extend(I32)

        scale_bits = load_words(0) >> 6 * count
        for quarter in range(1, GROUPS_PER_CHUNK):
            scale_bits |= load_words(quarter) >> 6 * count << 2 * count * quarter
        scale, offset = (from_float16((scale_bits >> shift).to(I16)) for shift in (0, 16))

        def load_terms(group: Value) -> GroupTerms:
            words = load_words(group)
            fields = [words >> 6 * index & 63 for index in range(count)]
            if not self.format.offset_dtype:
                return [(scale * ((field ^ 32) - 32).to(F32), None) for field in fields]
            return [
                (scale * fields[index].to(F32), offset * fields[index + count // 2].to(F32))
                for index in range(count // 2)
            ]

        return load_terms


def _pack_codes(steps: np.ndarray, bits: int) -> list[np.ndarray]:
    """`steps` is uint32 [row, group, step], with a code in each byte."""

    def merge_steps(fields: np.ndarray, field_bits: int) -> np.ndarray:
        count = 8 // field_bits
        flat_fields = fields.reshape(-1)
        words = flat_fields[0::count].copy()
        for index in range(1, count):
            words |= flat_fields[index::count] << index * field_bits
        return words.reshape(*fields.shape[:2], -1)

    if bits in (4, 8):
        return [steps if bits == 8 else merge_steps(steps, 4)]
    nibble_mask = 15 * _EACH_BYTE
    return [merge_steps(steps & nibble_mask, 4), merge_steps(steps >> 4 & nibble_mask, bits - 4)]


def _load_field(plane: Pointer, dtype: str, index: int, lane_count: int) -> Value:
    if dtype in DTYPE_BYTES:
        return load_floats(plane, dtype, index, lane_count)
    field = (plane.view(I8) + index).load(lane_count)
    if dtype == "e8m0":
        exponent = field.zero_extend(I32)
        return (exponent < 2).select((exponent + 1) << 21, (exponent - 1) << 23).view(F32)
    return (field if dtype == "int8" else field.zero_extend(I32)).to(F32)
