"""What each CPU kernel supplies to the shared loops."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property

from qkernels.codegen.isa import Isa
from qkernels.codegen.vector import F32, I32, Type, Value, constant, size_of, vector
from qkernels.formats.row import UNIT
from qkernels.kernels.layout import Layout

CHUNK = 256
"""Weights along K that are worked through at once. Every format's block divides it."""
FLOATS = vector(F32, UNIT)

Codes = Callable[[int, int], Sequence[Value]]
"""(weights past the start of the span, vector of rows) -> the operands for one step."""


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

    def address(self, record: Value, name: str, k: Value, ahead: int = 0) -> Value:
        start, kind, span = self._arrays[name]
        return record + k // span * size_of(kind) + (start + ahead // span * size_of(kind))

    def load(self, record: Value, name: str, k: Value, ahead: int = 0) -> Value:
        return self.address(record, name, k, ahead).load(self._arrays[name][1])


def step_for(peak: Value, largest: Value | int) -> Value:
    """The step that maps `peak` to at most `largest`.

    It is rounded up to 16 bits, so that its product with an int8, and so the residue, is exact.
    """
    step = (peak / largest).max(2.0**-120)
    return (step.view(I32) + 255 & -256).view(F32)


def round_off(values: Value, step: Value) -> Value:
    """Round a unit of floats to int32 multiples of `step`, and leave the residue in their place."""
    x = values.load(FLOATS)
    integers = (x * (constant(F32, 1) / step)).rounded()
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
    tokens: int
    """Tokens in a full tile."""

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
        return Record(**arrays, step=(F32, self.group), bias=(I32, self.span), **sums)

    @abstractmethod
    def vectors(self, tokens: int) -> int:
        """Vectors of rows that fit in the registers beside so many tokens."""

    @abstractmethod
    def prepare(self, values: Value, record: Value, k: Value, exact: Value) -> None:
        """Write one group of activations to `record`. In exact mode, leave their residue."""

    @abstractmethod
    def decode(self, unit: Sequence[Value], k: int, rows: int) -> Sequence[Value]:
        """The operands for the step at `k` of a unit, given its address in each stream."""

    @abstractmethod
    def sums(
        self, codes: Codes, vectors: int, records: Sequence[Value], k: Value, ahead: int
    ) -> list[list[Value]]:
        """[token][vector of rows], for the span at `k + ahead` of the chunk. Mostly int32."""
