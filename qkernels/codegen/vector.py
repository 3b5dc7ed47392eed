"""LLVM IR with Python operators, so that a generated kernel reads like its maths.

A `Value` is a scalar, a vector or a byte pointer. Integers are unsigned unless a method says
otherwise. A Python `for` unrolls; `for i in loop(...)` emits a loop, and runs its body once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TypeAlias

from llvmlite import ir

Type: TypeAlias = ir.Type
Operand: TypeAlias = "Value | int | float"
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, POINTER, VOID = ir.HalfType(), ir.FloatType(), ir.PointerType(), ir.VoidType()

_builder: ContextVar[ir.IRBuilder] = ContextVar("builder")
emit = _builder.get


def vector(element: Type, count: int) -> Type:
    return ir.VectorType(element, count)


def size_of(kind: Type) -> int:
    if isinstance(kind, ir.VectorType):
        return int(kind.count * size_of(kind.element))
    return int(kind.width // 8) if isinstance(kind, ir.IntType) else {F16: 2, F32: 4}[kind]


def constant(kind: Type, value: Operand | Sequence[float]) -> Value:
    """A number or a scalar `Value` in every lane, or a list of numbers."""
    if isinstance(value, Value):
        scalar_to_vector = isinstance(kind, ir.VectorType) and not value.is_vector
        return value.splat(kind.count) if scalar_to_vector else value
    if isinstance(kind, ir.VectorType) and not isinstance(value, Sequence):
        value = [value] * kind.count
    if isinstance(value, Sequence):
        value = list(value)
    return Value(ir.Constant(kind, value))


def _binary(integer: str, real: str = "") -> Callable[[Value, Operand], Value]:
    def operate(self: Value, other: Operand) -> Value:
        instruction = getattr(emit(), real if self.element == F32 else integer)
        return Value(instruction(self.ir, constant(self.type, other).ir))

    return operate


def _comparison(symbol: str) -> Callable[[Value, Operand], Value]:
    def compare(self: Value, other: Operand) -> Value:
        instruction = emit().fcmp_ordered if self.element == F32 else emit().icmp_signed
        return Value(instruction(symbol, self.ir, constant(self.type, other).ir))

    return compare


class Value:
    def __init__(self, value: ir.Value) -> None:
        self.ir, self.type = value, value.type
        self.is_vector = isinstance(self.type, ir.VectorType)
        self.element = self.type.element if self.is_vector else self.type

    __sub__ = _binary("sub", "fsub")
    __mul__ = __rmul__ = _binary("mul", "fmul")
    __truediv__ = _binary("", "fdiv")
    __floordiv__ = _binary("udiv")
    __and__ = _binary("and_")
    __or__ = _binary("or_")
    __xor__ = _binary("xor")
    __lshift__ = _binary("shl")
    __rshift__ = _binary("lshr")
    shift_signed = _binary("ashr")
    __lt__, __ge__, __gt__, equals = map(_comparison, ("<", ">=", ">", "=="))

    def __add__(self, other: Operand) -> Value:
        if isinstance(self.type, ir.PointerType):
            return Value(emit().gep(self.ir, [constant(I64, other).ir], source_etype=I8))
        return _binary("add", "fadd")(self, other)

    __radd__ = __add__

    def __abs__(self) -> Value:
        return self._intrinsic("fabs")

    def __bool__(self) -> bool:
        raise TypeError("a run-time value cannot steer Python: use `when` or `where`")

    def _like(self, element: Type) -> Type:
        return vector(element, self.type.count) if self.is_vector else element

    def _intrinsic(self, name: str, *others: Operand) -> Value:
        operands = (constant(self.type, other) for other in others)
        return call(f"llvm.{name}.{mangled(self.type)}", self.type, self, *operands)

    def min(self, other: Operand) -> Value:
        return (self < other).where(self, other)

    def max(self, other: Operand) -> Value:
        return (self > other).where(self, other)

    def clamp(self, low: Operand, high: Operand) -> Value:
        """A NaN becomes `low`."""
        return self.max(low).min(high)

    def with_sign_of(self, other: Value) -> Value:
        return self._intrinsic("copysign", other)

    def fma(self, factor: Operand, addend: Operand) -> Value:
        return self._intrinsic("fmuladd", factor, addend)

    def where(self, yes: Value, no: Operand) -> Value:
        if self.is_vector:
            yes = yes if yes.is_vector else yes.splat(self.type.count)
        return Value(emit().select(self.ir, yes.ir, constant(yes.type, no).ir))

    def view(self, element: Type) -> Value:
        """The same bits, as lanes of another type."""
        count = size_of(self.type) // size_of(element)
        return Value(emit().bitcast(self.ir, vector(element, count) if self.is_vector else element))

    def as_bits(self) -> Value:
        """A vector of conditions as one integer, with the first lane lowest."""
        return Value(emit().bitcast(self.ir, ir.IntType(self.type.count)))

    def to(self, element: Type, signed: bool = False) -> Value:
        """The same numbers in another type. To and from floats, integers count as signed."""
        if element == self.element:
            return self
        if element == F32:
            convert = emit().fpext if self.element == F16 else emit().sitofp
        elif self.element == F32:
            convert = emit().fptosi
        elif size_of(element) < size_of(self.element):
            convert = emit().trunc
        else:
            convert = emit().sext if signed else emit().zext
        return Value(convert(self.ir, self._like(element)))

    def rounded(self) -> Value:
        """Floats below 2^22 to the nearest int32, by an addition that every vector unit has."""
        return (self + 1.5 * 2**23).view(I32) - 0x4B400000

    def pick(self, lanes: Iterable[int], then: Value | None = None) -> Value:
        """The lanes of `then` are numbered after this vector's."""
        lanes = list(lanes)
        order = ir.Constant(vector(I32, len(lanes)), lanes)
        second = ir.Constant(self.type, ir.Undefined) if then is None else then.ir
        return Value(emit().shuffle_vector(self.ir, second, order))

    def zipped(self, other: Value) -> tuple[Value, Value]:
        """Lanes of both in turns: from the low halves of each 16 bytes, and from the high ones."""
        count, run = self.type.count, 16 // size_of(self.element)
        low = [i + second for i in range(count) if i % run < run // 2 for second in (0, count)]
        return self.pick(low, other), self.pick((lane + run // 2 for lane in low), other)

    def lane(self, index: Operand) -> Value:
        return Value(emit().extract_element(self.ir, constant(I32, index).ir))

    def with_lane(self, index: int, value: Value) -> Value:
        return Value(emit().insert_element(self.ir, value.ir, ir.Constant(I32, index)))

    def splat(self, count: int) -> Value:
        return constant(vector(self.type, 1), 0).with_lane(0, self).pick([0] * count)

    def fold(self, combine: Callable[[Value, Value], Value] = lambda a, b: a + b) -> Value:
        """All lanes to one scalar, pairwise. By default, their sum."""
        folded = self
        for level in reversed(range(int(math.log2(self.type.count)))):
            half = 2**level
            folded = combine(folded.pick(range(half)), folded.pick(range(half, 2 * half)))
        return folded.lane(0)

    def pinned(self, register: str) -> Value:
        """Through an empty statement that LLVM may not look into or move."""
        signature = ir.FunctionType(self.type, [self.type])
        return Value(emit().asm(signature, "", f"={register},0", [self.ir], side_effect=True))

    def address(self) -> Value:
        return Value(emit().ptrtoint(self.ir, I64))

    def prefetch(self) -> None:
        """For reading, into every cache. Any address will do: it cannot fault."""
        call("llvm.prefetch.p0", VOID, self, *(constant(I32, n) for n in (0, 3, 1)))

    def load(self, kind: Type) -> Value:
        return Value(emit().load(self.ir, typ=kind, align=1))

    def store(self, value: Value) -> None:
        emit().store(value.ir, self.ir, align=1)


def mangled(kind: Type) -> str:
    """A type as it stands in an intrinsic's name."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{mangled(kind.element)}"
    return str(kind.intrinsic_name)


def call(name: str, returns: Type, *arguments: Value) -> Value:
    module = emit().module
    if name not in module.globals:
        ir.Function(module, ir.FunctionType(returns, [a.type for a in arguments]), name)
    return Value(emit().call(module.globals[name], [a.ir for a in arguments]))


def call_at(address: Value, returns: Type, *arguments: Value) -> Value:
    signature = ir.FunctionType(returns, [a.type for a in arguments])
    target = emit().inttoptr(address.ir, signature.as_pointer())
    return Value(emit().call(target, [a.ir for a in arguments]))


def stack(size: int) -> Value:
    """A pointer to `size` bytes of this function's frame."""
    with emit().goto_entry_block():
        memory = emit().alloca(I8, size)
    memory.align, memory.type = 64, POINTER
    return Value(memory)


def framed(values: Sequence[Value]) -> Value:
    """Scalars in a block of this function's frame, eight bytes apart."""
    block = stack(8 * len(values))
    for slot, value in enumerate(values):
        (block + 8 * slot).store(value)
    return block


def unframed(block: Value, kinds: Iterable[Type]) -> list[Value]:
    return [(block + 8 * slot).load(kind) for slot, kind in enumerate(kinds)]


class Variable:
    """A value that changes inside a loop or a branch. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        with emit().goto_entry_block():
            self._slot = emit().alloca(initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(emit().load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        emit().store(new.ir, self._slot)


def when(condition: Value) -> AbstractContextManager[None]:
    branch: AbstractContextManager[None] = emit().if_then(condition.ir)
    return branch


@contextmanager
def as_long_as(condition: Callable[[], Value]) -> Iterator[None]:
    test, body, done = (emit().append_basic_block() for _ in range(3))
    emit().branch(test)
    emit().position_at_end(test)
    emit().cbranch(condition().ir, body, done)
    emit().position_at_end(body)
    yield
    emit().branch(test)
    emit().position_at_end(done)


def loop(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
    index = Variable(constant(I64, start))
    with as_long_as(lambda: index.value < stop):
        yield index.value
        index.value += step


@contextmanager
def function(module: ir.Module, name: str, *parameters: Type) -> Iterator[list[Value]]:
    """Emit into a new function, which returns an int64: 0, unless it calls `give` first."""
    new = ir.Function(module, ir.FunctionType(I64, parameters), name)
    builder = ir.IRBuilder(new.append_basic_block())
    body = new.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    token = _builder.set(builder)
    try:
        yield [Value(argument) for argument in new.args]
        if not builder.block.is_terminated:
            give(0)
    finally:
        _builder.reset(token)


def give(result: Operand) -> None:
    emit().ret(constant(I64, result).ir)
