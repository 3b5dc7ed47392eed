"""The layers of GPTQ and AWQ checkpoints. Both store [K, N], with zero points packed along N."""

import math

import torch
from torch import Tensor

from qkernels.codegen.copy import copy
from qkernels.codegen.transpose import transposed
from qkernels.formats.streams import unpack_stream
from qkernels.readers.layer import Layer, from_groups, words
from qkernels.readers.weights import Entry
from qkernels.weight import QuantizedWeight

_GPTQ_BITS = (2, 3, 4, 8)
_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


def _rows(packed: Tensor, band: slice) -> Tensor:
    """`packed[:, band].T`, contiguous."""
    tiles = packed[:, band].unflatten(0, (-1, math.gcd(len(packed), 16))).transpose(1, 2)
    rows = tiles.new_empty(tiles.shape[1], len(packed))
    copy(rows.unflatten(1, (len(tiles), -1)).transpose(0, 1), tiles)
    return rows


def _layout(layer: Layer, *keys: str) -> str:
    found = (layer.config[key] for key in keys if layer.config.get(key))
    return "marlin" if layer.config.get("is_marlin_format") else str(next(found, "")).lower()


def _groups(layer: Layer, k: int, count: int) -> Tensor:
    """The group of each column. With activation order they are scattered."""
    if "g_idx" in layer.parts or layer.config.get("desc_act"):
        groups = layer.part("g_idx", [k]).read().long()
        if not torch.equal(groups.unique(), torch.arange(count)):
            raise ValueError(f"its g_idx does not number the {count} groups of its scales")
        return groups
    size = layer.config.get("group_size", layer.config.get("q_group_size"))
    size = k if count == 1 else size
    if not isinstance(size, int) or size < 1 or -(-k // size) != count:
        raise ValueError(f"its {count} scales for K={k} do not fit the config's group of {size}")
    return torch.arange(k) // size


def _gptq_zeros(layer: Layer, packed: Tensor, bits: int, n: int, first_format: bool) -> Tensor:
    """The first checkpoint format stores each zero point minus one, so that 0 wraps round."""
    middle, zeros = 2 ** (bits - 1), unpack_stream(packed, bits)[:, :n]
    if layer.config.get("sym") and any(zeros.eq(z).all() for z in (middle - 1, middle)):
        return zeros.fill_(middle)  # some files name one format and hold the other
    if not first_format:
        return zeros
    if bits != 3 and "gptqmodel" in str(layer.config.get("meta")).lower():
        # GPTQModel subtracts from whole words, so a 0 also borrows from its neighbour.
        return unpack_stream(packed + 0xFFFFFFFF // (2**bits - 1), bits)[:, :n]
    return zeros + 1 & 2**bits - 1


def gptq_entry(layer: Layer) -> Entry:
    layout = _layout(layer, "checkpoint_format", "format") or "gptq"
    if layout not in ("gptq", "gptq_v2"):
        raise ValueError(f"it is GPTQ in the {layout} layout, which qkernels cannot run")
    layer.only("qweight", "qzeros", "scales", "g_idx")
    scales, bits = layer.part("scales", [-1, -1]), layer.config.get("bits")
    count, n = scales.shape
    if layer.config.get("dynamic"):  # layers differ, so the shapes must tell
        bits = layer.part("qzeros", [count, -1]).shape[1] * 32 // max(n, 1)
    if bits not in _GPTQ_BITS:
        raise ValueError(f"it is GPTQ of {bits} bits; qkernels reads {_GPTQ_BITS}")
    bits = int(bits)
    codes = layer.part("qweight", [-1, n], torch.int32)
    zeros = layer.part("qzeros", [count, words(n, bits)], torch.int32)
    k = codes.shape[0] * 32 // bits

    def read() -> QuantizedWeight:
        packed, points = codes.read(), _gptq_zeros(layer, zeros.read(), bits, n, layout == "gptq")
        return from_groups(
            lambda _, band: unpack_stream(_rows(packed, band), bits),
            *((n, k), bits, scales.read().T[None], points.T[None], _groups(layer, k, count)),
        )

    return Entry((n, k), f"gptq{bits}", True, read)


def awq_entry(layer: Layer) -> Entry:
    layout = _layout(layer, "version", "checkpoint_format", "format") or "gemm"
    bits = layer.config.get("bits", layer.config.get("w_bit", 4))
    if (layout, bits) != ("gemm", 4):
        raise ValueError(f"it is AWQ of {bits} bits in the {layout} layout; qkernels reads 4, gemm")
    layer.only("qweight", "qzeros", "scales")
    codes = layer.part("qweight", [-1, -1], torch.int32)
    k, n = codes.shape[0], 8 * codes.shape[1]
    scales = layer.part("scales", [-1, n])
    zeros = layer.part("qzeros", [scales.shape[0], n // 8], torch.int32)

    def unpacked(packed: Tensor, band: slice) -> Tensor:
        columns = unpack_stream(packed[:, band.start // 8 : band.stop // 8], 4, _AWQ_ORDER)
        return transposed(columns[:, : band.stop - band.start])

    def read() -> QuantizedWeight:
        packed, points = codes.read(), unpacked(zeros.read(), slice(0, n))
        return from_groups(
            lambda _, band: unpacked(packed, band),
            *((n, k), 4, scales.read().T[None], points[None], _groups(layer, k, scales.shape[0])),
        )

    return Entry((n, k), "awq4", True, read)
