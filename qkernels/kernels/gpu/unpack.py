"""From packed bytes to numbers, for every kernel. `F` is a `Row`, and `T` a `Tiling`.

`w` is one matrix: (codes, factors, constants, N, K).

A tile is ROWS rows from `first`, and it may reach past the last strip, which is then read again.

Before release 3.9, Triton unpacks in a tensor core's own registers only if every input of the
unpacking is a load or a literal; otherwise each weight takes a trip through shared memory. So even
shifts are loaded, from `constants`.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from qkernels.formats import Encoding, Format
from qkernels.kernels.gpu import layout

STRIP = tl.constexpr(layout.STRIP)
ENCODINGS = {encoding: number for number, encoding in enumerate(Encoding)}
F16, BF16, F32, I8, E8M0, E4M3 = (
    tl.constexpr(ENCODINGS[Encoding[name]]) for name in ("F16", "BF16", "F32", "I8", "E8M0", "E4M3")
)
MAGICS = (0x64006400, 0x43004300, 0x3B003B00)
"""Twice each of: 1024 in float16, 128 in bfloat16, and 128 * 2^-16 in bfloat16."""
_MAGICS, _TABLE = tl.constexpr(32), tl.constexpr(32 + len(MAGICS))


@cache  # and so never freed: a CUDA graph may point to it
def constants_of(fmt: Format, device: torch.device) -> Tensor:
    table = torch.tensor(fmt.table, dtype=torch.float32, device=device).view(torch.int32)
    return torch.cat([table.new_tensor([*range(32), *MAGICS]), table])


@triton.jit
def _one(pointer):
    """A number as a loaded tensor. In a register, a magic number shares the mask's instruction."""
    return tl.load(pointer + tl.zeros((1, 1, 1), tl.int32))


@triton.jit
def locate(w_ptr, constants, expert, N, K, F: tl.constexpr):
    """One matrix, and the line with its global scale and its headroom."""
    strips = tl.cdiv(N, STRIP).to(tl.int64)
    code_bytes, factor_bytes = strips * K * (4 * F.bits), strips * (K // F.block) * F.factor_bytes
    codes = w_ptr + expert * (code_bytes + factor_bytes + F.line + K * (4 * F.permuted))
    codes = tl.multiple_of(codes, 16)
    factors = codes + code_bytes
    line = (factors + factor_bytes).to(tl.pointer_type(tl.float32))
    return (codes.to(tl.pointer_type(tl.int32)), factors, constants, N, K), line


@triton.jit
def gains(line, F: tl.constexpr, KIND: tl.constexpr):
    """Factors for the weights and for the result. In float16 the weights may need headroom."""
    if tl.float16 == KIND:
        return _one(line + 1), tl.load(line) / tl.load(line + 1)
    else:
        return _one(line) if F.global_scale else 1.0, 1.0


@triton.jit
def _plane(
    w, first, units, F: tl.constexpr, LOW: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr
):
    """int32 [slice, row, pair]: some bits of two neighbouring codes, in the halves of a word."""
    codes, _, constants, N, K = w
    SLICES: tl.constexpr = units.shape[0]
    UNITS: tl.constexpr = units.shape[1]
    RUN: tl.constexpr = min(ROWS, STRIP)  # rows that lie together
    strips = tl.minimum(tl.arange(0, ROWS // RUN) + first // STRIP, (N - 1) // STRIP)
    at = (units[:, None, :, None] * F.bits + LOW) * STRIP + tl.arange(0, RUN * WIDTH)
    if RUN < STRIP:
        at += first % STRIP // RUN * (RUN * WIDTH)
    words = tl.load(codes + strips[None, :, None, None].to(tl.int64) * (K * F.bits) + at)
    words = tl.reshape(words, (SLICES, ROWS // RUN, UNITS, RUN, WIDTH))
    words = tl.reshape(tl.permute(words, (0, 1, 3, 2, 4)), (SLICES, ROWS, UNITS, 1, WIDTH))
    shifts = tl.load(constants + tl.arange(0, 16 // WIDTH)[None, None, None, :, None] * WIDTH)
    pairs = words >> shifts & ((1 << WIDTH) - 1) * 0x10001
    return tl.reshape(pairs, (SLICES, ROWS, UNITS * 16)) << LOW


@triton.jit
def _halves(pairs, KIND: tl.constexpr, GROUP: tl.constexpr):
    """[slice, row, group, k]"""
    both = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    both = tl.reshape(both, (pairs.shape[0], pairs.shape[1], 2 * pairs.shape[2] // GROUP, GROUP))
    return both.to(KIND, bitcast=True)


@triton.jit
def entries(
    w, first, tile, F: tl.constexpr, KIND: tl.constexpr, SHRINK: tl.constexpr, MIDDLE: tl.constexpr
):
    """[slice, row, group, k]: `(table[code] - zero - MIDDLE) * SHRINK`, at a tile's `places`.

    It is exact: in KIND, or if entries are too long for that, in float32. Two codes at a time are
    ORed into the mantissas of two 16-bit floats, so no conversion is needed. That magic number goes
    at once: taken out after a dot, it would cancel the sum's digits.
    """
    units, rows, columns = tile
    ZERO: tl.constexpr = F.zero
    ROWS: tl.constexpr = rows.shape[1]
    GROUP: tl.constexpr = min(F.group, 32 * units.shape[1])
    constants, pairs = w[2], 0
    for power in tl.static_range(3, -1, -1):
        if F.bits >> power & 1:
            pairs |= _plane(w, first, units, F, F.bits >> power + 1 << power + 1, 1 << power, ROWS)
    if F.mantissa > 0:  # a small float: its fields move to a half's
        HALF: tl.constexpr = tl.bfloat16 if tl.bfloat16 == KIND else tl.float16
        LEFT: tl.constexpr = HALF.fp_mantissa_width - F.mantissa
        SIZES: tl.constexpr = ((1 << F.bits - 1) - 1 << LEFT) * 0x10001
        fields = pairs << LEFT & SIZES | pairs << 16 - F.bits & -0x7FFF8000
        found = _halves(fields, HALF, GROUP).to(KIND)
        found *= F.step * F.gain * SHRINK * 2.0 ** (HALF.exponent_bias - 15)
    elif F.step == 0:
        table = constants.to(tl.pointer_type(tl.float32)) + _TABLE
        found = tl.load(table + _halves(pairs, tl.int16, GROUP)) * SHRINK
        if not F.long_entries:
            found = found.to(KIND)
    elif tl.bfloat16 == KIND and F.bits < 8:
        magic = _one(constants + _MAGICS + (1 if SHRINK == 1 else 2))
        found = _halves(pairs * F.step | magic, KIND, GROUP) - (128.0 + MIDDLE - F.start) * SHRINK
    else:
        magic = _one(constants + _MAGICS)
        found = _halves(pairs * F.step | magic, tl.float16, GROUP) - (1024.0 + MIDDLE - F.start)
        if tl.float16 != KIND:
            found = (found.to(tl.float32) * SHRINK).to(KIND)
    if len(ZERO) > 0:
        found -= (term(w, rows, columns, F, ZERO) * SHRINK).to(KIND)
    return found


@triton.jit
def _factor(
    start, constants, k, row, ENCODING: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr
):
    """Its value, or half of an e8m0's. Triton fetches ahead only if it loads whole words."""
    bit = row % 16 * 8 + row // 16 * 4 if BITS == 4 else row * BITS
    word = tl.load(start.to(tl.pointer_type(tl.int32)) + (k // SPAN * BITS + bit // 32))
    if BITS < 32:
        word >>= tl.load(constants + bit % 32)
    if ENCODING == F16:
        value = word.to(tl.int16).to(tl.float16, bitcast=True)
    elif ENCODING == BF16:
        value = (word << 16).to(tl.float32, bitcast=True)
    elif ENCODING == F32:
        value = word.to(tl.float32, bitcast=True)
    elif ENCODING == I8:
        value = word.to(tl.int8)
    elif ENCODING == E8M0:  # the two smallest are subnormal
        byte = word & 255
        value = tl.where(byte < 2, byte + 1 << 21, byte - 1 << 23).to(tl.float32, bitcast=True)
    elif ENCODING == E4M3:
        value = ((word & 128) << 8 | (word & 127) << 7).to(tl.int16)
        value = value.to(tl.float16, bitcast=True) * 256.0
    else:
        value = word & (1 << BITS) - 1
    return value.to(tl.float32)


@triton.jit
def term(w, rows, k, F: tl.constexpr, TERM: tl.constexpr):
    """float32: the product of a term's factors at `rows` and `k`, which broadcast."""
    _, factors, constants, N, K = w
    strips = tl.minimum(rows // STRIP, (N - 1) // STRIP).to(tl.int64)
    block = factors + strips * (K // F.block * F.factor_bytes) + k // F.block * F.factor_bytes
    product = 1.0
    for i in tl.static_range(0, len(TERM), 4):
        product *= _factor(
            block + TERM[i],
            constants,
            k % F.block,
            rows % STRIP,
            TERM[i + 1],
            TERM[i + 2],
            TERM[i + 3],
        )
    return product


@triton.jit
def places(w, first, k, T: tl.constexpr, SLICES: tl.constexpr, GROUP: tl.constexpr):
    """A tile's units [slice, unit], and its rows and its groups' columns, as `entries` has them.

    Past K, the last of the weights are read again.
    """
    K, starts = w[4], k + tl.arange(0, SLICES)[:, None] * (T.block_k // SLICES)
    units = starts // 32 + tl.arange(0, T.block_k // SLICES // 32)
    columns = (starts + tl.arange(0, T.block_k // SLICES // GROUP) * GROUP)[:, None, :, None]
    if not T.even:
        units, columns = tl.minimum(units, K // 32 - 1), tl.minimum(columns, K - GROUP)
    return units, first + tl.arange(0, T.block_n)[None, :, None, None], columns


@triton.jit
def values(
    w, gain, first, k, F: tl.constexpr, T: tl.constexpr, KIND: tl.constexpr, SLICES: tl.constexpr
):
    """[slice, row, k] in KIND: a tile of the weights themselves, times `gain`."""
    SCALE: tl.constexpr = F.scale
    OFFSET: tl.constexpr = F.offset
    WORK: tl.constexpr = KIND if T.half_scales else tl.float32
    tile = places(w, first, k, T, SLICES, min(F.group, T.block_k // SLICES))
    _, rows, columns = tile
    found = entries(w, first, tile, F, WORK, 1.0, 0)
    scale = (term(w, rows, columns, F, SCALE) * gain).to(WORK)
    if len(OFFSET) > 0:
        offset = (term(w, rows, columns, F, OFFSET) * gain).to(WORK)
        found = tl.fma(
            found, tl.broadcast_to(scale, found.shape), tl.broadcast_to(offset, found.shape)
        )
    else:
        found *= scale
    return tl.reshape(found.to(KIND), (SLICES, T.block_n, T.block_k // SLICES))


@triton.jit
def split(x, KIND: tl.constexpr):
    """A float32 as a part that a tensor core reads whole (at most 11 bits), and the rest."""
    if tl.float32 == KIND:
        high = (x.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)
    else:
        high = x.to(KIND)
    return high, (x - high.to(tl.float32)).to(KIND)


@triton.jit
def dot(a, x, total, LONG: tl.constexpr):
    """`total + a @ x`, to float32's precision. LONG says that `a` is float32 with over 8 bits."""
    if LONG:
        a, rest = split(a, x.dtype)
        total = tl.dot(rest, x, total)
    if x.dtype == tl.float32:
        x, low = split(x, tl.float32)
        total = tl.dot(a, low, total)
    return tl.dot(a, x, total)
