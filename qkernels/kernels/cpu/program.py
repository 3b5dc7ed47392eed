"""A whole matmul as one generated function: survey and prepare the tokens, then run the strips."""

from collections.abc import Iterator
from typing import NamedTuple

from llvmlite import ir

from qkernels.codegen.threads import parallel
from qkernels.codegen.vector import (
    F32,
    I64,
    POINTER,
    VOID,
    Value,
    Variable,
    call,
    constant,
    function,
    give,
    loop,
    stack,
    vector,
    when,
)
from qkernels.kernels.cpu.activations import Token, prepare, survey
from qkernels.kernels.cpu.call import OUT_OF_MEMORY, Call
from qkernels.kernels.cpu.rows import Row, pair_of
from qkernels.kernels.cpu.scheme import CHUNK, Scheme
from qkernels.kernels.cpu.sources import Packed, Panel
from qkernels.kernels.cpu.tiles import tile

BATCH = 256
"""The most tokens in one call. It bounds the workspace."""
_PARALLEL_ACTIVATIONS = 32768
_RUN_WORK = 2**19
"""Multiply-adds in a worker's shortest run: a shorter one ends before prefetching takes hold."""


class _Workspace(NamedTuple):
    tokens: Value
    planes: Value
    """How many there are, over all tokens."""
    records: Value
    sums: Value
    """float32 [worker][plane][row of a strip]"""


def generate(scheme: Scheme) -> ir.Module:
    """`main(block)`, for a block that holds a `Call`."""
    module, rows = ir.Module(), scheme.layout.rows
    with function(module, "main", POINTER) as (block,):
        c, tokens = Call.at(block), stack(BATCH * Token.SIZE)
        helpers = (c.m * c.k > _PARALLEL_ACTIVATIONS).where(c.threads, 1)

        with parallel(c.launcher, helpers, c.m, block, tokens) as (t, _, *shared):
            _survey(scheme, t, *shared)
        count = Variable(constant(I64, 0))
        for t in loop(0, c.m):
            Token(tokens, t).first_plane.store(count.value)
            count.value += Token(tokens, t).planes.load(I64)
        planes = count.value

        sums_size = c.threads * planes * (4 * rows)
        records_size = (c.k + CHUNK - 1) // CHUNK * planes * scheme.record.size
        memory = call("malloc", POINTER, sums_size + records_size + 64)
        with when(memory.address().equals(0)):
            give(OUT_OF_MEMORY)
        sums = memory + (memory.address() * -1 & 63)
        space = _Workspace(tokens, planes, sums + sums_size, sums)

        with parallel(c.launcher, helpers, c.m, block, *space) as (t, _, own, *shared):
            _prepare(scheme, t, Call.at(own), _Workspace(*shared))
        strips, least = (c.n + rows - 1) // rows, constant(I64, _RUN_WORK // rows) // (c.k * c.m)
        with parallel(c.launcher, c.threads, strips, block, *space, least=least + 1) as job:
            strip, worker, own, *shared = job
            _strip(scheme, strip, worker, Call.at(own), _Workspace(*shared))
        call("free", VOID, memory)
    return module


def _input(t: Value, c: Call) -> Row:
    return Row.of(c.x, c.size, c.k, pair_of(t, c.pairs) // c.share)


def _survey(scheme: Scheme, t: Value, block: Value, tokens: Value) -> None:
    c = Call.at(block)
    survey(scheme, _input(t, c), c.k, c.precision, Token(tokens, t))


def _prepare(scheme: Scheme, t: Value, c: Call, space: _Workspace) -> None:
    token = Token(space.tokens, t)
    prepare(scheme, _input(t, c), c.k, c.precision > 0, token, space.records, space.planes)


def _strip(scheme: Scheme, strip: Value, worker: Value, c: Call, space: _Workspace) -> None:
    """K is never split between workers, so the bits do not depend on how many there are."""
    rows, planes = scheme.layout.rows, space.planes
    strips, row_of_sums, size = (c.n + rows - 1) // rows, vector(F32, rows), 4 * rows
    sums = space.sums + worker * planes * size
    for plane in loop(0, planes):
        (sums + plane * size).store(constant(row_of_sums, 0))
    _multiply(scheme, strip, c, space.records, planes, sums)

    columns, last = (c.n - strip * rows).min(rows), stack(size)
    for t in loop(0, c.m):
        token, total = Token(space.tokens, t), Variable(constant(row_of_sums, 0))
        plane = token.first_plane.load(I64)
        for p in loop(plane, plane + token.planes.load(I64)):
            total.value += (sums + p * size).load(row_of_sums)
        if scheme.format.global_scale:
            total.value *= Packed.global_scale(scheme, c.w, strips, c.k)
        result = total.value * token.inverse_gain.load(F32)
        out = c.y + (pair_of(t, c.pairs) * c.n + strip * rows) * c.size
        Row(columns.equals(rows).where(out, last), c.size).store(result)
        with when(columns < rows):
            call("memcpy", POINTER, out, last, columns * c.size)


def _multiply(
    scheme: Scheme, strip: Value, c: Call, records: Value, planes: Value, sums: Value
) -> None:
    """A few planes decode the codes as they go. Many share a panel that is decoded once."""
    rows, full, size = scheme.layout.rows, scheme.tokens, scheme.record.size
    in_tiles = planes // full * full

    def chunks() -> Iterator[tuple[Packed, Value, Value]]:
        strips = (c.n + rows - 1) // rows
        for start in loop(0, c.k, CHUNK):
            packed = Packed.of(scheme, c.w, strips, c.k, strip * c.k + start)
            yield packed, (c.k - start).min(CHUNK), records + start // CHUNK * planes * size

    for shared in (False, True):
        with when(
            planes >= scheme.panel_from if shared else (planes < scheme.panel_from) & (in_tiles > 0)
        ):
            for packed, length, first in chunks():
                source = Panel(packed, length) if shared else packed
                for p in loop(0, in_tiles, full):
                    tile(source, length, first + p * size, full, sums + p * (4 * rows))
    for rest in range(1, full):
        with when((planes - in_tiles).equals(rest)):
            for packed, length, first in chunks():
                tile(packed, length, first + in_tiles * size, rest, sums + in_tiles * (4 * rows))
