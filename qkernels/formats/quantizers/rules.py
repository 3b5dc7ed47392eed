"""Round-to-nearest quantizers. Each does the float32 operations of its source, in their order.

A rule takes the floats of one group. It gives their codes, and the number to store for each factor.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import torch

from qkernels.codegen.vector import F32, I32, Value, constant
from qkernels.formats.quantizers.nearest import (
    largest,
    minifloat_code,
    narrowed,
    nearest_code,
    reciprocal,
    whole,
)
from qkernels.formats.row import E4M3, Format

NV_RANGE = 6 * 448
"""The largest nvfp4 value before its global scale."""
Rounded = tuple[Value, dict[str, Value]]


@dataclass(frozen=True)
class Setting:
    format: Format
    dtype: torch.dtype
    """The type in which MLX would do some of the arithmetic."""
    boost: Value
    """The inverse of the global scale."""

    def stored(self, scale: Value) -> Value:
        return narrowed(scale, self.format.scale[0].encoding.dtype)


def peak_of(x: Value) -> Value:
    return abs(x).fold(Value.max)


def signed_peak_of(x: Value) -> Value:
    """The first of the weights with the largest magnitude."""
    peak, bits, count = peak_of(x), x.view(I32), x.type.count
    ranks = constant(bits.type, range(0, 2 * count, 2)) | bits >> 31
    first = abs(x).equals(peak).where(ranks, 2 * count).fold(Value.min)
    return peak.with_sign_of((first << 31).view(F32))


def _over(x: Value, scale: Value) -> Value:
    return x / (scale > 0).where(scale, float("inf"))


def _signs(x: Value, total: Value) -> Rounded:
    return (x >= 0).where(constant(I32, 1), 0), {"scale": total / x.type.count}


def _sign(x: Value, _: Setting) -> Rounded:
    return _signs(x, abs(x).fold())


def _sign_in_order(x: Value, _: Setting) -> Rounded:
    return _signs(x, reduce(operator.add, map(abs(x).lane, range(x.type.count))))


def _peak(x: Value, s: Setting) -> Rounded:
    top = largest(s.format)
    scale = s.stored(peak_of(x) / top)
    # A subnormal scale can round far down, so the quotient may pass the largest entry.
    return nearest_code(_over(x, scale).max(-top), s.format), {"scale": scale}


def _ties_away(x: Value, s: Setting) -> Rounded:
    table = s.format.table
    scale = peak_of(x) / min(table[-1], -table[0])
    scaled = x * reciprocal(scale)
    # C's roundf: the float just under a half, because adding 0.5 itself rounds 0.49999997 up.
    entries = (scaled + constant(x.type, 0.5 - 2**-25).with_sign_of(scaled)).to(I32)
    return entries - table[0], {"scale": scale}


def _signed_peak(x: Value, s: Setting) -> Rounded:
    """The weight of largest magnitude gets the most negative code, which has no positive twin."""
    table = s.format.table
    scale = signed_peak_of(x) / table[0]
    return (x * reciprocal(scale) + (0.5 - table[0])).to(I32).min(len(table) - 1), {"scale": scale}


def _extremes(x: Value, s: Setting) -> Rounded:
    low, top = x.fold(Value.min), s.format.table[-1]
    scale = (x.fold(Value.max) - low) / top
    return ((x - low) * reciprocal(scale) + 0.5).to(I32).min(top), {"scale": scale, "offset": low}


def _zero_point(x: Value, s: Setting) -> Rounded:
    low, top = x.fold(Value.min).min(0), s.format.table[-1]
    scale = s.stored((x.fold(Value.max).max(0) - low) / top)
    zero = whole(_over(abs(low), scale)).min(top)
    return nearest_code(whole(_over(x, scale)) + zero, s.format), {"scale": scale, "zero": zero}


def _mlx(x: Value, s: Setting) -> Rounded:
    """From two bits up, both zero and the weight of largest magnitude get a code of their own."""
    offset, high = x.fold(Value.min), x.fold(Value.max)
    scale = ((high - offset) / s.format.table[-1]).max(1e-7)
    if s.format.bits > 1:
        from_low = abs(offset) > abs(high)
        edge, scale = from_low.where(offset, high), from_low.where(scale, scale * -1)
        steps = whole(edge / scale)
        scale, offset = (abs(steps) > 0).where(edge / steps, scale), (abs(steps) > 0).where(edge, 0)
    return nearest_code((x - offset) / scale, s.format), {"scale": scale, "offset": offset}


def _mx(x: Value, s: Setting) -> Rounded:
    """The least power of two that brings the peak within range."""
    exponent = narrowed(peak_of(x) / largest(s.format), s.dtype).view(I32) + 0x7FFFFF >> 23
    inverse = (constant(I32, 254) - exponent << 23).view(F32)
    scaled = x * (exponent > 0).where(inverse, 1)
    return nearest_code(scaled, s.format), {"scale": exponent.to(F32)}


def _nv(x: Value, s: Setting) -> Rounded:
    wanted = narrowed(peak_of(x) / largest(s.format), s.dtype) * s.boost
    code = minifloat_code(wanted.min(448), E4M3)
    normal = ((code << 20) + (127 - E4M3.bias << 23)).view(F32)
    scale = (code < 8).where(code.to(F32) * E4M3.table[1], normal)
    scaled = narrowed(_over(x, scale), s.dtype) * s.boost
    return nearest_code(scaled, s.format), {"scale": code.to(F32)}


RULES: dict[str, Callable[[Value, Setting], Rounded]] = {
    "sign": _sign,
    "sign in order": _sign_in_order,
    "peak": _peak,
    "ties away": _ties_away,
    "signed peak": _signed_peak,
    "extremes": _extremes,
    "zero point": _zero_point,
    "mlx": _mlx,
    "mx": _mx,
    "nv": _nv,
}
