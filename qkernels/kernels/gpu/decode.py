"""The kernel for a few tokens, where reading the weights is all the cost.

The weights are the left operand of `tl.dot`, so that a few tokens fill the narrow side of a
tensor-core tile. A batched dot gives each warp its own run of K, and the warps' sums meet at the
end, with no atomics. Long groups are scaled after their dot, and short ones before it.

It computes `x @ w.dequantize().T`.
"""

import triton
import triton.language as tl

from qkernels.kernels.gpu import unpack
from qkernels.kernels.gpu.routing import checked, route


@triton.jit
def _by_group(tile):
    """[slice, row, group, k] to [slice and group, row, k]"""
    tile = tl.permute(tile, (0, 2, 1, 3))
    return tl.reshape(tile, (tile.shape[0] * tile.shape[1], tile.shape[2], tile.shape[3]))


@triton.jit
def _scaled(sums, term, GAIN: tl.constexpr, WIDE: tl.constexpr):
    """`sums * term * GAIN`, in an order that stays within float32's range."""
    if WIDE and GAIN > 1:
        small = tl.abs(term) < 1
        return sums * tl.where(small, term * GAIN, term) * tl.where(small, 1.0, GAIN)
    else:
        return sums * (term * GAIN)


@triton.jit
def _scaled_after(w, gain, first, k, x, F: tl.constexpr, T: tl.constexpr):
    """[group, row, token]: each group's dot with the bare entries, then its scale and offset."""
    SCALE: tl.constexpr = F.scale
    OFFSET: tl.constexpr = F.offset
    GROUP: tl.constexpr = x.shape[1]
    # A group's sum could overflow before its scale applies, if x has the range of a float32.
    SHRINK: tl.constexpr = 1.0 if x.dtype == tl.float16 else 2.0**-16
    tile = unpack.places(w, first, k, T, T.block_k // max(GROUP, 32), GROUP)
    a = _by_group(unpack.entries(w, first, tile, F, x.dtype, SHRINK, F.middle))
    rows, columns = tl.reshape(tile[1], (1, T.block_n, 1)), tl.reshape(tile[2], (x.shape[0], 1, 1))
    scale = unpack.term(w, rows, columns, F, SCALE)
    total = _scaled(unpack.dot(a, x, None, F.long_entries), scale * gain, 1 / SHRINK, F.wide)
    if len(OFFSET) > 0:
        offset = unpack.term(w, rows, columns, F, OFFSET) + scale * F.middle
        sums = unpack.dot(tl.full(a.shape, SHRINK, x.dtype), x, None, False)
        total += _scaled(sums, offset * gain, 1 / SHRINK, F.wide)
    return total


@triton.jit(do_not_specialize=["M", "E", "share"], do_not_specialize_on_alignment=["pairs_ptr"])
def decode(
    x_ptr,
    y_ptr,
    w_ptr,
    constants,
    pairs_ptr,
    starts_ptr,
    M,
    E,
    share,
    N,
    K,
    F: tl.constexpr,
    T: tl.constexpr,
):
    KIND: tl.constexpr = x_ptr.dtype.element_ty
    RUN: tl.constexpr = T.block_k // T.warps
    DOT: tl.constexpr = RUN if T.scale_first else min(F.group, RUN)  # the weights of one dot
    tiles = tl.num_programs(0) // tl.cdiv(N, T.block_n)
    first = tl.program_id(0) // tiles * T.block_n
    tile = tl.program_id(0) % tiles
    expert, pairs, there = route(tile, pairs_ptr, starts_ptr, M, E, T)
    if T.lanes > 0 and tl.max(there.to(tl.int32)) == 0:
        return
    expert, poison = checked(expert, E, T.route)
    w, line = unpack.locate(w_ptr, constants, expert, N, K, F)
    before, after = unpack.gains(line, F, KIND if T.scale_first else tl.float32)
    offs_k = tl.arange(0, T.block_k // DOT)[:, None, None] * DOT + tl.arange(0, DOT)[:, None]
    x_ptrs = x_ptr + (tl.where(there, pairs, 0) // share * K)[None, None, :] + offs_k
    # A token that is not there reads token 0, which saves a mask, unless most could be missing.
    wanted = there[None, None, :] | (T.block_m > 8)

    acc = tl.zeros((T.block_k // DOT, T.block_n, T.block_m), tl.float32)
    for k in tl.range(0, K, T.block_k, num_stages=T.stages):  # which fetches scales ahead too
        x = tl.load(x_ptrs + k, wanted if T.even else wanted & (offs_k < K - k), 0.0)
        if T.scale_first:
            acc = unpack.dot(unpack.values(w, before, first, k, F, T, KIND, T.warps), x, acc, False)
        else:
            acc += _scaled_after(w, before, first, k, x, F, T)

    offs_n = first + tl.arange(0, T.block_n)[:, None]
    y = tl.sum(acc, axis=0) * (after * poison)
    tl.store(y_ptr + pairs[None, :] * N + offs_n, y.to(KIND), there[None, :] & (offs_n < N))
