"""Numbers packed as a little-endian stream of bits, as MLX, GPTQ and compressed-tensors do."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from qkernels.codegen.bitmap import BitMap
from qkernels.formats.row import UNIT


@cache
def _stream(bits: int, order: tuple[int, ...]) -> BitMap:
    slots = np.arange(UNIT).reshape(-1, len(order))[:, np.argsort(order)]
    return BitMap.unpacking(slots.reshape(-1, 1) * bits + np.arange(bits))


def unpack_stream(words: Tensor, bits: int, order: tuple[int, ...] = (0,)) -> Tensor:
    """[rows, words] to uint8 [rows, numbers], padded to a multiple of 32.

    If numbers are interleaved, `order` has the one that stands in each slot of a word.
    """
    data = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    if missing := -data.shape[1] % (4 * bits):
        data = torch.nn.functional.pad(data, (0, missing))
    return _stream(bits, order)(data)[0].view(len(words), -1)


def pack_stream(codes: Tensor, bits: int) -> Tensor:
    """uint8 [rows, K] to int32 [rows, words]."""
    return _stream(bits, (0,)).inverse(codes)[0].view(len(codes), -1).view(torch.int32)
