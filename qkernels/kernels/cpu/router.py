"""`gather_matmul` as one generated function: sort the pairs by expert, and multiply each run."""

import struct

from llvmlite import ir

from qkernels.codegen.threads import parallel
from qkernels.codegen.vector import (
    I32,
    I64,
    POINTER,
    VOID,
    Value,
    Variable,
    call,
    call_at,
    constant,
    framed,
    function,
    give,
    loop,
    stack,
    unframed,
    when,
)
from qkernels.kernels.cpu.call import OUT_OF_MEMORY, Call

BAD_EXPERT = 2
pack = struct.Struct("4q").pack
_RUNS_EACH = 2
"""With so many for each thread, threads take whole runs, and never wait for each other."""


def _at(array: Value, index: Value) -> Value:
    return array + index * 8


def _take(counters: Value, index: Value) -> Value:
    """A counter's value, which then goes up by one."""
    value = _at(counters, index).load(I64)
    _at(counters, index).store(value + 1)
    return value


def generate() -> ir.Module:
    """`main(block, routing)`, for a `Call` whose `pairs` is the expert of each of its m tokens.

    `routing` holds the number of experts, the bytes of one, the most pairs in a run, and the
    address of a function from `program`. A run's pairs have one expert.
    """
    module = ir.Module()
    with function(module, "main", POINTER, POINTER) as (block, routing):
        c, (experts, stride, longest, product) = Call.at(block), unframed(routing, [I64] * 4)
        ids, count, threads = c.pairs, c.m, c.threads
        for pair in loop(0, count):
            expert = _at(ids, pair).load(I64)
            with when((expert < 0) | (expert >= experts)):
                give(BAD_EXPERT)
        places = call("malloc", POINTER, (experts + 2 * count + 1) * 8)
        with when(places.address().equals(0)):
            give(OUT_OF_MEMORY)
        pairs, starts = _at(places, experts), _at(places, experts + count)
        call("memset", POINTER, places, constant(I32, 0), experts * 8)
        for pair in loop(0, count):
            _take(places, _at(ids, pair).load(I64))

        runs, first = Variable(constant(I64, 0)), Variable(constant(I64, 0))
        for expert in loop(0, experts):
            end = first.value + _at(places, expert).load(I64)
            _at(places, expert).store(first.value)
            for start in loop(first.value, end, longest):
                _at(starts, runs.value).store(start)
                runs.value += 1
            first.value = end
        _at(starts, runs.value).store(count)
        for pair in loop(0, count):
            _at(pairs, _take(places, _at(ids, pair).load(I64))).store(pair)

        outer = (runs.value >= threads * _RUNS_EACH).where(threads, 1)
        (status := stack(8)).store(constant(I64, 0))
        shared = (block, pairs, starts, stride, product, status, threads // outer)
        with parallel(c.launcher, outer, runs.value, *shared, most=1) as (run, *inside):
            _multiply(run, *inside)
        call("free", VOID, places)
        give(status.load(I64))
    return module


def _multiply(run: Value, *shared: Value) -> None:
    block, pairs, starts, stride, product, status, threads = shared
    c, start = Call.at(block), _at(starts, run).load(I64)
    own, m = _at(pairs, start), _at(starts, run + 1).load(I64) - start
    matrix = c.w + _at(c.pairs, own.load(I64)).load(I64) * stride
    failed = call_at(product, I64, framed(c._replace(w=matrix, pairs=own, m=m, threads=threads)))
    with when(failed > 0):
        status.store(failed)
