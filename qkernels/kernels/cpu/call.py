"""The arguments of one product, as a block of memory: ctypes is slow to pass a dozen."""

import struct
from typing import NamedTuple, Self

from qkernels.codegen.vector import I64, POINTER, Value, unframed

OUT_OF_MEMORY = 1


class Call(NamedTuple):
    """x and y are contiguous. Token t is row `pairs[t]` of y, and row `pairs[t] // share` of x."""

    x: Value
    w: Value
    y: Value
    pairs: Value
    """Null stands for all rows in order."""
    m: Value
    threads: Value
    share: Value
    size: Value
    """Bytes of a number of x and y."""
    n: Value
    k: Value
    precision: Value
    """Bits of a typical activation to keep. With 0, activations are rounded once."""
    launcher: Value

    @classmethod
    def at(cls, block: Value) -> Self:
        return cls(*unframed(block, [POINTER] * 4 + [I64] * 8))


pack = struct.Struct(f"{len(Call._fields)}q").pack
