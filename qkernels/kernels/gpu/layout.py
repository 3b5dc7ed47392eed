"""The order of codes that lets the Triton kernel unpack two at a time."""

import math

import numpy as np
import torch
from torch import Tensor

from qkernels.formats import Canonical
from qkernels.formats.row import UNIT
from qkernels.kernels.layout import Layout

STRIP = 32


def planes(bits: int) -> list[tuple[int, int]]:
    """(lowest bit, width) of the parts of a code. Each width is a power of two: 3 is 2 + 1."""
    widths = [width for width in (8, 4, 2, 1) if bits & width]
    return [(sum(widths[:i]), width) for i, width in enumerate(widths)]


class TritonLayout(Layout):
    """A unit is int32 [plane][row][word], and a plane of width w has w words for each row.

    Even codes fill the low half of a word and odd codes the high half, so one shift and one mask
    leave two neighbours where two 16-bit floats have their mantissas. Successive pairs go to
    successive words, as a tensor core deals them to threads, so each word stays with one thread.

    The cache line's second float is a power of two, mostly 1, that brings every weight within
    float16's range.
    """

    kernel = "triton"
    element = torch.int32
    streams = 1
    has_line = True

    @staticmethod
    def bit_places(bits: int) -> np.ndarray:
        pair, odd = np.divmod(np.arange(UNIT)[:, None], 2)
        return np.hstack(
            [
                32 * (low + pair % width) + 16 * odd + pair // width * width + np.arange(width)
                for low, width in planes(bits)
            ]
        )

    def interleaved(self, elements: np.ndarray) -> np.ndarray:
        return np.hstack([elements[:, low:][:, :w].ravel() for low, w in planes(self.format.bits)])

    def pack(self, canonical: Canonical, matrix: Tensor, band: slice) -> None:
        super().pack(canonical, matrix, band)
        fmt = self.format
        reach = (max(map(abs, fmt.table)) * fmt.gain, 1)
        bound = sum(
            times * canonical.product(term).nan_to_num_(0, 0, 0).abs_().max().item()
            for term, times in zip((fmt.scale, fmt.offset), reach, strict=True)
            if term
        )
        if bound > 2**15:
            room = self.line(matrix, canonical.codes.shape[1])[1:2]
            room.clamp_(max=2.0 ** (15 - math.frexp(bound)[1]))
