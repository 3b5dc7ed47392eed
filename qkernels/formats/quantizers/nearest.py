"""Rounding, in generated code: to a narrower float, and to the nearest entry of a table."""

from itertools import pairwise

import torch

from qkernels.codegen.vector import F32, I32, Value, constant
from qkernels.formats.row import E4M3, Format, Minifloat


def reciprocal(x: Value) -> Value:
    """1 / x, or 0 where x is too small to have one."""
    inverse = constant(x.type, 1) / x
    return (abs(inverse) < float("inf")).where(inverse, 0)


def whole(x: Value) -> Value:
    """The nearest integer to a float of any size, as a float. Ties go to even."""
    return (abs(x) < 2**23).where(abs(x) + 2**23 - 2**23, abs(x)).with_sign_of(x)


def _rounder(size: Value, kind: Minifloat) -> tuple[Value, Value]:
    """A float32 whose last bit is worth as much as `kind`'s is at `size`, and the binade there."""
    lowest = 128 - kind.bias
    exponent = (size.view(I32) >> 23).max(lowest)
    return (exponent + (23 - kind.mantissa) << 23).view(F32), exponent - lowest


def narrowed(x: Value, dtype: torch.dtype) -> Value:
    """x as `dtype` would hold it, except that float16 does not overflow."""
    if dtype is torch.float32:
        return x
    if dtype is torch.bfloat16:
        bits = x.view(I32)
        return (bits + (bits >> 16 & 1) + 0x7FFF & -0x10000).view(F32)
    rounder, _ = _rounder(abs(x).min(2**20), Minifloat(5, 10))
    return (abs(x) + rounder - rounder).with_sign_of(x)


def largest(fmt: Format) -> float:
    """The largest entry that a quantizer may use. Other libraries read e4m3's 480 as NaN."""
    return 448 if fmt.minifloat == E4M3 else max(fmt.table)


def minifloat_code(size: Value, kind: Minifloat) -> Value:
    """For a magnitude within its range. Ties go to even."""
    rounder, binade = _rounder(size, kind)
    return (size + rounder).view(I32) - rounder.view(I32) + (binade << kind.mantissa)


def _stepped(x: Value, table: tuple[float, ...], results: list[Value]) -> Value:
    """`results[code]` for the nearest entry, or the lower of two."""
    codes = sorted(range(len(table)), key=table.__getitem__)
    found = results[codes[0]]
    for below, above in pairwise(codes):
        found = (x > (table[below] + table[above]) / 2).where(results[above], found)
    return found


def nearest_entry(x: Value, fmt: Format) -> Value:
    if isinstance(fmt.table, range):
        return x.clamp(fmt.table[0], fmt.table[-1]) + 1.5 * 2**23 - 1.5 * 2**23
    return _stepped(x, fmt.table, [constant(x.type, entry) for entry in fmt.table])


def nearest_code(x: Value, fmt: Format) -> Value:
    if isinstance(fmt.table, range):
        return x.clamp(fmt.table[0], fmt.table[-1]).rounded() - fmt.table.start
    if fmt.minifloat:
        negative = x.view(I32) < 0 if fmt.minifloat == E4M3 else x < 0  # MLX keeps -0 in e4m3 only
        code = minifloat_code(abs(x).min(largest(fmt)), fmt.minifloat)
        return negative.where(code + 2 ** (fmt.bits - 1), code)
    return _stepped(x, fmt.table, [constant(x.view(I32).type, c) for c in range(len(fmt.table))])
