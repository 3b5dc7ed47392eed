"""What a row of the format table says. Every format is a case of

    value = global_scale * (scale * (table[code] - zero) + offset)

where the scale and the offset are each a product of stored factors. Kernels and layouts are
specialised from a row, and know no format by name.
"""

import math
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import NamedTuple, Self

import torch

UNIT = 32
"""Codes are handled this many at a time."""
FLOAT_TYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}


class Minifloat(NamedTuple):
    """A sign, an exponent and a mantissa, with subnormals and with no code set aside for NaN."""

    exponent: int
    mantissa: int

    @property
    def bias(self) -> int:
        return (1 << self.exponent - 1) - 1

    @property
    def table(self) -> tuple[float, ...]:
        steps = 1 << self.mantissa
        sizes = [
            math.ldexp(m / steps + (e > 0), max(e, 1) - self.bias)
            for e in range(1 << self.exponent)
            for m in range(steps)
        ]
        return (*sizes, *(-size for size in sizes))

    @property
    def over_half(self) -> int:
        """Its value, over that of a float16 whose fields end in the same bits."""
        return 1 << 15 - self.bias


E2M1, E4M3 = Minifloat(2, 1), Minifloat(4, 3)
_MINIFLOATS = {kind.table: kind for kind in (E2M1, E4M3)}


class Encoding(Enum):
    """How one factor is stored."""

    F16 = (16, torch.float16)
    BF16 = (16, torch.bfloat16)
    F32 = (32, torch.float32)
    I8 = (8, torch.int8)
    U8 = (8, torch.uint8)
    U4 = (4, torch.uint8)
    E8M0 = (8, torch.uint8, 2)
    """2^(byte - 127). ggml reads 255 as 2^128, so only half of the value fits a float32."""
    E4M3 = (8, torch.uint8, E4M3.over_half)

    def __init__(self, bits: int, dtype: torch.dtype, gain: int = 1) -> None:
        self.bits = bits
        """In a layout."""
        self.dtype = dtype
        """In the canonical form."""
        self.gain = gain
        """Decoding gives the value over this, and leaves the gain to be applied once."""

    @classmethod
    def of(cls, dtype: torch.dtype) -> "Encoding":
        return next(encoding for encoding in cls if encoding.dtype == dtype)


@dataclass(frozen=True)
class Factor:
    """One stored number for each `span` consecutive weights of a row."""

    name: str
    encoding: Encoding
    span: int
    values: range = range(0)
    """If it is an integer: those that a file can hold."""


@dataclass(frozen=True, repr=False)
class Format:
    name: str
    bits: int
    table: range | tuple[float, ...]
    """The value of each code. If `bits` allow more codes than a range has, they continue it."""
    quantizer: str
    """A rule in `quantizers`."""
    scale: tuple[Factor, ...]
    offset: tuple[Factor, ...] = ()
    zero: tuple[Factor, ...] = ()
    activation_group: int = 32
    """How many activations share a scale when they are rounded: what ggml uses for this type."""
    global_scale: bool = False
    """Whether each matrix has one."""
    scale_type: str = ""
    """Set where the scales are of another type than in the row with this name."""
    permuted: bool = False
    """Whether the columns are stored in an order of their own, in which groups are runs."""

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return self.key

    @property
    def key(self) -> str:
        """The name with its variants, as `get_format` reads it."""
        scale_type = f":{self.scale_type}" if self.scale_type else ""
        return self.name + scale_type + (":permuted" if self.permuted else "")

    @property
    def factors(self) -> tuple[Factor, ...]:
        return self.scale + self.offset + self.zero

    @cached_property
    def block(self) -> int:
        """The run of weights that stands alone. K must be a multiple of it."""
        return max(UNIT, *(factor.span for factor in self.factors))

    @cached_property
    def group(self) -> int:
        """The run of weights that shares one scale and one offset."""
        return min(factor.span for factor in self.factors)

    @cached_property
    def gain(self) -> int:
        """What decoding leaves out of the scale."""
        return math.prod(factor.encoding.gain for factor in self.scale)

    @cached_property
    def minifloat(self) -> Minifloat | None:
        return _MINIFLOATS.get(self.table)  # type: ignore[arg-type]

    @cached_property
    def middle(self) -> int:
        """A code that a kernel may move into the offset, so that the terms cancel fewer digits."""
        return len(self.table) // 2 if self.offset and self.table == range(2**self.bits) else 0

    def with_scales(self, dtype: torch.dtype) -> Self:
        """This row of the table, with its floating-point factors in another type."""
        old, new = self.scale[0].encoding, Encoding.of(dtype)
        if new is old:
            return self
        scale, offset = (
            tuple(replace(f, encoding=new) if f.encoding is old else f for f in term)
            for term in (self.scale, self.offset)
        )
        return replace(self, scale=scale, offset=offset, scale_type=str(dtype).split(".")[1])

    def check_k(self, k: int) -> None:
        if k <= 0 or k % self.block:
            raise ValueError(f"{self} needs K to be a positive multiple of {self.block}, not {k}")
