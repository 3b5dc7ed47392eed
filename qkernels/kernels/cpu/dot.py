"""The dot-product kernel: unpack codes to bytes, and multiply them by int8 activations.

A 32-bit lane holds four consecutive codes of one row, and meets four broadcast activations, so no
horizontal sum is left. Codes stay unsigned; the zero point enters once a span, as an integer, so a
zero weight adds exactly nothing however large its activation. An uneven table is a byte shuffle.
"""

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, reduce
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from qkernels.codegen.isa import Isa
from qkernels.codegen.vector import F32, I8, I32, Value, Variable, constant, loop, vector
from qkernels.formats.row import UNIT
from qkernels.kernels.cpu.digits import digits_of
from qkernels.kernels.cpu.scheme import FLOATS, Codes, Scheme, round_off, step_for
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


def unpacked(words: Value, k: int, bits: int, isa: Isa) -> Value:
    """A byte for each code of the step at `k`, from the words of a vector of rows."""

    def part(piece: Piece) -> Value:
        word = (words + 4 * piece.word * isa.lanes).load(vector(I32, isa.lanes))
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


class Dot(Scheme):
    levels = 127
    parts = 4
    tokens = 4

    def __init__(self, layout: Layout, isa: Isa) -> None:
        super().__init__(layout, isa)
        self.group = self.format.activation_group
        self.record = self.new_record(quads=(I32, 4))
        self.digits = digits_of(self.format, isa.fused)
        self.start = self.digits.start - self.middle
        self.operands = self.digits.count

    def vectors(self, tokens: int) -> int:
        for_sums = 16 if self.isa.lanes == 16 else 8  # half of the registers
        fit = for_sums // (tokens * self.operands)
        return 4 if fit >= 4 else 2 if fit >= 2 else 1

    def prepare(self, values: Value, record: Value, k: Value, exact: Value) -> None:
        peaks = Variable(constant(FLOATS, 0))
        for at in loop(0, self.group, UNIT):
            peaks.value = peaks.value.max(abs((values + at * 4).load(FLOATS)))
        step = step_for(peaks.value.fold(Value.max), self.levels)
        self.record.address(record, "step", k).store(step * (self.digits.unit * self.format.gain))

        size = max(self.span, UNIT)
        for at in loop(0, self.group, size):
            units = [round_off(values + (at + u) * 4, step) for u in range(0, size, UNIT)]
            for u, integers in enumerate(units):
                self.record.address(record, "quads", k + at, u * UNIT).store(integers.to(I8))
            for ahead in range(0, size, self.span):
                lanes = range(ahead, min(ahead + self.span, UNIT))
                total = reduce(operator.add, units).pick(lanes).fold()
                bias = total * self.start
                self.record.address(record, "bias", k + at, ahead).store(bias)
                if "sum" in self.record:
                    self.record.address(record, "sum", k + at, ahead).store(total.to(F32))

    def decode(self, unit: Sequence[Value], k: int, rows: int) -> Sequence[Value]:
        codes = unpacked(unit[rows], k, self.format.bits, self.isa)
        if self.digits.tables:
            tables = (constant(vector(I8, 16), table) for table in self.digits.tables)
            return [self.isa.lookup(table, codes).view(I32) for table in tables]
        return [codes] if self.operands == 1 else [codes & 0x0F0F0F0F, codes >> 4 & 0x0F0F0F0F]

    def sums(
        self, codes: Codes, vectors: int, records: Sequence[Value], k: Value, ahead: int
    ) -> list[list[Value]]:
        isa, digits = self.isa, self.digits
        ints = vector(I32, isa.lanes)
        # Steps that 16-bit sums can take: each adds two products of a digit and an int8.
        run = self.span if isa.fused else 4 * (32767 // (2 * 127 * (2**digits.width - 1)))
        totals: dict[tuple[int, int], list[Value]] = defaultdict(list)
        for first in range(0, self.span, run):
            partial: dict[tuple[int, int, int], Value] = {}
            for at in range(first, min(first + run, self.span), 4):
                for cell, digit, quad in self._products(codes, vectors, records, k, ahead, at):
                    so_far = partial.get(cell)
                    if isa.fused:
                        total = isa.dot4(
                            constant(ints, 0) if so_far is None else so_far, digit, quad
                        )
                    else:
                        total = isa.dot2(digit, quad)
                        total = total if so_far is None else so_far + total
                    partial[cell] = isa.pin(total)
            for (t, v, d), value in partial.items():
                times = digits.step << d * digits.width
                totals[t, v].append(value * times if isa.fused else isa.widen(value, times))
        if self.start:
            for (t, _), parts in totals.items():
                parts.append(constant(ints, self.record.load(records[t], "bias", k, ahead)))
        tokens = range(len(records))
        return [[reduce(operator.add, totals[t, v]) for v in range(vectors)] for t in tokens]

    def _products(
        self, codes: Codes, vectors: int, records: Sequence[Value], k: Value, ahead: int, at: int
    ) -> Iterator[tuple[tuple[int, int, int], Value, Value]]:
        """((token, vector, digit), codes, activations) of one step.

        Each operand is loaded when first needed, in the order that keeps the fewest alive.
        """
        digits = cache(lambda v: codes(at, v))
        quad = cache(lambda t: self.record.load(records[t], "quads", k, ahead + at))
        cells = list(product(range(len(records)), range(vectors)))
        for t, v in cells if len(records) >= vectors else sorted(cells, key=lambda cell: cell[1]):
            for d, digit in enumerate(digits(v)):
                yield (t, v, d), digit, quad(t).splat(self.isa.lanes)
