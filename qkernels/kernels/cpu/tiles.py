"""One chunk of a strip times a few planes: the loop that all the time goes into."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import product

from qkernels.codegen.isa import Isa
from qkernels.codegen.vector import (
    F32,
    I8,
    I16,
    I32,
    Value,
    Variable,
    constant,
    loop,
    stack,
    vector,
)
from qkernels.formats import Encoding, Factor
from qkernels.formats.row import UNIT
from qkernels.kernels.cpu.floats import from_e4m3
from qkernels.kernels.cpu.scheme import CHUNK, Scheme
from qkernels.kernels.layout import LINE

_AHEAD = 512
"""Bytes. The hardware's own prefetcher stops at each page, and a small weight has small pages."""


@dataclass
class Packed:
    """A chunk as the weight holds it.

    A place along K is given in three parts, of which the last is known at compile time: the
    start of its block in the chunk, a multiple of 32 within the block, and the rest.
    """

    scheme: Scheme
    streams: list[Value]
    factors: Value

    @classmethod
    def of(cls, scheme: Scheme, w: Value, strips: Value, k: Value, start: Value) -> "Packed":
        """The chunk that is `start` weights into the strips, were they laid end to end."""
        layout = scheme.layout
        stream = strips * (k // UNIT) * layout.share
        first = w + start // UNIT * layout.share
        factors = w + stream * layout.streams + start // scheme.format.block * layout.factor_bytes
        return cls(scheme, [first + stream * s for s in range(layout.streams)], factors)

    @classmethod
    def global_scale(cls, scheme: Scheme, w: Value, strips: Value, k: Value) -> Value:
        """It follows the factors of the last strip."""
        return cls.of(scheme, w, strips, k, strips * k).factors.load(F32)

    def _unit(self, block: Value, k: Value, ahead: int) -> list[Value]:
        share = self.scheme.layout.share
        return [s + (block + k) // UNIT * share + ahead // UNIT * share for s in self.streams]

    def _factors(self, block: Value) -> Value:
        return self.factors + block // self.scheme.format.block * self.scheme.layout.factor_bytes

    def codes(self, block: Value, k: Value, ahead: int, rows: int) -> Sequence[Value]:
        unit = self._unit(block, k, ahead)
        for stream in unit[rows :: self.scheme.parts] if ahead % UNIT == 0 else ():
            for line in range(0, self.scheme.layout.share, LINE):
                (stream + (_AHEAD + line)).prefetch()
        return self.scheme.decode(unit, ahead % UNIT, rows)

    def factor(self, factor: Factor, block: Value, k: Value, ahead: int, rows: int) -> Value:
        layout, isa, encoding = self.scheme.layout, self.scheme.isa, factor.encoding
        size = layout.rows * encoding.bits // 8  # of one position along K
        at = self._factors(block) + k // factor.span * size
        at += layout.places[factor.name].start + ahead // factor.span * size
        if encoding is Encoding.U4:
            # Pinned, or LLVM splits the bytes first, and widens both halves.
            both = isa.pin((at + rows % 2 * isa.lanes).load(vector(I8, isa.lanes)).to(I32))
            return (both >> 4 if rows // 2 else both & 15).to(F32)
        return _decoded(at + rows * size // 4, encoding, isa)


def _decoded(at: Value, encoding: Encoding, isa: Isa) -> Value:
    """A vector of factors, each over its encoding's gain."""
    if encoding is Encoding.E4M3:
        return from_e4m3(at, isa.lanes, isa)
    bits = at.load(vector({8: I8, 16: I16, 32: I32}[encoding.bits], isa.lanes))
    if encoding is Encoding.F16:
        return isa.from_half(bits)
    wide = bits.to(I32, signed=encoding is Encoding.I8)
    if encoding is Encoding.E8M0:  # the two smallest are subnormal
        return (wide - 1 << 23).max((wide.min(1) + 1) << 21).view(F32)
    return wide.to(F32) if encoding.bits == 8 else (wide << 32 - encoding.bits).view(F32)


class Panel:
    """A chunk decoded once, for many tokens to read from the first-level cache."""

    def __init__(self, packed: Packed, length: Value) -> None:
        scheme = self.scheme = packed.scheme
        fmt, self._size = scheme.format, 4 * scheme.isa.lanes
        self._step = scheme.parts * scheme.operands * self._size
        self._codes = stack(CHUNK // 4 * self._step)
        self._factors = {f: stack(CHUNK // f.span * 4 * self._size) for f in fmt.factors}
        for block in loop(0, length, fmt.block):
            for k in loop(0, fmt.block, UNIT):
                for ahead, rows in product(range(0, UNIT, 4), range(scheme.parts)):
                    for i, operand in enumerate(packed.codes(block, k, ahead, rows)):
                        (self._codes_at(block, k, ahead, rows) + i * self._size).store(operand)
            for factor in fmt.factors:
                for k in loop(0, fmt.block, max(factor.span, UNIT)):
                    for ahead, rows in product(range(0, UNIT, factor.span), range(4)):
                        place = (factor, block, k, ahead, rows)
                        self._factor_at(*place).store(packed.factor(*place))

    def _codes_at(self, block: Value, k: Value, ahead: int, rows: int) -> Value:
        within = ahead // 4 * self._step + rows * self.scheme.operands * self._size
        return self._codes + (block + k) * (self._step // 4) + within

    def _factor_at(self, factor: Factor, block: Value, k: Value, ahead: int, rows: int) -> Value:
        start = self._factors[factor] + (block + k) // factor.span * (4 * self._size)
        return start + (ahead // factor.span * 4 + rows) * self._size

    def codes(self, block: Value, k: Value, ahead: int, rows: int) -> Sequence[Value]:
        at, kind = self._codes_at(block, k, ahead, rows), vector(I32, self.scheme.isa.lanes)
        return [(at + i * self._size).load(kind) for i in range(self.scheme.operands)]

    def factor(self, factor: Factor, block: Value, k: Value, ahead: int, rows: int) -> Value:
        return self._factor_at(factor, block, k, ahead, rows).load(
            vector(F32, self.scheme.isa.lanes)
        )


def tile(source: Packed | Panel, length: Value, record: Value, tokens: int, out: Value) -> None:
    """Add the products of a chunk and `tokens` records to `out`, float32 [token][row]."""
    vectors = source.scheme.vectors(tokens)
    records = [record + t * source.scheme.record.size for t in range(tokens)]
    for first in range(0, 4, vectors):
        for block in loop(0, length, source.scheme.format.block):
            _block(source, block, records, range(first, first + vectors), out)


def _block(
    source: Packed | Panel, block: Value, records: list[Value], rows: range, out: Value
) -> None:
    """The scale's term and the offset's are each an integer sum times some factors.

    A factor that lasts the whole block is applied once, after the loop over its spans.
    """
    scheme = source.scheme
    fmt, floats, start = scheme.format, vector(F32, scheme.isa.lanes), block * 0
    terms = [term for term in (fmt.scale, fmt.offset) if term]
    cells = list(product(range(len(records)), rows))
    length = max(scheme.span, UNIT)

    def factors(
        term: tuple[Factor, ...], lasting: bool, k: Value, ahead: int
    ) -> dict[tuple[int, int], list[Value]]:
        """For each cell, the term's lasting factors or its others.

        The activations' step comes first: a product with a scale may leave float32's range.
        """

        def wanted(span: int) -> bool:
            return lasting == (span == fmt.block > scheme.span)

        chosen = [f for f in term if wanted(f.span)]
        by_row = {v: [source.factor(f, block, k, ahead, v) for f in chosen] for v in rows}
        if chosen and term is fmt.offset and scheme.middle:
            scales = {v: source.factor(fmt.scale[0], block, k, ahead, v) for v in rows}
            by_row = {v: [scales[v].fma(scheme.middle, by_row[v][0])] for v in rows}
        steps = [[of_token(r, "step", k, ahead)] if wanted(scheme.group) else [] for r in records]
        return {(t, v): steps[t] + by_row[v] for t, v in cells}

    def of_token(record: Value, name: str, k: Value, ahead: int) -> Value:
        return constant(floats, scheme.record.load(record, name, block + k, ahead))

    def plus_product(total: Value, value: Value, factors: list[Value]) -> Value:
        if not factors:
            return total + value
        return reduce(operator.mul, factors[:-1], value).fma(factors[-1], total)

    def add_to_out(t: int, v: int, value: Value, factors: list[Value]) -> None:
        at = out + 4 * (t * scheme.layout.rows + v * scheme.isa.lanes)
        at.store(plus_product(at.load(floats), value, factors))

    inner = {(term, cell): Variable(constant(floats, 0)) for term in terms for cell in cells}
    for k in loop(0, fmt.block, length):
        for ahead in range(0, length, scheme.span):
            codes = partial(_codes, source, block, k, ahead, rows.start)
            sums = scheme.sums(codes, len(rows), records, block + k, ahead)
            zeros = {v: source.factor(f, block, k, ahead, v) for f in fmt.zero for v in rows}
            for term in terms:
                for (t, v), chain in factors(term, False, k, ahead).items():
                    if term is fmt.offset:
                        value = of_token(records[t], "sum", k, ahead)
                    else:
                        value = sums[t][v - rows.start].to(F32)
                    if zeros:  # exact, for these are integers below 2^24
                        value = (of_token(records[t], "sum", k, ahead) * -1).fma(zeros[v], value)
                    if fmt.block == scheme.span:
                        add_to_out(t, v, value, chain)
                    else:
                        total = inner[term, (t, v)]
                        total.value = plus_product(total.value, value, chain)
    if fmt.block > scheme.span:
        for term in terms:
            for cell, chain in factors(term, True, start, 0).items():
                add_to_out(*cell, inner[term, cell].value, chain)


def _codes(
    source: Packed | Panel, block: Value, k: Value, ahead: int, first: int, at: int, rows: int
) -> Sequence[Value]:
    return source.codes(block, k, ahead + at, first + rows)
