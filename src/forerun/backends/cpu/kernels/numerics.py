"""Lane-wise functions, from operations that round the same way at every vector width.

All of them propagate NaN. `a.max(b)` and `a.min(b)` return `b` if either operand is NaN.
"""

import math

from forerun.backends.cpu.builder import F16, F32, I16, I32, Pointer, Value

DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
_FLOAT16_BIAS_DIFFERENCE = (127 - 15) << 23  # The exponent biases' difference, as float32 bits.


def load_floats(pointer: Pointer, dtype: str, index: Value | int, lane_count: int) -> Value:
    """Load `lane_count` elements of `dtype`, starting at `index`, as float32."""
    if dtype == "bfloat16":
        return ((pointer.view(I16) + index).load(lane_count).zero_extend(I32) << 16).view(F32)
    if dtype == "float16":
        return from_float16((pointer.view(I16) + index).load(lane_count))
    return (pointer.view(F32) + index).load(lane_count)


def narrow_floats(x: Value, dtype: str) -> Value:
    """Float32 lanes rounded to `dtype`. A 16-bit type is returned as int16 bits."""
    if dtype == "float32":
        return x
    return to_bfloat16(x) if dtype == "bfloat16" else to_float16(x)


def to_bfloat16(x: Value) -> Value:
    """The bits of the nearest bfloat16, ties to even."""
    bits = x.view(I32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return x.equals(x).select(rounded, 0x7FC0).to(I16)  # Rounding can carry a NaN into the sign.


def to_float16(x: Value) -> Value:
    """The bits of the nearest float16, ties to even. Overflow gives infinity."""
    if x.builder.has_float16:
        return x.to(F16).view(I16)
    magnitude = abs(x)
    bits = magnitude.view(I32)
    normal = (bits - _FLOAT16_BIAS_DIFFERENCE + 0xFFF + (bits >> 13 & 1)) >> 13
    # From 0.5 up, float32's spacing is that of float16's subnormals, so the sum does the rounding.
    subnormal = (magnitude + 0.5).view(I32) & 0x7FF
    finite = (magnitude < 2.0**-14).select(subnormal, normal.min(0x7C00))
    return (x.equals(x).select(finite, 0x7E00) | (x.view(I32) >> 16 & 0x8000)).to(I16)


def from_float16(bits: Value) -> Value:
    if bits.builder.has_float16:
        return bits.view(F16).to(F32)
    extended_bits = bits.zero_extend(I32)
    magnitude = extended_bits & 0x7FFF
    normal = (magnitude << 13) + _FLOAT16_BIAS_DIFFERENCE
    subnormal = (magnitude.to(F32) * 2.0**-24).view(I32)
    finite = (magnitude < 0x400).select(subnormal, normal)
    unsigned = (magnitude < 0x7C00).select(finite, normal | 0x7F800000)
    return (unsigned | (extended_bits & 0x8000) << 16).view(F32)


def exp(x: Value) -> Value:
    """e ** x with a relative error of about 1e-7. Exactly 0 below -60, to avoid subnormals."""
    clamped = x.builder.constant(80.0, F32).min(x.builder.constant(-60.0, F32).max(x))
    power = (clamped * math.log2(math.e)).call_intrinsic("rint")
    # ln 2 is split so that the first product is exact.
    remainder = power.fma(-0.693359375, clamped)
    remainder = power.fma(0.693359375 - math.log(2), remainder)
    series = remainder.fma(1 / math.factorial(7), 1 / math.factorial(6))
    for order in reversed(range(6)):
        series = series.fma(remainder, 1 / math.factorial(order))
    # Adding 2 ** 23 leaves the biased exponent in the low bits, with no conversion of a NaN.
    result = series * ((power + (2.0**23 + 127)).view(I32) << 23).view(F32)
    return (x < -60.0).select(x.builder.zeros(x.lane_count), result)


def apply_activation(name: str, x: Value) -> Value:
    if name == "relu":
        return x.builder.zeros(x.lane_count).max(x)
    # The tanh form of GELU is x * sigmoid(2u), as tanh(u) = 2 sigmoid(2u) - 1.
    gate = x if name == "silu" else (x * x * x).fma(0.044715, x) * math.sqrt(8 / math.pi)
    return x / (exp(gate * -1.0) + 1.0)


def apply_hadamard(x: Value, block_size: int = 0) -> Value:
    """The unscaled Walsh-Hadamard transform across each block of lanes, by default all of them."""
    for level in range((block_size or x.lane_count).bit_length() - 1):
        bit = 1 << level
        signs = x.builder.constant(
            [-1.0 if lane & bit else 1.0 for lane in range(x.lane_count)], F32
        )
        x = x.fma(signs, x.shuffle(lane ^ bit for lane in range(x.lane_count)))
    return x
