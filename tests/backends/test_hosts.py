"""Instruction set selection, compilation and linking on simulated hosts."""

import ctypes
import os
import platform
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import llvmlite.binding as llvm
import model_factories
import numpy as np
import pytest
import torch

import forerun
from forerun.backends.cpu import isa as isa_module
from forerun.backends.cpu.builder import F32, I16
from forerun.backends.cpu.compiler import emit_assembly, get_kernel_address
from forerun.backends.cpu.isa import ISAS, get_host_features, select_default_isa
from forerun.backends.cpu.kernels import kv_cache, linear, rows
from forerun.backends.cpu.kernels.numerics import load_floats, narrow_floats
from forerun.models.base import SequenceInput

X86_LINUX = "x86_64-unknown-linux-gnu"
requires_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86-64 code")


@pytest.fixture
def simulate_host(monkeypatch):
    def patch_llvm(triple, cpu, features):
        feature_map = llvm.FeatureMap(dict.fromkeys(features, True))
        monkeypatch.setattr(llvm, "get_process_triple", lambda: triple)
        monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: cpu)
        monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: feature_map)
        get_host_features.cache_clear()

    monkeypatch.delenv("FORERUN_ISA", raising=False)
    yield patch_llvm
    get_host_features.cache_clear()


@pytest.fixture
def baseline_isa(simulate_host):
    """`generic` on an x86-64 without F16C, renamed so that no loaded kernel is reused."""
    simulate_host(X86_LINUX, "x86-64", ["sse2"])
    return replace(select_default_isa(), name="baseline")


@pytest.mark.parametrize(
    ("hwcap", "hwcap2", "expected"),
    [(0x10119FFF, 0x2001, "i8mm"), (0x10119FFF, 0, "neon"), (0x8FF, 0, "generic")],
)
def test_arm_linux_reads_features_from_hwcap(simulate_host, monkeypatch, hwcap, hwcap2, expected):
    monkeypatch.setattr(isa_module, "_read_hwcap", {16: hwcap, 26: hwcap2}.get)
    simulate_host("aarch64-unknown-linux-gnu", "generic", ["neon", "crc"])
    assert select_default_isa().name == expected


def test_apple_silicon_selects_neon(simulate_host):
    simulate_host("arm64-apple-darwin24.0.0", "apple-m1", [])
    assert select_default_isa().name == "neon"


def test_bfloat16_dot_product_is_selected_only_by_name(simulate_host, monkeypatch):
    simulate_host(X86_LINUX, "sapphirerapids", ISAS["avx512bf16"].features)
    assert select_default_isa() == ISAS["avx512"]
    monkeypatch.setenv("FORERUN_ISA", "avx512bf16")
    assert select_default_isa().has_bf16_dot


def test_avx2_assembly_does_not_depend_on_the_host(simulate_host):
    simulate_host(X86_LINUX, "sapphirerapids", ISAS["avx512bf16"].features)
    assembly_text = emit_assembly(linear.multiply, ISAS["avx2"], "fixed")
    assert "vpmaddwd" in assembly_text
    assert "vpdpwssd" not in assembly_text


def convert_floats(builder, isa, dtype, is_narrowing):
    source, target, element_count = builder.parameters
    for index in builder.range(0, element_count, 8):
        if is_narrowing:
            floats = (source.to_pointer(F32) + index).load(8)
            target.to_pointer(I16)[index] = narrow_floats(floats, dtype)
        else:
            target.to_pointer(F32)[index] = load_floats(source.to_pointer(I16), dtype, index, 8)


def run_conversion(isa, dtype, source):
    """Between float32 and `dtype`, in the direction that `source` implies."""
    is_narrowing = source.dtype == torch.float32
    target = torch.empty(
        len(source), dtype=getattr(torch, dtype) if is_narrowing else torch.float32
    )
    signature = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)
    kernel = signature(get_kernel_address(convert_floats, isa, dtype, is_narrowing))
    kernel(source.data_ptr(), target.data_ptr(), len(source))
    return target


@requires_x86
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_software_conversions_match_torch(baseline_isa, dtype):
    all_values = torch.arange(-(2**15), 2**15).short().view(getattr(torch, dtype))
    exact_tolerances = {"rtol": 0, "atol": 0, "equal_nan": True}
    widened = run_conversion(baseline_isa, dtype, all_values)
    torch.testing.assert_close(widened, all_values.float(), **exact_tolerances)

    # Each midpoint between two values, its float32 neighbors, and NaNs with every payload bit set.
    midpoints = (widened[:-1] / 2 + widened[1:] / 2).view(torch.int32)
    extremes = torch.tensor([65520.0, -1e30, 1e-30]).view(torch.int32)
    nans = torch.tensor([-1, 2**31 - 1], dtype=torch.int32)
    bits = torch.cat([extremes, extremes - 1, nans, midpoints - 1, midpoints, midpoints + 1])
    floats = bits[: len(bits) // 8 * 8].view(torch.float32)
    narrowed = run_conversion(baseline_isa, dtype, floats)
    torch.testing.assert_close(narrowed, floats.to(narrowed.dtype), **exact_tolerances)


@requires_x86
def test_kernels_call_no_float16_helpers_without_f16c(baseline_isa):
    """Only some processes export them, depending on which libgcc is loaded."""
    for generator, *options in [
        (linear.pack, "float16", "float32"),
        (rows.embed, "float16", "float16"),
        (kv_cache.write_kv_cache, kv_cache.KVLayout(16, "float16")),
    ]:
        assembly_text = emit_assembly(generator, baseline_isa, *options)
        assert not re.search("__extendhfsf2|__truncsfhf2|vcvtp", assembly_text)


@requires_x86
def test_float16_model_runs_without_f16c(baseline_isa, tmp_path):
    reference = model_factories.create_random_model().half()
    model = model_factories.load_bare_model(
        model_factories.save_model(reference, tmp_path), isa=baseline_isa
    )
    token_ids = list(range(20))
    hidden_states = model.forward([SequenceInput(model.create_kv_cache(), token_ids)])
    logits = model.project_logits_to_host(hidden_states)
    expected = reference.float()(torch.tensor([token_ids])).logits[0]
    np.testing.assert_allclose(logits, expected, atol=0.02)


# Fills the gaps that mmap would use first, then frees single pages 4 GiB apart.
FRAGMENTED_ADDRESS_SPACE = """
import ctypes, mmap
from forerun.backends.cpu import compiler
from forerun.backends.cpu.builder import F32, I64
from forerun.backends.cpu.isa import ISAS

def scale_argument(builder, isa, factor):
    builder.ir.ret((builder.parameters[0].to(F32) * factor).to(I64).ir)
    builder.ir.position_at_end(builder.ir.append_basic_block())

scale_argument.__code__ = scale_argument.__code__.replace(co_filename=compiler.__file__)
compiler.get_kernel_address(scale_argument, ISAS["generic"], 1.5)
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
reserve = lambda size: libc.mmap(None, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
start = reserve(1 << 36)
while reserve(mmap.PAGESIZE) > start:
    pass
for index in range(1, 16):
    libc.munmap(start + (index << 32), mmap.PAGESIZE)
kernel = compiler.get_kernel_address(scale_argument, ISAS["generic"], 2.5)
print(ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(kernel)(100))
"""


@requires_x86
@pytest.mark.skipif(sys.platform != "linux", reason="relies on Linux's top-down mmap")
def test_linking_succeeds_in_a_fragmented_address_space(tmp_path):
    source_directory = str(Path(forerun.__file__).parents[1])
    environment = os.environ | {"PYTHONPATH": source_directory, "FORERUN_CACHE": str(tmp_path)}
    command = [sys.executable, "-c", FRAGMENTED_ADDRESS_SPACE]
    assert subprocess.check_output(command, env=environment, text=True) == "250\n"
