"""Where a tile finds a chunk's codes and factors: in the weight, or decoded in a panel."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product

from qkernels.codegen.isa import Isa
from qkernels.codegen.vector import F32, I8, I16, I32, I64, Value, constant, loop, stack, vector
from qkernels.formats import Encoding, Factor
from qkernels.formats.row import UNIT
from qkernels.kernels.cpu.floats import from_e4m3
from qkernels.kernels.cpu.scheme import CHUNK, Codes, Scheme, Stream
from qkernels.kernels.layout import GAP_FROM, LINE

_AHEAD = 256
"""Bytes. Further ahead, prefetches get in the way of the hardware's own."""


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
        nbytes = stream * layout.streams + strips * (k // scheme.format.block) * layout.factor_bytes
        stream += (nbytes >= GAP_FROM).where(constant(I64, layout.gap), 0)
        first = w + start // UNIT * layout.share
        factors = w + stream * layout.streams + start // scheme.format.block * layout.factor_bytes
        return cls(scheme, [first + stream * s for s in range(layout.streams)], factors)

    @classmethod
    def global_scale(cls, scheme: Scheme, w: Value, strips: Value, k: Value) -> Value:
        """It follows the factors of the last strip."""
        return cls.of(scheme, w, strips, k, strips * k).factors.load(F32)

    def codes(self, block: Value, k: Value) -> Codes:
        scheme, share = self.scheme, self.scheme.layout.share

        @cache
        def unit(index: int) -> list[Stream]:
            starts = (s + (block + k) // UNIT * share + index * share for s in self.streams)
            return [Stream(start, scheme.isa) for start in starts]

        def step(ahead: int, rows: int) -> Sequence[Value]:
            streams = unit(ahead // UNIT)
            for stream in streams[rows :: scheme.parts] if ahead % UNIT == 0 else ():
                for line in range(0, share, LINE):
                    (stream.start + (_AHEAD + line)).prefetch()
            return scheme.decode(streams, ahead % UNIT, rows)

        return step

    def factor(self, factor: Factor, block: Value, k: Value, ahead: int, rows: int) -> Value:
        layout, isa, encoding = self.scheme.layout, self.scheme.isa, factor.encoding
        size = layout.rows * encoding.bits // 8  # of one position along K
        at = self.factors + block // self.scheme.format.block * layout.factor_bytes
        at += k // factor.span * size
        at += layout.places[factor.name].start + ahead // factor.span * size
        if not rows:
            (at + _AHEAD).prefetch()
        element = I16 if factor is self.scheme.subscale else I32
        if encoding is Encoding.U4:
            both = _spread(at + rows % 2 * isa.lanes, isa).view(element)
            integers = both >> element.width - 4 if rows // 2 else both & 15
        elif element is I16:
            both = _spread(at + rows * isa.lanes, isa).view(I16)
            integers = both.shift_signed(8) if encoding is Encoding.I8 else both >> 8
        else:
            return _decoded(at + rows * size // 4, encoding, isa)
        return integers.view(I32) if element is I16 else integers.to(F32)


def _spread(at: Value, isa: Isa) -> Value:
    """Each row's byte, in all four bytes of its lane."""
    return at.load(vector(I8, isa.lanes)).pick(i // 4 for i in range(4 * isa.lanes))


def _decoded(at: Value, encoding: Encoding, isa: Isa) -> Value:
    """A vector of factors, each over its encoding's gain."""
    if encoding is Encoding.E4M3:
        return from_e4m3(at, isa.lanes, isa)
    bits = at.load(vector({8: I8, 16: I16, 32: I32}[encoding.bits], isa.lanes))
    if encoding is Encoding.F16:
        return isa.from_half(bits)
    wide = bits.to(I32, signed=encoding is Encoding.I8)
    if encoding is Encoding.E8M0:  # the two smallest are subnormal
        return (wide - 1 << 23).max(wide + 1 << 21).view(F32)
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
                codes = packed.codes(block, k)
                for rows, ahead in product(range(scheme.parts), range(0, UNIT, 4)):
                    for i, operand in enumerate(codes(ahead, rows)):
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

    def codes(self, block: Value, k: Value) -> Codes:
        def step(ahead: int, rows: int) -> Sequence[Value]:
            stored = Stream(self._codes_at(block, k, ahead, rows), self.scheme.isa)
            return [stored.word(i) for i in range(self.scheme.operands)]

        return step

    def factor(self, factor: Factor, block: Value, k: Value, ahead: int, rows: int) -> Value:
        kind = vector(I32 if factor is self.scheme.subscale else F32, self.scheme.isa.lanes)
        return self._factor_at(factor, block, k, ahead, rows).load(kind)
