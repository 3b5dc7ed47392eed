"""The kernels for `activations="int8-token"`: both sides rounded to int8, one step for each row.

Real activations have a few huge columns, which would take a token's whole range. So each 64 columns
of x and of the weight are first rotated by one Hadamard matrix, which keeps their product.

A row's step follows from its peak after the rotation. So the weight is read twice: `round_weights`
first finds the peaks, and then writes the int8 matrix. K is padded with zeros to a multiple of 128.
"""

import triton
import triton.language as tl

from qkernels.kernels.gpu import configs, fetch, unpack
from qkernels.kernels.gpu.program import assigned, store, wait
from qkernels.kernels.gpu.threads import arange

BLOCK = tl.constexpr(64)
PADDING = tl.constexpr(configs.INT8_PADDING)
PARTS = tl.constexpr(8)
"""Programs that share a block of rows. Each writes the peaks of its own columns."""


@triton.jit
def hadamard(KIND: tl.constexpr, T: tl.constexpr):
    """Sylvester's matrix over 64, so that no sum can overflow, with some rows negated.

    Their signs are a bent function of the row, which spreads a constant evenly over the columns.
    """
    row, column = arange(BLOCK, T)[:, None], arange(BLOCK, T)[None, :]
    bits = row & column ^ row & row >> 3
    bits ^= bits >> 3
    return ((1 - 2 * ((bits ^ bits >> 1 ^ bits >> 2) & 1)).to(tl.float32) / BLOCK).to(KIND)


@triton.jit
def _raised(peaks, rotated):
    return tl.maximum(peaks, tl.abs(rotated), tl.PropagateNan.ALL)


@triton.jit
def _bits(peaks):
    """As integers they keep their order, and NaN is the greatest. `tl.max` would drop it."""
    return peaks.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _step(peak_bits):
    return tl.maximum(peak_bits, 8 << 23).to(tl.float32, bitcast=True) / 127


@triton.jit
def row_steps(peaks_ptr, rows, N):
    pointers = peaks_ptr + tl.minimum(rows, N - 1) * PARTS
    peaks = tl.load(pointers)
    for part in tl.static_range(1, PARTS):
        peaks = tl.maximum(peaks, tl.load(pointers + part))
    return _step(peaks)


@triton.jit
def rounded(rotated, over_step):
    """int8 [row, 64]. The columns change places, so that a thread's sums are its next operand."""
    integers = unpack.nearest(rotated * over_step).to(tl.int8)
    integers = tl.reshape(integers, (rotated.shape[0], 4, 2, 4, 2))
    return tl.reshape(tl.permute(integers, (0, 1, 3, 2, 4)), rotated.shape)


@triton.jit
def unscaled(sums, token_steps, weight_steps):
    return sums.to(tl.float32) * BLOCK * (token_steps * weight_steps)


@triton.jit
def _rotated_token(x_ptr, at, K, matrix):
    x = tl.load(x_ptr + at, at < K, 0.0)
    if x.dtype == tl.float32:  # the very largest would round to infinity
        x = tl.where(tl.abs(x) > 3e38, x * (1 - 2.0**-8), x)
    return tl.dot(x.to(matrix.dtype), matrix)


@triton.jit
def round_tokens(x_ptr, out_ptr, steps_ptr, K, ROWS: tl.constexpr, T: tl.constexpr):
    """A program takes one token, as a matrix of 64 columns, and ROWS of its rows at a time."""
    token, padded = tl.program_id(0).to(tl.int64), tl.cdiv(K, PADDING) * PADDING
    at = tl.arange(0, ROWS)[:, None] * BLOCK + tl.arange(0, BLOCK)
    matrix = hadamard(tl.float16 if x_ptr.dtype.element_ty == tl.float16 else tl.bfloat16, T)
    x_ptr += token * K
    wait(T)
    peaks = tl.zeros((ROWS, BLOCK), tl.float32)
    for k in range(0, K, ROWS * BLOCK):
        peaks = _raised(peaks, _rotated_token(x_ptr, k + at, K, matrix))
    step = _step(tl.max(_bits(peaks)))
    tl.store(steps_ptr + token, step)
    for k in range(0, padded, ROWS * BLOCK):
        integers = rounded(_rotated_token(x_ptr, k + at, K, matrix), 1 / step)
        tl.store(out_ptr + token * padded + k + at, integers, k + at < padded)


@triton.jit
def round_weights(
    w_ptr,
    peaks_ptr,
    out_ptr,
    steps_ptr,
    N,
    K,
    PEAKS: tl.constexpr,
    F: tl.constexpr,
    T: tl.constexpr,
):
    """With PEAKS, it only writes them: int32 [N, PARTS], the bits of a float32."""
    first, part = tl.program_id(0) * T.block_n, tl.program_id(1)
    padded = tl.cdiv(K, PADDING) * PADDING
    each = tl.cdiv(padded, PARTS * BLOCK) * BLOCK
    rows, matrix = first + tl.arange(0, T.block_n), hadamard(tl.bfloat16, T)
    wait(T)
    w, line = fetch.locate(w_ptr, 0, N, K, F)
    gain, _ = fetch.gains(line, F, tl.bfloat16)
    if PEAKS:
        peaks = tl.zeros((T.block_n, BLOCK), tl.float32)
    else:
        steps = row_steps(peaks_ptr, rows, N)
        tl.store(steps_ptr + rows, steps, (rows < N) & (part == 0))
        over_step = 1 / steps[:, None]
        out_ptrs = out_ptr + rows[:, None].to(tl.int64) * padded + tl.arange(0, BLOCK)
    end = tl.minimum(part * each + each, padded)
    for k in tl.range(part * each, end, BLOCK, num_stages=T.stages):
        a = unpack.values(fetch.tile(w, first, k, F, T), w, gain, F, T, tl.bfloat16)
        if PEAKS:
            peaks = _raised(peaks, tl.dot(a, matrix))
        else:
            tl.store(out_ptrs + k, rounded(tl.dot(a, matrix), over_step), rows[:, None] < N)
    if PEAKS:
        tl.store(peaks_ptr + rows * PARTS + part, tl.max(_bits(peaks), 1), rows < N)


@triton.jit(do_not_specialize=["M"])
def int8_matmul(x_ptr, x_steps_ptr, w_ptr, w_steps_ptr, y_ptr, M, N, K, T: tl.constexpr):
    """The product of what `round_tokens` and `round_weights` wrote. K is the padded one."""
    tiles, blocks = tl.cdiv(M, T.block_m), tl.cdiv(N, T.block_n)
    tile, first, _, _, _ = assigned(tl.program_id(0), tiles, blocks, K, T)
    tokens = tile.to(tl.int64) * T.block_m + tl.arange(0, T.block_m)
    rows, offs_k = first + tl.arange(0, T.block_n), tl.arange(0, T.block_k)
    # Past the last token or row that one is read again, which saves masks in the loop.
    x_at = (
        tl.minimum(tl.arange(0, T.block_m), M - 1 - tile * T.block_m)[:, None] * K + offs_k[None, :]
    )
    w_at = tl.minimum(tl.arange(0, T.block_n), N - 1 - first)[None, :] * K + offs_k[:, None]
    x_ptr += tile.to(tl.int64) * T.block_m * K
    w_ptr += first.to(tl.int64) * K
    wait(T)
    acc = tl.zeros((T.block_m, T.block_n), tl.int32)
    for k in range(0, K, T.block_k):
        acc = tl.dot(tl.load(x_ptr + k + x_at), tl.load(w_ptr + k + w_at), acc, out_dtype=tl.int32)
    x_steps, w_steps = (
        tl.load(x_steps_ptr + tokens, tokens < M),
        tl.load(w_steps_ptr + rows, rows < N),
    )
    y = unscaled(acc, x_steps[:, None], w_steps[None, :])
    store(y_ptr, y, tokens, tokens < M, first, N, T)
