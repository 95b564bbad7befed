"""Tile shapes for the matmul kernel, chosen for Hopper. They affect speed only."""

import functools
from typing import NamedTuple

import torch

from forerun.backends.cuda.kernels.launch import round_up_to_power_of_2
from forerun.backends.cuda.weights import PackedLinear

MAX_PARALLEL_SPLIT_ROWS = 256  # past this, tiles of rows fill the GPU and partial sums cost more
PREFETCH_BYTES = 8 << 20


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int


def choose_tiling(
    linear: PackedLinear, row_count: int, dtype: torch.dtype, split_count: int = 1
) -> Tiling:
    device = linear.weight.device
    block_m = max(round_up_to_power_of_2(row_count), 16)
    if device.type == "cpu":  # Triton's interpreter, where NumPy's sums depend on the shape
        return Tiling(16, 256, 128, 4, 1)
    if dtype == torch.float32:  # no tensor cores, so small tiles
        return Tiling(16, 64, 64 if linear.bits == 32 else 128, 4, 2)
    if block_m <= 64:
        tiling = Tiling(block_m, 64, 128, 4, 4)
    elif linear.bits < 16:
        tiling = Tiling(128, 128, 128, 8, 4)
    elif row_count > MAX_PARALLEL_SPLIT_ROWS and split_count == 1:
        tiling = Tiling(256, 128, 64, 8, 4)
    else:
        tiling = Tiling(128, 128, 64, 8, 4)
    stage_bytes = tiling.block_k * (2 * tiling.block_m + tiling.block_n * linear.bits // 8)
    max_stage_count = (_get_shared_memory_bytes(device) - 8192) // stage_bytes
    return tiling._replace(num_stages=max(min(tiling.num_stages, max_stage_count), 1))


@functools.cache
def _get_shared_memory_bytes(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).shared_memory_per_block_optin)
