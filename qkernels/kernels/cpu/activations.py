"""Tokens to int8 records.

With int8 activations a token becomes one *plane*. In exact mode the residue is rounded again, and
again, and each plane goes through the same kernel as a token of its own. Normal data needs two
planes; a token with outliers gets as many more as its quiet activations need.
"""

import math

from qkernels.codegen.vector import (
    F32,
    I32,
    I64,
    Value,
    Variable,
    constant,
    loop,
    stack,
    vector,
    when,
)
from qkernels.formats.row import UNIT
from qkernels.kernels.cpu.rows import Row
from qkernels.kernels.cpu.scheme import CHUNK, FLOATS, Scheme

MAX_PLANES = 12
_SLACK = 0.25
"""Bits. Without it, chance would give some normal tokens a third plane in groups of 256."""
_INFINITY = 0x7F800000


class Token:
    """What `survey` found out about one token."""

    SIZE = 32

    def __init__(self, tokens: Value, index: Value) -> None:
        at = tokens + index * self.SIZE
        self.planes, self.first_plane = at, at + 8  # int64
        self.gain, self.inverse_gain = at + 16, at + 20  # float32


def _power_of_two(exponent: Value) -> Value:
    return (exponent + 127 << 23).view(F32)


def survey(scheme: Scheme, x: Row, k: Value, precision: Value, token: Token) -> None:
    """Choose the token's gain, and the planes that keep `precision` bits (0 asks for one plane)."""
    magnitudes = vector(I32, UNIT)
    peaks = Variable(constant(magnitudes, 0))
    for at in loop(0, k, UNIT):
        peaks.value = peaks.value.max(x.load(at, UNIT).view(I32) & 0x7FFFFFFF)
    peak = peaks.value.fold(Value.max)
    # A power of two brings the peak to between 2^-24 and 2^40, so that no sum overflows and no
    # step underflows. It moves no further, which leaves the rest of the range to the scales.
    shift = (peak >> 23).clamp(127 - 24, 127 + 40) - (peak >> 23)
    gain = _power_of_two(shift)
    token.gain.store(gain)
    token.inverse_gain.store((peak < _INFINITY).where(_power_of_two(shift * -1), math.nan))

    planes = Variable(constant(I64, 1))
    if scheme.levels:
        with when((precision > 0) & (peak > 0)):
            planes.value = _planes_needed(scheme, x, k, gain, precision)
    token.planes.store((peak < _INFINITY).where(planes.value, 0))


class _GeometricMean:
    """Of the magnitudes that are not zero."""

    def __init__(self, count: int) -> None:
        self.floats = vector(F32, count)
        self.logs, self.counts = (Variable(constant(self.floats, 0)) for _ in range(2))

    def add(self, magnitudes: Value) -> None:
        self.logs.value += magnitudes.view(I32).to(F32)  # a float's bits are nearly its logarithm
        self.counts.value += (magnitudes > 0).where(constant(self.floats, 1), 0)

    def log2(self) -> Value:
        """Of no magnitude at all, it is that of the largest float."""
        count = self.counts.value.fold()
        return (count > 0).where(self.logs.value.fold() / count.max(1) * 2**-23 - 127, 128)


def _planes_needed(scheme: Scheme, x: Row, k: Value, gain: Value, precision: Value) -> Value:
    """Enough that the residue's RMS is 2^-precision of a typical activation.

    Typical is the geometric mean, which outliers hardly move. If the differences between
    activations are smaller, they count instead: weights that sum to zero cancel a common offset.
    """
    half = UNIT // 2
    sizes, differences = _GeometricMean(UNIT), _GeometricMean(half)
    squares = Variable(constant(F32, 0))
    for group in loop(0, k, scheme.group):
        peaks = Variable(constant(FLOATS, 0))
        for at in loop(group, group + scheme.group, UNIT):
            values = x.load(at, UNIT) * gain
            peaks.value = peaks.value.max(abs(values))
            sizes.add(abs(values))
            differences.add(abs(values.pick(range(half)) - values.pick(range(half, UNIT))))
        peak = peaks.value.fold(Value.max)
        squares.value += peak * peak
    typical = sizes.log2().min(differences.log2())
    mean_square = squares.value / (k // scheme.group).to(F32) / 3
    loud = (mean_square.view(I32).to(F32) * 2**-23 - 127) / 2
    planes = (loud - typical + precision.to(F32) - _SLACK) / math.log2(2 * scheme.levels)
    return (planes + 0.5).rounded().max(1).min(MAX_PLANES).to(I64)


def prepare(
    scheme: Scheme, x: Row, k: Value, exact: Value, token: Token, records: Value, planes: Value
) -> None:
    """Write the token's share of `records`, which is [chunk][plane] over all `planes`."""
    residue, gain, first = stack(4 * CHUNK), token.gain.load(F32), token.first_plane.load(I64)
    for start in loop(0, k, CHUNK):
        length = (k - start).min(CHUNK)
        for at in loop(0, length, UNIT):
            (residue + at * 4).store(x.load(start + at, UNIT) * gain)
        for plane in loop(first, first + token.planes.load(I64)):
            record = records + (start // CHUNK * planes + plane) * scheme.record.size
            scheme.prepare(residue, record, length, exact)
