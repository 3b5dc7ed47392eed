"""A q5_k matrix-vector product over ggml's own blocks, in Triton, with narrow loads or wide ones.

A warp has a row, or two, and each thread a sub-block of 32 weights at a time.
"""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qkernels.kernels.gpu.offline import dump

_WARPS = tl.constexpr(4)


@triton.jit
def _words(base, at, WIDE: tl.constexpr):
    """Four words, at `at` times 128 bits. This is all that the two kernels differ in."""
    first = base + 4 * at
    if WIDE:
        words = tl.load(first[:, None] + tl.arange(0, 4))
        even, odd = tl.split(tl.reshape(words, (32 * _WARPS, 2, 2)))
        a, c = tl.split(even)
        b, d = tl.split(odd)
        return a, b, c, d
    else:
        return tl.load(first), tl.load(first + 1), tl.load(first + 2), tl.load(first + 3)


@triton.jit
def _dot4(a, b, total, NVIDIA: tl.constexpr):
    """`total` plus the products of four signed bytes."""
    if NVIDIA:
        asm: tl.constexpr = "dp4a.s32.s32 $0, $1, $2, $3;"
        return tl.inline_asm_elementwise(asm, "=r,r,r,r", [a, b, total], tl.int32, True, 1)
    else:
        for shift in tl.static_range(0, 32, 8):
            total += (a << shift >> 24) * (b << shift >> 24)
        return total


@triton.jit
def _half(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _sub_block(w_ptr, block, j, x, step, x_sum, total, WIDE: tl.constexpr, NVIDIA: tl.constexpr):
    halves, a, b, c = _words(w_ptr, block, WIDE)
    scale = tl.where(j < 4, a & 0x3F3F3F3F, c & 0x0F0F0F0F | a >> 2 & 0x30303030) >> j % 4 * 8 & 63
    least = tl.where(j < 4, b & 0x3F3F3F3F, c >> 4 & 0x0F0F0F0F | b >> 2 & 0x30303030) >> j % 4 * 8
    dot = tl.zeros_like(j)
    for part in tl.static_range(2):
        high = _words(w_ptr, block + 1 + part, WIDE)
        low = _words(w_ptr, block + 3 + j // 2 * 2 + part, WIDE)
        for i in tl.static_range(4):
            codes = low[i] >> j % 2 * 4 & 0x0F0F0F0F | (high[i] >> j & 0x01010101) << 4
            dot = _dot4(codes, x[4 * part + i], dot, NVIDIA)
    total = tl.fma((dot * scale).to(tl.float32), _half(halves) * step, total)
    return tl.fma(-_half(halves >> 16) * (least & 63).to(tl.float32), x_sum, total)


@triton.jit
def _product(x_ptr, y_ptr, w_ptr, N, K, ROWS: tl.constexpr, WIDE: tl.constexpr, NV: tl.constexpr):
    thread, floats = tl.arange(0, 32 * _WARPS), (x_ptr + K // 4).to(tl.pointer_type(tl.float32))
    first = (tl.program_id(0) * _WARPS + thread // 32).to(tl.int64) * ROWS
    blocks = K // 256 * 11  # of a row, in 128 bits
    one, two = tl.zeros((32 * _WARPS,), tl.float32), tl.zeros((32 * _WARPS,), tl.float32)
    for start in range(0, K // 32, 32):
        there = start + thread % 32 < K // 32
        group = tl.minimum(start + thread % 32, K // 32 - 1)
        x = _words(x_ptr, 2 * group, WIDE) + _words(x_ptr, 2 * group + 1, WIDE)
        step = tl.load(floats + 2 * group, there, 0.0)
        x_sum = tl.load(floats + 2 * group + 1, there, 0.0)
        block = tl.minimum(first, N - 1) * blocks + group // 8 * 11
        one = _sub_block(w_ptr, block, group % 8, x, step, x_sum, one, WIDE, NV)
        if ROWS == 2:
            block = tl.minimum(first + 1, N - 1) * blocks + group // 8 * 11
            two = _sub_block(w_ptr, block, group % 8, x, step, x_sum, two, WIDE, NV)
    rows = (tl.program_id(0) * _WARPS + tl.arange(0, _WARPS)) * ROWS
    tl.store(y_ptr + rows, tl.sum(tl.reshape(one, (_WARPS, 32)), axis=1), rows < N)
    if ROWS == 2:
        tl.store(y_ptr + rows + 1, tl.sum(tl.reshape(two, (_WARPS, 32)), axis=1), rows + 1 < N)


@triton.jit
def _round(x_ptr, out_ptr, K):
    """K int8, and then each group's step and sum."""
    groups = tl.program_id(0) * 8 + tl.arange(0, 8)
    at = groups[:, None] * 32 + tl.arange(0, 32)
    x = tl.load(x_ptr + at)
    step = tl.maximum(tl.max(tl.abs(x), axis=1) / 127, 2.0**-120)
    integers = tl.floor(x / step[:, None] + 0.5)
    tl.store(out_ptr.to(tl.pointer_type(tl.int8)) + at, integers.to(tl.int8))
    floats = (out_ptr + K // 4).to(tl.pointer_type(tl.float32))
    tl.store(floats + 2 * groups, step)
    tl.store(floats + 2 * groups + 1, tl.sum(integers, axis=1) * step)


def loads(compiled: Any, rows: int) -> dict[int, int]:
    """For one pass of a thread, however often the assembler has unrolled the loop."""
    text = dump(compiled, "-sass")
    passes = text.count("IDP.4A") // (8 * rows)
    sizes = Counter(int(size or 32) for size in re.findall(r"LDG\.E(?:\.(\d+))?", text))
    return {size: count // passes for size, count in sorted(sizes.items())}


def kernel(
    n: int, k: int, rows: int, wide: bool, blocks: Tensor
) -> tuple[Callable[[Tensor, Tensor], Tensor], dict[int, int] | None]:
    nvidia, programs = blocks.is_cuda and not torch.version.hip, -(-n // (_WARPS.value * rows))

    def launch(x: Tensor, blocks: Tensor) -> tuple[Tensor, Any]:
        rounded, y = x.new_empty(k // 4 + k // 16, dtype=torch.int32), x.new_empty(1, n)
        _round[k // 256,](x, rounded, k)
        return y, _product[programs,](
            rounded, y, blocks.view(torch.int32), n, k, rows, wide, nvidia
        )

    counts = (
        loads(launch(torch.ones(1, k, device=blocks.device), blocks)[1], rows) if nvidia else None
    )
    return lambda x, blocks: launch(x, blocks)[0], counts
