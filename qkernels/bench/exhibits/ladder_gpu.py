"""The GEMV ladder's lower rungs in Triton."""

import triton
import triton.language as tl


@triton.jit
def naive_float32(N, K, x_ptr, y_ptr, w_ptr, ROWS: tl.constexpr):
    """A thread for each row, one number at a time. Neighbouring threads read a row apart."""
    rows = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), N - 1).to(tl.int64)
    acc = tl.zeros((ROWS,), tl.float32)
    for k in range(K):
        acc += tl.load(w_ptr + rows * K + k) * tl.load(x_ptr + k)
    tl.store(y_ptr + rows, acc)


@triton.jit
def optimised_float32(N, K, x_ptr, y_ptr, w_ptr, ROWS: tl.constexpr):
    """The threads share a few rows. Neighbours read neighbouring 128 bits, and sum at the end."""
    rows = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), N - 1).to(tl.int64)
    acc = tl.zeros((ROWS, 512), tl.float32)
    for k in range(0, K, 512):
        offs_k = k + tl.arange(0, 512)[None, :]
        w = tl.load(w_ptr + rows[:, None] * K + offs_k, offs_k < K, 0.0)
        acc += w * tl.load(x_ptr + offs_k, offs_k < K, 0.0)
    tl.store(y_ptr + rows, tl.sum(acc, axis=1))


@triton.jit
def naive_int4(N, K, x_ptr, y_ptr, codes_ptr, scales_ptr, ROWS: tl.constexpr):
    """As the first rung, but each weight is half a byte, times its group's scale."""
    rows = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), N - 1).to(tl.int64)
    acc = tl.zeros((ROWS,), tl.float32)
    for k in range(K):
        code = tl.load(codes_ptr + rows * (K // 2) + k // 2).to(tl.int32) >> k % 2 * 4 & 15
        weight = (code - 8) * tl.load(scales_ptr + rows * (K // 128) + k // 128)
        acc += weight * tl.load(x_ptr + k)
    tl.store(y_ptr + rows, acc)
