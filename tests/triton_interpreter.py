"""Extends Triton's interpreter with what the kernels use on a GPU, and removes its overheads."""

import dataclasses
import functools
import re
import types

import numpy as np
import torch
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime import interpreter

from forerun.backends.cuda import graphs
from forerun.backends.cuda.kernels import rowwise


def remove_overheads(monkeypatch):
    """Returns a function that restores `triton.language`."""
    patch_language = interpreter._patch_lang
    scopes = {}

    def patch_language_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch_language(function)
        return types.SimpleNamespace(restore=lambda: None)

    def restore_language():
        for scope in reversed(scopes.values()):
            scope.restore()

    monkeypatch.setattr(interpreter, "_patch_lang", patch_language_once)
    # The overflow checks are computed, and then discarded unless `debug` is set.
    builder = interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, sanitize_overflow=False)
    monkeypatch.setattr(builder, "options", options)
    get_numpy_dtype = interpreter._get_np_dtype  # It builds its table at each call.
    numpy_dtypes = {}

    def get_cached_dtype(dtype):
        name = dtype.scalar.name
        return numpy_dtypes.get(name) or numpy_dtypes.setdefault(name, get_numpy_dtype(dtype))

    monkeypatch.setattr(interpreter, "_get_np_dtype", get_cached_dtype)
    cache_type_attributes(monkeypatch)
    # It pays for each masked load, and no matrix here has more than three splits.
    monkeypatch.setattr(rowwise, "MAX_SPLITS", tl.constexpr(3))
    return restore_language


def cache_type_attributes(monkeypatch):
    """Every operation builds and validates its result's shape again, which takes half its time."""
    initialize_type = tl.block_type.__init__
    initialize_tensor = tl.tensor.__init__
    type_attributes = {}
    tensor_attributes = {}

    def initialize_cached_type(block_type, element_type, shape):
        key = element_type.name, *map(int, getattr(shape, "values", shape))
        if key not in type_attributes:
            initialize_type(block_type, element_type, shape)
            type_attributes[key] = vars(block_type)
        block_type.__dict__ = type_attributes[key]

    def initialize_cached_tensor(tensor, handle, tensor_type):
        if tensor_type.name not in tensor_attributes:
            initialize_tensor(tensor, handle, tensor_type)
            tensor_attributes[tensor_type.name] = dict(vars(tensor), handle=None)
        tensor.__dict__ = dict(tensor_attributes[tensor_type.name], handle=handle)

    monkeypatch.setattr(tl.block_type, "__init__", initialize_cached_type)
    monkeypatch.setattr(tl.tensor, "__init__", initialize_cached_tensor)


def emulate_arithmetic(monkeypatch):
    """Adds bfloat16 and inline PTX, and makes a row of `tl.dot` independent of its index."""
    convert_float = interpreter._convert_float

    def convert_with_rounding(data, input_dtype, output_dtype, rounding_mode):
        if (input_dtype, output_dtype) == (tl.float32, tl.bfloat16):
            return round_to_bfloat16(data)
        if (input_dtype, output_dtype) == (tl.bfloat16, tl.float32):
            return widen_bfloat16(data)
        return convert_float(data, input_dtype, output_dtype, rounding_mode)

    monkeypatch.setattr(interpreter, "_convert_float", convert_with_rounding)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", multiply_in_order)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_inline_asm", run_inline_ptx)


def widen_bfloat16(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def round_to_bfloat16(values):
    return torch.tensor(values, dtype=torch.float32).bfloat16().view(torch.uint16).numpy()


def multiply_in_order(builder, left, right, total, *options):
    """BLAS adds in an order that depends on a row's index in its matrix, and `einsum` doesn't."""
    operands = (
        np.ascontiguousarray(widen_bfloat16(x.data) if x.dtype == tl.bfloat16 else x.data, "f4")
        for x in (left, right)
    )
    return interpreter.TensorHandle(np.einsum("ik,kj->ij", *operands) + total.data, tl.float32)


def apply_lop3(a, b, c, table):
    result = np.zeros_like(a)
    for row in range(8):
        if table >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def apply_prmt(low, high, selector):
    assert not np.any(selector & 0x8888), "sign replication is not emulated"
    source = np.uint64(low) | np.uint64(high) << 32
    return sum((source >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i for i in range(4))


def apply_bfloat16_fma(*registers):
    halves = (np.ascontiguousarray(x).view(np.uint16) for x in np.broadcast_arrays(*registers))
    a, b, c = (widen_bfloat16(half).astype(np.float64) for half in halves)
    return round_to_bfloat16(a * b + c).view(np.uint32)


PTX_INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "and.b32": np.bitwise_and,
    "shr.b32": np.right_shift,
    "lop3.b32": apply_lop3,
    "prmt.b32": apply_prmt,
    "fma.rn.bf16x2": apply_bfloat16_fma,
}


def run_inline_ptx(builder, source, constraints, inputs, output_dtypes, is_pure, pack):
    """For 16-bit operands, two to a register."""
    assert pack == 2
    registers = {
        f"${index}": x.data.flatten().view(np.uint32)
        for index, x in enumerate(inputs, len(output_dtypes))
    }
    for opcode, operands in re.findall(r"(?<=;)\s*([\w.]+) ([^;]+)", source):
        destination, *names = operands.split(", ")
        values = (np.uint32(int(x, 0)) if x[0].isdigit() else registers[x] for x in names)
        registers[destination] = PTX_INSTRUCTIONS[opcode](*values).astype(np.uint32)

    def get_result(index):
        dtype = output_dtypes[index].scalar
        data = registers[f"${index}"].view(interpreter._get_np_dtype(dtype))
        return interpreter.TensorHandle(data.reshape(inputs[0].data.shape), dtype)

    return types.SimpleNamespace(get_result=get_result)


class RecordedGraph(TorchDispatchMode):
    """As in a CUDA graph, a replay repeats each launch with the same arguments and addresses."""

    def __init__(self):
        super().__init__()
        self.launches = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        assert torch.Tag.data_dependent_output not in operator.tags, f"{operator} synchronizes"
        run_operator = functools.partial(operator, *arguments, **options or {})
        result = run_operator()
        if "empty" in operator.__name__:
            self.launches.append(lambda: result.view(torch.uint8).fill_(255))  # NaN, or -1
        elif not operator.is_view:
            self.launches.append(lambda: result.copy_(run_operator()))
        return result

    def replay(self):
        for launch in self.launches:
            launch()


def emulate_graphs(monkeypatch, row_buckets):
    """Returns a list, to which each captured graph is appended."""
    captured_graphs = []

    def capture_graph(pool, launch):
        graph = RecordedGraph()
        run_kernel = interpreter.InterpretedFunction.run

        def record_kernel(*arguments, **options):
            graph.launches.append(functools.partial(run_kernel, *arguments, **options))

        with monkeypatch.context() as patch, graph:
            patch.setattr(interpreter.InterpretedFunction, "run", record_kernel)
            results = launch()
        captured_graphs.append(graph)
        return graphs.Graph(graph.replay, results)

    monkeypatch.setattr(graphs, "list_row_buckets", lambda device: row_buckets)
    monkeypatch.setattr(graphs.GraphPool, "capture_graph", capture_graph)
    return captured_graphs
