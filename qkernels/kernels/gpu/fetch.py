"""Loading a tile's packed words, for every kernel. `F` is a `Row`, and `T` a `Tiling`.

Each thread loads just the words of the weights that an NVIDIA tensor core takes from it. `w` is one
matrix: (codes, factors, N, K). A tile starts at row `first` and column `k`. Past the last
strip that one is read again, and past K all is zero.
"""

import triton
import triton.language as tl

from qkernels.kernels.gpu import layout
from qkernels.kernels.gpu.threads import along, own, position

STRIP = tl.constexpr(layout.STRIP)


@triton.jit
def locate(w_ptr, expert, N, K, F: tl.constexpr):
    """One matrix, and the line with its global scale and its headroom."""
    strips = tl.cdiv(N, STRIP).to(tl.int64)
    code_bytes, factor_bytes = strips * K * (4 * F.bits), strips * (K // F.block) * F.factor_bytes
    codes = w_ptr + expert * (code_bytes + factor_bytes + F.line + K * (4 * F.permuted))
    codes = tl.multiple_of(codes, 16).to(tl.pointer_type(tl.int32))
    factors = codes + code_bytes // 4
    line = (factors + factor_bytes // 4).to(tl.pointer_type(tl.float32))
    return (codes, factors, N, K), line


@triton.jit
def gains(line, F: tl.constexpr, KIND: tl.constexpr):
    """Factors for the weights and for the result. In float16 the weights may need headroom."""
    if tl.float16 == KIND:
        return tl.load(line + 1), tl.load(line) / tl.load(line + 1)
    else:
        return tl.load(line) if F.global_scale else 1.0, 1.0


@triton.jit
def address(base, step, at, places, there, w, first, T: tl.constexpr, WORDS: tl.constexpr):
    """Pointers [strip, place, word, thread], and a mask for them, from `there` [place, thread].

    Within each of a thread's strips, they are `at` [thread] plus `places` [place]. Those count runs
    of WORDS, as does the `step` between strips. Kept apart, places compile to constants.
    """
    strips = along(0, T.strips, T) + position(T)[1]
    if T.block_n > STRIP:
        strips = tl.minimum(strips, (w[2] - 1) // STRIP - first // STRIP)
    base += tl.cast(first // STRIP, tl.int64) * step * WORDS
    at, there = tl.broadcast(strips * step + at, there)
    places = tl.broadcast_to(places, at.shape)
    if T.gluon:
        pointers = base + at * WORDS + (places * WORDS + along(2, WORDS, T))
        return own(pointers, T, WORDS), own(tl.broadcast_to(there, pointers.shape), T, WORDS)
    else:  # only in two axes does Triton give each thread its own run of words
        at, places = tl.max_contiguous(tl.ravel(at), 1), tl.max_contiguous(tl.ravel(places), 1)
        pointers = base + at[:, None] * WORDS + (places[:, None] * WORDS + tl.arange(0, WORDS))
        return pointers, tl.ravel(there)[:, None]


@triton.jit
def load(address, T: tl.constexpr):
    """int32 [strip, place, word, thread]"""
    words = tl.load(address[0]) if T.even else tl.load(address[0], address[1], 0)
    PLACES: tl.constexpr = words.shape[0] // (T.strips * 32 * T.warps)
    words = tl.reshape(words, (T.strips, PLACES, 32 * T.warps, words.shape[1]))
    return tl.permute(words, (0, 1, 3, 2))


@triton.jit
def _plane(w, first, k, F, T, LOW: tl.constexpr, WIDTH: tl.constexpr):
    lane, _, half, start = position(T)
    WORDS: tl.constexpr = max(1, WIDTH * T.rows // 4)
    columns = along(1, T.run // 32, T) * 32
    at = (start * F.bits + lane * WIDTH + half * WIDTH // 2) // WORDS
    base, step = w[0] + (k * F.bits + LOW * 32), w[3] * F.bits // WORDS
    there = start + columns < w[3] - k
    return address(base, step, at, columns * F.bits // WORDS, there, w, first, T, WORDS)


@triton.jit
def first_bit(BITS: tl.constexpr, T: tl.constexpr):
    """Where a thread's first row stands among a strip's values of a factor."""
    lane, _, half, _ = position(T)
    row = lane // 4 * 4 + half * 2
    return row % 16 * 8 + row // 16 * 4 if BITS == 4 else row * BITS


@triton.jit
def _factor_word(column, F: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr):
    """How far a factor's values for a column lie from those for a strip's first."""
    column = tl.cast(column, tl.uint32)  # which divides with a shift
    words = column // F.block * (F.factor_bytes // 4) + column % F.block // SPAN * BITS
    return words.to(tl.int32)


@triton.jit
def _factor(w, first, k, F, T, START, BITS, SPAN, SPREAD: tl.constexpr):
    """The four threads with the same rows share out each SPREAD groups."""
    lane, _, _, start = position(T)
    GROUP: tl.constexpr = min(F.group, T.run // SPREAD)
    STEP: tl.constexpr = max(SPAN, GROUP * SPREAD)
    WORDS: tl.constexpr = max(1, T.rows * max(BITS, 8) // 32)
    columns = along(1, max(1, T.run // STEP), T) * STEP
    if SPREAD > 1:
        start += lane % 4 * SPREAD // 4 * GROUP
    at = (_factor_word(start, F, BITS, SPAN) + first_bit(BITS, T) // 32) // WORDS
    places = _factor_word(columns, F, BITS, SPAN) // WORDS
    base = w[1] + (_factor_word(k, F, BITS, SPAN) + START // 4)
    step = w[3] // F.block * (F.factor_bytes // 4 // WORDS)
    return address(base, step, at, places, start + columns < w[3] - k, w, first, T, WORDS)


@triton.jit
def addresses(w, first, k, F: tl.constexpr, T: tl.constexpr):
    """A tuple with the `address` of each factor, and then of each plane of codes."""
    FACTORS: tl.constexpr = F.factors
    PLANES: tl.constexpr = F.planes
    planes, factors = (), ()
    for i in tl.static_range(0, len(PLANES), 2):
        planes += (_plane(w, first, k, F, T, PLANES[i], PLANES[i + 1]),)
    for i in tl.static_range(0, len(FACTORS), 4):
        # A zero point that is taken from each code is needed by all of a row's threads.
        factors += (
            _factor(
                *(w, first, k, F, T, FACTORS[i], FACTORS[i + 2], FACTORS[i + 3]),
                T.spread if i // 4 < F.scales + F.offsets or T.digits > 0 else 1,
            ),
        )
    return factors + planes


@triton.jit
def tile(w, first, k, F: tl.constexpr, T: tl.constexpr):
    """The words at all those `addresses`: what `unpack` takes."""
    FACTORS: tl.constexpr = len(F.factors) // 4
    found, planes, factors = addresses(w, first, k, F, T), (), ()
    for i in tl.static_range(FACTORS, len(found)):
        planes += (load(found[i], T),)
    for i in tl.static_range(FACTORS):
        factors += (load(found[i], T),)
    return factors + planes


@triton.jit
def prefetch(w, first, k, COLUMNS: tl.constexpr, F: tl.constexpr, T: tl.constexpr):
    """Asks Hopper's L2 cache for some columns of a tile. The first thread does."""
    ASM: tl.constexpr = (
        "{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0;"
        " @p cp.async.bulk.prefetch.L2.global [$1], $2; }"
    )
    N, K = w[2], w[3]
    k = tl.minimum(k, K - 32)
    end = tl.minimum(k + COLUMNS, K)
    blocks = tl.cdiv(end, F.block) - k // F.block
    for i in tl.static_range(T.block_n // STRIP):
        strip = tl.minimum(first // STRIP + i, (N - 1) // STRIP).to(tl.int64)
        codes = w[0] + (strip * K + k) * F.bits
        factors = w[1] + (strip * (K // F.block) + k // F.block) * (F.factor_bytes // 4)
        spans = (codes, (end - k) * (4 * F.bits)), (factors, blocks * F.factor_bytes)
        for span in tl.static_range(2):
            tl.inline_asm_elementwise(ASM, "=&r,l,r", spans[span], tl.int32, False, 1)
