"""The layers of a compressed-tensors checkpoint.

Its config matches layers by their Python class, which a file does not have. So a layer's scheme is
the one of the config's that fits its tensors.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from qkernels.formats.quantizers.rules import NV_RANGE
from qkernels.formats.streams import unpack_stream
from qkernels.readers.layer import Layer, from_groups, words
from qkernels.readers.mlx import floats_entry
from qkernels.readers.stored import Stored
from qkernels.readers.weights import Entry
from qkernels.weight import QuantizedWeight

_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)


def _schemes(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    groups = config.get("config_groups")
    for group in groups.values() if isinstance(groups, dict) else ():
        if isinstance(group, dict) and isinstance(group.get("weights"), dict):
            yield group["weights"]


def _tile(scheme: dict[str, Any], n: int, k: int) -> tuple[int, int]:
    """The rows and the columns that share a scale."""
    if block := scheme.get("block_structure"):
        rows, columns = map(int, block.split("x") if isinstance(block, str) else block)
        return max(rows, 1), max(columns, 1)
    if (group := scheme.get("group_size") or 0) > 0:
        return 1, group
    return n if scheme.get("strategy") == "tensor" else 1, k


def _fitting(layer: Layer, codes: Stored, n: int, k: int) -> tuple[int, int, int, bool]:
    """Bits, a scale's rows and columns, and whether there are zero points."""
    scales, packed, found = layer.part("weight_scale"), codes.dtype == torch.int32, set()
    grid = scales.shape[len(codes.shape) - 2 :]
    for scheme in _schemes(layer.config):
        bits, (rows, columns) = scheme.get("num_bits", 8) if packed else 8, _tile(scheme, n, k)
        expected = (-(-n // rows), -(-k // columns))
        fits = grid == expected or math.prod(grid) == math.prod(expected) == expected[0]
        if fits and codes.shape[-2:] == (n, words(k, bits) if packed else k):
            found.add((bits, rows, columns, not scheme.get("symmetric", True)))
    if len({fit[:3] for fit in found}) != 1:
        shapes = f"its codes {list(codes.shape)} and scales {list(scales.shape)}"
        raise ValueError(f"{shapes} fit {len(found) or 'none'} of the config's schemes")
    return min(found)


def _zeros(stored: Stored, bits: int, scales: Tensor) -> Tensor:
    """Unsigned, like the codes. Newer files pack them along N."""
    zeros, (experts, n, groups) = stored.read(), scales.shape
    if zeros.dtype == torch.int32 and zeros.shape[-2:] == (words(n, bits), groups):
        unpacked = unpack_stream(zeros.mT.reshape(experts * groups, -1), bits)
        return unpacked[:, :n].unflatten(0, (experts, groups)).mT
    if zeros.dtype != torch.int8 or zeros.numel() != scales.numel():
        raise ValueError(
            f"its zero points, {zeros.dtype} {list(zeros.shape)}, do not fit its scales"
        )
    return zeros.view(torch.uint8).view(scales.shape) + 2 ** (bits - 1) & 2**bits - 1


def entry(layer: Layer) -> Entry:
    if (kind := layer.config.get("format", _FORMATS[0])) not in _FORMATS:
        raise ValueError(f"it is compressed-tensors' {kind}, which qkernels cannot run")
    name = "weight_packed" if "weight_packed" in layer.parts else "weight"
    codes, stored_scales = layer.part(name), layer.part("weight_scale")
    is_fp8 = codes.dtype == torch.float8_e4m3fn
    if codes.dtype == torch.uint8 or (is_fp8 and stored_scales.dtype.itemsize == 1):
        layer.only(name, "weight_scale", "weight_global_scale")
        if stored_scales.dtype != torch.float8_e4m3fn:
            return floats_entry(codes, stored_scales)
        inverse = layer.part("weight_global_scale")
        return floats_entry(codes, stored_scales, lambda: NV_RANGE / inverse.read().double())
    if len(codes.shape) not in (2, 3) or not (is_fp8 or codes.dtype in (torch.int32, torch.int8)):
        raise ValueError(
            f"its type is {codes.dtype} {list(codes.shape)}, which qkernels cannot run"
        )

    layer.only(name, "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx")
    packed, shape = codes.dtype == torch.int32, codes.shape
    if packed:
        shape = (*shape[:-1], int(layer.part("weight_shape", [len(shape)]).read()[-1]))
    *experts, n, k = shape
    bits, rows, columns, asymmetric = _fitting(layer, codes, n, k)

    def unsigned(expert: int, band: slice) -> Tensor:
        found = codes(expert, band)
        if packed:
            return unpack_stream(found, bits)
        return found.view(torch.uint8) if is_fp8 else found.view(torch.uint8).add_(128)

    def read() -> QuantizedWeight:
        scales = stored_scales.read().view(math.prod(experts), -(-n // rows), -(-k // columns))
        zeros = torch.tensor(2 ** (bits - 1), dtype=torch.uint8).expand(scales.shape)
        if "weight_zero_point" in layer.parts or asymmetric:
            if not is_fp8:
                zeros = _zeros(layer.part("weight_zero_point"), bits, scales)
            elif layer.part("weight_zero_point").read().float().any():
                raise ValueError("it is fp8 with zero points, which qkernels cannot run")
        if rows > 1:
            scales, zeros = (part[:, torch.arange(n) // rows] for part in (scales, zeros))
        groups = torch.arange(k) // columns
        if "weight_g_idx" in layer.parts:
            given = layer.part("weight_g_idx", [k]).read().long()
            if given.ne(-1).any():  # which is how an unused one is filled
                if not torch.equal(given.sort().values, groups):
                    raise ValueError("its weight_g_idx does not number the groups of its scales")
                groups = given
        return from_groups(unsigned, shape, bits, scales, None if is_fp8 else zeros, groups)

    return Entry(shape, f"compressed-tensors {'fp' if is_fp8 else 'int'}{bits}", True, read)
