"""GemLite's Triton kernels, through `GemLiteLinear` with its fullest autotuning."""

import os
from functools import cache, partial
from typing import Any

import torch

from qkernels.bench.contender import Bound
from qkernels.bench.peers.common import Integers, for_half_types, imported, integers
from qkernels.weight import QuantizedWeight


@cache
def _library() -> tuple[Any, str]:
    """Set up once: `set_autotune` defines the kernels anew, which forgets what they have tuned.

    "max" compiles hundreds of kernels or more for a shape. "fast" is GemLite as it is shipped.
    """
    mode = os.environ.get("QKERNELS_GEMLITE_AUTOTUNE", "max")
    if mode not in ("max", "fast"):
        raise ValueError(f"QKERNELS_GEMLITE_AUTOTUNE is max or fast, not {mode!r}")
    gemlite, version = imported("gemlite", "gemlite")
    gemlite.set_native_atomic_bfp16(False)  # sums in bfloat16 miss the bound by far
    if mode == "fast":
        return gemlite, f"{version}, fast autotuning and its shipped configs"
    gemlite.reset_config()  # a shape that has a shipped config would not be tuned
    gemlite.set_autotune_setting(lambda m: m)  # each M is tuned, not one for a range of them
    gemlite.set_autotune("max")
    return gemlite, f"{version}, max autotuning"


def _layer(held: Integers, bits: int, dtype: torch.dtype) -> Bound:
    gemlite, detail = _library()
    kind, (n, k) = (
        gemlite.DType.FP16 if dtype is torch.half else gemlite.DType.BF16,
        held.codes.shape,
    )
    layer = gemlite.GemLiteLinear(bits, held.group, k, n, input_dtype=kind, output_dtype=kind)
    zeros = 2 ** (bits - 1) if held.centred else held.zeros.to(dtype)
    layer.pack(held.codes, held.scales.to(dtype), zeros, None)
    tensors = (layer.W_q, layer.scales, layer.zeros)
    return Bound(lambda x, *_: layer(x), tensors, detail, again=partial(_layer, held, bits, dtype))


def _prepare(w: QuantizedWeight, dtype: torch.dtype) -> Bound:
    return _layer(integers(w, "GemLite", (1, 2, 4, 8)), w.format.bits, dtype)


CONTENDERS = [for_half_types("gemlite", _prepare, tunes=True)]
