"""A format's table as small unsigned integers, which are all that a byte multiply takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from qkernels.formats import Format

_MOST_BITS = 10
"""Of a table's range. With more, floats are as fast."""


@dataclass(frozen=True)
class Digits:
    """`table[code] = unit * (start + step * sum(digit[d] << d * width))`"""

    unit: float
    start: int
    step: int
    width: int
    count: int
    tables: tuple[tuple[int, ...], ...] = ()
    """Each digit for each of 16 codes. Without them, the digits are the code's own."""


def unit_of(table: Sequence[float]) -> float | None:
    """A number of which all entries are small multiples, if there is one.

    Rounding a table would not do: its errors add up in step when activations share a sign.
    """
    unit = math.gcd(*(int(entry * 2**150) for entry in table)) / 2**150
    reach = max(*table, 0) - min(*table, 0)
    return unit if reach / unit < 2**_MOST_BITS else None


@cache
def digits_of(fmt: Format, fused: bool) -> Digits:
    """Without a fused dot product, sums are of 16 bits, which two products of bytes overflow."""
    if isinstance(fmt.table, range):
        count = 1 if fused or fmt.bits < 8 else 2
        return Digits(1, fmt.table.start, fmt.table.step, fmt.bits // count, count)
    unit = unit_of(fmt.table)
    assert unit
    integers = [round(entry / unit) for entry in fmt.table]
    unsigned = [n - min(integers) for n in integers] + [0] * (16 - len(integers))
    bits = max(unsigned).bit_length()
    count = math.ceil(bits / (8 if fused else 5))
    width = math.ceil(bits / count)
    tables = tuple(tuple(n >> d * width & 2**width - 1 for n in unsigned) for d in range(count))
    return Digits(unit, min(integers), 1, width, count, tables)
