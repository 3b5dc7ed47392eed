"""GemLite's Triton kernels, through `GemLiteLinear` with its default autotuning."""

from functools import partial

import torch

from qkernels.bench.contender import Bound
from qkernels.bench.peers.common import Integers, for_half_types, imported, integers
from qkernels.weight import QuantizedWeight


def _layer(held: Integers, bits: int, dtype: torch.dtype) -> Bound:
    gemlite, detail = imported("gemlite", "gemlite")
    gemlite.core.set_native_atomic_bfp16(False)  # sums in bfloat16 miss the bound by far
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
