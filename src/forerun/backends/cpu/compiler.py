"""Compiles a kernel generator to machine code, which is cached on disk."""

import ctypes
import functools
import itertools
import os
import threading
from collections.abc import Callable, Hashable
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from forerun.backends.cpu.builder import Builder
from forerun.backends.cpu.isa import Isa, get_host_features, get_host_machine
from forerun.clock import clock
from forerun.jit import KERNEL_CACHE_KIND, defer_interrupts, hash_sources, log_compilation_notice
from forerun.storage import get_or_create_cached

# generator(builder, isa, *options) builds `int64 kernel(int64, int64, int64)`.
KernelGenerator = Callable[..., None]

_lock = threading.Lock()
# A child must not inherit the lock, or LLVM's state, from the middle of a compilation.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)
_library_counter = itertools.count()


def get_kernel_address(generator: KernelGenerator, isa: Isa, *options: Hashable) -> int:
    """The entry point of a kernel, valid for the lifetime of the process."""
    with defer_interrupts(), _lock:
        return _load_kernel(generator, isa, options)


def emit_assembly(generator: KernelGenerator, isa: Isa, *options: Hashable) -> str:
    """A kernel's assembly text, for `isa.cpu`, so that it is the same on every host.

    On a host with more features, LLVM substitutes instructions, such as vpdpwssd for vpmaddwd.
    """
    machine = _create_target_machine(isa, for_host=isa.is_portable)
    return str(machine.emit_assembly(_build_optimized_module(generator, isa, options, machine)))


@functools.cache
def _load_kernel(generator: KernelGenerator, isa: Isa, options: tuple[Hashable, ...]) -> int:
    def compile_object() -> bytes:
        log_compilation_notice()
        with clock.exclude_duration():
            machine = _create_target_machine(isa, for_host=True)
            module = _build_optimized_module(generator, isa, options, machine)
            return bytes(machine.emit_object(module))

    source_digest = hash_sources(Path(__file__), Path(generator.__code__.co_filename))
    key = repr(
        (
            source_digest,
            _describe_toolchain(),
            generator.__module__,
            generator.__name__,
            isa,
            options,
        )
    )
    library = llvm.JITLibraryBuilder().add_object_img(
        get_or_create_cached(KERNEL_CACHE_KIND, key, compile_object)
    )
    library.add_current_process().export_symbol("kernel")
    linked = library.link(_get_jit(), f"kernel{next(_library_counter)}")
    _leak_reference(linked)
    return int(linked["kernel"])


def _build_optimized_module(
    generator: KernelGenerator, isa: Isa, options: tuple[Hashable, ...], machine: llvm.TargetMachine
) -> llvm.ModuleRef:
    register_constraint = "" if isa.is_portable else {"x86_64": "v", "aarch64": "w"}[isa.machine]
    has_float16 = (
        not isa.is_portable or get_host_machine() == "aarch64" or "f16c" in get_host_features()
    )
    builder = Builder("kernel", 3, not isa.is_portable, has_float16, register_constraint)
    generator(builder, isa, *options)
    builder.emit_return()
    module = llvm.parse_assembly(str(builder.module))
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    # The generators choose their own vectors and unrolling.
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = tuning.loop_interleaving = False
    tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module


def _create_target_machine(isa: Isa, for_host: bool) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    if for_host:
        triple = llvm.get_process_triple()
        cpu = llvm.get_host_cpu_name()
        # A virtual machine may hide features that its processor's name implies.
        features = llvm.get_host_cpu_features().flatten() if get_host_machine() == "x86_64" else ""
    else:
        triple = f"{isa.machine}-unknown-linux-gnu"
        cpu = isa.cpu
        features = ""
    required_features = "".join(f",+{name}" for name in isa.features if not isa.is_portable)
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=cpu,
        features=(features + required_features).lstrip(","),
        opt=3,
        reloc="pic",
        codemodel="small",
    )


@functools.cache
def _get_jit() -> object:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # JITLink allocates an object's sections together. The default linker maps them separately,
    # and aborts if their distance overflows a 32-bit relocation.
    jit = llvm.create_lljit_compiler(use_jit_link=True)
    _leak_reference(jit)
    return jit


def _leak_reference(resource: object) -> None:
    """Worker threads may still be spinning in this code while the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(resource))


def _describe_toolchain() -> str:
    host = (llvm.get_process_triple(), llvm.get_host_cpu_name(), sorted(get_host_features()))
    return repr((llvmlite.__version__, host))
