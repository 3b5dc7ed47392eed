"""Dense rows in, canonical rows out, through vector code that is generated for each format."""

from collections.abc import Callable
from dataclasses import astuple
from functools import cache

import torch
from torch import Tensor

from qkernels.codegen.blockwise import blockwise
from qkernels.codegen.vector import F32, I8, I32, Value, vector
from qkernels.formats.canonical import Canonical
from qkernels.formats.quantizers.rules import NV_RANGE, RULES, Setting
from qkernels.formats.quantizers.search import search
from qkernels.formats.row import FLOAT_TYPES, Format

_LIMIT = 2.0**120
"""Past this, a sum or a rounded value could overflow float32."""


@cache
def _quantizer(fmt: Format, dtype: torch.dtype) -> Callable[..., None]:
    def emit(x: Value, boost: Value, peak: Value, codes: Value, *factors: Value) -> None:
        # As integers, NaNs are the largest magnitudes of all.
        peak.store((x.load(vector(I32, fmt.block)) & 0x7FFFFFFF).fold(Value.max))
        stored = {factor.name: at for factor, at in zip(fmt.factors, factors, strict=True)}
        if fmt.quantizer == "search":
            return search(fmt, x, codes, stored)
        for g, at in enumerate(range(0, fmt.block, fmt.group)):
            group = (x + 4 * at).load(vector(F32, fmt.group))
            rounded, numbers = RULES[fmt.quantizer](group, Setting(fmt, dtype, boost.load(F32)))
            (codes + at).store(rounded.to(I8))
            for name, number in numbers.items():
                (stored[name] + 4 * g).store(number)

    sizes = (4 * fmt.block, 0, 4, fmt.block, *(4 * fmt.block // f.span for f in fmt.factors))
    return blockwise(emit, ("quantize", astuple(fmt), dtype), sizes)


def quantize_rows(dense: Tensor, fmt: Format, top: Tensor | None = None) -> Canonical:
    """`top`, float32 [1], is the magnitude that a global scale maps to the format's largest."""
    if fmt.permuted:
        raise ValueError(f"{fmt.key} comes only from checkpoints; quantize to {fmt}")
    like_mlx = fmt.quantizer in ("mx", "nv") and top is None and dense.dtype in FLOAT_TYPES.values()
    run = _quantizer(fmt, dense.dtype if like_mlx else torch.float32)
    x, (rows, k) = dense.float().contiguous(), dense.shape
    reach = x.new_full([1], NV_RANGE)
    top = reach if top is None else top
    peaks, codes = x.new_empty(rows, k // fmt.block), x.new_empty(rows, k, dtype=torch.uint8)
    numbers = [x.new_empty(rows, k // factor.span) for factor in fmt.factors]
    run(x, reach / top, peaks, codes, *numbers)

    peak = peaks.view(torch.int32).max().view(torch.float32)
    if not peak.isfinite():
        raise ValueError("cannot quantize weights that are NaN or infinite in float32")
    if fmt.global_scale and peak > top:
        raise ValueError(f"a weight of {peak:.3g} is too large for {fmt}; use global_scale=True")
    factors = {f.name: n.to(f.encoding.dtype) for f, n in zip(fmt.factors, numbers, strict=True)}
    halves = (
        n for f, n in zip(fmt.factors, numbers, strict=True) if f.encoding.dtype is torch.half
    )
    if peak > _LIMIT or (peak > 4000 and not all(n.half().isfinite().all() for n in halves)):
        raise ValueError(f"a weight of {peak:.3g} is too large for the scales of {fmt.key}")
    return Canonical(fmt, codes, factors, {"global_scale": top / reach} if fmt.global_scale else {})
