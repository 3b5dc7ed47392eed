"""A format's table as small unsigned integers, which are what an integer multiply takes."""

import math
from dataclasses import dataclass
from functools import cache

from qkernels.formats import Format

_WORD = 32767


@dataclass(frozen=True)
class Digits:
    """`table[code] = unit * (start + digit)`"""

    unit: float
    start: int
    top: int
    """The largest digit."""
    table: tuple[int, ...] = ()
    """The digit of each of 16 codes. Without it, a digit is `code << shift`."""
    shift: int = 0
    exact: bool = True
    """If not, the table is rounded to 16 bits. That will not do for exact activations: its errors
    add up in step when they share a sign."""


@cache
def digits_of(fmt: Format) -> Digits:
    table = fmt.table
    if isinstance(table, range):
        shift = table.step.bit_length() - 1
        return Digits(1, table.start, 2**fmt.bits - 1 << shift, shift=shift)
    peak, common = max(map(abs, table)), math.gcd(*(int(e * 2**150) for e in table)) / 2**150
    exact = peak / common <= _WORD
    unit = common if exact else peak / _WORD
    integers = [round(entry / unit) for entry in table]
    start = min(*integers, 0)
    digits = [n - start for n in integers] + [0] * (16 - len(integers))
    return Digits(unit, start, max(digits), tuple(digits), exact=exact)
