"""vLLM's Marlin, prepared and called as vLLM's own GPTQ layer does it."""

import inspect
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from qkernels.bench.contender import Bound, Unsupported
from qkernels.bench.peers.common import for_half_types, imported, integers
from qkernels.formats.streams import pack_stream
from qkernels.weight import QuantizedWeight


def _known(function: Callable[..., Any], **arguments: Any) -> dict[str, Any]:
    """Releases differ in whether they still take an activation order."""
    return {k: v for k, v in arguments.items() if k in inspect.signature(function).parameters}


def _prepare(w: QuantizedWeight, dtype: torch.dtype) -> Bound:
    utils, detail = imported("vllm.model_executor.layers.quantization.utils.marlin_utils", "vllm")
    repack = import_module("vllm._custom_ops").gptq_marlin_repack
    types = import_module("vllm.scalar_type").scalar_types
    held, bits, (n, k) = integers(w, "Marlin", (4, 8)), w.format.bits, w.shape
    if n % 64 or k % 128:
        raise Unsupported("Marlin needs N to be a multiple of 64, and K of 128")
    nothing, words = (
        w.data.new_empty(0, dtype=torch.int32),
        pack_stream(held.codes, bits).T.contiguous(),
    )
    weight = repack(words, size_k=k, size_n=n, num_bits=bits, **_known(repack, perm=nothing))
    scales = utils.marlin_permute_scales(held.scales.T.to(dtype).contiguous(), k, n, held.group)
    zeros, kind = nothing, f"uint{bits}b{2 ** (bits - 1)}"
    if not held.centred:
        points = held.zeros.T.int().contiguous()
        zeros, kind = utils.marlin_zero_points(points, k // held.group, n, bits), f"uint{bits}"
    apply = utils.apply_gptq_marlin_linear
    fixed = _known(apply, g_idx=nothing, g_idx_sort_indices=nothing, is_k_full=True) | {
        "workspace": utils.marlin_make_workspace_new(w.device),
        "wtype": getattr(types, kind),
        "output_size_per_partition": n,
        "input_size_per_partition": k,
    }

    def call(x: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        return apply(x, weight, scales, zeros, **fixed)

    return Bound(call, (weight, scales, zeros), detail)


CONTENDERS = [for_half_types("marlin", _prepare)]
