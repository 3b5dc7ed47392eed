"""The kernel for a few tokens, where reading the weights is all the cost.

The weights are the left operand of `tl.dot`, so that a few tokens fill the narrow side of a
tensor-core tile. A batched dot gives each warp its own run of K, and the warps' sums meet at the
end, with no atomics. Each group's sum is scaled after its dot.

That narrow side has at least eight columns. With fewer tokens, the spare ones take further groups
(`T.spread` in all), each with zeros beside the others' weights, so that no two threads work out the
same scale.

With `T.digits`, the dots are of integers: see `digits`.

It computes `x @ w.dequantize().T`.
"""

import triton
import triton.language as tl

from qkernels.kernels.gpu import digits, fetch, unpack
from qkernels.kernels.gpu.program import columns_of, finish, launch_next, wait
from qkernels.kernels.gpu.routing import checked, route
from qkernels.kernels.gpu.threads import repeated


@triton.jit
def _by_dot(t, T: tl.constexpr, DOT: tl.constexpr):
    """As `entries` gives them, to [dot and warp, row, column]."""
    t = tl.reshape(unpack.operand(t, T), (T.warps, T.block_n, T.run // DOT, DOT))
    return tl.reshape(tl.permute(t, (2, 0, 1, 3)), (T.block_k // DOT, T.block_n, DOT))


@triton.jit
def _by_thread(t, T: tl.constexpr):
    """A dot's result, to [strip, dot, row and column, thread]."""
    DOTS: tl.constexpr = t.shape[0] // T.warps
    t = tl.reshape(t, (DOTS, T.warps, T.strips, 4, 8, t.shape[2] // 8, 4, 2))
    t = tl.permute(t, (2, 0, 3, 5, 7, 1, 4, 6))
    return tl.reshape(t, (T.strips, DOTS, t.shape[3] * 8, 32 * T.warps))


@triton.jit
def _product(a, x, total):
    """`total + a @ x`. A float32 x goes as three bfloat16."""
    if x.dtype == tl.float32:
        for _ in tl.static_range(2):
            part, x = unpack.split(x, tl.bfloat16)
            total = tl.dot(a, part, total)
    return tl.dot(a, x.to(a.dtype), total)


@triton.jit
def _scaled(sums, term, GAIN: tl.constexpr, WIDE: tl.constexpr):
    """`sums * term * GAIN`, in an order that stays within float32's range."""
    if WIDE and GAIN > 1:
        small = tl.abs(term) < 1
        return sums * tl.where(small, term * GAIN, term) * tl.where(small, 1.0, GAIN)
    else:
        return sums * (term * GAIN)


@triton.jit
def step(acc, words, w, gain, x, F: tl.constexpr, T: tl.constexpr):
    """Adds each group's dot with the bare entries, times its scale, and its offset's share."""
    DOT: tl.constexpr = x.shape[1]
    EACH: tl.constexpr = x.shape[2] // 4  # a thread's columns
    HALF: tl.constexpr = tl.float16 if x.dtype == tl.float16 else tl.bfloat16
    # A group's sum could overflow before its scale applies, if x has the range of a float32.
    SHRINK: tl.constexpr = 0 if x.dtype == tl.float16 else 16
    if F.long_entries:
        high, low = unpack.split(unpack.table_of(F, T) * 2.0**-SHRINK, HALF)
        high, low = high.to(tl.uint16, bitcast=True), low.to(HALF).to(tl.uint16, bitcast=True)
        both = unpack.looked_up(high.to(tl.uint32) << 16 | low, words, w, F, T)
        sums = _product(_by_dot(both.to(tl.int16).to(HALF, bitcast=True), T, DOT), x, None)
        a = (both >> 16).to(tl.int16).to(HALF, bitcast=True)
    else:
        a, sums = unpack.entries(words, w, F, T, HALF, SHRINK, F.middle), None
    a = _by_dot(a, T, DOT)
    scale = unpack.scales(words, w, F, T)
    sums = _by_thread(_product(a, x, sums), T)
    total = _scaled(sums, repeated(scale * gain, EACH, T), 2.0**SHRINK, F.wide)
    if F.offsets > 0:
        offset = unpack.offsets(words, w, F, T) + scale * F.middle
        sums = _by_thread(
            _product(tl.broadcast_to(unpack.literal(2.0**-SHRINK, HALF), a.shape), x, None), T
        )
        total += _scaled(sums, repeated(offset * gain, EACH, T), 2.0**SHRINK, F.wide)
    return acc + tl.sum(total, 1)


@triton.jit
def _summed(acc, T: tl.constexpr):
    """[token, row]. Across warps, `tl.sum` is several times slower than adding halves."""
    PARTS: tl.constexpr = T.warps * T.spread * max(1, T.digits)
    if T.digits > 0:  # a thread has already added up its two columns
        acc = tl.reshape(
            tl.permute(tl.join(acc, tl.zeros_like(acc)), (0, 1, 3, 2)), (T.strips, 8, acc.shape[2])
        )
    t = tl.reshape(acc, (T.strips, 4, acc.shape[1] // 8, 2, T.warps, 8, 4))
    t = tl.permute(t, (2, 6, 3, 0, 1, 5, 4))
    t = tl.reshape(t, (T.spread, T.block_m, max(1, T.digits), T.block_n, T.warps))
    t = tl.reshape(tl.permute(t, (1, 3, 0, 2, 4)), (T.block_m * T.block_n * PARTS,))
    for level in tl.static_range(8):
        if 1 << level < PARTS:
            even, odd = tl.split(tl.reshape(t, (t.shape[0] // 2, 2)))
            t = even + odd
    return tl.reshape(t, (T.block_m, T.block_n))


@triton.jit(do_not_specialize=["M", "E", "share"], do_not_specialize_on_alignment=["pairs_ptr"])
def decode(
    x_ptr,
    y_ptr,
    parts_ptr,
    w_ptr,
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
    DOT: tl.constexpr = min(F.group * T.spread, T.run)  # the weights of one dot
    WIDTH: tl.constexpr = T.block_m * max(1, T.digits)  # the columns of one group
    tiles = tl.num_programs(0) // tl.cdiv(N, T.block_n)
    first = tl.program_id(0) // tiles * T.block_n
    tile, part = tl.program_id(0) % tiles, tl.program_id(1)
    columns = tl.arange(0, WIDTH * T.spread)
    start, end = columns_of(part, K, T)
    if (
        T.prefetch
    ):  # the L2 cache is coherent, so this is safe even if the weights are being written
        w, _ = fetch.locate(w_ptr, 0, N, K, F)
        fetch.prefetch(w, first, start, T.stages * T.block_k, F, T)
    wait(T)
    if T.digits > 0:  # x has a row for each digit, and all are in one tile
        expert, pairs, there = 0, columns % WIDTH, columns % WIDTH < M * T.digits
    else:
        expert, pairs, there = route(tile, columns % WIDTH, pairs_ptr, starts_ptr, M, E, T)
    if T.lanes > 0 and tl.max(there.to(tl.int32)) == 0:
        return
    expert, poison = checked(expert, E, T.route)
    w, line = fetch.locate(w_ptr, expert, N, K, F)
    gain, _ = fetch.gains(line, F, tl.float32)
    dots, inner = tl.arange(0, T.block_k // DOT)[:, None, None], tl.arange(0, DOT)[:, None]
    offs_k = dots % T.warps * T.run + dots // T.warps * DOT + inner
    x_ptrs = x_ptr + (tl.where(there, pairs, 0) // share * K)[None, None, :] + offs_k
    wanted = there[None, None, :] & (inner // (DOT // T.spread) == columns // WIDTH)

    acc = tl.zeros((T.strips, 4 if T.digits > 0 else WIDTH * T.spread, 32 * T.warps), tl.float32)
    for k in tl.range(start, end, T.block_k, num_stages=T.stages):  # which fetches scales ahead too
        x = tl.load(x_ptrs + k, wanted if T.even else wanted & (offs_k < K - k), 0.0)
        words = fetch.tile(w, first, k, F, T)
        if T.digits > 0:
            steps = digits.steps_at(x_ptr, M, w, k, F, T)
            sums = tl.dot(_by_dot(digits.bytes_of(words, w, F, T), T, DOT), x, out_dtype=tl.int32)
            acc += tl.sum(digits.scaled(_by_thread(sums, T), steps, words, w, F, T), 1)
        else:
            acc = step(acc, words, w, gain, x, F, T)
    if T.prefetch:
        launch_next(T)

    _, pairs, there = route(tile, tl.arange(0, T.block_m), pairs_ptr, starts_ptr, M, E, T)
    y = _summed(acc, T) * poison
    finish(y_ptr, parts_ptr, y, pairs, there, first, part if T.splits > 1 else -1, 0, M, N, T)
