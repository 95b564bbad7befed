"""Operator overloads and control flow over llvmlite's IR builder, for kernel generators.

Integers are signed, comparisons of floats are ordered, and nothing carries fast-math flags:
LLVM may not reorder a sum, which is what keeps a row's result independent of its batch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()
VOID, POINTER = ir.VoidType(), ir.PointerType()
BITS = {I8: 8, I16: 16, I32: 32, I64: 64, F16: 16, F32: 32}


def _create_operator(
    integer_instruction: str, float_instruction: str = ""
) -> Callable[[Value, Operand], Value]:
    def emit_instruction(self: Value, other: Operand) -> Value:
        left, right = self.broadcast_with(other)
        name = float_instruction if self.is_float else integer_instruction
        return Value(self.builder, getattr(self.builder.ir, name)(left.ir, right.ir))

    return emit_instruction


def _create_comparison(symbol: str) -> Callable[[Value, Operand], Value]:
    def emit_instruction(self: Value, other: Operand) -> Value:
        left, right = self.broadcast_with(other)
        compare = self.builder.ir.fcmp_ordered if self.is_float else self.builder.ir.icmp_signed
        return Value(self.builder, compare(symbol, left.ir, right.ir))

    return emit_instruction


class Value:
    """A scalar or a vector of any width; LLVM splits wide vectors over real registers."""

    def __init__(self, builder: Builder, value: ir.Value) -> None:
        self.builder = builder
        self.ir = value
        self.lane_count: int = getattr(value.type, "count", 0)  # 0 for a scalar
        self.element_type: ir.Type = value.type.element if self.lane_count else value.type
        self.is_float = self.element_type in (F16, F32)

    __add__ = __radd__ = _create_operator("add", "fadd")
    __mul__ = __rmul__ = _create_operator("mul", "fmul")
    __sub__ = _create_operator("sub", "fsub")
    __truediv__ = _create_operator("", "fdiv")
    __floordiv__ = _create_operator("udiv")  # sizes and indices are never negative
    __mod__ = _create_operator("urem")
    __and__ = _create_operator("and_")
    __or__ = _create_operator("or_")
    __xor__ = _create_operator("xor")
    __lshift__ = _create_operator("shl")
    __rshift__ = _create_operator("lshr")
    __lt__ = _create_comparison("<")
    __le__ = _create_comparison("<=")
    __gt__ = _create_comparison(">")
    __ge__ = _create_comparison(">=")
    equals = _create_comparison("==")
    not_equals = _create_comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("a Value has no truth value at code generation time: use Builder.if_then")

    def __abs__(self) -> Value:
        return self.call_intrinsic("fabs")

    def __getitem__(self, index: int | slice) -> Value:
        if isinstance(index, slice):
            return self.shuffle(range(self.lane_count)[index])
        return Value(self.builder, self.builder.ir.extract_element(self.ir, I32(index)))

    def broadcast_with(self, other: Operand) -> tuple[Value, Value]:
        """Both operands in one shape: numbers become constants and scalars are broadcast."""
        right = (
            other if isinstance(other, Value) else self.builder.constant(other, self.element_type)
        )
        return self.splat(right.lane_count), right.splat(self.lane_count)

    def splat(self, lane_count: int) -> Value:
        if self.lane_count or not lane_count:
            return self
        one_lane_vector = self.builder.ir.insert_element(
            ir.VectorType(self.element_type, 1)(None), self.ir, I32(0)
        )
        return Value(self.builder, one_lane_vector).shuffle([0] * lane_count)

    def shuffle(self, lane_indices: Iterable[int], other: Value | None = None) -> Value:
        mask = self.builder.constant(list(lane_indices), I32)
        second = self if other is None else other
        return Value(self.builder, self.builder.ir.shuffle_vector(self.ir, second.ir, mask.ir))

    def to(self, element_type: ir.Type) -> Value:
        """Convert each lane's value. Float-to-integer conversion truncates toward zero."""
        if element_type == self.element_type:
            return self
        is_wider = BITS[element_type] > BITS[self.element_type]
        is_float_target = element_type in (F16, F32)
        if self.is_float and is_float_target:
            name = "fpext" if is_wider else "fptrunc"
        elif self.is_float:
            name = "fptosi"
        elif is_float_target:
            name = "sitofp"
        else:
            name = "sext" if is_wider else "trunc"
        return Value(
            self.builder,
            getattr(self.builder.ir, name)(self.ir, _get_ir_type(element_type, self.lane_count)),
        )

    def zero_extend(self, element_type: ir.Type) -> Value:
        return Value(
            self.builder, self.builder.ir.zext(self.ir, _get_ir_type(element_type, self.lane_count))
        )

    def view(self, element_type: ir.Type) -> Value:
        """Bitcast to another element type."""
        lane_count = self.lane_count * BITS[self.element_type] // BITS[element_type]
        return Value(
            self.builder, self.builder.ir.bitcast(self.ir, _get_ir_type(element_type, lane_count))
        )

    def to_pointer(self, element_type: ir.Type) -> Pointer:
        return Pointer(self.builder, self.builder.ir.inttoptr(self.ir, POINTER), element_type)

    def to_bitmask(self) -> Value:
        """The result of a 64-lane comparison as an int64."""
        return Value(self.builder, self.builder.ir.bitcast(self.ir, I64))

    def count_true(self) -> Value:
        """The number of lanes in which a comparison holds."""
        mask = self.builder.ir.bitcast(self.ir, ir.IntType(self.lane_count))
        return Value(self.builder, self.builder.ir.ctpop(mask)).zero_extend(I64)

    def count_trailing_zeros(self) -> Value:
        return Value(self.builder, self.builder.ir.cttz(self.ir, ir.IntType(1)(1)))

    def pin_to_register(self) -> Value:
        """Force this vector into a register, behind a compiler barrier for memory accesses."""
        if not self.builder.vector_register_constraint:
            return self
        signature = ir.FunctionType(self.ir.type, [self.ir.type])
        constraints = f"={self.builder.vector_register_constraint},0,~{{memory}}"
        return Value(
            self.builder,
            self.builder.ir.asm(signature, "", constraints, [self.ir], side_effect=True),
        )

    def select(self, if_true: Value, if_false: Operand) -> Value:
        first, second = if_true.splat(self.lane_count).broadcast_with(if_false)
        return Value(self.builder, self.builder.ir.select(self.ir, first.ir, second.ir))

    def min(self, other: Operand) -> Value:
        return (self < other).select(self, other)

    def max(self, other: Operand) -> Value:
        return (self > other).select(self, other)

    def call_intrinsic(self, name: str, *others: Operand) -> Value:
        """A lane-wise LLVM intrinsic on floats, such as sqrt or rint."""
        suffix = f"v{self.lane_count}f32" if self.lane_count else "f32"
        operands = [self, *(self.broadcast_with(other)[1] for other in others)]
        return self.builder.call(f"llvm.{name}.{suffix}", self.ir.type, *operands)

    def fma(self, factor: Operand, addend: Operand) -> Value:
        return self.call_intrinsic("fma" if self.builder.has_fma else "fmuladd", factor, addend)

    def reduce(self, combine: Callable[[Value, Value], Value], lane_count: int = 0) -> Value:
        """Combine halves down to `lane_count` lanes, or to a scalar, in one fixed order."""
        if self.lane_count <= max(lane_count, 1):
            return self if lane_count else self[0]
        half = self.lane_count // 2
        reduced = combine(self[:half], self[half : 2 * half]).reduce(combine, lane_count)
        return combine(reduced, self[self.lane_count - 1]) if self.lane_count % 2 else reduced

    def sum(self, lane_count: int = 0) -> Value:
        return self.reduce(Value.__add__, lane_count)


Operand = Value | int | float


def _get_ir_type(element_type: ir.Type, lane_count: int) -> ir.Type:
    return ir.VectorType(element_type, lane_count) if lane_count else element_type


class Pointer:
    """An address with an element type. Offsets count elements."""

    def __init__(self, builder: Builder, value: ir.Value, element_type: ir.Type) -> None:
        self.builder = builder
        self.ir = value
        self.element_type = element_type

    def __add__(self, offset: Value | int) -> Pointer:
        element_address = self.builder.ir.gep(
            self.ir, [self.builder.to_value(offset).ir], source_etype=self.element_type
        )
        element_address.type = POINTER
        return Pointer(self.builder, element_address, self.element_type)

    def __getitem__(self, index: Value | int) -> Value:
        return (self + index).load(0)

    def __setitem__(self, index: Value | int, value: Operand) -> None:
        """Store a scalar, or a vector that starts at `index`."""
        stored = (
            value if isinstance(value, Value) else self.builder.constant(value, self.element_type)
        )
        self.builder.ir.store(stored.ir, (self + index).ir, align=1)

    def load(self, lane_count: int) -> Value:
        return Value(
            self.builder,
            self.builder.ir.load(self.ir, typ=_get_ir_type(self.element_type, lane_count), align=1),
        )

    def view(self, element_type: ir.Type) -> Pointer:
        return Pointer(self.builder, self.ir, element_type)

    def to_address(self) -> Value:
        return Value(self.builder, self.builder.ir.ptrtoint(self.ir, I64))

    def prefetch(self) -> None:
        read, locality, data = (self.builder.constant(flag, I32) for flag in (0, 3, 1))
        self.builder.call("llvm.prefetch.p0", VOID, self, read, locality, data)

    def load_acquire(self) -> Value:
        return Value(
            self.builder, self.builder.ir.load_atomic(self.ir, "acquire", 8, typ=self.element_type)
        )

    def store_release(self, value: Value | int) -> None:
        # llvmlite's atomic store requires a typed pointer.
        typed_pointer = self.builder.ir.inttoptr(self.to_address().ir, I64.as_pointer())
        self.builder.ir.store_atomic(self.builder.to_value(value).ir, typed_pointer, "release", 8)

    def fetch_add(self, value: Value | int) -> Value:
        amount = self.builder.to_value(value).ir
        return Value(self.builder, self.builder.ir.atomic_rmw("add", self.ir, amount, "acq_rel"))


class Variable:
    """A value that a loop or branch may change. LLVM keeps it in a register."""

    def __init__(self, builder: Builder, initial: Value | int) -> None:
        initial_value = builder.to_value(initial)
        self._storage = builder.allocate_array(
            initial_value.element_type, max(initial_value.lane_count, 1)
        )
        self._lane_count = initial_value.lane_count
        self.value = initial_value

    @property
    def value(self) -> Value:
        return self._storage.load(self._lane_count)

    @value.setter
    def value(self, value: Value | int) -> None:
        self._storage[0] = value


class Builder:
    """Builds one function, `int64 name(int64, ...)`, in a module of its own."""

    def __init__(
        self,
        name: str,
        parameter_count: int,
        has_fma: bool,
        has_float16: bool,
        vector_register_constraint: str,
    ) -> None:
        self.has_fma = has_fma  # whether the target has a fused multiply-add
        # Without conversion instructions, LLVM calls helpers that the process may not export.
        self.has_float16 = has_float16
        # The inline assembly constraint for a vector register; empty if unknown.
        self.vector_register_constraint = vector_register_constraint
        self.module = ir.Module(name)
        function = ir.Function(self.module, ir.FunctionType(I64, [I64] * parameter_count), name)
        self._entry_builder = ir.IRBuilder(function.append_basic_block())
        self.ir = ir.IRBuilder(function.append_basic_block())
        self._entry_builder.position_before(self._entry_builder.branch(self.ir.block))
        self.parameters = [Value(self, argument) for argument in function.args]

    def constant(self, value: float | Sequence[float], element_type: ir.Type) -> Value:
        if isinstance(value, Sequence):
            return Value(
                self, ir.VectorType(element_type, len(value))([element_type(v) for v in value])
            )
        return Value(self, element_type(value))

    def zeros(self, lane_count: int, element_type: ir.Type = F32) -> Value:
        return Value(self, _get_ir_type(element_type, lane_count)(None))

    def to_value(self, value: Value | int) -> Value:
        return value if isinstance(value, Value) else self.constant(value, I64)

    def allocate_array(self, element_type: ir.Type, count: int) -> Pointer:
        """Uninitialized memory on the stack."""
        allocation = self._entry_builder.alloca(ir.ArrayType(element_type, count))
        allocation.align = 64
        allocation.type = POINTER
        return Pointer(self, allocation, element_type)

    def create_variable(self, initial: Value | int) -> Variable:
        return Variable(self, initial)

    def load_fields(self, address: Value, fields_type: Any) -> Any:
        """Load an instance of the NamedTuple `fields_type` from consecutive int64s at `address`."""
        words = address.to_pointer(I64)
        return fields_type(*(words[i] for i in range(len(fields_type._fields))))

    def call(self, name: str, return_type: ir.Type, *operands: Value | Pointer) -> Value:
        signature = ir.FunctionType(return_type, [operand.ir.type for operand in operands])
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return Value(self, self.ir.call(function, [operand.ir for operand in operands]))

    def call_address(self, address: Value, *operands: Value) -> None:
        signature = ir.FunctionType(I64, [I64] * len(operands))
        function = self.ir.inttoptr(address.ir, signature.as_pointer())
        self.ir.call(function, [operand.ir for operand in operands])

    def emit_return(self, result: Value | int = 0) -> None:
        self.ir.ret(self.to_value(result).ir)

    @contextmanager
    def if_then(self, condition: Value) -> Iterator[None]:
        with self.ir.if_then(condition.ir):
            yield

    @contextmanager
    def while_loop(self, condition: Callable[[], Value]) -> Iterator[None]:
        condition_block, body_block, exit_block = (self.ir.append_basic_block() for _ in range(3))
        self.ir.branch(condition_block)
        self.ir.position_at_end(condition_block)
        self.ir.cbranch(condition().ir, body_block, exit_block)
        self.ir.position_at_end(body_block)
        yield
        self.ir.branch(condition_block)
        self.ir.position_at_end(exit_block)

    def range(
        self, start: Value | int, stop: Value | int, step: Value | int = 1
    ) -> Iterator[Value]:
        """A loop in the kernel: the Python body runs once, with the index as a value."""
        index = self.create_variable(start)
        with self.while_loop(lambda: index.value < stop):
            yield index.value
            index.value += step

    def switch(self, value: Value, choices: Iterable[int]) -> Iterator[int]:
        """A switch: the Python body runs once per choice, to build that choice's code."""
        exit_block = self.ir.append_basic_block()
        switch = self.ir.switch(value.ir, exit_block)
        for choice in choices:
            block = self.ir.append_basic_block()
            switch.add_case(I64(choice), block)
            self.ir.position_at_end(block)
            yield choice
            self.ir.branch(exit_block)
        self.ir.position_at_end(exit_block)
