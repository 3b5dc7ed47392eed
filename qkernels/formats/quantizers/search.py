"""The quantizer for K-quants and uneven tables: a search for the least squared error.

A vector lane is a candidate. First each group tries ways to stretch its weights over the table, and
fits a scale and an offset to the codes of each by least squares. Where those are then stored as
small integers, it tries the integers around the fitted values.
"""

from collections.abc import Sequence

import numpy as np

from qkernels.codegen.vector import F32, I8, I32, Value, Variable, constant, loop, stack, vector
from qkernels.formats.quantizers.nearest import (
    narrowed,
    nearest_code,
    nearest_entry,
    reciprocal,
    whole,
)
from qkernels.formats.quantizers.rules import peak_of, signed_peak_of
from qkernels.formats.row import Factor, Format

_TRIES = 16
_LANES = vector(F32, _TRIES)


def _best(errors: Value, *candidates: Value) -> list[Value]:
    lanes = constant(vector(I32, _TRIES), range(_TRIES))
    lane = errors.equals(errors.fold(Value.min)).where(lanes, _TRIES - 1).fold(Value.min)
    return [values.lane(lane) for values in candidates]


def _moments(
    fmt: Format, group: Value, unit: Value, stretch: Value, shift: Value | int = 0
) -> list[Value]:
    """The sums of q, q * q and q * u, where u is x * unit and q its entry for each candidate."""
    sums = [Variable(constant(_LANES, 0)) for _ in range(3)]
    for at in loop(0, 4 * fmt.group, 4):
        u = ((group + at).load(F32) * unit).splat(_TRIES)
        q = nearest_entry(u.fma(stretch, shift), fmt)
        sums[0].value += q
        sums[1].value, sums[2].value = q.fma(q, sums[1].value), q.fma(u, sums[2].value)
    return [total.value for total in sums]


def _fit_scale(fmt: Format, group: Value) -> list[Value]:
    """The peak goes near the table's far end in most candidates, and near the other in the rest."""
    far, near = sorted((min(fmt.table), max(fmt.table)), key=abs, reverse=True)
    step = abs(far - near) / (len(fmt.table) - 1)
    reach = min(max(1.2 * step, 0.1 * abs(far)), 0.4 * abs(far))
    targets = [
        *(far + np.sign(far) * reach * np.linspace(-1, 0.8, _TRIES - 4)),
        *(near + np.sign(near) * reach * np.linspace(-0.5, 0.5, 4)),
    ]
    peak = signed_peak_of(group.load(vector(F32, fmt.group)))
    _, qq, qu = _moments(fmt, group, reciprocal(peak), constant(_LANES, list(map(float, targets))))
    scales = qu * reciprocal(qq)
    return [_best(scales * qu * -1, scales)[0] * peak]


def _fit_both(fmt: Format, group: Value) -> list[Value]:
    """Each end of the range is tried at four places. An offset cannot be positive."""
    x, top, count = group.load(vector(F32, fmt.group)), fmt.table[-1], fmt.group
    peak = peak_of(x)
    unit = reciprocal(peak)
    u = x * unit
    low, total = u.fold(Value.min).min(0), u.fold()
    places = [-0.3, -0.05, 0.2, 0.45] if top > 3 else [-0.45, -0.25, -0.05, 0.15]
    first = constant(_LANES, [p for p in places for _ in places])
    last = constant(_LANES, [top - p for _ in places for p in places])
    stretch = (last - first) * reciprocal(u.fold(Value.max) - low)
    q, qq, qu = _moments(fmt, group, unit, stretch, first - stretch * low)
    offsets = ((qq * total - q * qu) * reciprocal(qq * count - q * q)).min(0)
    offsets = qq.equals(0).where((total / count).min(0), offsets)
    scales = ((qu - q * offsets) * reciprocal(qq)).max(0)
    return [best * peak for best in _best((scales * qu + offsets * total) * -1, scales, offsets)]


def _refine(
    fmt: Format, group: Value, fitted: Sequence[Value], steps: Sequence[Value]
) -> list[Value]:
    """The integers that, times the block's steps, serve the group best."""
    around = [list(range(-7, 9))]
    if fmt.offset:
        around = [[i // 4 - 1 for i in range(_TRIES)], [i % 4 - 1 for i in range(_TRIES)]]
    integers = []
    for term, value, step, nearby in zip(
        (fmt.scale, fmt.offset), fitted, steps, around, strict=False
    ):
        allowed = term[1].values
        centre = whole(value * reciprocal(step) - 0.5).clamp(allowed[0], allowed[-1])
        integers.append((constant(_LANES, nearby) + centre).clamp(allowed[0], allowed[-1]))
    scales = integers[0] * steps[0]
    inverses, errors = reciprocal(scales), Variable(constant(_LANES, 0))
    for at in loop(0, 4 * fmt.group, 4):
        x = (group + at).load(F32).splat(_TRIES)
        x = x - integers[1] * steps[1] if fmt.offset else x
        miss = nearest_entry(x * inverses, fmt) * scales - x
        errors.value = miss.fma(miss, errors.value)
    return _best(errors.value, *integers)


def _step(term: tuple[Factor, ...], fitted: Value) -> Value:
    """The block's factor: the largest of its groups' values gets the largest integer."""
    furthest = max(term[1].values, key=abs)
    return narrowed(signed_peak_of(fitted) / furthest, term[0].encoding.dtype)


def search(fmt: Format, x: Value, codes: Value, stored: dict[str, Value]) -> None:
    """Quantize one block. The arguments are pointers, and factors are stored as float32."""
    terms, groups = [term for term in (fmt.scale, fmt.offset) if term], fmt.block // fmt.group
    fitted, fit = [stack(4 * groups) for _ in terms], _fit_both if fmt.offset else _fit_scale
    for g in loop(0, groups):
        for values, value in zip(fitted, fit(fmt, x + g * (4 * fmt.group)), strict=True):
            (values + g * 4).store(value)

    steps = []
    for term, values in zip(terms, fitted, strict=True):
        if len(term) > 1:
            steps.append(_step(term, values.load(vector(F32, groups))))
            stored[term[0].name].store(steps[-1])
    for g in loop(0, groups):
        group, chosen = x + g * (4 * fmt.group), [(values + g * 4).load(F32) for values in fitted]
        if steps:
            numbers = _refine(fmt, group, chosen, steps)
            scale, *offset = (number * step for number, step in zip(numbers, steps, strict=True))
        else:
            scale, *offset = numbers = [narrowed(v, fmt.scale[0].encoding.dtype) for v in chosen]
        for term, number in zip(terms, numbers, strict=True):
            (stored[term[-1].name] + g * 4).store(number)
        values = group.load(vector(F32, fmt.group))
        scaled = (values - offset[0] if offset else values) * reciprocal(scale)
        (codes + g * fmt.group).store(nearest_code(scaled, fmt).to(I8))
