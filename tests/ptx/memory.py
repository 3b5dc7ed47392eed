"""Global memory, and the layouts in which Hopper keeps matrices in shared memory."""

import numpy as np
import torch

from ptx.arithmetic import U, decoded, width

GARBAGE = 0x7F


class Global:
    """The tensors' own bytes, at their own addresses."""

    def __init__(self, tensors):
        self.spans = [(t.data_ptr(), t.view(-1).view(torch.uint8).numpy()) for t in tensors]

    def find(self, addresses, size):
        """Some tensor's bytes, and the indices [lane, byte] into them."""
        addresses = addresses.astype(np.int64)
        for start, held in self.spans:
            if start <= addresses.min() and addresses.max() + size <= start + len(held):
                return held, (addresses - start)[:, None] + np.arange(size)
        raise AssertionError("an access is outside every tensor")


def swizzled(addresses, span):
    """Within each `span` bytes, runs of 16 change places by the number of their 128-byte line."""
    return addresses ^ addresses >> 3 & span - 16


def copy_tile(shared, start, x, row, column, rows):
    """What TMA does for a tile of 128 bytes a row. The result is the bytes that it wrote."""
    assert start % 1024 == 0
    part = x[row : row + rows, column : column + 128 // x.itemsize].contiguous().view(torch.uint8)
    tile = np.zeros((rows, 128), np.uint8)
    tile[: len(part), : part.shape[1]] = part
    shared[swizzled(start + np.arange(tile.size), 128)] = tile.ravel()
    return tile.size


def described_matrix(shared, descriptor, rows, kind, transposed):
    """The given rows of a `wgmma` operand, each with 32 bytes of K."""
    start, leading, stride = ((descriptor >> at & 0x3FFF) << 4 for at in (0, 16, 32))
    span, size = (16, 128, 64, 32)[descriptor >> 62], width(kind) // 8
    rows, k = rows[:, None], np.arange(32 // size)
    slow, fast = (k, rows * size) if transposed else (rows, k * size)
    at = start + slow // 8 * stride + slow % 8 * span + fast // span * leading + fast % span
    found = np.ascontiguousarray(shared[swizzled(at, span)[..., None] + np.arange(size)])
    return decoded(found.view(f"u{size}")[..., 0].astype(U), kind).astype(float)
