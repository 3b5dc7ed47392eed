"""GemLite's Triton kernels, through `GemLiteLinear`: as shipped, or fully tuned."""

from functools import cache, partial
from typing import Any

import torch

from qkernels.bench.contender import Bound, Unsupported
from qkernels.bench.peers.common import Integers, for_half_types, imported, integers
from qkernels.weight import QuantizedWeight

_MODES: set[str] = set()
"""The one that this process has set up, if any."""


@cache
def _library(mode: str) -> tuple[Any, str]:
    """Set up once: `set_autotune` defines the kernels anew, which forgets what they have tuned.

    "max" compiles hundreds of kernels or more for a shape. "fast" is GemLite as it is shipped.
    """
    if _MODES:
        raise Unsupported("GemLite tunes in one way for a whole process; race one of its forms")
    gemlite, version = imported("gemlite", "gemlite")
    _MODES.add(mode)
    gemlite.set_native_atomic_bfp16(False)  # sums in bfloat16 miss the bound by far
    if mode == "fast":
        return gemlite, f"{version}, fast autotuning and its shipped configs"
    gemlite.reset_config()  # a shape that has a shipped config would not be tuned
    gemlite.set_autotune_setting(lambda m: m)  # each M is tuned, not one for a range of them
    gemlite.set_autotune("max")
    return gemlite, f"{version}, max autotuning"


def _layer(held: Integers, bits: int, dtype: torch.dtype, mode: str) -> Bound:
    gemlite, detail = _library(mode)
    kind, (n, k) = (
        gemlite.DType.FP16 if dtype is torch.half else gemlite.DType.BF16,
        held.codes.shape,
    )
    layer = gemlite.GemLiteLinear(bits, held.group, k, n, input_dtype=kind, output_dtype=kind)
    zeros = 2 ** (bits - 1) if held.centred else held.zeros.to(dtype)
    layer.pack(held.codes, held.scales.to(dtype), zeros, None)
    tensors = (layer.W_q, layer.scales, layer.zeros)
    return Bound(
        lambda x, *_: layer(x), tensors, detail, again=partial(_layer, held, bits, dtype, mode)
    )


def _prepare(w: QuantizedWeight, dtype: torch.dtype, mode: str) -> Bound:
    return _layer(integers(w, "GemLite", (1, 2, 4, 8)), w.format.bits, dtype, mode)


CONTENDERS = [for_half_types("gemlite", partial(_prepare, mode="fast"), tunes=True)]
FULLY_TUNED = for_half_types("gemlite-max", partial(_prepare, mode="max"), tunes=True)
"""It takes minutes for each case, so it races only where our kernels are tuned too."""
