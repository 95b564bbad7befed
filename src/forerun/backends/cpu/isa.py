"""Instruction sets: each one's tile shape, and the instructions that need explicit intrinsics.

Every primitive also has a portable definition. The generic target uses those, and so do tests
that run another machine's tiles and layouts on this one.
"""

import ctypes
import functools
import os
from dataclasses import dataclass

import llvmlite.binding as llvm
from llvmlite import ir

from forerun.backends.cpu.builder import F32, I8, I16, I32, Value

_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
# From Linux's auxiliary vector on Arm.
_AT_HWCAP = 16
_AT_HWCAP2 = 26
_ARM_CAPABILITIES = {"dotprod": (_AT_HWCAP, 1 << 20), "i8mm": (_AT_HWCAP2, 1 << 13)}


@dataclass(frozen=True)
class Isa:
    name: str
    machine: str  # the first part of an LLVM triple; empty for any
    features: tuple[str, ...]
    cpu: str  # the LLVM processor name, for cross-compilation
    lane_count: int  # 32-bit lanes in a register
    vector_count: int  # registers across a weight panel
    max_tile_rows: int  # rows whose accumulators fit in registers beside a panel's weights
    byte_dot: str = "signed"  # "signed", "vnni" or "pairs": see `dot_bytes`
    has_bf16_dot: bool = False
    uses_fixed_point: bool = False  # multiply bfloat16 weights as integers; see formats/fixed.py
    is_portable: bool = False  # build the primitives from plain vector code, for the host

    @property
    def panel_width(self) -> int:
        """Output columns in a weight panel."""
        return self.lane_count * self.vector_count

    @property
    def byte_offset(self) -> int:
        """The zero point of stored weights, since x86 multiplies unsigned by signed bytes."""
        return 0 if self.byte_dot == "signed" else 128

    def dot_bf16(self, total: Value, x: Value, w: Value) -> Value:
        """Add to each float lane the products of the two bfloat16s in that lane of x and w."""
        if self.is_portable:
            total = (x & -65536).view(F32).fma((w & -65536).view(F32), total)
            return (x << 16).view(F32).fma((w << 16).view(F32), total)
        builder = total.builder
        pairs = ir.VectorType(_BFLOAT, 32)
        operands = (Value(builder, builder.ir.bitcast(operand.ir, pairs)) for operand in (x, w))
        return builder.call("llvm.x86.avx512bf16.dpbf16ps.512", total.ir.type, total, *operands)

    def dot_bytes(self, total: Value, x: Value, w: Value) -> Value:
        """Add to each lane of `total` the products of the bytes of x and w in that lane.

        With "pairs" the lanes have 16 bits: each pair's sum saturates, and the total wraps.
        """
        builder = total.builder
        x, w = x.view(I8), w.view(I8)
        if self.is_portable:
            products = x.to(I32) * (w.zero_extend(I32) if self.byte_offset else w.to(I32))
            pairs = products[0::2] + products[1::2]
            if self.byte_dot == "pairs":
                return total + pairs.min(32767).max(-32768).to(I16)
            return total + pairs[0::2] + pairs[1::2]
        if self.byte_dot == "pairs":
            return total + builder.call("llvm.x86.avx2.pmadd.ub.sw", total.ir.type, w, x)
        if self.byte_dot == "vnni":
            return builder.call("llvm.x86.avx512.vpdpbusd.512", total.ir.type, total, w, x)
        return builder.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.ir.type, total, w, x)

    def multiply_byte_matrices(self, total: Value, x: Value, w: Value) -> Value:
        """total[row][column] += x[row] . w[column], for 2 rows and 2 columns of 8 signed bytes."""
        x, w = x.view(I8), w.view(I8)
        if not self.is_portable:
            name = "llvm.aarch64.neon.smmla.v4i32.v16i8"
            return total.builder.call(name, total.ir.type, total, x, w)
        for index in range(8):
            rows = x.shuffle(8 * row + index for row in (0, 0, 1, 1))
            columns = w.shuffle(8 * column + index for column in (0, 1, 0, 1))
            total += rows.to(I32) * columns.to(I32)
        return total

    def dot_int16(self, x: Value, w: Value) -> Value:
        """The sum of the two products of 16-bit integers in each 32-bit lane."""
        x, w = x.view(I16), w.view(I16)
        if self.is_portable or self.name != "avx2":
            products = x.to(I32) * w.to(I32)
            return products[0::2] + products[1::2]
        return x.builder.call("llvm.x86.avx2.pmadd.wd", ir.VectorType(I32, self.lane_count), x, w)

    def lookup_bytes(self, table: list[int], index: Value) -> Value:
        """table[index] for each byte of a register, from a table of 16 bytes."""
        builder = index.builder
        if self.is_portable:
            candidates = [builder.constant(entry, I8) for entry in table]
            for bit in (1, 2, 4, 8):
                is_bit_set = (index & bit).not_equals(0)
                candidates = [
                    is_bit_set.select(candidates[i + 1], candidates[i])
                    for i in range(0, len(candidates), 2)
                ]
            return candidates[0]
        name = {
            4: "llvm.aarch64.neon.tbl1.v16i8",
            8: "llvm.x86.avx2.pshuf.b",
            16: "llvm.x86.avx512.pshuf.b.512",
        }[self.lane_count]
        return builder.call(
            name, index.ir.type, builder.constant(table * (self.lane_count // 4), I8), index
        )


class _BFloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BFloat()

# In order of preference. `avx512bf16` follows `avx512`, so only FORERUN_ISA selects it: its dot
# product rounds inputs to bfloat16, and has not been measured faster than float32 multiply-add.
ISAS = {
    isa.name: isa
    for isa in (
        Isa("avx512", "x86_64", _AVX512, "icelake-server", 16, 2, 12, "vnni"),
        Isa("avx512bf16", "x86_64", (*_AVX512, "avx512bf16"), "znver4", 16, 2, 12, "vnni", True),
        Isa("avx2", "x86_64", _AVX2, "haswell", 8, 2, 6, "pairs", uses_fixed_point=True),
        Isa("i8mm", "aarch64", ("dotprod", "i8mm"), "neoverse-n2", 4, 4, 6),
        Isa("neon", "aarch64", ("dotprod",), "neoverse-n1", 4, 4, 6),
        Isa("generic", "", (), "", 4, 2, 4, is_portable=True),
    )
}


def get_host_machine() -> str:
    return str(llvm.get_process_triple()).split("-")[0].replace("arm64", "aarch64")


@functools.cache
def get_host_features() -> frozenset[str]:
    if get_host_machine() != "aarch64":
        return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    # LLVM doesn't report these features on Linux or macOS. All Apple silicon has `dotprod`.
    if "apple" in llvm.get_process_triple():
        return frozenset({"neon", "dotprod"})
    names = [name for name, (key, mask) in _ARM_CAPABILITIES.items() if _read_hwcap(key) & mask]
    return frozenset({"neon", *names})


def _read_hwcap(key: int) -> int:
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return int(getauxval(key))


def is_supported_by_host(isa: Isa) -> bool:
    return isa.is_portable or (
        isa.machine == get_host_machine() and get_host_features() >= set(isa.features)
    )


def select_default_isa() -> Isa:
    """The best instruction set of this processor, unless FORERUN_ISA names another."""
    supported_isas = {name: isa for name, isa in ISAS.items() if is_supported_by_host(isa)}
    name = os.environ.get("FORERUN_ISA") or next(iter(supported_isas))
    if name not in supported_isas:
        raise ValueError(
            f"FORERUN_ISA={name!r} is not supported by this processor: "
            f"expected one of {', '.join(supported_isas)}"
        )
    return supported_isas[name]
