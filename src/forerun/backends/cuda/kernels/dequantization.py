"""Loads a tile of quantized weights. See weights.py for the layout, and matrices.py for the terms.

Each weight is computed in float32, as `QuantizedTensor.dequantize` does, and rounded once to the
activations' dtype.
"""

import triton
import triton.language as tl

PANEL_SIZE = tl.constexpr(64)  # outputs whose weights are stored together
QUANTIZED_TILE_SIZE = tl.constexpr(128)  # inputs in a stored tile of codes


@triton.jit
def load_quantized_tile(
    weight: tl.tensor,
    terms: tl.tensor,
    outputs: tl.tensor,
    first_input: tl.tensor,
    padded_input_size: tl.int32,
    code_format: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """[outputs, 128] weights. `code_format` is a `CodeFormat`."""
    bits: tl.constexpr = code_format.bits
    word_count: tl.constexpr = QUANTIZED_TILE_SIZE * bits // 16
    # The index of the tile's first input among those of all panels.
    start = (outputs // PANEL_SIZE).to(tl.int64) * padded_input_size + first_input
    lanes = outputs % PANEL_SIZE
    row_offsets = (start // QUANTIZED_TILE_SIZE * PANEL_SIZE + lanes) * word_count
    pointers = weight + row_offsets[:, None] + tl.arange(0, word_count)[None, :]
    words = tl.load(pointers, eviction_policy="evict_first")
    if dtype == tl.bfloat16 and code_format.has_bfloat16_path:
        scales = terms[0] + (start // 64 * PANEL_SIZE + lanes)[:, None]
        return _dequantize_in_bfloat16(words, scales, code_format)
    else:
        if bits == 4:
            low = concatenate_columns(words & 15, words >> 4 & 15)
            codes = concatenate_columns(low, concatenate_columns(words >> 8 & 15, words >> 12 & 15))
        else:
            codes = concatenate_columns(words & 255, words >> 8 & 255)
        tile = _decode_levels(codes.to(tl.int32), code_format)
        tile *= _load_product(terms[0], terms[1], start, lanes, code_format)
        if terms[2] is not None:
            tile += _load_product(terms[2], terms[3], start, lanes, code_format)
        return tile.to(dtype)


@triton.jit
def concatenate_columns(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """It only renames registers."""
    pairs = tl.permute(tl.join(left, right), 0, 2, 1)
    return tl.reshape(pairs, [left.shape[0], 2 * left.shape[1]])


@triton.jit
def _decode_levels(codes: tl.tensor, code_format: tl.constexpr) -> tl.tensor:
    if code_format.is_float8:  # A float16 with the same fields is smaller by 2 ** 8.
        fields = (codes & 0x80) << 8 | (codes & 0x7F) << 7
        return fields.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    else:
        if code_format.codebook != 0:
            low = tl.full([], code_format.codebook & (2**64 - 1), tl.uint64)
            high = tl.full([], code_format.codebook >> 64, tl.uint64)
            entries = tl.where(codes < 8, low, high) >> (codes % 8 * 8).to(tl.uint64)
            codes = entries.to(tl.int32) & 255
        return (codes - code_format.zero_point).to(tl.float32)


@triton.jit
def _load_product(
    term: tl.tensor,
    factor: tl.tensor,
    start: tl.tensor,
    lanes: tl.tensor,
    code_format: tl.constexpr,
) -> tl.tensor:
    """A scale or an offset times its factor for each group, as [outputs, 128]."""
    group_size: tl.constexpr = code_format.group_size
    group_count: tl.constexpr = QUANTIZED_TILE_SIZE // group_size
    inputs = start[:, None] + tl.arange(0, group_count)[None, :] * group_size
    product = tl.load(term + inputs // code_format.scale_span * PANEL_SIZE + lanes[:, None])
    product = product.to(tl.float32)
    if factor is not None:
        factors = tl.load(factor + inputs // group_size * PANEL_SIZE + lanes[:, None])
        product *= factors.to(tl.float32)
    repeated = tl.broadcast_to(product[:, :, None], [lanes.shape[0], group_count, group_size])
    return tl.reshape(repeated, [lanes.shape[0], QUANTIZED_TILE_SIZE])


@triton.jit
def _dequantize_in_bfloat16(
    words: tl.tensor, scales: tl.tensor, code_format: tl.constexpr
) -> tl.tensor:
    """The same bits as the general path, two weights an instruction and with no conversion."""
    first_scale = tl.load(scales)
    second_scale = tl.load(scales + PANEL_SIZE)
    if code_format.bits == 8:
        first = _scale_bytes(words, first_scale, 0)
        second = _scale_bytes(words, second_scale, 8)
    else:
        first_words, second_words = _look_up_codes(words, code_format.codebook)
        first = _scale_words(first_words, first_scale)
        second = _scale_words(second_words, second_scale)
    return concatenate_columns(first, second)


@triton.jit
def _scale_words(words: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return concatenate_columns(_scale_bytes(words, scale, 0), _scale_bytes(words, scale, 8))


@triton.jit
def _scale_bytes(words: tl.tensor, scale: tl.tensor, shift: tl.constexpr) -> tl.tensor:
    """(byte - 128) * scale, for the byte at bit `shift` of each word.

    The bfloat16 with the bits 0x4300 | n is 128 + n, and 0xC300 and 0xC380 are -128 and -256.
    """
    return tl.inline_asm_elementwise(
        f"{{ .reg .b32 level, bias, one, zero; shr.b32 level, $1, {shift};"
        "lop3.b32 bias, level, 0x00800080, 0xC300C300, 0xAE;"  # ~a & b | c
        "lop3.b32 level, level, 0x007F007F, 0x43004300, 0xEA;"  # a & b | c
        "mov.b32 one, 0x3F803F80; mov.b32 zero, 0x80008000;"
        "fma.rn.bf16x2 level, level, one, bias; fma.rn.bf16x2 $0, level, $2, zero; }",
        "=r,r,r",
        [words, scale],
        tl.bfloat16,
        is_pure=True,
        pack=2,
    )


@triton.jit
def _look_up_codes(words: tl.tensor, codebook: tl.constexpr) -> tl.tensor:
    """Two words of codebook bytes: for each word's first two codes, and for its last two.

    `prmt` selects four of eight bytes, by the low three bits of the selector's first four nibbles.
    """
    low: tl.constexpr = f"{codebook & 0xFFFFFFFF}, {codebook >> 32 & 0xFFFFFFFF}"
    high: tl.constexpr = f"{codebook >> 64 & 0xFFFFFFFF}, {codebook >> 96}"
    look_up: tl.constexpr = f"prmt.b32 low, {low}, index; prmt.b32 high, {high}, index;"
    return tl.inline_asm_elementwise(
        "{ .reg .b32 index, choice, low, high, first, second; and.b32 index, $2, 0x77777777;"
        "shr.b32 choice, $2, 1; lop3.b32 choice, choice, 0x44444444, 0x32103210, 0xEA;"
        f"{look_up} prmt.b32 first, low, high, choice;"
        "shr.b32 index, index, 16; shr.b32 choice, choice, 16;"
        f"{look_up} prmt.b32 second, low, high, choice;"
        "prmt.b32 $0, first, second, 0x5410; prmt.b32 $1, first, second, 0x7632; }",
        "=r,=r,r",
        [words],
        (tl.int16, tl.int16),
        is_pure=True,
        pack=2,
    )
