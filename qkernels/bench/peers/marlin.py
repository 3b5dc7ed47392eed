"""vLLM's Marlin and Machete, prepared and called as vLLM's own linear layers do it."""

import inspect
from collections.abc import Callable, Collection
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from qkernels.bench.contender import Bound, Unsupported
from qkernels.bench.peers.common import Integers, for_half_types, imported, integers
from qkernels.formats.streams import pack_stream
from qkernels.weight import QuantizedWeight

_UTILS = "vllm.model_executor.layers.quantization.utils"


def _known(function: Callable[..., Any], **arguments: Any) -> dict[str, Any]:
    """Releases differ in whether they still take an activation order."""
    return {k: v for k, v in arguments.items() if k in inspect.signature(function).parameters}


def _weight_type(
    peer: str, held: Integers, bits: int, types: Collection[Any], groups: Collection[int]
) -> Any:
    """vLLM's type for these codes, if they are among the peer's `types` and `groups`."""
    name = f"uint{bits}b{2 ** (bits - 1)}" if held.centred else f"uint{bits}"
    kind = getattr(import_module("vllm.scalar_type").scalar_types, name)
    if kind not in types:
        points = "without" if held.centred else "with"
        raise Unsupported(f"{peer} does not take {bits} bits {points} zero points on this GPU")
    if held.group not in groups:
        sizes = ", ".join(str(size) for size in groups if size > 0)
        raise Unsupported(f"{peer} takes groups of {sizes}, not {held.group}")
    return kind


def _require(peer: str, fits: bool, reason: str | None) -> None:
    if not fits:
        raise Unsupported(f"{peer}: {reason}")


def _padded(utils: Any, held: Integers) -> Integers:
    """To whole tiles, with scales of zero. Older releases cannot pad x, and refuse the shape."""
    (n, k), group = held.codes.shape, held.group
    if not hasattr(utils, "marlin_padded_nk"):
        _require("Marlin", *utils.check_marlin_supports_shape(n, k, k, group))
        return held
    rows, columns = utils.marlin_padded_nk(n, k, group)
    codes = pad(held.codes, (0, columns - k, 0, rows - n))
    scales, zeros = (
        pad(part, (0, (columns - k) // group, 0, rows - n)) for part in (held.scales, held.zeros)
    )
    return held._replace(codes=codes, scales=scales, zeros=zeros)


def _marlin(w: QuantizedWeight, dtype: torch.dtype) -> Bound:
    held, bits = integers(w, "Marlin", (4, 8)), w.format.bits
    utils, detail = imported(f"{_UTILS}.marlin_utils", "vllm")
    types = utils.query_marlin_supported_quant_types(not held.centred)
    kind = _weight_type("Marlin", held, bits, types, utils.MARLIN_SUPPORTED_GROUP_SIZES)
    held, nothing = _padded(utils, held), w.data.new_empty(0, dtype=torch.int32)
    (n, k), words = held.codes.shape, pack_stream(held.codes, bits).T.contiguous()
    repack = import_module("vllm._custom_ops").gptq_marlin_repack
    weight = repack(words, size_k=k, size_n=n, num_bits=bits, **_known(repack, perm=nothing))
    scales = utils.marlin_permute_scales(held.scales.T.to(dtype).contiguous(), k, n, held.group)
    zeros = nothing
    if not held.centred:
        zeros = utils.marlin_zero_points(held.zeros.T.int().contiguous(), k // held.group, n, bits)
    apply, blocks = utils.apply_gptq_marlin_linear, getattr(utils, "MARLIN_MAX_BLOCKS_PER_SM", 1)
    fixed = _known(apply, g_idx=nothing, g_idx_sort_indices=nothing, is_k_full=True) | {
        "workspace": utils.marlin_make_workspace_new(w.device, blocks),
        "wtype": kind,
        "output_size_per_partition": w.shape[0],
        "input_size_per_partition": w.shape[1],
    }

    def call(x: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        return apply(x, weight, scales, zeros, **fixed)

    return Bound(call, (weight, scales, zeros), detail)


def _machete(w: QuantizedWeight, dtype: torch.dtype) -> Bound:
    held, bits, (n, k) = integers(w, "Machete", (4, 8)), w.format.bits, w.shape
    utils, detail = imported(f"{_UTILS}.machete_utils", "vllm")
    if torch.cuda.get_device_capability(w.device) != (9, 0):
        raise Unsupported("Machete runs only on Hopper")
    types = utils.query_machete_supported_quant_types(not held.centred)
    kind = _weight_type(
        "Machete", held, bits, types, utils.query_machete_supported_group_sizes(dtype)
    )
    _require("Machete", *utils.check_machete_supports_shape(k, n))
    ops, group = import_module("vllm._custom_ops"), held.group
    words = pack_stream(held.codes, bits).T  # it wants them in column-major order
    weight = ops.machete_prepack_B(words, a_type=dtype, b_type=kind, group_scales_type=dtype)
    scales = held.scales.T.to(dtype).contiguous()
    offsets = () if held.centred else ((-scales * held.zeros.T).contiguous(),)

    def call(x: Tensor, weight: Tensor, scales: Tensor, offsets: Tensor | None = None) -> Tensor:
        return ops.machete_mm(
            x, weight, kind, b_group_scales=scales, b_group_zeros=offsets, b_group_size=group
        )

    return Bound(call, (weight, scales, *offsets), detail)


CONTENDERS = [for_half_types("marlin", _marlin), for_half_types("machete", _machete)]
