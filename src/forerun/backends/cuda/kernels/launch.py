"""How kernels are launched, and how one overlaps its predecessor on Hopper and later GPUs."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

# The compiler contracts multiplies and adds differently in each tile shape, which changes bits.
UNFUSED_ARITHMETIC = {"enable_fp_fusion": False}


@functools.cache
def get_launch_options(device: torch.device) -> dict[str, Any]:
    """Options for a kernel that has a `pdl` parameter and calls `wait_for_inputs`."""
    pdl = device.type != "cpu" and torch.cuda.get_device_capability(device) >= (9, 0)
    return {"pdl": pdl, "launch_pdl": pdl, **UNFUSED_ARITHMETIC}


@triton.jit
def wait_for_inputs(pdl: tl.constexpr) -> None:
    """With programmatic dependent launch (PDL), a kernel starts while its predecessor still runs.

    Before this call it may only read weights and the pass's metadata.
    """
    if pdl:
        gdc_wait()
        gdc_launch_dependents()


def round_up_to_power_of_2(value: int) -> int:
    return 1 << (value - 1).bit_length()


def divide_rounding_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
