"""Compiles, with no GPU, each kernel that a layer of Llama-3.1-8B's shape launches.

Usage: compile_kernels.py COMPUTE_CAPABILITY SHARED_MEMORY_KIB
"""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from forerun.backends.base import Attention, Linear, Norm, Rope
from forerun.backends.cuda.attention import DeviceAttention
from forerun.backends.cuda.experts import ExpertStack, PackedExperts
from forerun.backends.cuda.logits import TritonLogits
from forerun.backends.cuda.matrices import CodeFormat, DeviceMatrix, Terms
from forerun.backends.cuda.metadata import PassMetadata
from forerun.backends.cuda.ops import TritonOps
from forerun.backends.cuda.weights import DeviceLinear, pack_linear
from forerun.backends.experts import ClampedSwiglu, Routing
from forerun.backends.state import KVCacheSpec, StateLocation

CAPABILITY = int(sys.argv[1])
SHARED_MEMORY_BYTES = int(sys.argv[2]) << 10
DEVICE = torch.device("meta")
CODEBOOK = int.from_bytes(bytes(range(120, 136)), "little")
# Each has the dtypes of its terms.
INT8 = CodeFormat(8, 64, 64, 128, 0, has_bfloat16_path=True), [torch.bfloat16]
INT4 = CodeFormat(4, 64, 64, 128, CODEBOOK, has_bfloat16_path=True), [torch.bfloat16]
Q4_K = CodeFormat(4, 32, 256, 0, 0), [torch.float16, torch.int8] * 2
MXFP4 = CodeFormat(4, 32, 32, 128, CODEBOOK), [torch.bfloat16]
FP8 = CodeFormat(8, 32, 32, 0, 0, is_float8=True), [torch.float32]


def compile_kernel(kernel, *arguments, launch=JITFunction.run, **options):
    """Triton's own launch, which stops once it has specialized and compiled."""
    result = launch(kernel, *arguments, **options | {"warmup": True})
    assert result.asm["cubin"] and result.metadata.shared <= SHARED_MEMORY_BYTES, kernel
    print(kernel.__name__, "tensor-cores" if "mma" in result.asm["ptx"] else "scalar")


def create_tensor(*shape, dtype=None):
    return torch.empty(shape, dtype=dtype or torch.bfloat16, device=DEVICE)


def create_matrix(output_size, input_size, code_format=None, term_dtypes=(), gated=False):
    values = create_tensor(output_size, input_size, dtype=torch.uint8 if code_format else None)
    terms = Terms(*(create_tensor(output_size, 1, dtype=dtype) for dtype in term_dtypes))
    matrix = DeviceMatrix(values, None, code_format, terms)
    if code_format and code_format.has_bfloat16_path:
        matrix = matrix._replace(
            bias=create_tensor(output_size, dtype=torch.float32),
            input_transform=create_tensor(1, 2, input_size, dtype=torch.float32),
        )
    return pack_linear(Linear([], activation="silu" if gated else None, gated=gated), matrix)


def create_linear(*arguments, **options):
    return DeviceLinear([create_matrix(*arguments, **options)], [None])


JITFunction.run = compile_kernel
torch.cuda.get_device_capability = lambda _: divmod(CAPABILITY, 10)
torch.cuda.get_device_properties = lambda _: SimpleNamespace(
    shared_memory_per_block_optin=SHARED_MEMORY_BYTES
)
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", CAPABILITY, 32),
    )
)
norm = Norm(create_tensor(4096), 1e-5)
head_norm = Norm(create_tensor(128), 1e-5)
attention = Attention(
    0,
    KVCacheSpec(8, 128),
    32,
    0.1,
    Rope((1.0,) * 32),
    head_norm,
    head_norm,
    head_norm,
    30.0,
    create_tensor(32),
    has_output_gate=True,
)
metadata = PassMetadata(attention, 0, torch.bfloat16, DEVICE)
metadata.register_rope(attention.rope)
attention = DeviceAttention.create(attention, StateLocation(0, 0))
for row_count, qkv_format, gated_format in ((1, INT4, INT8), (2048, (), ())):
    ops = TritonOps(torch.bfloat16, DEVICE, row_count, {0: metadata})
    x = create_tensor(row_count, 4096)
    product = ops.linear(x, create_linear(10240, 4096, *qkv_format), input_norm=norm)
    ops.attention(ops.write_kv_cache(product, attention), attention)
    ops.linear(x, create_linear(28672, 4096, *gated_format, gated=True))

ops = TritonOps(torch.bfloat16, DEVICE, 1, {})
x = create_tensor(1, 4096)
ops.linear(x, create_linear(4096, 4096, *Q4_K))
matrix_indices = create_tensor(128, dtype=torch.int32)
up = ExpertStack(create_matrix(1536, 4096, *MXFP4, gated=True), 1, matrix_indices)
down = ExpertStack(create_matrix(4096, 768, *FP8), 1, matrix_indices)
scales = create_tensor(128, dtype=torch.float32)
ops.experts(
    x, scales[None], PackedExperts(Routing(128, 8), [up], [down], scales, ClampedSwiglu(1.7, 7.0))
)

integers = create_tensor(1, 6, dtype=torch.int64)
logits = TritonLogits(create_tensor(1, 128256, dtype=torch.float32))
logits.select_tokens(8, integers, needs_noise=True)
logits.compute_noise(integers[0], integers[0], integers[0])
