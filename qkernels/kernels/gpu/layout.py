"""The order in which each thread of the Triton kernels finds its own codes, two at a time."""

import math

import numpy as np
import torch
from torch import Tensor

from qkernels.codegen.copy import copy
from qkernels.formats import Canonical
from qkernels.formats.row import UNIT
from qkernels.kernels.layout import Layout

STRIP = 32


def planes(bits: int) -> list[tuple[int, int]]:
    """(lowest bit, width) of the parts of a code. Each width is 4, 2 or 1: 3 is 2 + 1."""
    widths = [4] * (bits // 4) + [width for width in (2, 1) if bits & width]
    return [(sum(widths[:i]), width) for i, width in enumerate(widths)]


def field_bits(bits: int) -> int:
    """The room that a code takes once its planes are merged: 1, 2, 4 or 8."""
    return 1 << (bits - 1).bit_length()


class TritonLayout(Layout):
    """A unit is int32 [plane][lane][word], and a plane of width w has w words for each lane.

    A lane holds the weights that a tensor core takes from that thread of a warp. Lane 4g + q has
    rows g, g + 8, g + 16 and g + 24, and of each the pairs of columns q, q + 4, q + 8 and q + 12.
    Those four rows are neighbours among the factors too.

    Even codes fill the low half of a word and odd codes the high half, so one shift and one mask
    leave a pair where two 16-bit floats have their mantissas. Pairs take a half's two bytes in
    turns, so another mask leaves four codes of one row as int8. If a code has several planes, a
    word of a plane holds its part of several such words, side by side in each field.

    The cache line's second float is a power of two, mostly 1, that brings every weight within
    float16's range.
    """

    kernel = "triton"
    tag = "triton-2"
    element = torch.int32
    streams = 1
    gap = 0
    has_line = True

    @staticmethod
    def bit_places(bits: int) -> np.ndarray:
        pair, odd = np.divmod(np.arange(UNIT)[:, None], 2)
        field = field_bits(bits)
        word, bit = pair * field // 16, 16 * odd + pair % 2 * 8 + pair // 2 * field % 8
        return np.hstack(
            [
                32 * (low + word * width // field) + bit + word * width % field + np.arange(width)
                for low, width in planes(bits)
            ]
        )

    def interleaved(self, elements: np.ndarray) -> np.ndarray:
        return np.hstack([elements[:, low:][:, :w].ravel() for low, w in planes(self.format.bits)])

    def dealt(self, values: Tensor, codes: bool, undo: bool = False) -> Tensor:
        strips = len(values) // STRIP
        if not codes:
            return (
                values.reshape(strips, 8 if undo else 4, -1, values.shape[1])
                .transpose(1, 2)
                .flatten(0, 2)
            )
        result = values.new_empty(values.shape)
        plain, lanes = (result, values) if undo else (values, result)
        plain, lanes = (t.contiguous().view(torch.int16) for t in (plain, lanes))
        plain = plain.view(strips, 4, 8, -1, 4, 4).permute(0, 3, 2, 5, 1, 4)
        lanes = lanes.view(strips, 8, 4, -1, 4, 4).permute(0, 3, 1, 2, 4, 5)
        copy(*((plain, lanes) if undo else (lanes, plain)))
        return result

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


class FirstTritonLayout(TritonLayout):
    """The bytes in a graph that was exported before release 0.7.0. They are only ever repacked."""

    tag = "triton"

    @staticmethod
    def bit_places(bits: int) -> np.ndarray:
        pair, odd = np.divmod(np.arange(UNIT)[:, None], 2)
        return np.hstack(
            [
                32 * (low + pair * width // 16) + 16 * odd + pair * width % 16 + np.arange(width)
                for low, width in planes(bits)
            ]
        )
