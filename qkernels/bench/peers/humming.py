"""Humming's CUDA kernels, through `HummingLayer` with the tuning that it selects itself."""

from functools import partial

import torch

from qkernels.bench.contender import Bound, Unsupported
from qkernels.bench.peers.common import Integers, for_half_types, imported, integers
from qkernels.formats.streams import pack_stream
from qkernels.weight import QuantizedWeight


def _layer(held: Integers, bits: int, dtype: torch.dtype) -> Bound:
    humming, detail = imported("humming.layer", "humming-kernels")
    config = {"dtype": f"uint{bits}", "group_size": held.group, "has_zero_point": not held.centred}
    layer = humming.HummingLayer(*held.codes.shape, weight_config=config, torch_dtype=dtype)
    tensors = {"weight": pack_stream(held.codes, bits), "weight_scale": held.scales.to(dtype)}
    if not held.centred:
        tensors["zero_point"] = pack_stream(held.zeros.T.contiguous(), bits).T
    layer.to(held.codes.device).load_from_tensors(tensors)
    layer.transform()
    again = partial(_layer, held, bits, dtype)
    return Bound(lambda x, *_: layer(x), tuple(layer.parameters()), detail, again=again)


def _prepare(w: QuantizedWeight, dtype: torch.dtype) -> Bound:
    if w.shape[0] % 64:
        raise Unsupported("Humming needs N padded to a multiple of 64")
    return _layer(integers(w, "Humming", range(1, 9)), w.format.bits, dtype)


CONTENDERS = [for_half_types("humming", _prepare)]
