"""Loops that do nothing but read, or nothing but multiply: the limits that kernels are held to."""

from collections.abc import Callable
from functools import cache

from llvmlite import ir

from qkernels.codegen.isa import Isa
from qkernels.codegen.jit import compile_function
from qkernels.codegen.threads import parallel
from qkernels.codegen.vector import (
    F32,
    I16,
    I32,
    I64,
    POINTER,
    Value,
    Variable,
    constant,
    function,
    loop,
    vector,
)

PIECE = 2**20
"""Bytes that the reader takes in a piece, and steps that the multiplier does."""
CHAINS = 12
"""Independent sums: enough to hide the latency, and few enough for 16 registers."""


def _probe(body: Callable[[Value, Value], Value], variant: object, isa: Isa) -> Callable[..., int]:
    """`main(data, totals, pieces, threads, launcher)` stores `body(data, piece)` for each piece."""

    def generate() -> ir.Module:
        module = ir.Module()
        with (
            function(module, "main", POINTER, POINTER, I64, I64, I64) as (
                *pointers,
                n,
                threads,
                go,
            ),
            parallel(go, threads, n, *pointers) as (piece, data, totals),
        ):
            (totals + piece * 4).store(body(data, piece).fold())
        return module

    return compile_function(generate, variant, isa, parameters=5)


@cache
def reader(isa: Isa, streams: int) -> Callable[..., int]:
    """Sums each piece of the data as int32."""

    def body(data: Value, piece: Value) -> Value:
        total = Variable(constant(vector(I32, 16), 0))
        for at in loop(piece * PIECE, piece * PIECE + PIECE // streams, 64):
            for stream in range(streams):
                total.value += (data + at + stream * PIECE // streams).load(vector(I32, 16))
        return total.value

    return _probe(body, ("reader", streams), isa)


@cache
def multiplier(isa: Isa, int8: bool) -> Callable[..., int]:
    """Does PIECE x CHAINS vector multiply-adds for each piece."""

    def step(total: Value, operand: Value) -> Value:
        """Each product involves its own sum, so that none can be hoisted or shared."""
        if not int8:
            return total.view(F32).fma(operand.view(F32), operand.view(F32)).view(I32)
        if isa.fused:
            return isa.dot4(total, operand, operand)
        return (total.view(I16) + isa.dot2(total, operand)).view(I32)

    def body(data: Value, piece: Value) -> Value:
        operand, *starts = ((data + 64 * i).load(vector(I32, isa.lanes)) for i in range(CHAINS + 1))
        chains = list(map(Variable, starts))
        for _ in loop(0, PIECE):
            for chain in chains:
                chain.value = step(chain.value, operand)
        return sum((chain.value for chain in chains), operand)

    return _probe(body, ("multiplier", int8), isa)
