"""A whole matmul as one generated function: survey and prepare the tokens, then run the strips."""

from collections.abc import Iterator
from typing import NamedTuple

from llvmlite import ir

from qkernels.codegen.threads import parallel, team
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
_PARALLEL_ACTIVATIONS = 2**17
"""Up to so many over all workers, each prepares its own: fetching from another core is slower."""
_PAGE = 4096
"""Between two workers' memory, or a core's prefetcher would take its neighbour's lines."""
_RUN_WORK = 2**19
"""Multiply-adds in a worker's shortest run: a shorter one ends before prefetching takes hold."""


class _Workspace(NamedTuple):
    tokens: Value
    planes: Value
    """How many there are, over all tokens."""
    records: Value
    sums: Value
    """float32 [plane][row of a strip]"""


def generate(scheme: Scheme) -> ir.Module:
    """`main(block)`, for a block that holds a `Call`."""
    module, rows = ir.Module(), scheme.layout.rows
    with function(module, "prepare", I64, POINTER, POINTER, I64, POINTER) as (t, block, *rest):
        c, (tokens, planes, records) = Call.at(block), rest
        prepare(scheme, _input(t, c), c.k, c.precision > 0, Token(tokens, t), records, planes)

    with function(module, "main", POINTER) as (block,):
        c, tokens = Call.at(block), stack(BATCH * Token.SIZE)
        together = c.m * c.k * c.threads > _PARALLEL_ACTIVATIONS
        helpers = together.where(c.threads, 1)
        with parallel(c.launcher, helpers, c.m, block, tokens) as job:
            _survey(scheme, *job)
        count = Variable(constant(I64, 0))
        for t in loop(0, c.m):
            Token(tokens, t).first_plane.store(count.value)
            count.value += Token(tokens, t).planes.load(I64)
        planes = count.value

        records_size = (c.k + CHUNK - 1) // CHUNK * planes * scheme.record.size
        common = together.where(records_size, 0)
        room = planes * (4 * rows) + records_size - common + _PAGE & -64
        memory = call("malloc", POINTER, c.threads * room + common + 64)
        with when(memory.address().equals(0)):
            give(OUT_OF_MEMORY)
        rooms = memory + (memory.address() * -1 & 63)
        shared = [block, tokens, planes, rooms + c.threads * room]
        with when(together), parallel(c.launcher, c.threads, c.m, *shared) as job:
            call("prepare", I64, *job)

        strips, least = (c.n + rows - 1) // rows, constant(I64, _RUN_WORK // rows) // (c.k * c.m)
        shared += [together, rooms, room]
        with team(c.launcher, c.threads, strips, *shared, least=least + 1) as worker:
            _work(scheme, *worker)
        call("free", VOID, memory)
    return module


def _work(scheme: Scheme, strips: Iterator[Value], worker: Value, shared: list[Value]) -> None:
    block, tokens, planes, common, together, rooms, room = shared
    c, sums = Call.at(block), rooms + worker * room
    records = together.where(common, sums + planes * (4 * scheme.layout.rows))
    for t in loop(0, together.where(constant(I64, 0), c.m)):
        call("prepare", I64, t, block, tokens, planes, records)
    for strip in strips:
        _strip(scheme, strip, c, _Workspace(tokens, planes, records, sums))


def _input(t: Value, c: Call) -> Row:
    return Row.of(c.x, c.size, c.k, pair_of(t, c.pairs) // c.share)


def _survey(scheme: Scheme, t: Value, block: Value, tokens: Value) -> None:
    c = Call.at(block)
    survey(scheme, _input(t, c), c.k, c.precision, Token(tokens, t))


def _strip(scheme: Scheme, strip: Value, c: Call, space: _Workspace) -> None:
    """K is never split between workers, so the bits do not depend on how many there are."""
    rows, planes, sums = scheme.layout.rows, space.planes, space.sums
    strips, row_of_sums, size = (c.n + rows - 1) // rows, vector(F32, rows), 4 * rows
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

    many = planes >= scheme.panel_from
    for shared in (False, True):
        with when(many if shared else (many ^ 1) & (in_tiles > 0)):
            for packed, length, first in chunks():
                source = Panel(packed, length) if shared else packed
                for p in loop(0, in_tiles, full):
                    tile(source, length, first + p * size, full, sums + p * (4 * rows))
    for rest in range(1, full):
        with when((planes - in_tiles).equals(rest)):
            for packed, length, first in chunks():
                tile(packed, length, first + in_tiles * size, rest, sums + in_tiles * (4 * rows))
