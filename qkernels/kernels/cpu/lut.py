"""The table-lookup kernel, after T-MAC (Wei et al., arXiv 2407.00088).

Codes are split into bit planes, and a bit is read as -1 or +1. For each quad of activations the
16 signed sums are tabulated as bytes; one byte shuffle then stands for four multiply-adds in every
lane, and the cost falls in line with the bits. Sums are exact: there is no "fast aggregation".

Two planes of a row lie in neighbouring bytes, so one `dot2` weighs them by their powers of two and
widens them. Its weights also carry a small multiplier for each quad, which lets a quiet quad use
a finer step than its group's loudest. That halves the rounding error at no cost in the loop.
"""

import operator
from collections.abc import Sequence
from functools import reduce

import numpy as np
import torch

from qkernels.codegen.isa import Isa
from qkernels.codegen.vector import (
    F32,
    I8,
    I16,
    I32,
    Value,
    constant,
    loop,
    vector,
    when,
)
from qkernels.formats.row import UNIT
from qkernels.kernels.cpu.scheme import FLOATS, Scheme, Span, Stream, round_off, step_for
from qkernels.kernels.layout import Layout

MAX_BITS = 4
QUADS = UNIT // 4


class LutLayout(Layout):
    """A unit is bytes [eight weights][vector][byte]; a byte is one plane of two quads of a row.

    With a strip's rows in quarters A, B, C and D, each pair of planes takes two vectors, whose
    32-bit lanes are (A low, A high, B low, B high) and the same for C and D. An odd plane takes
    one vector, with lanes of (A, C, B, D). Either way, the 16-bit sums of a lane are (A, B) or
    (C, D).
    """

    kernel = "lut"
    element = torch.uint8

    @staticmethod
    def bit_places(bits: int) -> np.ndarray:
        eight, within = np.divmod(np.arange(UNIT)[:, None], 8)
        return 8 * (eight * bits + np.arange(bits)) + within

    def interleaved(self, elements: np.ndarray) -> np.ndarray:
        bits = self.format.bits
        planes = elements.T.reshape(4, bits, 2, 2, -1)
        pairs = [planes[:, p : p + 2].transpose(0, 2, 4, 3, 1) for p in range(0, bits - 1, 2)]
        odd = [planes[:, -1].transpose(0, 3, 2, 1)] * (bits % 2)
        return np.hstack([part.reshape(4, -1) for part in pairs + odd])


def _by_place(x: Value) -> list[Value]:
    """The first activation of each quad, the second, and so on."""
    return [x.pick(range(i, UNIT, 4)) for i in range(4)]


def _loudness(places: list[Value]) -> Value:
    return reduce(operator.add, map(abs, places))


class Lut(Scheme):
    group = UNIT
    levels = 127 // 4  # so that a table of rounded activations is exact
    operands = 1

    def __init__(self, layout: Layout, isa: Isa) -> None:
        super().__init__(layout, isa)
        bits = self.parts = self.format.bits
        # What dot2 multiplies two neighbouring bytes by, as one little-endian int16.
        self.weights = [0x0201 << p for p in range(0, bits - 1, 2)]
        if bits == 3:
            self.weights += [0x0004, 0x0400]
        self.gain = (self.format.table[1] - self.format.table[0]) / 2
        self.most = 1 if bits == 1 else min(8, 65535 // (QUADS * 255 * (2**bits - 1)))
        """The largest multiplier of a quad that leaves a span's sum within 16 bits."""
        weights = {f"weights{i}": (I32, 4) for i in range(len(self.weights))}
        self.record = self.new_record(table=(vector(I8, 16), 4), **weights)

    def vectors(self, tokens: int) -> int:
        return 4

    def prepare(self, values: Value, record: Value, length: Value, exact: Value) -> None:
        for k in loop(0, length, UNIT):
            self._scale(values + k * 4, record, k, exact)
        for k in loop(0, length, UNIT):
            self._tabulate(record, k)

    def _scale(self, values: Value, record: Value, k: Value, exact: Value) -> None:
        """The step, and where the tables will stand, the activations in steps."""
        x, scaled = values.load(FLOATS), self.record.address(record, "table", k)
        with when(exact):
            step = step_for(abs(x).fold(Value.max), self.levels)
            scaled.store(round_off(values, step, constant(F32, 1) / step, exact).to(F32))
            self.record.address(record, "step", k).store(step * self.gain)
        with when(exact ^ 1):
            step = step_for(_loudness(_by_place(x)).fold(Value.max), 127 * self.most)
            scaled.store(x * (constant(F32, 1) / step))
            self.record.address(record, "step", k).store(step * self.gain)

    def _tabulate(self, record: Value, k: Value) -> None:
        """A lane is a quad."""
        places = _by_place(self.record.address(record, "table", k).load(FLOATS))
        times = (_loudness(places) * (1 / 127) + 0.499).rounded().max(1)
        for i, weight in enumerate(self.weights):
            self.record.address(record, f"weights{i}", k).store(times * (weight * 0x10001))
        inverse = constant(places[0].type, 1) / times.to(F32)
        *others, last = (x * inverse for x in places)
        sums = [last]  # of codes 8 to 15; the others are their mirror image
        for x in others:
            sums = [s - x for s in sums] + [s + x for s in sums]
        entries = [s.rounded() for s in sums]
        # Bytes that are not negative add up to a word without a carry.
        upper = [
            sum(
                (e << 8 * i for i, e in enumerate(entries[j : j + 4])),
                constant(times.type, -0x7F7F7F80),
            )
            for j in (0, 4)
        ]
        both = (
            upper[0].pick([j * QUADS + q for q in range(QUADS) for j in (0, 1)], upper[1]).view(I8)
        )
        order = (
            8 * q + c - 8 if c > 7 else 8 * (QUADS + q) + 7 - c
            for q in range(QUADS)
            for c in range(16)
        )
        self.record.address(record, "table", k).store(both.pick(order, both * -1))

        # table[code] = gain * (the planes' signed sum + centre). The centre and the offset go
        # through the tables' own rounded totals, so that a quad of zero weights gives exactly 0.
        planes, gain = 2**self.format.bits - 1, self.gain
        centre = planes + int((self.format.table[0] - self.middle) / gain)
        totals = entries[-1] * times
        biases = totals * centre - times * (128 * planes)
        for ahead in range(0, UNIT, self.span):
            quads = range(ahead // 4, (ahead + self.span) // 4)
            self.record.address(record, "bias", k, ahead).store(biases.pick(quads).fold())
            if "sum" in self.record:
                total = totals.pick(quads).fold().to(F32) / gain
                self.record.address(record, "sum", k, ahead).store(total)

    def decode(self, unit: Sequence[Stream], k: int, rows: int) -> Sequence[Value]:
        return [unit[k // 8].word(rows) >> k % 8 & 0x0F0F0F0F]

    def sums(self, span: Span) -> list[list[Value]]:
        codes, *_, records, k, ahead = span
        isa, bits = self.isa, self.format.bits
        partial = [[constant(vector(I16, 2 * isa.lanes), 0)] * 2 for _ in records]
        for at in range(0, self.span, 4):
            indices = [codes(at, v)[0] for v in range(bits)]
            for halves, record in zip(partial, records, strict=True):
                table = self.record.load(record, "table", k, ahead + at)
                found = [isa.lookup(table, index) for index in indices]
                if bits == 1:  # both bytes at once; the high one is taken out again below
                    both = found[0].view(I16)
                    halves[:] = isa.pin(halves[0] + both), isa.pin(halves[1] + (both >> 8))
                    continue
                weights = [
                    self.record.load(record, f"weights{i}", k, ahead + at).splat(isa.lanes)
                    for i in range(len(self.weights))
                ]
                for half in (0, 1):
                    for pair in range(bits // 2):
                        halves[half] += isa.dot2(found[2 * pair + half], weights[pair])
                    if bits % 2:
                        halves[half] += isa.dot2(found[-1], weights[-2 + half])
                    halves[half] = isa.pin(halves[half])
        result = []
        for (first, second), record in zip(partial, records, strict=True):
            lanes = [(first - (second << 8) if bits == 1 else first).view(I32), second.view(I32)]
            bias = self.record.load(record, "bias", k, ahead)
            result.append([part + bias for both in lanes for part in (both & 0xFFFF, both >> 16)])
        return result
