"""From a layout and a batch to the kernel's compile-time arguments and its grid."""

import math
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from qkernels.formats import Encoding, Factor
from qkernels.formats.row import UNIT
from qkernels.kernels.gpu.kernel import ENCODINGS, matmul_kernel
from qkernels.kernels.gpu.layout import STRIP
from qkernels.kernels.layout import Layout, Run


class Row(NamedTuple):
    """A format's row and its layout, as plain values that Triton can specialise on."""

    bits: int
    start: int
    middle: int
    step: int
    """Between the entries of a range; a small float's `over_half`; 0 for any other table."""
    mantissa: int
    """Its bits, if codes are small floats."""
    long_entries: bool
    """Whether any entry has more bits than a bfloat16."""
    block: int
    group: int
    """Weights in one dot."""
    slice: int
    """Weights that a warp unpacks at once: a group, or the unit that holds it."""
    factor_bytes: int
    scale: tuple[int, ...]
    """The start, encoding and span of each factor, end to end: Triton 3.6 cannot nest them."""
    offset: tuple[int, ...]
    zero: tuple[int, ...]
    gain: int
    global_scale: bool
    wide: bool
    """Whether a scale may be near the ends of float32's range."""


def tokens_in_tile(m: int) -> int:
    return 8 if m <= 8 else 16 if m <= 16 else 32


@cache
def options(layout: Layout, dtype: torch.dtype, block_m: int) -> dict[str, Any]:
    fmt = layout.format

    def stored(term: tuple[Factor, ...]) -> tuple[int, ...]:
        facts = ((layout.places[f.name].start, ENCODINGS[f.encoding], f.span) for f in term)
        return tuple(chain.from_iterable(facts))

    group = min(fmt.group, 32 if dtype is torch.float32 else 128 if block_m <= 16 else 64)
    if isinstance(fmt.table, range):
        start, step = fmt.table.start, fmt.table.step
    else:
        start, step = 0, fmt.minifloat.over_half if fmt.minifloat else 0
    row = Row(
        bits=fmt.bits,
        start=start - fmt.middle,
        middle=fmt.middle,
        step=step,
        mantissa=fmt.minifloat.mantissa if fmt.minifloat else 0,
        long_entries=any(math.frexp(entry)[0] * 2**8 % 1 for entry in fmt.table),
        block=fmt.block,
        group=group,
        slice=max(group, UNIT),
        factor_bytes=layout.factor_bytes,
        scale=stored(fmt.scale),
        offset=stored(fmt.offset),
        zero=stored(fmt.zero),
        gain=fmt.gain,
        global_scale=fmt.global_scale,
        wide=fmt.scale[0].encoding is not Encoding.F16,
    )
    stages = 3 if step else 1  # pipelining would pass every looked-up entry through shared memory
    return {
        "F": row,
        "num_stages": stages,
        "BLOCK_M": block_m,
        "SLICES": 4 * group // row.slice,
        "num_warps": 4,
    }


@cache
def table_on(layout: Layout, device: torch.device) -> Tensor:
    return torch.tensor(layout.format.table, dtype=torch.float32, device=device)


def launcher(layout: Layout) -> Run:
    """Activations are never rounded: on tensor cores the exact result is the fast one too."""

    def run(x: Tensor, data: Tensor, n: int, exact: bool) -> Tensor:
        if not x.is_cuda and not triton.knobs.runtime.interpret:
            raise ValueError("the triton kernel needs a GPU, or TRITON_INTERPRET=1 on a CPU")
        *batch, k = x.shape
        y, m = x.new_empty(*batch, n), x.numel() // k
        chosen = options(layout, x.dtype, tokens_in_tile(m))
        grid = (-(-n // STRIP) * -(-m // chosen["BLOCK_M"]),)
        table = table_on(layout, x.device)
        with torch.cuda.device(x.get_device()):  # Triton launches on the current device
            matmul_kernel[grid](x.contiguous(), data, table, y, m, n, k, **chosen)
        return y

    return run
