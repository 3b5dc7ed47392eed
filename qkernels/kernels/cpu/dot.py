"""The dot-product kernel: unpack codes to bytes, and multiply them by int8 activations.

A 32-bit lane holds four consecutive codes of one row, and meets four broadcast activations, so no
horizontal sum is left. Codes stay unsigned; the zero point enters once a span, as an integer, so a
zero weight adds exactly nothing however large its activation. An uneven table is a byte shuffle.
"""

import operator
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cache, reduce
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from qkernels.codegen.isa import Isa
from qkernels.codegen.vector import F32, I8, I16, I32, Value, constant, loop, stack, vector
from qkernels.formats.row import UNIT
from qkernels.kernels.cpu.digits import digits_of
from qkernels.kernels.cpu.scheme import (
    CHUNK,
    FLOATS,
    Scheme,
    Span,
    Stream,
    Sums,
    accumulate,
    round_off,
    step_for,
)
from qkernels.kernels.layout import Layout

STEPS = UNIT // 4


class Piece(NamedTuple):
    """`width` bits of a code, from its bit `low`, that stand at bit `at` of each byte of `word`."""

    word: int
    at: int
    low: int
    width: int

    @property
    def mask(self) -> int:
        """Selects the piece in four unpacked codes, as an int32."""
        return int.from_bytes(bytes([(2**self.width - 1) << self.low] * 4), signed=True)


@cache
def pieces(bits: int) -> list[list[Piece]]:
    """Where the codes of each step lie in a row's `bits` words of a unit.

    Bytes take as many whole codes as fit, since those cost one shift and one mask. The other
    codes are spread over the bits that are left.
    """
    whole = 8 // bits
    steps = [[Piece(word, i * bits, 0, bits)] for word in range(bits) for i in range(whole)]
    spare = [(word, at) for word in range(bits) for at in range(whole * bits, 8)]
    for first in range(0, len(spare), bits):
        places = spare[first : first + bits]
        words = [word for word, _ in places]
        lows = {word: words.index(word) for word in words}
        steps.append([Piece(*places[low], low, words.count(word)) for word, low in lows.items()])
    return steps


def unpacked(words: Stream, k: int, bits: int, shift: int = 0) -> Value:
    """A byte for each code of the step at `k`, shifted left, from the words of a vector of rows."""

    def part(piece: Piece) -> Value:
        word = words.word(piece.word, keep=8 % bits == 0)
        piece = piece._replace(low=piece.low + shift)
        left = piece.low - piece.at
        return (word << left if left > 0 else word >> -left) & piece.mask

    return reduce(operator.or_, map(part, pieces(bits)[k // 4]))


class DotLayout(Layout):
    """A unit is int32 [quarter of the rows][word][row]: each vector of rows has its own stream."""

    kernel = "dot"
    element = torch.int32

    @staticmethod
    def bit_places(bits: int) -> np.ndarray:
        places = np.empty((STEPS, 4, bits), int)
        for step, parts in zip(places, pieces(bits), strict=True):
            for p in parts:
                starts = 32 * p.word + p.at + np.arange(0, 32, 8)[:, None]
                step[:, p.low : p.low + p.width] = starts + np.arange(p.width)
        return places.reshape(UNIT, bits)

    def interleaved(self, elements: np.ndarray) -> np.ndarray:
        return elements.reshape(4, -1, self.format.bits).transpose(0, 2, 1)


class Integers(Scheme):
    """What the dot products of bytes and of words share."""

    parts = 4
    step_bits: int

    def __init__(self, layout: Layout, isa: Isa) -> None:
        super().__init__(layout, isa)
        self.group = self.format.activation_group
        self.digits = digits_of(self.format)
        self.start = self.digits.start - self.middle
        self.reach = max(-self.start, self.start + self.digits.top)
        """The largest magnitude of a weight."""

    def vectors(self, tokens: int) -> int:
        return 4 if 8 * tokens * self.operands <= self.isa.registers else 2

    @abstractmethod
    def store(self, integers: Value, record: Value, k: Value, ahead: int) -> None:
        """A unit of rounded activations."""

    @abstractmethod
    def store_bias(self, sums: Value, record: Value, k: Value, ahead: int) -> None:
        """From the sums of every fourth activation that one bias covers."""

    def prepare(self, values: Value, record: Value, length: Value, exact: Value) -> None:
        """All steps come first: a group's own chain of latencies would keep the core waiting."""
        steps, inverses, floats = stack(32), stack(32), vector(F32, CHUNK // self.group)
        steps.store(constant(floats, 0))
        for k in loop(0, length, self.group):
            sizes = (abs((values + (k + at) * 4).load(FLOATS)) for at in range(0, self.group, UNIT))
            (steps + k // self.group * 4).store(reduce(Value.max, sizes).fold(Value.max))
        found = step_for(steps.load(floats), self.levels, self.step_bits)
        steps.store(found)
        inverses.store(constant(floats, 1) / found)
        scaled = found * (self.digits.unit * self.format.gain)
        self.record.address(record, "step", length * 0).store(scaled)

        size = max(self.span, UNIT)
        for k in loop(0, length, size):
            step, inverse = ((array + k // self.group * 4).load(F32) for array in (steps, inverses))
            units = [
                round_off(values + (k + u) * 4, step, inverse, exact) for u in range(0, size, UNIT)
            ]
            for u, integers in enumerate(units):
                self.store(integers, record, k, u * UNIT)
            quads = [unit.pick(range(i, i + 4)) for unit in units for i in range(0, UNIT, 4)]
            for ahead, sums in _sums_of(quads, self.record.span("bias")) if self.start else ():
                self.store_bias(sums, record, k, ahead)
            for ahead, sums in _sums_of(quads, self.span) if "sum" in self.record else ():
                self.record.address(record, "sum", k, ahead).store(sums.fold().to(F32))

    def digits_at(self, words: Stream, k: int) -> Value:
        """The bytes of the step at `k` of a unit."""
        codes = unpacked(words, k, self.format.bits, self.digits.shift)
        if self.digits.table:
            return self.isa.lookup(constant(vector(I8, 16), self.digits.table), codes).view(I32)
        return codes

    def broadcast(self, span: Span, t: int, name: str, at: int) -> Value:
        words = self.record.address(span.records[t], name, span.k)
        return self.isa.broadcast(words, (span.ahead + at) // self.record.span(name))

    def biases(self, span: Span, at: int = 0) -> Sums:
        """What sums start from, so that unsigned digits count as the table's values."""
        biases = (self.record.load(r, "bias", span.k, span.ahead + at) for r in span.records)
        starts = [bias.splat(self.isa.lanes) for bias in biases]
        return {(t, v): start for t, start in enumerate(starts) for v in range(span.vectors)}


def _sums_of(quads: list[Value], length: int) -> Iterator[tuple[int, Value]]:
    for first in range(0, len(quads), length // 4):
        yield 4 * first, reduce(operator.add, quads[first : first + length // 4])


class Dot(Integers):
    levels = 127
    operands = 1
    step_bits = 16

    def __init__(self, layout: Layout, isa: Isa) -> None:
        super().__init__(layout, isa)
        self.flipped = isa.signed and self.digits.top > 127
        self.start += 128 * self.flipped
        # 16-bit sums may wrap on the way: only the last, with its bias, has to fit.
        steps = 32767 // (2 * self.levels * self.reach)
        self.run = self.span if isa.fused else min(self.span, 2 << steps.bit_length())
        """Weights that are summed without widening."""
        self.record = self.new_record(quads=(I32, 4), bias=(I32, self.run))
        if not isa.fused and len(self.format.scale) > 1:
            self.subscale = self.format.scale[-1]

    def store(self, integers: Value, record: Value, k: Value, ahead: int) -> None:
        self.record.address(record, "quads", k, ahead).store(integers.to(I8))

    def store_bias(self, sums: Value, record: Value, k: Value, ahead: int) -> None:
        halves = (sums.pick([0, 2]) + sums.pick([1, 3])) * self.start
        bias = halves.fold() if self.isa.fused else halves.to(I16)
        self.record.address(record, "bias", k, ahead).store(bias)

    def decode(self, unit: Sequence[Stream], k: int, rows: int) -> Sequence[Value]:
        digits = self.digits_at(unit[rows], k)
        return [(digits.view(I8) ^ -128).view(I32) if self.flipped else digits]

    def sums(self, span: Span) -> list[list[Value]]:
        isa, totals = self.isa, Sums()
        zero, ones = constant(vector(I32, isa.lanes), 0), constant(vector(I16, 2 * isa.lanes), 1)
        for first in range(0, self.span, self.run):
            sums, steps = self.biases(span, first) if self.start else {}, self._steps(span, first)
            if isa.fused:
                for cell, digits, quad in steps:
                    sums[cell] = isa.pin(isa.dot4(sums.get(cell, zero), digits, quad))
                return span.table(sums)
            accumulate(sums, ((cell, isa.dot2(digits, quad)) for cell, digits, quad in steps), isa)
            times = [span.subscale(v) if self.subscale else ones for v in range(span.vectors)]
            widened = ((cell, isa.dot_words(s, times[cell[1]])) for cell, s in sums.items())
            accumulate(totals, widened, isa)
        return span.table(totals)

    def _steps(self, span: Span, first: int) -> Iterator[tuple[tuple[int, int], Value, Value]]:
        """((token, vector), digits, activations) of a run.

        Each operand is loaded when first needed, in the order that keeps the fewest alive.
        """
        tokens = len(span.records)
        digits = cache(lambda at, v: span.codes(at, v)[0])
        quad = cache(lambda at, t: self.broadcast(span, t, "quads", at))
        cells = list(product(range(tokens), range(span.vectors)))
        if tokens < span.vectors:
            cells.sort(key=lambda cell: cell[1])
        for at, (t, v) in product(range(first, first + self.run, 4), cells):
            yield (t, v), digits(at, v), quad(at, t)
