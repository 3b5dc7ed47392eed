"""A whole matmul as one generated function: survey and prepare the tokens, then run the strips."""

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
from qkernels.kernels.cpu.rows import Row, pair_of
from qkernels.kernels.cpu.scheme import CHUNK, Scheme
from qkernels.kernels.cpu.tiles import Packed, Panel, tile

BATCH = 256
"""The most tokens in one call. It bounds the workspace."""
OUT_OF_MEMORY = 1
_PARALLEL_ACTIVATIONS = 32768
_RUN_WORK = 2**20
"""Multiply-adds in a worker's shortest run: a shorter one ends before prefetching takes hold."""


def generate(scheme: Scheme) -> ir.Module:
    """`main(x, w, y, pairs, share, size, m, n, k, precision, threads, launcher)`

    x and y are contiguous, with numbers of `size` bytes. Token t is row `pairs[t]` of y, and row
    `pairs[t] // share` of x.
    """
    module, rows = ir.Module(), scheme.layout.rows
    with function(module, "main", *[POINTER] * 4, *[I64] * 8) as arguments:
        x, w, y, pairs, share, size, m, n, k, precision, threads, launcher = arguments
        source = (x, pairs, share, size, k)
        tokens = stack(BATCH * Token.SIZE)
        helpers = (m * k > _PARALLEL_ACTIVATIONS).where(threads, 1)

        with parallel(launcher, helpers, m, precision, tokens, *source) as (t, _, *shared):
            _survey(scheme, t, *shared)
        count = Variable(constant(I64, 0))
        for t in loop(0, m):
            Token(tokens, t).first_plane.store(count.value)
            count.value += Token(tokens, t).planes.load(I64)
        planes = count.value

        sums_size = threads * planes * (4 * rows)
        records_size = (k + CHUNK - 1) // CHUNK * planes * scheme.record.size
        workspace = call("malloc", POINTER, sums_size + records_size + 64)
        address = workspace.address()
        with when(address.equals(0)):
            give(OUT_OF_MEMORY)
        sums = workspace + (address * -1 & 63)
        common = (tokens, sums + sums_size, planes)

        with parallel(launcher, helpers, m, precision, *common, *source) as (t, _, *shared):
            _prepare(scheme, t, *shared)
        strips = (n + rows - 1) // rows
        least = constant(I64, _RUN_WORK // rows) // (k * m) + 1
        product = (w, y, pairs, size, m, n, k, sums, *common)
        with parallel(launcher, threads, strips, *product, least=least) as job:
            _strip(scheme, *job)
        call("free", VOID, workspace)
    return module


def _input(t: Value, x: Value, pairs: Value, share: Value, size: Value, k: Value) -> Row:
    return Row.of(x, size, k, pair_of(t, pairs) // share)


def _survey(scheme: Scheme, t: Value, precision: Value, tokens: Value, *source: Value) -> None:
    survey(scheme, _input(t, *source), source[-1], precision, Token(tokens, t))


def _prepare(scheme: Scheme, t: Value, *shared: Value) -> None:
    precision, tokens, records, planes, *source = shared
    x, k = _input(t, *source), source[-1]
    prepare(scheme, x, k, precision > 0, Token(tokens, t), records, planes)


def _strip(scheme: Scheme, strip: Value, worker: Value, *shared: Value) -> None:
    """K is never split between workers, so the bits do not depend on how many there are."""
    w, y, pairs, y_size, m, n, k, all_sums, tokens, records, planes = shared
    layout = scheme.layout
    strips = (n + layout.rows - 1) // layout.rows
    row_of_sums = vector(F32, layout.rows)
    size = 4 * layout.rows
    sums = all_sums + worker * planes * size
    for plane in loop(0, planes):
        (sums + plane * size).store(constant(row_of_sums, 0))

    in_tiles = planes // scheme.tokens * scheme.tokens
    for start in loop(0, k, CHUNK):
        length = (k - start).min(CHUNK)
        packed = Packed.of(scheme, w, strips, k, strip * k + start)
        first = records + start // CHUNK * planes * scheme.record.size
        with when(in_tiles > 0):
            panel = Panel(packed, length)
            for p in loop(0, in_tiles, scheme.tokens):
                tile(panel, length, first + p * scheme.record.size, scheme.tokens, sums + p * size)
        for rest in range(1, scheme.tokens):
            with when((planes - in_tiles).equals(rest)):
                record = first + in_tiles * scheme.record.size
                tile(packed, length, record, rest, sums + in_tiles * size)

    columns, last = (n - strip * layout.rows).min(layout.rows), stack(size)
    for t in loop(0, m):
        token, total = Token(tokens, t), Variable(constant(row_of_sums, 0))
        plane = token.first_plane.load(I64)
        for p in loop(plane, plane + token.planes.load(I64)):
            total.value += (sums + p * size).load(row_of_sums)
        if scheme.format.global_scale:
            total.value *= Packed.global_scale(scheme, w, strips, k)
        result = total.value * token.inverse_gain.load(F32)
        out = y + (pair_of(t, pairs) * n + strip * layout.rows) * y_size
        Row(columns.equals(layout.rows).where(out, last), y_size).store(result)
        with when(columns < layout.rows):
            call("memcpy", POINTER, out, last, columns * y_size)
