"""What each CPU kernel supplies to the shared loops."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from qkernels.codegen.isa import Isa
from qkernels.codegen.vector import F32, I32, Type, Value, size_of, vector, when
from qkernels.formats.row import UNIT, Factor
from qkernels.kernels.layout import Layout

CHUNK = 256
"""Weights along K that are worked through at once. Every format's block divides it."""
FLOATS = vector(F32, UNIT)

Codes = Callable[[int, int], Sequence[Value]]
"""(weights along K, vector of rows) -> the operands for one step."""
Sums = dict[tuple[int, int], Value]
"""By (token, vector of rows)."""


class Stream:
    """A unit's share of one stream of codes."""

    def __init__(self, start: Value, isa: Isa) -> None:
        self.start, self._kind, self._kept = start, vector(I32, isa.lanes), dict[int, Value]()

    def word(self, index: int, keep: bool = False) -> Value:
        """`keep` holds it in a register, which pays if its uses follow each other."""
        if not keep or index not in self._kept:
            self._kept[index] = (self.start + index * size_of(self._kind)).load(self._kind)
        return self._kept[index]


class Span(NamedTuple):
    """A tile's work on one span."""

    codes: Codes
    """From the start of the span."""
    subscale: Callable[[int], Value]
    """Vector of rows -> each row's `Scheme.subscale`, twice, as int16."""
    vectors: int
    records: Sequence[Value]
    k: Value
    ahead: int
    """The span is at `k + ahead` of the chunk, and `k` is a multiple of 32."""

    def table(self, sums: Sums) -> list[list[Value]]:
        return [[sums[t, v] for v in range(self.vectors)] for t in range(len(self.records))]


def accumulate(totals: Sums, products: Iterable[tuple[tuple[int, int], Value]], isa: Isa) -> Sums:
    """Multiplies and adds go in twos. Strictly in turns, more adds land on a multiplier's port."""
    pinned = ((cell, isa.pin(value)) for cell, value in products)
    while two := list(islice(pinned, 2)):
        for cell, value in two:
            totals[cell] = (
                isa.pin(totals[cell].view(value.element) + value) if cell in totals else value
            )
    return totals


class Record:
    """The prepared form of one chunk of one token: named arrays along K."""

    def __init__(self, **arrays: tuple[Type, int]) -> None:
        """Each array has one element of its type for each so many activations."""
        self._arrays, self.size = {}, 0
        for name, (kind, span) in arrays.items():
            self._arrays[name] = (self.size, kind, span)
            self.size += CHUNK // span * size_of(kind)
        self.size += -self.size % 32

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    def span(self, name: str) -> int:
        return self._arrays[name][2]

    def address(self, record: Value, name: str, k: Value, ahead: int = 0) -> Value:
        start, kind, span = self._arrays[name]
        return record + k // span * size_of(kind) + (start + ahead // span * size_of(kind))

    def load(self, record: Value, name: str, k: Value, ahead: int = 0) -> Value:
        return self.address(record, name, k, ahead).load(self._arrays[name][1])


def step_for(peak: Value, largest: Value | int, bits: int = 16) -> Value:
    """The step that maps `peak` to at most `largest`.

    It is rounded up to `bits`, so that its product with an integer, and so the residue, is exact.
    """
    step, dropped = (peak / largest).max(2.0**-120), 2 ** (24 - bits)
    return (step.view(I32) + (dropped - 1) & -dropped).view(F32)


def round_off(values: Value, step: Value, inverse: Value, exact: Value) -> Value:
    """A unit of floats as int32 multiples of `step`. If `exact`, the residue takes their place."""
    x = values.load(FLOATS)
    integers = (x * inverse).rounded()
    with when(exact):
        values.store(x - integers.to(F32) * step)
    return integers


class Scheme(ABC):
    """A way to get the sums of `table[code] * activation` over a span of K."""

    group: int
    """Activations that share a step."""
    levels: int
    """The largest magnitude of a rounded activation in exact mode, or 0 if none is rounded."""
    record: Record
    """Holds at least "step", "bias" and, for a format with offsets or zero points, "sum"."""
    parts: int
    """How many calls of `decode` cover a strip's rows, for a step of four weights."""
    operands: int
    """How many vectors each gives."""
    tokens = 4
    """Tokens in a full tile."""
    panel_from = 16
    """From so many planes, it pays to decode a chunk once for all of them."""
    subscale: Factor | None = None
    """An integer factor of the scale that `sums` applies itself."""

    def __init__(self, layout: Layout, isa: Isa) -> None:
        self.layout, self.format, self.isa = layout, layout.format, isa
        # A scale in two levels is never multiplied out, so nothing can move to its offset.
        self.middle = self.format.middle if len(self.format.scale) == 1 else 0

    @cached_property
    def span(self) -> int:
        """Weights that are summed as integers before any scale applies. They are unrolled."""
        return min(self.format.group, self.group, 64)

    def new_record(self, **arrays: tuple[Type, int]) -> Record:
        sums = {"sum": (F32, self.span)} if self.format.offset or self.format.zero else {}
        return Record(**{"step": (F32, self.group), "bias": (I32, self.span)} | arrays | sums)

    @abstractmethod
    def vectors(self, tokens: int) -> int:
        """Vectors of rows that fit in the registers beside so many tokens."""

    @abstractmethod
    def prepare(self, values: Value, record: Value, length: Value, exact: Value) -> None:
        """Write a chunk of activations to `record`. In exact mode, leave their residue."""

    @abstractmethod
    def decode(self, unit: Sequence[Stream], k: int, rows: int) -> Sequence[Value]:
        """The operands for the step at `k` of a unit, given its share of each stream."""

    @abstractmethod
    def sums(self, span: Span) -> list[list[Value]]:
        """[token][vector of rows]. Mostly int32."""
