"""What a kernel is compiled for, as plain values: a format's row, and a tiling."""

from functools import cache
from itertools import chain
from typing import NamedTuple

import torch
import triton.language as tl

from qkernels.formats import Encoding
from qkernels.kernels.gpu.configs import (
    INT8_PADDING,
    ROUTES,
    Config,
    Gpu,
    Problem,
    byte_table,
    half_scales,
    long_entries,
)
from qkernels.kernels.gpu.layout import field_bits, planes
from qkernels.kernels.gpu.unpack import ENCODINGS
from qkernels.kernels.layout import LINE, Layout


class Row(NamedTuple):
    bits: int
    field: int
    planes: tuple[int, ...]
    """Each one's lowest bit and width, end to end."""
    start: int
    step: int
    """Between the entries of a range; a small float's `over_half`; 0 for any other table."""
    middle: int
    mantissa: int
    """Its bits, if codes are small floats."""
    table: tuple[float, ...]
    """Its entries, if they have to be looked up."""
    long_entries: bool
    byte_table: tuple[int, ...]
    """Its 16 entries as int8, four to a word, if they fit."""
    block: int
    group: int
    factor_bytes: int
    factors: tuple[int, ...]
    """Each one's start, encoding, bits and span, end to end: Triton 3.6 cannot nest them."""
    scales: int
    """The first so many factors make the scale. Those of the offset and the zero point follow."""
    offsets: int
    zeros: int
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
    prefetch: bool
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
    gluon: bool
    digits: int


@cache
def row_of(layout: Layout) -> Row:
    fmt = layout.format
    factors = (
        (layout.places[f.name].start, ENCODINGS[f.encoding], f.encoding.bits, f.span)
        for f in fmt.factors
    )
    if isinstance(fmt.table, range):
        start, step = fmt.table.start, fmt.table.step
    else:
        start, step = 0, fmt.minifloat.over_half if fmt.minifloat else 0
    return Row(
        bits=fmt.bits,
        field=field_bits(fmt.bits),
        planes=tuple(chain.from_iterable(planes(fmt.bits))),
        start=start,
        step=step,
        middle=fmt.middle,
        mantissa=fmt.minifloat.mantissa if fmt.minifloat else 0,
        table=() if step else tuple(map(float, fmt.table)),
        long_entries=long_entries(fmt),
        byte_table=byte_table(fmt),
        block=fmt.block,
        group=fmt.group,
        factor_bytes=layout.factor_bytes,
        factors=tuple(chain.from_iterable(factors)),
        scales=len(fmt.scale),
        offsets=len(fmt.offset),
        zeros=len(fmt.zero),
        gain=fmt.gain if fmt.scale[0].encoding is Encoding.E8M0 else 1,
        wide=fmt.scale[0].encoding is not Encoding.F16,
        global_scale=fmt.global_scale,
        permuted=int(fmt.permuted),
    )


def tiling_of(problem: Problem, config: Config, experts: int, gpu: Gpu) -> Tiling:
    lanes = 1 << (experts + 1).bit_length() if problem.route == "grouped" else 0
    strips, rows, run = config.share
    padding = INT8_PADDING if config.rounds_tokens else config.block_k
    tiling = Tiling(
        block_m=config.block_m,
        block_n=config.block_n,
        block_k=config.block_k,
        warps=config.warps,
        stages=config.stages,
        splits=config.splits,
        prefetch=config.prefetch,
        even=problem.k % padding == 0,
        half_scales=half_scales(
            problem._replace(dtype=torch.bfloat16) if config.rounds_tokens else problem
        ),
        strips=strips,
        rows=rows,
        run=run,
        spread=config.spread,
        generation=gpu.generation,
        route=ROUTES.index(problem.route),
        lanes=lanes,
        gluon=config.in_gluon,
        digits=config.digits,
    )
    return Tiling(*map(tl.constexpr, tiling))
