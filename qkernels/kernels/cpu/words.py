"""The dot product in 16 bits, for codes and tables that are too wide for a byte multiply.

It takes as many instructions as two halves of a byte would, and rounds activations so finely that
one plane is as a rule enough for exact mode.
"""

from collections.abc import Iterator, Sequence
from itertools import product

from qkernels.codegen.isa import Isa
from qkernels.codegen.vector import I8, I16, I32, Value, constant, vector
from qkernels.formats.row import UNIT
from qkernels.kernels.cpu.dot import Integers, unpacked
from qkernels.kernels.cpu.scheme import Span, Stream, accumulate
from qkernels.kernels.layout import Layout


class Words(Integers):
    """The two operands of a step hold each row's codes 0 and 2, and its codes 1 and 3."""

    operands = 2
    step_bits = 9

    def __init__(self, layout: Layout, isa: Isa) -> None:
        super().__init__(layout, isa)
        self.record = self.new_record(pairs=(I32, 2))
        self.wide = self.digits.top > 255
        """Whether words are looked up whole, with their sign. Then there is no bias."""
        # A zero point is taken off in floats, which are exact to 24 bits.
        room = 2**24 if self.format.zero else 2**31 - 1
        self.levels = min(32767, room // (self.reach * self.span))

    def store(self, integers: Value, record: Value, k: Value, ahead: int) -> None:
        words = integers.to(I16).pick(i & ~3 | (0, 2, 1, 3)[i % 4] for i in range(UNIT))
        self.record.address(record, "pairs", k, ahead).store(words)

    def store_bias(self, sums: Value, record: Value, k: Value, ahead: int) -> None:
        self.record.address(record, "bias", k, ahead).store(sums.fold() * self.start)

    def decode(self, unit: Sequence[Stream], k: int, rows: int) -> Sequence[Value]:
        isa = self.isa
        if not self.wide:
            both = self.digits_at(unit[rows], k).view(I16)
            return [(both & 255).view(I32), (both >> 8).view(I32)]
        codes = unpacked(unit[rows], k, self.format.bits).view(I8)
        # Of each 16 bytes, the even ones and then the odd ones.
        codes = codes.pick(i & ~15 | i % 8 * 2 | i // 8 % 2 for i in range(4 * isa.lanes))
        entries = [digit + self.start for digit in self.digits.table]
        low, high = (
            isa.lookup(constant(vector(I8, 16), [e >> shift & 255 for e in entries]), codes)
            for shift in (0, 8)
        )
        return [words.view(I32) for words in low.zipped(high)]

    def sums(self, span: Span) -> list[list[Value]]:
        def products() -> Iterator[tuple[tuple[int, int], Value]]:
            for at in range(0, self.span, 4):
                codes = [span.codes(at, v) for v in range(span.vectors)]
                for half, t in product((0, 1), range(len(span.records))):
                    pair = self.broadcast(span, t, "pairs", at + 2 * half)
                    for v, operands in enumerate(codes):
                        yield (t, v), self.isa.dot_words(operands[half], pair)

        totals = self.biases(span) if self.start and not self.wide else {}
        return span.table(accumulate(totals, products(), self.isa))
