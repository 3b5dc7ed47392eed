"""What every product's program does around its loop: its start, its share of K, and its store.

Where there are too few tiles to fill the GPU, `T.splits` programs share each one. They write
float32, and `add_splits` sums that in a fixed order.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

EARLY = tl.constexpr(9)
"""From this generation on, a kernel is launched as the one before it ends, and waits for its
stores. Letting it start sooner would crowd its programs onto the multiprocessors that are free."""


@triton.jit
def wait(T: tl.constexpr):
    """Before any load."""
    if T.generation >= EARLY:
        gdc_wait()


@triton.jit
def begin(K, T: tl.constexpr):
    """The first column of this program and the one past its last. Call it before any load."""
    wait(T)
    if T.splits == 1:
        return 0, K
    else:
        each = tl.cdiv(K, T.block_k * T.splits) * T.block_k
        start = tl.program_id(1) * each
        return start, tl.minimum(start + each, K)


@triton.jit
def finish(y_ptr, y, pairs, there, first, M, N, T: tl.constexpr):
    """Stores y [pair, column], whose columns start at `first`."""
    columns = first + tl.arange(0, y.shape[1])
    rows = pairs + tl.program_id(1).to(tl.int64) * M if T.splits > 1 else pairs
    y = y.to(y_ptr.dtype.element_ty)
    tl.store(y_ptr + rows[:, None] * N + columns, y, there[:, None] & (columns < N))


SUMS = 512
"""For each program of `add_splits`."""


@triton.jit(do_not_specialize=["M"])
def add_splits(parts_ptr, y_ptr, M, N, SUMS: tl.constexpr, T: tl.constexpr):
    at, size = tl.program_id(0).to(tl.int64) * SUMS + tl.arange(0, SUMS), tl.cast(M, tl.int64) * N
    wait(T)
    total = tl.zeros((SUMS,), tl.float32)
    for split in tl.static_range(T.splits):
        total += tl.load(parts_ptr + split * size + at, at < size)
    tl.store(y_ptr + at, total.to(y_ptr.dtype.element_ty), at < size)
