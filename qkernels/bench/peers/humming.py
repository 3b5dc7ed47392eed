"""Humming's CUDA kernels, through `HummingLayer` with the tuning that it selects itself."""

import json
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from qkernels.bench.contender import Bound, Call, Unsupported
from qkernels.bench.peers.common import for_half_types, imported, integers
from qkernels.formats.streams import pack_stream
from qkernels.weight import QuantizedWeight

_INDEXED = json.dumps({"gemm_type": "indexed"})
"""It gathers x and scatters the result itself. vLLM uses it for experts that are on one GPU."""
_PADDING = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128}
"""As in vLLM. Without it, Humming has no tuning for some shapes."""

Choice = Callable[[int], tuple[str, int]]
"""For so many rows of the result: the tuning config, and the rows of its tiles."""


def _tuning(config: Any, pdl: bool) -> tuple[Choice, str]:
    """Its own table, a line at a time: given the whole, it first compiles every line's kernel.

    The matmul takes `use_pdl` only from here, and the table for Hopper does not mention it.
    """
    kind = "indexed" if config.num_experts else "dense"
    own = import_module("humming.tune").get_heuristics_config(config, gemm_type=kind)
    table = [(low, high, {"use_pdl": pdl} | line) for low, high, line in own]

    @cache
    def choice(m: int) -> tuple[str, int]:
        line = next(line for low, high, line in table if low < m <= high)
        return json.dumps(line), line["block_shape"][0]

    everywhere = all(line["use_pdl"] for *_, line in table)
    detail = ", programmatic dependent launch" + " where its tuning allows" * (not everywhere)
    return choice, detail * pdl


def _call(layer: Any, choice: Choice, pdl: bool) -> Call:
    """The argument `use_pdl` is for the kernel that rounds x."""
    if not layer.num_experts:
        return lambda x, *_: layer(x, tuning_config=choice(len(x))[0], use_pdl=pdl)
    from qkernels.bench.peers.expert_blocks import expert_blocks

    def indexed(x: Tensor, *_: Tensor, experts: Tensor) -> Tensor:
        rows, (tuning, block_m) = x.flatten(0, -2), choice(experts.numel())
        pairs, owners, total = expert_blocks(experts, layer.num_experts, block_m, pdl)
        return layer(
            rows,
            sorted_ids=pairs,
            expert_ids=owners,
            num_tokens_padded=total,
            top_k=experts.numel() // len(rows),
            compute_config=_INDEXED,
            tuning_config=tuning,
            use_pdl=pdl,
        ).view(*experts.shape, -1)

    return indexed


def _checkpoint(w: QuantizedWeight, dtype: torch.dtype) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Its weight config, and the tensors that `load_from_tensors` takes."""
    bits, words, scales, zeros, centred = w.format.bits, [], [], [], True
    for expert in range(len(w.data)):
        held = integers(w, "Humming", range(1, 9), expert=expert)
        words.append(pack_stream(held.codes, bits))
        scales.append(held.scales.to(dtype))
        zeros.append(held.zeros)
        centred &= held.centred
    parts = {"weight": words, "weight_scale": scales}
    if not centred:
        if w.shape[-2] % 32:
            raise Unsupported("zero points are packed for Humming only if N is a multiple of 32")
        parts["zero_point"] = [pack_stream(part.T.contiguous(), bits).T for part in zeros]
    config = {"dtype": f"uint{bits}", "group_size": held.group, "has_zero_point": not centred}
    return config, {
        name: torch.stack(p) if len(w.shape) == 3 else p[0] for name, p in parts.items()
    }


def _prepare(w: QuantizedWeight, dtype: torch.dtype, int8: bool = False) -> Bound:
    (*stack, n, k), (config, tensors) = w.shape, _checkpoint(w, dtype)
    humming, version = imported("humming.layer", "humming-kernels")
    inputs = {"dtype": "int8", "quant_mode": "dynamic_token"} if int8 else {}
    pdl = torch.cuda.get_device_capability(w.device) >= (9, 0)

    def bound() -> Bound:
        layer = humming.HummingLayer(
            n,
            k,
            config,
            inputs,
            **_PADDING,
            num_experts=stack[0] if stack else None,
            torch_dtype=dtype,
        )
        if not layer.weight_schema.is_compatible_with(layer.input_schema, dtype):
            kind = "int8" if int8 else dtype
            raise Unsupported(f"Humming does not multiply {w.format.key} by {kind} on this GPU")
        layer.to(w.device).load_from_tensors(tensors)
        layer.transform()
        choice, launch = _tuning(layer.humming_config, pdl)
        routing = ", indexed, routed by one Triton kernel of ours" * len(stack)
        held = tuple(layer.parameters())
        return Bound(_call(layer, choice, pdl), held, version + launch + routing, again=bound)

    return bound()


CONTENDERS = [
    for_half_types("humming", _prepare, stacks=True),
    for_half_types(
        "humming-w4a8", partial(_prepare, int8=True), activations="int8-token", stacks=True
    ),
]
