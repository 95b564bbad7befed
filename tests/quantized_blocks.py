"""Random tensors of every GGML type, including those that the `gguf` package can't quantize."""

import gguf
import numpy as np

from forerun.weights.gguf.blocks import create_quantized_tensor


def create_random_blocks(type_name, row_count, column_count, seed=0):
    """Uniformly random bytes, kept if their block's weights have a moderate magnitude."""
    ggml_type = gguf.GGMLQuantizationType[type_name]
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    count = row_count * column_count // block_size
    generator = np.random.default_rng(seed)
    candidates = generator.integers(0, 256, (2000, block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        peaks = abs(gguf.dequantize(candidates, ggml_type)).max(axis=1)
    blocks = candidates[(peaks > 0.2) & (peaks < 30)]
    return generator.choice(blocks, count).reshape(row_count, -1)


def create_random_tensor(type_name, row_count, column_count, seed=0):
    """A `QuantizedTensor`, and its weights according to the `gguf` package."""
    blocks = create_random_blocks(type_name, row_count, column_count, seed)
    expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType[type_name])
    return create_quantized_tensor(blocks, type_name), expected
