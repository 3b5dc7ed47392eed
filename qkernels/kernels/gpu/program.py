"""What every product's program does around its loop: its start, its share of the work, its store.

Where tiles are too few to fill the GPU, `T.splits` programs share each one (split-K). They write
float32 parts, and `add_splits` sums those in a fixed order.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from qkernels.kernels.gpu.threads import arange

DEPENDENT_LAUNCH = tl.constexpr(9)
"""From this generation on, a kernel is launched as the one before it ends, and waits for its
stores. Letting it start much sooner would crowd its programs onto the multiprocessors that are
free."""
_NEIGHBOURS = tl.constexpr(8)
"""Tiles of tokens that go through the weights together, so that both stay in the L2 cache."""


@triton.jit
def wait(T: tl.constexpr):
    """Before any load."""
    if T.generation >= DEPENDENT_LAUNCH:
        gdc_wait()


@triton.jit
def launch_next(T: tl.constexpr):
    """Once every program has got here, the next kernel may start, and run as far as its `wait`."""
    if T.generation >= DEPENDENT_LAUNCH:
        gdc_launch_dependents()


@triton.jit
def columns_of(part, K, T: tl.constexpr):
    """The first column of a part of K, and the one past its last. The last parts may be empty."""
    if T.splits == 1:
        return 0, K
    else:
        each = tl.cdiv(K, T.block_k * T.splits) * T.block_k
        return part * each, tl.minimum(part * each + each, K)


@triton.jit
def assigned(item, tiles, whole, K, T: tl.constexpr):
    """An item of work: its tile of tokens, its first row, its columns, and its part of the tile.

    There are `tiles` tiles of tokens for each block of rows. Those of the first `whole` blocks come
    first, and are not split: their part is -1. The others are split, to fill the last wave.
    """
    blocks = tl.maximum(whole, 1)
    last = tiles * blocks - 1
    at = tl.minimum(item, last)
    tile, block = tl.swizzle2d(at // blocks, at % blocks, tiles, blocks, _NEIGHBOURS)
    if T.splits == 1:
        return tile, block * T.block_n, 0, K, -1
    else:
        tail = item - tiles * whole
        part = tl.where(tail < 0, -1, tail // tiles % T.splits)
        start, end = columns_of(tl.maximum(part, 0), K, T)
        tile = tl.where(tail < 0, tile, tail % tiles)
        block = tl.where(tail < 0, block, whole + tail // (tiles * T.splits))
        return tile, block * T.block_n, start, tl.where(tail < 0, K, end), part


@triton.jit
def store(y_ptr, y, pairs, there, first, N, T: tl.constexpr):
    """Stores y [pair, column], whose columns start at `first`."""
    columns = (first + arange(y.shape[1], T))[None, :]
    pointers = y_ptr + pairs[:, None] * N + columns
    tl.store(pointers, y.to(y_ptr.dtype.element_ty), there[:, None] & (columns < N))


@triton.jit
def _split_width(whole, N, T: tl.constexpr):
    """In whole blocks, so that the stores are wide whatever N is."""
    return (tl.cdiv(N, T.block_n) - whole) * T.block_n


@triton.jit
def finish(y_ptr, parts_ptr, y, pairs, there, first, part, whole, M, N, T: tl.constexpr):
    """Stores a result, or a part of one: [part, pair, column of the blocks that are split]."""
    if T.splits > 1 and part >= 0:
        # The parts are of one wave of tiles, so 32 bits index them. That saves registers.
        rows, width = pairs.to(tl.int32) + part * M, _split_width(whole, N, T)
        store(parts_ptr, y, rows, there, first - whole * T.block_n, width, T)
    else:
        store(y_ptr, y, pairs, there, first, N, T)


SUMS = tl.constexpr(512)
"""For each program of `add_splits`."""


@triton.jit(do_not_specialize=["M", "whole"])
def add_splits(parts_ptr, y_ptr, M, whole, N, T: tl.constexpr):
    width = _split_width(whole, N, T)
    blocks = tl.cdiv(width, SUMS)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * SUMS + tl.arange(0, SUMS)
    wait(T)
    if T.prefetch:
        launch_next(T)
    total = tl.zeros((SUMS,), tl.float32)
    for part in tl.static_range(T.splits):
        total += tl.load(
            parts_ptr + (row + tl.cast(M, tl.int64) * part) * width + columns, columns < width
        )
    y_ptr += row * N + whole * T.block_n
    tl.store(y_ptr + columns, total.to(y_ptr.dtype.element_ty), columns < N - whole * T.block_n)
