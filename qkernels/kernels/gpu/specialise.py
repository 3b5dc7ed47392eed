"""What a kernel is compiled for, as plain values: a format's row, and a tiling."""

from functools import cache
from itertools import chain
from typing import NamedTuple

import triton.language as tl

from qkernels.formats import Encoding, Factor
from qkernels.kernels.gpu.configs import (
    ROUTES,
    Config,
    Gpu,
    Problem,
    half_scales,
    long_entries,
)
from qkernels.kernels.gpu.layout import planes
from qkernels.kernels.gpu.unpack import ENCODINGS
from qkernels.kernels.layout import LINE, Layout


class Row(NamedTuple):
    bits: int
    planes: tuple[int, ...]
    """Each one's lowest bit and width, end to end."""
    start: int
    step: int
    """Between the entries of a range; a small float's `over_half`; 0 for any other table."""
    middle: int
    mantissa: int
    """Its bits, if codes are small floats."""
    long_entries: bool
    block: int
    group: int
    factor_bytes: int
    scale: tuple[int, ...]
    """Each factor's start, encoding, bits and span, end to end: Triton 3.6 cannot nest them."""
    offset: tuple[int, ...]
    zero: tuple[int, ...]
    gain: int
    wide: bool
    """Whether a scale may be near the ends of float32's range."""
    global_scale: bool
    permuted: int
    line: int = LINE


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    splits: int
    even: bool
    """Whether `block_k` divides K."""
    half_scales: bool
    strips: int
    rows: int
    run: int
    spread: int
    generation: int
    route: int
    lanes: int
    """If grouped, a power of two that holds the experts and the two kinds of bad index; else 0."""


@cache
def row_of(layout: Layout) -> Row:
    fmt = layout.format

    def stored(term: tuple[Factor, ...]) -> tuple[int, ...]:
        facts = (
            (layout.places[f.name].start, ENCODINGS[f.encoding], f.encoding.bits, f.span)
            for f in term
        )
        return tuple(chain.from_iterable(facts))

    if isinstance(fmt.table, range):
        start, step = fmt.table.start, fmt.table.step
    else:
        start, step = 0, fmt.minifloat.over_half if fmt.minifloat else 0
    return Row(
        bits=fmt.bits,
        planes=tuple(chain.from_iterable(planes(fmt.bits))),
        start=start,
        step=step,
        middle=fmt.middle,
        mantissa=fmt.minifloat.mantissa if fmt.minifloat else 0,
        long_entries=long_entries(fmt),
        block=fmt.block,
        group=fmt.group,
        factor_bytes=layout.factor_bytes,
        scale=stored(fmt.scale),
        offset=stored(fmt.offset),
        zero=stored(fmt.zero),
        gain=fmt.gain if fmt.scale[0].encoding is Encoding.E8M0 else 1,
        wide=fmt.scale[0].encoding is not Encoding.F16,
        global_scale=fmt.global_scale,
        permuted=int(fmt.permuted),
    )


def tiling_of(problem: Problem, config: Config, experts: int, gpu: Gpu) -> Tiling:
    lanes = 1 << (experts + 1).bit_length() if problem.route == "grouped" else 0
    facts = (
        *config[1:],
        problem.k % config.block_k == 0,
        half_scales(problem),
        *config.share,
        config.spread,
        gpu.generation,
        ROUTES.index(problem.route),
        lanes,
    )
    return Tiling(*map(tl.constexpr, facts))
