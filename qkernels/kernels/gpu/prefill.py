"""The kernels for many tokens, where the tensor cores are the limit.

Each tile of weights is dequantized in registers, to the type of x, and is the left operand of the
dot: that is the one that Hopper's tensor cores take from registers.
"""

import triton
import triton.language as tl

from qkernels.kernels.gpu import unpack
from qkernels.kernels.gpu.program import begin, finish, wait
from qkernels.kernels.gpu.routing import checked, route

_NEIGHBOURS = tl.constexpr(8)
"""Tiles of tokens that go through the weights together, so that both stay in the L2 cache."""


@triton.jit
def _dot(a, x, total, T: tl.constexpr):
    """`total + a @ x`. A tensor core reads 11 bits of a float32, so those go in two parts."""
    if x.dtype == tl.float32:
        a, rest = unpack.split(a, tl.float32)
        total = tl.dot(rest, x, total)
        x, low = unpack.split(x, tl.float32)
        total = tl.dot(a, low, total)
    total = tl.dot(a, x, total)
    if T.generation == 9:
        # This emits nothing, but a use of the sums makes Triton wait for them here. Otherwise 3.6
        # unpacks the next tile into registers that Hopper's tensor cores are still reading
        # (github.com/triton-lang/triton/issues/9433), and later releases wait after every step.
        total = tl.inline_asm_elementwise("// $0 $1", "=r,0", [total], tl.float32, True, 1)
    return total


@triton.jit(do_not_specialize=["M", "E", "share"], do_not_specialize_on_alignment=["pairs_ptr"])
def prefill(
    x_ptr,
    y_ptr,
    w_ptr,
    table,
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
    """`x @ w.dequantize().T`"""
    KIND: tl.constexpr = x_ptr.dtype.element_ty
    columns = tl.cdiv(N, T.block_n)
    tiles, program = tl.num_programs(0) // columns, tl.program_id(0)
    tile, column = tl.swizzle2d(program // columns, program % columns, tiles, columns, _NEIGHBOURS)
    start, end = begin(K, T)
    expert, pairs, there = route(tile, tl.arange(0, T.block_m), pairs_ptr, starts_ptr, M, E, T)
    if T.lanes > 0 and tl.max(there.to(tl.int32)) == 0:
        return
    expert, poison = checked(expert, E, T.route)
    w, line = unpack.locate(w_ptr, table, expert, N, K, F)
    before, after = unpack.gains(line, F, KIND)
    first, offs_k = column * T.block_n, tl.arange(0, T.block_k)[:, None]
    # A token that is not there reads token 0, which saves a mask in the loop.
    x_ptrs = x_ptr + (tl.where(there, pairs, 0) // share * K)[None, :] + offs_k

    acc = tl.zeros((T.block_n, T.block_m), tl.float32)
    for k in tl.range(start, end, T.block_k, num_stages=T.stages):
        x = tl.load(x_ptrs + k) if T.even else tl.load(x_ptrs + k, offs_k + k < K, 0.0)
        acc = _dot(unpack.values(w, before, first, k, F, T, KIND), x, acc, T)

    finish(y_ptr, tl.trans(acc * (after * poison)), pairs, there, first, M, N, T)


@triton.jit(do_not_specialize=["M", "E", "share"], do_not_specialize_on_alignment=["pairs_ptr"])
def backward(
    x_ptr,
    y_ptr,
    w_ptr,
    table,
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
    """`x @ w.dequantize()`, in the order of the stored columns: x is the output's gradient."""
    KIND: tl.constexpr = x_ptr.dtype.element_ty
    columns = tl.cdiv(K, T.block_k)
    tile, k = tl.program_id(0) // columns, tl.program_id(0) % columns * T.block_k
    wait(T)
    expert, pairs, there = route(tile, tl.arange(0, T.block_m), pairs_ptr, starts_ptr, M, E, T)
    expert, poison = checked(expert, E, T.route)
    w, line = unpack.locate(w_ptr, table, expert, N, K, F)
    before, after = unpack.gains(line, F, KIND)

    acc = tl.zeros((T.block_k, T.block_m), tl.float32)
    for first in range(0, N, T.block_n):
        offs_n = first + tl.arange(0, T.block_n)[:, None]
        x = tl.load(x_ptr + pairs[None, :] * N + offs_n, there[None, :] & (offs_n < N), 0.0)
        a = unpack.values(w, before, first, k, F, T, KIND)
        acc = _dot(tl.trans(a), x, acc, T)

    finish(y_ptr, tl.trans(acc * (after * poison)), pairs, there, k, M, K, T)


@triton.jit(do_not_specialize=["M", "E", "share"], do_not_specialize_on_alignment=["pairs_ptr"])
def dequantize(
    x_ptr,
    y_ptr,
    w_ptr,
    table,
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
    """The stored columns of `w.dequantize()`, for a dense matmul. x gives only the type."""
    columns = tl.cdiv(K, T.block_k)
    first, k = tl.program_id(0) // columns * T.block_n, tl.program_id(0) % columns * T.block_k
    wait(T)
    w, line = unpack.locate(w_ptr, table, 0, N, K, F)
    gain, _ = unpack.gains(line, F, tl.float32)
    a = unpack.values(w, gain, first, k, F, T, x_ptr.dtype.element_ty)
    offs_n, offs_k = first + tl.arange(0, T.block_n)[:, None], k + tl.arange(0, T.block_k)[None, :]
    tl.store(y_ptr + offs_n.to(tl.int64) * K + offs_k, a, (offs_n < N) & (offs_k < K))
