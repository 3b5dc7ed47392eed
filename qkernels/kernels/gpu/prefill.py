"""The kernels for many tokens, where the tensor cores are the limit.

Each tile of weights is dequantized in registers, to the type of x, and is the left operand of the
dot: that is the one that Hopper's tensor cores take from registers.
"""

import triton
import triton.language as tl

from qkernels.kernels.gpu import fetch, unpack
from qkernels.kernels.gpu.program import assigned, finish, store, wait
from qkernels.kernels.gpu.routing import checked, route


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


@triton.jit(
    do_not_specialize=["M", "E", "share", "tiles", "whole"],
    do_not_specialize_on_alignment=["pairs_ptr"],
)
def prefill(
    x_ptr,
    y_ptr,
    parts_ptr,
    w_ptr,
    pairs_ptr,
    starts_ptr,
    M,
    E,
    share,
    tiles,
    whole,
    N,
    K,
    F: tl.constexpr,
    T: tl.constexpr,
):
    """`x @ w.dequantize().T`"""
    KIND: tl.constexpr = x_ptr.dtype.element_ty
    tile, first, start, end, part = assigned(tl.program_id(0), tiles, whole, K, T)
    wait(T)
    expert, pairs, there = route(tile, tl.arange(0, T.block_m), pairs_ptr, starts_ptr, M, E, T)
    if T.lanes > 0 and tl.max(there.to(tl.int32)) == 0:
        return
    expert, poison = checked(expert, E, T.route)
    w, line = fetch.locate(w_ptr, expert, N, K, F)
    before, after = fetch.gains(line, F, KIND)
    offs_k = tl.arange(0, T.block_k)[:, None]
    # A token that is not there reads token 0, which saves a mask in the loop.
    x_ptrs = x_ptr + (tl.where(there, pairs, 0) // share * K)[None, :] + offs_k

    acc = tl.zeros((T.block_n, T.block_m), tl.float32)
    for k in tl.range(start, end, T.block_k, num_stages=T.stages):
        x = tl.load(x_ptrs + k) if T.even else tl.load(x_ptrs + k, offs_k + k < K, 0.0)
        acc = _dot(unpack.values(fetch.tile(w, first, k, F, T), w, before, F, T, KIND), x, acc, T)

    y = tl.trans(acc * (after * poison))
    finish(y_ptr, parts_ptr, y, pairs, there, first, part, whole, M, N, T)


@triton.jit(do_not_specialize=["M", "E", "share"], do_not_specialize_on_alignment=["pairs_ptr"])
def backward(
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
    """`x @ w.dequantize()`, in the order of the stored columns: x is the output's gradient."""
    KIND: tl.constexpr = x_ptr.dtype.element_ty
    columns = tl.cdiv(K, T.block_k)
    tile, k = tl.program_id(0) // columns, tl.program_id(0) % columns * T.block_k
    wait(T)
    expert, pairs, there = route(tile, tl.arange(0, T.block_m), pairs_ptr, starts_ptr, M, E, T)
    expert, poison = checked(expert, E, T.route)
    w, line = fetch.locate(w_ptr, expert, N, K, F)
    before, after = fetch.gains(line, F, KIND)

    acc = tl.zeros((T.block_k, T.block_m), tl.float32)
    for first in range(0, N, T.block_n):
        offs_n = first + tl.arange(0, T.block_n)[:, None]
        x = tl.load(x_ptr + pairs[None, :] * N + offs_n, there[None, :] & (offs_n < N), 0.0)
        a = unpack.values(fetch.tile(w, first, k, F, T), w, before, F, T, KIND)
        acc = _dot(tl.trans(a), x, acc, T)

    store(y_ptr, tl.trans(acc * (after * poison)), pairs, there, k, K, T)


@triton.jit
def _shrinkage(line, KIND: tl.constexpr):
    """A power of two, mostly 1, over which every weight is within the range of KIND."""
    if tl.float16 == KIND:
        needed = tl.maximum(tl.abs(tl.load(line)) / tl.load(line + 1), 1.0)
        return (needed.to(tl.int32, bitcast=True) + 0x7FFFFF & 0x7F800000).to(
            tl.float32, bitcast=True
        )
    else:
        return 1.0


@triton.jit
def dequantize(dense_ptr, w_ptr, N, K, F: tl.constexpr, T: tl.constexpr):
    """The stored columns of `w.dequantize()`, over their `_shrinkage`, for a dense matmul."""
    KIND: tl.constexpr = dense_ptr.dtype.element_ty
    columns = tl.cdiv(K, T.block_k)
    first, k = tl.program_id(0) // columns * T.block_n, tl.program_id(0) % columns * T.block_k
    wait(T)
    w, line = fetch.locate(w_ptr, 0, N, K, F)
    gain = fetch.gains(line, F, tl.float32)[0] / _shrinkage(line, KIND)
    a = unpack.values(fetch.tile(w, first, k, F, T), w, gain, F, T, KIND)
    rows = first + tl.arange(0, T.block_n).to(tl.int64)
    store(dense_ptr, a, rows, rows < N, k, K, T)


@triton.jit(do_not_specialize=["M"])
def unshrink(y_ptr, w_ptr, M, N, K, F: tl.constexpr, T: tl.constexpr):
    """After the dense matmul. Only the device knows whether there is anything to do."""
    wait(T)
    factor = _shrinkage(fetch.locate(w_ptr, 0, N, K, F)[1], tl.float16)
    if factor != 1:
        size = tl.cast(M, tl.int64) * N
        for start in range(tl.program_id(0) * 1024, size, tl.num_programs(0) * 1024):
            at = start + tl.arange(0, 1024)
            y = tl.load(y_ptr + at, at < size).to(tl.float32) * factor
            tl.store(y_ptr + at, y.to(tl.float16), at < size)
