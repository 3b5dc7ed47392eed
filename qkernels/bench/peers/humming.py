"""Humming's CUDA kernels, through `HummingLayer` with the tuning that it selects itself."""

import json
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch

from qkernels.bench.contender import Bound, Unsupported
from qkernels.bench.peers.common import Integers, for_half_types, imported, integers
from qkernels.formats.streams import pack_stream
from qkernels.weight import QuantizedWeight


def _own_choice(config: Any, m: int) -> str:
    """The line of its own table for M. Given no table, it first compiles every line's kernel."""
    table = import_module("humming.tune").get_heuristics_config(config)
    return json.dumps([line for line in table if line[0] < m <= line[1]])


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
    choice = cache(partial(_own_choice, layer.humming_config))
    return Bound(
        lambda x, *_: layer(x, tuning_config=choice(len(x))),
        tuple(layer.parameters()),
        detail,
        again=again,
    )


def _prepare(w: QuantizedWeight, dtype: torch.dtype) -> Bound:
    if w.shape[0] % 64:
        raise Unsupported("Humming needs N padded to a multiple of 64")
    return _layer(integers(w, "Humming", range(1, 9)), w.format.bits, dtype)


CONTENDERS = [for_half_types("humming", _prepare)]
