"""The Triton kernel, specialised from a format's row.

The weights are the left operand of `tl.dot`, so that a few tokens fill the narrow side of a
tensor-core tile. A batched dot gives each warp its own group along K: scales apply to the float32
result, and the warps' sums meet once, at the end, with no atomics. Two codes at a time are ORed
into the mantissas of two 16-bit floats, so unpacking needs no conversion.

`w.dequantize()` is the plain twin: the kernel computes `x @ w.dequantize().T`.
"""

import triton
import triton.language as tl

from qkernels.formats import Encoding
from qkernels.kernels.gpu.layout import STRIP

BLOCK_N = tl.constexpr(STRIP)
ENCODINGS = {encoding: number for number, encoding in enumerate(Encoding)}
F16, BF16, F32, I8, U4, E8M0, E4M3 = (
    tl.constexpr(ENCODINGS[Encoding[name]])
    for name in ("F16", "BF16", "F32", "I8", "U4", "E8M0", "E4M3")
)


@triton.jit
def _plane(codes, units, last, F: tl.constexpr, LOW: tl.constexpr, WIDTH: tl.constexpr):
    """int32 [slice, row, pair]: some bits of two neighbouring codes, in the halves of a word."""
    unit = tl.minimum(units, last)[:, None, None, None, None]
    unit += tl.arange(0, F.slice // 32)[None, None, :, None, None]
    row = tl.arange(0, BLOCK_N)[None, :, None, None, None]
    word = tl.arange(0, WIDTH)[None, None, None, None, :]
    words = tl.load(codes + (unit * F.bits + LOW) * BLOCK_N + row * WIDTH + word)
    shifts = tl.arange(0, 16 // WIDTH)[None, None, None, :, None] * WIDTH
    pairs = words >> shifts & ((1 << WIDTH) - 1) * 0x10001
    return tl.reshape(pairs, (units.shape[0], BLOCK_N, F.slice // 2)) << LOW


@triton.jit
def _halves(pairs, KIND: tl.constexpr):
    both = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    return tl.reshape(both, (pairs.shape[0], BLOCK_N, 2 * pairs.shape[2])).to(KIND, bitcast=True)


@triton.jit
def _entries(codes, table, units, last, F: tl.constexpr, KIND: tl.constexpr, SHRINK: tl.constexpr):
    """[group, row, k]: `table[code] * SHRINK`, exactly: in KIND, or if too long in float32."""
    pairs = 0
    for power in tl.static_range(3, -1, -1):
        if F.bits >> power & 1:
            pairs |= _plane(codes, units, last, F, F.bits >> power + 1 << power + 1, 1 << power)
    if F.mantissa > 0:  # a small float: its fields move to a float16's
        SIGNS: tl.constexpr = 0x10001 << F.bits - 1
        pairs = (pairs & SIGNS) << 16 - F.bits | (pairs & ~SIGNS) << 10 - F.mantissa
        entries = _halves(pairs, tl.float16)
        if tl.float16 != KIND:
            entries = entries.to(tl.float32)
        entries = (entries * (F.step * SHRINK)).to(KIND)
    elif F.step == 0:
        entries = tl.load(table + _halves(pairs, tl.int16)) * SHRINK
        if not F.long_entries:
            entries = entries.to(KIND)
    # The magic number goes before the dot: taken out after it, it would cancel the sum's digits.
    elif tl.float16 == KIND:
        entries = _halves(pairs * F.step | 0x64006400, KIND) - (1024.0 - F.start)
    elif tl.bfloat16 == KIND and F.bits < 8:  # 0x3B00 is 128 * SHRINK
        entries = _halves(pairs * F.step | 0x3B003B00, KIND) - (128.0 - F.start) * SHRINK
    else:
        entries = ((_halves(pairs * F.step, tl.int16) + F.start).to(tl.float32) * SHRINK).to(KIND)
    if F.group < F.slice:
        entries = tl.reshape(entries, (units.shape[0], BLOCK_N, F.slice // F.group, F.group))
        entries = tl.permute(entries, (0, 2, 1, 3))
    return tl.reshape(entries, (units.shape[0] * F.slice // F.group, BLOCK_N, F.group))


@triton.jit
def _factor(start, k, ENCODING: tl.constexpr, SPAN: tl.constexpr):
    """Its value, over its encoding's gain."""
    row = tl.arange(0, BLOCK_N)[None, :, None]
    at = k // SPAN * BLOCK_N + row
    if ENCODING == F16:
        value = tl.load(start.to(tl.pointer_type(tl.float16)) + at)
    elif ENCODING == BF16:
        value = tl.load(start.to(tl.pointer_type(tl.bfloat16)) + at)
    elif ENCODING == F32:
        value = tl.load(start.to(tl.pointer_type(tl.float32)) + at)
    elif ENCODING == U4:
        HALF: tl.constexpr = BLOCK_N // 2
        value = tl.load(start + k // SPAN * HALF + row % HALF).to(tl.int32) >> row // HALF * 4 & 15
    else:
        value = tl.load(start + at)
        if ENCODING == I8:
            value = value.to(tl.int8, bitcast=True)
        elif ENCODING == E8M0:  # the two smallest are subnormal
            byte = value.to(tl.int32)
            value = tl.where(byte < 2, byte + 1 << 21, byte - 1 << 23).to(tl.float32, bitcast=True)
        elif ENCODING == E4M3:
            signed = value.to(tl.int8, bitcast=True).to(tl.int16)
            value = (signed << 7 & -0x4001).to(tl.float16, bitcast=True)
    return value.to(tl.float32)


@triton.jit
def _term(factors, offs_k, F: tl.constexpr, TERM: tl.constexpr):
    """float32 [group, row, 1]: the product of a term's factors at each of `offs_k`."""
    k = offs_k[:, None, None]
    block = factors + k // F.block * F.factor_bytes
    product = 1.0
    for i in tl.static_range(0, len(TERM), 3):
        product *= _factor(block + TERM[i], k % F.block, TERM[i + 1], TERM[i + 2])
    return product


@triton.jit
def _scaled(sums, term, GAIN: tl.constexpr, WIDE: tl.constexpr):
    """`sums * term * GAIN`, in an order that stays within float32's range."""
    if WIDE and GAIN > 1:
        small = tl.abs(term) < 1
        return sums * tl.where(small, term * GAIN, term) * tl.where(small, 1.0, GAIN)
    else:
        return sums * (term * GAIN)


@triton.jit
def _split(x, KIND: tl.constexpr):
    """A float32 as a part that a tensor core reads whole (at most 11 bits), and the rest."""
    if tl.float32 == KIND:
        high = (x.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)
    else:
        high = x.to(KIND)
    return high, (x - high.to(tl.float32)).to(KIND)


@triton.jit
def _dot(entries, x, F: tl.constexpr):
    total = None
    if F.long_entries:  # rounding them would err in step wherever activations share a sign
        entries, rest = _split(entries, x.dtype)
        total = tl.dot(rest, x)
    if x.dtype == tl.float32:
        x, low = _split(x, tl.float32)
        total = tl.dot(entries, low, total)
    return tl.dot(entries, x, total)


@triton.jit(do_not_specialize=["M", "N"])
def matmul_kernel(
    x_ptr,
    w_ptr,
    table,
    y_ptr,
    M,
    N,
    K,
    F: tl.constexpr,
    BLOCK_M: tl.constexpr,
    SLICES: tl.constexpr,
):
    KIND: tl.constexpr = x_ptr.dtype.element_ty
    SCALE: tl.constexpr = F.scale
    OFFSET: tl.constexpr = F.offset
    ZERO: tl.constexpr = F.zero
    GROUPS: tl.constexpr = SLICES * F.slice // F.group
    # A group's sum could overflow before its scale applies, if x has the range of a float32.
    SHRINK: tl.constexpr = 1.0 if tl.float16 == KIND else 2.0**-16

    strips, tiles = tl.cdiv(N, BLOCK_N).to(tl.int64), tl.cdiv(M, BLOCK_M)
    strip = (tl.program_id(0) // tiles).to(tl.int64)
    offs_m = (tl.program_id(0) % tiles).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    codes = w_ptr.to(tl.pointer_type(tl.int32)) + strip * K * F.bits
    first_factors, strip_bytes = w_ptr + strips * K * (4 * F.bits), K // F.block * F.factor_bytes
    factors, global_scale = first_factors + strip * strip_bytes, 1.0
    if F.global_scale:
        end = first_factors + strips * strip_bytes
        global_scale = tl.load(end.to(tl.pointer_type(tl.float32)))
    x_ptrs = x_ptr + offs_m[None, None, :] * K + tl.arange(0, F.group)[None, :, None]

    acc = tl.zeros((GROUPS, BLOCK_N, BLOCK_M), tl.float32)
    for k in range(0, K, SLICES * F.slice):
        # Past K, the last slice of the weight is read again, and meets zeros.
        units = (k + tl.arange(0, SLICES) * F.slice) // 32
        entries = _entries(codes, table, units, (K - F.slice) // 32, F, KIND, SHRINK)
        offs_k = k + tl.arange(0, GROUPS) * F.group
        inside = (offs_k < K)[:, None, None]
        x = tl.load(x_ptrs + offs_k[:, None, None], inside & (offs_m < M)[None, None, :], 0.0)
        offs_k = tl.minimum(offs_k, K - F.group)
        if len(F.zero) > 0:
            entries -= (_term(factors, offs_k, F, ZERO) * SHRINK).to(KIND)
        scale = tl.where(inside, _term(factors, offs_k, F, SCALE), 0.0)
        acc += _scaled(_dot(entries, x, F), scale * global_scale, F.gain / SHRINK, F.wide)
        if len(F.offset) > 0:
            sums = tl.sum(x.to(tl.float32) * SHRINK, axis=1, keep_dims=True)
            offset = tl.where(inside, _term(factors, offs_k, F, OFFSET), 0.0) + scale * F.middle
            acc += _scaled(sums, offset, 1 / SHRINK, F.wide)

    offs_n = strip * BLOCK_N + tl.arange(0, BLOCK_N)
    y_ptrs = y_ptr + offs_m[None, :] * N + offs_n[:, None]
    tl.store(y_ptrs, tl.sum(acc, axis=0).to(KIND), (offs_m < M)[None, :] & (offs_n < N)[:, None])
