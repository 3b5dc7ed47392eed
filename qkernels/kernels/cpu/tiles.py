"""One chunk of a strip times a few planes: the loop that all the time goes into."""

import operator
from dataclasses import dataclass
from functools import reduce
from itertools import product

from qkernels.codegen.vector import F32, I32, Value, Variable, constant, loop, vector
from qkernels.formats import Factor
from qkernels.formats.row import UNIT
from qkernels.kernels.cpu.scheme import Span
from qkernels.kernels.cpu.sources import Packed, Panel

Cell = tuple[int, int]
"""(plane, vector of rows)"""
Term = tuple[Factor, ...]


def tile(source: Packed | Panel, length: Value, record: Value, tokens: int, out: Value) -> None:
    """Add the products of a chunk and `tokens` records to `out`, float32 [token][row]."""
    scheme = source.scheme
    vectors, floats = scheme.vectors(tokens), vector(F32, scheme.isa.lanes)
    records = [record + t * scheme.record.size for t in range(tokens)]
    for first in range(0, 4, vectors):
        for start in loop(0, length, scheme.format.block):
            block = _Block(source, start, records, range(first, first + vectors))
            for term in filter(None, (scheme.format.scale, scheme.format.offset)):
                for (t, v), (value, chain) in block.term(term).items():
                    at = out + 4 * (t * scheme.layout.rows + v * scheme.isa.lanes)
                    at.store(_plus_product(at.load(floats), value, chain))


def _plus_product(total: Value, value: Value, factors: list[Value]) -> Value:
    if not factors:
        return total + value
    return reduce(operator.mul, factors[:-1], value).fma(factors[-1], total)


@dataclass
class _Block:
    """The scale's term and the offset's are each a sum of integers, times some factors."""

    source: Packed | Panel
    start: Value
    records: list[Value]
    rows: range

    def __post_init__(self) -> None:
        self.scheme, self.format = self.source.scheme, self.source.scheme.format
        self.cells = list(product(range(len(self.records)), self.rows))

    def term(self, term: Term) -> dict[Cell, tuple[Value, list[Value]]]:
        """For each cell, a number and its factors. One that lasts the block is applied once."""
        scheme, block, zero = self.scheme, self.format.block, self.start * 0
        if block == scheme.span:
            return self._span(term, zero, 0)
        scaled = term is self.format.scale
        kind = vector(I32 if scaled and scheme.subscale else F32, scheme.isa.lanes)
        alike = not scaled and all(factor.span == block for factor in term)  # in every row
        cells = self.cells[:: len(self.rows) if alike else 1]
        totals = {cell: Variable(constant(kind, 0)) for cell in cells}
        length = max(scheme.span, UNIT) if scaled else block
        for k in loop(0, block, length):
            for ahead in range(0, length, scheme.span):
                parts = self._span(term, k, ahead)
                for cell, total in totals.items():
                    total.value = _plus_product(total.value, *parts[cell])
        return {
            (t, v): (totals[t, self.rows[0] if alike else v].value.to(F32), chain)
            for (t, v), chain in self._factors(term, True, zero, 0).items()
        }

    def _span(self, term: Term, k: Value, ahead: int) -> dict[Cell, tuple[Value, list[Value]]]:
        offset = term is self.format.offset
        values = (
            {(t, v): self._of_token(t, "sum", k, ahead) for t, v in self.cells}
            if offset
            else self._products(k, ahead)
        )
        chains = self._factors(term, False, k, ahead)
        return {cell: (values[cell], chains[cell]) for cell in self.cells}

    def _products(self, k: Value, ahead: int) -> dict[Cell, Value]:
        scheme, source, rows, start = self.scheme, self.source, self.rows, self.start
        codes = source.codes(start, k)
        span = Span(
            lambda at, v: codes(ahead + at, rows.start + v),
            lambda v: source.factor(self.format.scale[-1], start, k, ahead, rows.start + v),
            *(len(rows), self.records, start + k, ahead),
        )
        found = scheme.sums(span)
        sums = {(t, v): found[t][v - rows.start] for t, v in self.cells}
        if scheme.subscale:
            return sums
        values = {cell: total.to(F32) for cell, total in sums.items()}
        for factor in self.format.zero:  # exact, for these are integers below 2^24
            zeros = {v: source.factor(factor, start, k, ahead, v) for v in rows}
            for t, v in self.cells:
                minus = self._of_token(t, "sum", k, ahead) * -1
                values[t, v] = minus.fma(zeros[v], values[t, v])
        return values

    def _factors(self, term: Term, lasting: bool, k: Value, ahead: int) -> dict[Cell, list[Value]]:
        """The term's lasting factors or its others.

        The activations' step comes first: a product with a scale may leave float32's range.
        """
        scheme, fmt = self.scheme, self.format

        def wanted(span: int) -> bool:
            return lasting == (span == fmt.block > scheme.span)

        def of_rows(factor: Factor, v: int) -> Value:
            value = self.source.factor(factor, self.start, k, ahead, v)
            if term is fmt.offset and scheme.middle:
                scale = self.source.factor(fmt.scale[0], self.start, k, ahead, v)
                return scale.fma(scheme.middle, value)
            return value

        chosen = [f for f in term if wanted(f.span) and f is not scheme.subscale]
        by_row = {v: [of_rows(factor, v) for factor in chosen] for v in self.rows}
        steps = [
            [self._of_token(t, "step", k, ahead)] if wanted(scheme.group) else []
            for t in range(len(self.records))
        ]
        return {(t, v): steps[t] + by_row[v] for t, v in self.cells}

    def _of_token(self, t: int, name: str, k: Value, ahead: int) -> Value:
        value = self.scheme.record.load(self.records[t], name, self.start + k, ahead)
        return value.splat(self.scheme.isa.lanes)
