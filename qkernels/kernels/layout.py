"""How a weight lies in memory for one kernel.

Rows are interleaved in *strips*, so that a vector lane is an output row. Codes come in *units* of
32 weights by a strip's rows, and only the order of the bits within a unit differs between kernels.
Each unit is dealt out equally over a few *streams*. A matrix is

    codes    [stream][strip][unit][the stream's share of the unit], with a gap after each stream
    factors  [strip][block][factor][position along K][row]
    a cache line with the global scale, and the order of the columns, if the format has them

A factor of four bits has the first half of a strip's rows in the low nibbles.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qkernels.codegen.bitmap import BitMap
from qkernels.codegen.copy import copy
from qkernels.formats import Canonical, Encoding, Factor, Format
from qkernels.formats.row import UNIT

LINE = 64
GAP_FROM = 2**20
"""Bytes of a matrix's codes and factors, from which its streams have gaps between them."""

Run = Callable[..., Tensor]
"""(x, the weight's bytes) -> y. For a stack it also takes the experts, int64 [T, topk]."""


class Product(NamedTuple):
    """All that decides how a call is made. Nothing in it is empty."""

    x: tuple[int, ...]
    """[..., K]. With experts, [T, K] or [T, topk, K]."""
    dtype: torch.dtype
    n: int
    activations: str
    experts: tuple[int, ...] | None = None
    """[T, topk]"""
    route: str = ""
    """"gathered" or "grouped" overrides the choice between those."""
    device: torch.device = torch.device("cpu")

    @property
    def exact(self) -> bool:
        return self.activations == "exact"

    @property
    def y(self) -> tuple[int, ...]:
        return (*(self.x[:-1] if self.experts is None else self.experts), self.n)


class Kernels(NamedTuple):
    """All that can be done with one layout. Columns are in the order in which they are stored."""

    plan: Callable[[Product], Run]
    backward: Callable[[Tensor, Tensor, int, Tensor | None], Tensor]
    """(the gradient of y, the weight's bytes, K, any experts) -> that of x, for each row of y."""


FLOAT_BAND = 2**20
"""Weights in a band that becomes floats. Pickles hold such bands, so this cannot change."""
_BAND_ROWS = 64  # a multiple of every layout's strip


def float_band(device: torch.device) -> int:
    """On a GPU, launches cost more than cache misses."""
    return 2**25 if device.type == "cuda" else FLOAT_BAND


def bands(shape: tuple[int, ...], weights: int = FLOAT_BAND) -> Iterator[tuple[int, slice]]:
    """(expert, rows) in pieces that stay in the cache, so that no conversion needs a full copy."""
    *experts, n, k = shape
    step = max(1, weights // k // _BAND_ROWS) * _BAND_ROWS
    for expert in range(math.prod(experts) if n else 0):
        for start in range(0, n, step):
            yield expert, slice(start, min(start + step, n))


def allocate(
    shape: tuple[int, ...], device: torch.device, dtype: torch.dtype = torch.uint8
) -> Tensor:
    """An uninitialised tensor, aligned to a cache line."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or not size:
        return torch.empty(shape, dtype=dtype, device=device)
    # NumPy, unlike torch, asks the system for huge pages: they fault and stream faster.
    raw = np.empty(size + LINE, np.uint8)
    start = -raw.ctypes.data % LINE
    return torch.frombuffer(raw[start : start + size].data, dtype=dtype).view(shape).detach()


@cache
def _unpacker(kind: type["Layout"], bits: int) -> BitMap:
    return BitMap.unpacking(kind.bit_places(bits), repeats=8)  # enough to fill a vector at one bit


@dataclass(frozen=True, eq=False)  # `layout_for` makes each once; identity is the quickest hash
class Layout(ABC):
    """Packing takes two steps: a row's 32 codes become a few elements, then the rows interleave."""

    kernel: ClassVar[str]
    tag: ClassVar[str] = ""
    """Its name in a traced graph, if not the kernel's. A new order of bytes needs a new one."""
    element: ClassVar[torch.dtype]
    streams: ClassVar[int] = 4
    """A core reads four distant streams faster than one: the hardware prefetches each apart."""
    gap: ClassVar[int] = 17 * LINE
    """Bytes after each stream. A power of two apart, streams would crowd the same cache sets."""
    format: Format
    rows: int
    """Rows in a strip."""

    @staticmethod
    @abstractmethod
    def bit_places(bits: int) -> np.ndarray:
        """[code, bit]: where it stands among the bits of a row's elements."""

    @abstractmethod
    def interleaved(self, elements: np.ndarray) -> np.ndarray:
        """[row, element] in the order of a unit."""

    def dealt(self, values: Tensor, codes: bool, undo: bool = False) -> Tensor:
        """The codes or the factors of whole strips, as the rows that are stored."""
        return values

    @cached_property
    def _order(self) -> np.ndarray:
        count = 4 * self.format.bits // self.element.itemsize
        return self.interleaved(np.arange(self.rows * count).reshape(self.rows, count)).ravel()

    @cached_property
    def share(self) -> int:
        """Bytes of a unit in each stream."""
        return self.rows * UNIT * self.format.bits // 8 // self.streams

    @cached_property
    def places(self) -> dict[str, slice]:
        """Where each factor stands among the factors of a block, in bytes."""
        places, at = {}, 0
        for factor in self.format.factors:
            size = self.rows * (self.format.block // factor.span) * factor.encoding.bits // 8
            places[factor.name], at = slice(at, at + size), at + size
        return places

    @cached_property
    def factor_bytes(self) -> int:
        """Of one block."""
        return max(place.stop for place in self.places.values())

    def _strip_bytes(self, k: int) -> int:
        codes = k // UNIT * self.streams * self.share
        return codes + k // self.format.block * self.factor_bytes

    @property
    def has_line(self) -> bool:
        return self.format.global_scale

    def _shared_bytes(self, k: int) -> int:
        return LINE * self.has_line + 4 * k * self.format.permuted

    def _gap(self, nbytes: int) -> int:
        return self.gap if nbytes >= GAP_FROM else 0

    def nbytes(self, n: int, k: int) -> int:
        strips = -(-n // self.rows) * self._strip_bytes(k)
        return strips + self.streams * self._gap(strips) + self._shared_bytes(k) if n else 0

    def line(self, matrix: Tensor, k: int) -> Tensor:
        return matrix[len(matrix) - self._shared_bytes(k) :][:LINE].view(torch.float32)

    def orders(self, data: Tensor, k: int) -> Tensor:
        """int32 [..., K], for a matrix or a stack of them."""
        return data[..., -4 * k :].view(torch.int32)

    def shared(self, matrix: Tensor, k: int) -> dict[str, Tensor]:
        """Views of what `Canonical.shared` holds."""
        views = {}
        if self.format.global_scale:
            views["global_scale"] = self.line(matrix, k)[:1]
        if self.format.permuted:
            views["order"] = self.orders(matrix, k)
        return views

    def _streams(self, matrix: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
        """The codes and the gaps, each [stream, byte], and the factors [strip, block, byte]."""
        end = len(matrix) - self._shared_bytes(k)
        gap = self._gap(end)
        strips = (end - self.streams * gap) // self._strip_bytes(k)
        stream = strips * (k // UNIT) * self.share
        middle = self.streams * (stream + gap)
        codes, gaps = matrix[:middle].view(self.streams, -1).split([stream, gap], dim=1)
        return codes, gaps, matrix[middle:end].view(strips, -1, self.factor_bytes)

    def _views(self, matrix: Tensor, k: int, band: slice) -> tuple[Tensor, Tensor]:
        """The band's codes [strip, unit, stream, element] and factors [strip, block, byte]."""
        streams, _, factors = self._streams(matrix, k)
        codes = streams.view(self.element).unflatten(1, (len(factors), k // UNIT, -1))
        which = slice(band.start // self.rows, -(-band.stop // self.rows))
        return codes.permute(1, 2, 0, 3)[which], factors[which]

    def _factor(self, factors: Tensor, factor: Factor) -> Tensor:
        """[strip, block, position, row]"""
        values = factors[..., self.places[factor.name]].view(factor.encoding.dtype)
        return values.unflatten(2, (self.format.block // factor.span, -1))

    def pack(self, canonical: Canonical, matrix: Tensor, band: slice) -> None:
        """Write a band of rows that starts a strip. Rows that pad the last strip are zero."""
        k = canonical.codes.shape[1]
        codes, factors = self._views(matrix, k, band)
        strips, blocks, _ = factors.shape

        def padded(values: Tensor, codes: bool = False) -> Tensor:
            missing = strips * self.rows - len(values)
            whole = torch.nn.functional.pad(values, (0, 0, 0, missing)) if missing else values
            return self.dealt(whole, codes)

        for factor in self.format.factors:
            values = padded(canonical.factors[factor.name]).reshape(strips, self.rows, blocks, -1)
            if factor.encoding is Encoding.U4:
                values = values[:, : self.rows // 2].add(values[:, self.rows // 2 :], alpha=16)
            copy(self._factor(factors, factor), values.permute(0, 2, 3, 1))
        (packed,) = _unpacker(type(self), self.format.bits).inverse(padded(canonical.codes, True))
        elements = packed.view(self.element).view(strips, self.rows, k // UNIT, -1)
        copy(codes, elements.transpose(1, 2), self._order)
        if not band.start:
            self._streams(matrix, k)[1].zero_()
        if self.has_line and not band.start:
            self.line(matrix, k).fill_(1)
        for name, view in self.shared(matrix, k).items():
            view.copy_(canonical.shared[name])

    def unpack(self, matrix: Tensor, k: int, band: slice) -> Canonical:
        """The inverse of `pack`."""
        whole_strips = self._unpacked(matrix, k, *self._views(matrix, k, band))
        return whole_strips.rows(slice(band.stop - band.start))

    def take(self, matrix: Tensor, k: int, rows: Tensor) -> Canonical:
        """Any rows, in any order. Each costs the unpacking of its strip."""
        strips = (part[rows // self.rows] for part in self._views(matrix, k, slice(0, len(matrix))))
        starts = torch.arange(0, len(rows) * self.rows, self.rows, device=rows.device)
        return self._unpacked(matrix, k, *strips).rows(starts + rows % self.rows)

    def _unpacked(self, matrix: Tensor, k: int, packed: Tensor, factors: Tensor) -> Canonical:
        strips, blocks, _ = factors.shape
        numbers = {}
        for factor in self.format.factors:
            stored = self._factor(factors, factor)
            values = stored.new_empty(strips, stored.shape[3], blocks, stored.shape[2])
            copy(values.permute(0, 2, 3, 1), stored)
            if factor.encoding is Encoding.U4:
                values = torch.cat([values & 15, values >> 4], dim=1)
            numbers[factor.name] = self.dealt(values.view(strips * self.rows, -1), False, undo=True)
        elements = packed.new_empty(strips, self.rows, k // UNIT, len(self._order) // self.rows)
        copy(elements.transpose(1, 2), packed, self._order.argsort())
        (codes,) = _unpacker(type(self), self.format.bits)(elements)
        shared = {name: view.clone() for name, view in self.shared(matrix, k).items()}
        codes = self.dealt(codes.view(-1, k), True, undo=True)
        return Canonical(self.format, codes, numbers, shared)
