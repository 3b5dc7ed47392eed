"""Moving bits about within blocks. One description gives vector code for both directions."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, reduce
from itertools import accumulate, zip_longest
from operator import or_
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qkernels.codegen.blockwise import blockwise
from qkernels.codegen.vector import I8, Value, constant, vector

_VECTOR_BYTES = 32


class _Term(NamedTuple):
    """Each of a run of output bytes gets `input[byte] << left >> right & mask`."""

    input: int
    bytes: Sequence[int]
    left: Sequence[int]
    right: Sequence[int]
    mask: Sequence[int]


class BitMap:
    """Blocks of some byte arrays to blocks of others.

    `inputs` and `outputs` are the blocks' sizes. With each side's blocks laid end to end, output
    bit i is input bit `sources[i]`, or zero where that is negative.
    """

    def __init__(self, sources: np.ndarray, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        self.sources, self.inputs, self.outputs = sources.ravel(), tuple(inputs), tuple(outputs)

    @classmethod
    def unpacking(cls, places: np.ndarray, repeats: int = 1) -> "BitMap":
        """Packed numbers to a byte each. Bit b of number i is bit `places[i, b]` of the input."""
        all_places = np.concatenate([places + r * places.size for r in range(repeats)])
        sources = np.pad(all_places, ((0, 0), (0, 8 - places.shape[1])), constant_values=-1)
        return cls(sources, [all_places.size // 8], [len(all_places)])

    @cached_property
    def inverse(self) -> "BitMap":
        sources, (used,) = np.full(8 * sum(self.inputs), -1), np.nonzero(self.sources >= 0)
        sources[self.sources[used]] = used
        return BitMap(sources, self.outputs, self.inputs)

    def __call__(self, *arrays: Tensor) -> list[Tensor]:
        """Tensors of whole blocks, to uint8 [blocks, bytes] for each output."""
        if not arrays[0].is_cpu:
            return self.with_torch(*arrays)
        count = arrays[0].nbytes // self.inputs[0]
        results = [arrays[0].new_empty(count, size, dtype=torch.uint8) for size in self.outputs]
        self._compiled(*(array.contiguous() for array in arrays), *results)
        return results

    def with_torch(self, *arrays: Tensor) -> list[Tensor]:
        """The same on any device."""
        blocks = [
            array.flatten().view(torch.uint8).view(-1, size)
            for array, size in zip(arrays, self.inputs, strict=True)
        ]
        results = [blocks[0].new_zeros(len(blocks[0]), size) for size in self.outputs]
        for result, start in zip(results, accumulate(self.outputs, initial=0), strict=False):
            for term in self._terms(start, result.shape[1]):
                left, right, mask = result.new_tensor(term[2:])
                result |= blocks[term.input][:, list(term.bytes)] << left >> right & mask
        return results

    def _terms(self, start: int, count: int) -> Iterator[_Term]:
        """For `count` output bytes from `start`. Bits that move together share a term."""
        sources = self.sources.reshape(-1, 8)[start : start + count].tolist()
        for index, first in enumerate(accumulate(self.inputs[:-1], initial=0)):
            moves = []
            for bits in sources:
                masks: dict[tuple[int, int, int], int] = defaultdict(int)
                for bit, source in enumerate(bits):
                    byte, left = source // 8 - first, bit - source % 8
                    if 0 <= byte < self.inputs[index]:
                        masks[byte, max(left, 0), max(-left, 0)] |= 1 << bit
                moves.append([(*move, mask) for move, mask in masks.items()])
            for lanes in zip_longest(*moves):
                idle = (*next(filter(None, lanes))[:3], 0)
                yield _Term(index, *zip(*(lane or idle for lane in lanes), strict=True))

    def _picked(self, block: Value, size: int, which: Sequence[int]) -> Value:
        window = min(size, 1 << (max(which) - min(which)).bit_length())
        first = min(min(which), size - window)
        return (block + first).load(vector(I8, window)).pick(at - first for at in which)

    def _moved(self, blocks: Sequence[Value], term: _Term) -> Value:
        found = self._picked(blocks[term.input], self.inputs[term.input], term.bytes)
        left, right, mask = (constant(found.type, numbers) for numbers in term[2:])
        if all(bits.bit_count() < 2 for bits in term.mask):  # a test is cheaper than byte shifts
            return (found & mask << right >> left).equals(0).where(mask & 0, mask)
        return found << left >> right & mask

    def _collected(self, block: Value, sources: np.ndarray) -> Value:
        """Bits that each come from another byte: a comparison of 32 bytes gives them at once."""
        found = self._picked(block, self.inputs[0], (sources // 8).tolist())
        raised = found << constant(found.type, (7 - sources % 8).tolist())
        return (raised < 0).as_bits()

    def _emit(self, *blocks: Value) -> None:
        starts = accumulate(self.outputs, initial=0)
        for out, size, start in zip(blocks[len(self.inputs) :], self.outputs, starts, strict=False):
            for at in range(0, size, _VECTOR_BYTES):
                count = min(_VECTOR_BYTES, size - at)
                terms = list(self._terms(start + at, count))
                sources = self.sources[8 * (start + at) :][: 8 * count]
                within_first = 0 <= sources.min() <= sources.max() < 8 * self.inputs[0]
                if len(terms) >= 8 and within_first:
                    for bit in range(0, 8 * count, 32):
                        (out + at + bit // 8).store(self._collected(blocks[0], sources[bit:][:32]))
                else:
                    nothing = constant(vector(I8, count), 0)
                    (out + at).store(reduce(or_, (self._moved(blocks, t) for t in terms), nothing))

    @cached_property
    def _compiled(self) -> Callable[..., None]:
        variant = (self.sources.tolist(), self.inputs)
        return blockwise(self._emit, variant, self.inputs + self.outputs)
