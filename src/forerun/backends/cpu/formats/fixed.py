"""Exact bfloat16 weights on AVX2's 16-bit integer multipliers, at twice its float throughput.

A bfloat16 has 8 significant bits, so a 16-bit integer with a power-of-two scale holds every weight
of a group down to 1/128 of the largest. About 1% are smaller. The bits that those would lose are
stored separately as residuals, and added in float32. Typical inputs keep about 11 bits,
against bfloat16's 8; precision.py detects and corrects the other cases.
"""

from forerun.backends.cpu.builder import F32, I16, I32, I64, Builder, Pointer, Value
from forerun.backends.cpu.formats.base import QUANTIZATION_GROUP_SIZE
from forerun.backends.cpu.formats.scaled import ScaledFormat, round_to_int32
from forerun.backends.cpu.isa import Isa

# A group's weights have an L2 norm under 2**15 * sqrt(QUANTIZATION_GROUP_SIZE), so by
# Cauchy-Schwarz its sum fits 32 bits if its inputs' norm is at most 2**13. Rounding adds at most 4.
_MAX_INPUT_NORM = 2.0**13 - 8
RESIDUAL_BLOCK_SIZE = 8  # rows across a vector when residuals are added


class FixedPointFormat(ScaledFormat):
    bits = input_bits = 16
    max_input_count = 1 << 16  # A residual stores its input's index in 16 bits.

    def dot(self, isa: Isa, total: Value, x: Value, w: Value) -> Value:
        return total + isa.dot_int16(x, w)

    def pack(self, isa: Isa, w: Value, group: Pointer, column: Value) -> Value:
        exponent = (w.view(I32) & 0x7F800000).reduce(Value.max).max(40 << 23)
        scale = (exponent - (14 << 23)).view(F32)
        codes = (w * (w.builder.constant(1.0, F32) / scale)).call_intrinsic("trunc")
        self.store_weights(isa, codes.to(I32).to(I16), scale, group, column)
        return w - codes * scale

    def encode(self, isa: Isa, x: Value, group: Pointer) -> None:
        step = self.compute_step(x)
        codes = round_to_int32(x * (x.builder.constant(1.0, F32) / step))
        self.store_inputs(codes.to(I16), x.builder.constant(0, I32), step, group)

    def compute_step(self, x: Value) -> Value:
        """The quantization step of a group of inputs."""
        return (x * x).sum().call_intrinsic("sqrt") * (1 / _MAX_INPUT_NORM) + 1e-18


def record_residuals(
    builder: Builder,
    residuals: Value,
    group: Value,
    column: Pointer,
    stride: int,
    count: Value,
    capacity: Value,
) -> Value:
    """Append a group's nonzero residuals to the `count` in `column`, and return the new count.

    The count may exceed `capacity`, in which case the last entry is overwritten. A residual is an
    int32: a bfloat16 in the high half and its input's index in the low half. A panel's residuals
    are laid out [entry][column], and columns with fewer entries are zero-padded.
    """
    bits = builder.allocate_array(I32, QUANTIZATION_GROUP_SIZE)
    total = builder.create_variable(count)
    bits[0] = residuals.view(I32)
    remaining_mask = builder.create_variable((residuals.view(I32) << 1).not_equals(0).to_bitmask())
    with builder.while_loop(lambda: remaining_mask.value.not_equals(0)):
        lane = remaining_mask.value.count_trailing_zeros()
        packed_residual = bits[lane] | (group * QUANTIZATION_GROUP_SIZE + lane).to(I32)
        column[total.value.min(capacity - 1) * stride] = packed_residual
        total.value += 1
        remaining_mask.value &= remaining_mask.value - 1
    return total.value


def transpose_inputs(
    builder: Builder, inputs: Pointer, row_count: Value, width: Value, output: Pointer
) -> None:
    """Transpose float32 inputs[row][input] to output[block][input][row in the block]."""
    for block_start in builder.range(0, row_count, RESIDUAL_BLOCK_SIZE):
        sources = [
            inputs + (block_start + row).min(row_count - 1) * width
            for row in range(RESIDUAL_BLOCK_SIZE)
        ]
        for start in builder.range(0, width, RESIDUAL_BLOCK_SIZE):
            row_vectors = [(source + start).load(RESIDUAL_BLOCK_SIZE) for source in sources]
            for i, input_vector in enumerate(_transpose(row_vectors)):
                output[block_start * width + (start + i) * RESIDUAL_BLOCK_SIZE] = input_vector


def accumulate_residuals(
    builder: Builder, isa: Isa, residuals: Pointer, entry_count: Value, x: Pointer, totals: Pointer
) -> None:
    """Add a panel's residuals times one block of transposed inputs to totals[row][column]."""
    for block_start in range(0, isa.panel_width, RESIDUAL_BLOCK_SIZE):
        accumulators = [
            builder.create_variable(builder.zeros(RESIDUAL_BLOCK_SIZE))
            for _ in range(RESIDUAL_BLOCK_SIZE)
        ]
        for entry in builder.range(0, entry_count):
            for column, total in enumerate(accumulators, block_start):
                residual = residuals + (entry * isa.panel_width + column)
                input_index = residual.view(I16)[0].zero_extend(I64)
                inputs = (x + input_index * RESIDUAL_BLOCK_SIZE).load(RESIDUAL_BLOCK_SIZE)
                broadcast = residual.view(F32)[0].splat(RESIDUAL_BLOCK_SIZE).pin_to_register()
                value = (broadcast.view(I32) & -65536).view(F32)
                total.value = value.fma(inputs, total.value)
        for row, row_vector in enumerate(_transpose([total.value for total in accumulators])):
            target = totals + (row * isa.panel_width + block_start)
            target[0] = target.load(RESIDUAL_BLOCK_SIZE) + row_vector


def _transpose(vectors: list[Value]) -> list[Value]:
    for bit in (1, 2, 4):  # Swap this bit of the lane index with that of the vector index.
        low = [
            RESIDUAL_BLOCK_SIZE + lane - bit if lane & bit else lane
            for lane in range(RESIDUAL_BLOCK_SIZE)
        ]
        high = [lane + bit for lane in low]
        vectors = [
            vectors[i & ~bit].shuffle(high if i & bit else low, vectors[i | bit])
            for i in range(RESIDUAL_BLOCK_SIZE)
        ]
    return vectors
