"""The dot product for tables that are not small integers: 8-bit floats, and those like nf4's.

Codes become float32 and meet unrounded activations, in either mode.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np
import torch

from qkernels.codegen.isa import Isa
from qkernels.codegen.vector import F32, I8, I16, I32, Value, constant, loop, vector
from qkernels.formats.row import E4M3, UNIT
from qkernels.kernels.cpu.dot import unpacked
from qkernels.kernels.cpu.scheme import FLOATS, Scheme, Span, Stream
from qkernels.kernels.layout import Layout


def from_e4m3(at: Value, count: int, isa: Isa) -> Value:
    """Bytes to their values over `E4M3.over_half`. The sign's second copy is masked away."""
    return isa.from_half(at.load(vector(I8, count)).to(I16, signed=True) << 7 & ~0x4000)


def _looked_up(table: Sequence[float], codes: Value, isa: Isa) -> list[Value]:
    """Each lane's four codes to four vectors. A shuffle finds one byte of every float."""
    by_step = codes.view(I8).pick(i & ~15 | i % 4 * 4 | i // 4 % 4 for i in range(4 * isa.lanes))
    planes = np.resize(np.array(table, np.float32), 16).view(np.uint8).reshape(16, 4).T.tolist()
    found = [isa.lookup(constant(vector(I8, 16), plane), by_step) for plane in planes]
    halves = zip(found[0].zipped(found[1]), found[2].zipped(found[3]), strict=True)
    return [step.view(I32) for low, high in halves for step in low.view(I16).zipped(high.view(I16))]


class ByteLayout(Layout):
    """For 8-bit floats. A unit is bytes [quarter of the rows][code][row]."""

    kernel = "dot"
    element = torch.uint8

    @staticmethod
    def bit_places(bits: int) -> np.ndarray:
        return np.arange(UNIT * bits).reshape(UNIT, bits)

    def interleaved(self, elements: np.ndarray) -> np.ndarray:
        return elements.reshape(4, -1, UNIT).transpose(0, 2, 1)


class Floats(Scheme):
    group = UNIT
    levels = 0
    parts = 4
    operands = 4

    def __init__(self, layout: Layout, isa: Isa) -> None:
        super().__init__(layout, isa)
        self.record = self.new_record(x=(F32, 1))
        self.is_e4m3 = isinstance(layout, ByteLayout)
        if "sum" in self.record:
            raise ValueError(f"the table of {self.format} cannot have an offset or a zero point")

    def vectors(self, tokens: int) -> int:
        """With fewer than four sums, each multiply-add would wait for the one before."""
        return 4 if 8 * tokens < self.isa.registers else 2

    def prepare(self, values: Value, record: Value, length: Value, exact: Value) -> None:
        step = constant(F32, self.format.gain * (E4M3.over_half if self.is_e4m3 else 1))
        for k in loop(0, length, UNIT):
            self.record.address(record, "x", k).store((values + k * 4).load(FLOATS))
            self.record.address(record, "step", k).store(step)

    def decode(self, unit: Sequence[Stream], k: int, rows: int) -> Sequence[Value]:
        if not self.is_e4m3:
            codes = unpacked(unit[rows], k, self.format.bits)
            return _looked_up(self.format.table, codes, self.isa)
        lanes = self.isa.lanes
        pairs = (from_e4m3(unit[rows].start + at * lanes, 2 * lanes, self.isa) for at in (k, k + 2))
        return [p.pick(range(at, at + lanes)).view(I32) for p in pairs for at in (0, lanes)]

    def sums(self, span: Span) -> list[list[Value]]:
        codes, _, vectors, records, k, ahead = span
        totals = [[constant(vector(F32, self.isa.lanes), 0)] * vectors for _ in records]
        for at in range(0, self.span, 4):
            entries = [codes(at, v) for v in range(vectors)]
            for i, (row, record) in product(range(4), zip(totals, records, strict=True)):
                x = self.record.load(record, "x", k, ahead + at + i)
                for v, four in enumerate(entries):
                    row[v] = self.isa.pin(four[i].view(F32).fma(x, row[v]))
        return totals
