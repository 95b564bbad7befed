"""Selects a weight format's kernels."""

from forerun.backends.cpu.formats.base import PackableFormat, WeightFormat
from forerun.backends.cpu.formats.fixed import FixedPointFormat
from forerun.backends.cpu.formats.floats import FloatFormat
from forerun.backends.cpu.formats.quantized import Int4Format, Int8Format
from forerun.backends.cpu.formats.stored import StoredFloatFormat, StoredIntegerFormat
from forerun.backends.cpu.kernels.numerics import DTYPE_BYTES
from forerun.backends.quantization import QuantizationFormat

# A key of FORMATS, or the descriptor of a checkpoint's quantized weights.
FormatKey = str | QuantizationFormat

FORMATS: dict[str, PackableFormat] = {
    **{dtype: FloatFormat(dtype) for dtype in DTYPE_BYTES},
    "fixed": FixedPointFormat(),
    "int8": Int8Format(),
    "int4": Int4Format(),
}


def get_format(key: FormatKey) -> WeightFormat:
    if isinstance(key, str):
        return FORMATS[key]
    return StoredFloatFormat(key) if key.is_float8 else StoredIntegerFormat(key)
