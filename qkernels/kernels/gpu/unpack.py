"""From packed bytes to numbers, for every kernel. `F` is a `Row`, and `T` a `Tiling`.

The last axis of a tensor here is the program's threads, and the others are a thread's registers.
Each thread loads just the weights that an NVIDIA tensor core takes from it, so when `operand` puts
them in order, no data moves. On other hardware Triton moves it, and the result is the same.

A thread has `T.rows` rows of each of `T.strips` strips, and a quarter of `T.run` columns. With four
rows, the warps share the tile's rows and each takes a run of K. With two, they share the run.

`w` is one matrix: (codes, factors, table, N, K). A tile starts at row `first` and column `k`. Past
the last strip that one is read again, and past K all is zero.
"""

import triton
import triton.language as tl

from qkernels.formats import Encoding
from qkernels.kernels.gpu import layout

STRIP = tl.constexpr(layout.STRIP)
ENCODINGS = {encoding: number for number, encoding in enumerate(Encoding)}
F16, BF16, F32, I8, E8M0, E4M3 = (
    tl.constexpr(ENCODINGS[Encoding[name]]) for name in ("F16", "BF16", "F32", "I8", "E8M0", "E4M3")
)


@triton.jit
def locate(w_ptr, table, expert, N, K, F: tl.constexpr):
    """One matrix, and the line with its global scale and its headroom."""
    strips = tl.cdiv(N, STRIP).to(tl.int64)
    code_bytes, factor_bytes = strips * K * (4 * F.bits), strips * (K // F.block) * F.factor_bytes
    codes = w_ptr + expert * (code_bytes + factor_bytes + F.line + K * (4 * F.permuted))
    codes = tl.multiple_of(codes, 16).to(tl.pointer_type(tl.int32))
    factors = codes + code_bytes // 4
    line = (factors + factor_bytes // 4).to(tl.pointer_type(tl.float32))
    return (codes, factors, table, N, K), line


@triton.jit
def gains(line, F: tl.constexpr, KIND: tl.constexpr):
    """Factors for the weights and for the result. In float16 the weights may need headroom."""
    if tl.float16 == KIND:
        return tl.load(line + 1), tl.load(line) / tl.load(line + 1)
    else:
        return tl.load(line) if F.global_scale else 1.0, 1.0


@triton.jit
def literal(VALUE: tl.constexpr, KIND: tl.constexpr):
    """Triton 3.6 would round a bfloat16 literal to six decimal places."""
    return tl.full((), VALUE, tl.float32).to(KIND)


@triton.jit
def _threads(T: tl.constexpr):
    """Each thread's lane, and its warp's first strip, half of a strip, and column."""
    thread = tl.arange(0, 32 * T.warps)
    warp = thread // 32
    if T.rows == 4:
        return thread % 32, warp * 0, warp * 0, warp * T.run
    else:
        return thread % 32, warp // 2, warp % 2, warp * 0


@triton.jit
def _fetch(base, step, at, columns, w, first, k, T: tl.constexpr, WORDS: tl.constexpr):
    """int32 [strip, place, word, thread], from `at` [place, thread] in each of the thread's strips.

    `at`, and the `step` between strips, count runs of WORDS. `columns` are those of the places.
    """
    N, K = w[3], w[4]
    SHAPE: tl.constexpr = (T.strips, at.shape[0], at.shape[1])
    COUNT: tl.constexpr = T.strips * at.numel
    strips = tl.arange(0, T.strips)[:, None, None] + _threads(T)[1]
    if T.block_n > STRIP:
        strips = tl.minimum(strips, (N - 1) // STRIP - first // STRIP)
    at = tl.max_contiguous(tl.reshape(strips * step + at, (COUNT,)), 1)
    base += tl.cast(first // STRIP, tl.int64) * step * WORDS
    pointers = base + (at[:, None] * WORDS + tl.arange(0, WORDS))
    if T.even:
        words = tl.load(pointers)
    else:
        columns = tl.reshape(tl.broadcast_to(columns[None], SHAPE), (COUNT,))
        words = tl.load(pointers, (columns < K - k)[:, None], 0)
    return tl.permute(tl.reshape(words, (SHAPE[0], SHAPE[1], SHAPE[2], WORDS)), (0, 1, 3, 2))


@triton.jit
def _plane(w, first, k, F, T, LOW: tl.constexpr, WIDTH: tl.constexpr, above):
    """int32 [strip, unit, pair, thread]: some bits of two codes, in the halves of a word."""
    lane, _, half, start = _threads(T)
    WORDS: tl.constexpr = max(1, WIDTH * T.rows // 4)
    columns = start + tl.arange(0, T.run // 32)[:, None] * 32
    at = (columns * F.bits + LOW * 32 + lane * WIDTH + half * WIDTH // 2) // WORDS
    words = _fetch(w[0] + k * F.bits, w[4] * F.bits // WORDS, at, columns, w, first, k, T, WORDS)
    if WIDTH * T.rows < 4:
        words >>= half * 8
    pairs, bit = repeated(words, 4 * T.rows // WORDS), _bits(WIDTH, T)
    to = above + LOW + (F.step == 2)
    pairs = tl.where(bit > to, pairs >> (bit - to & 31), pairs << (to - bit & 31))
    return pairs & ((1 << WIDTH) - 1) * 0x10001 << to


@triton.jit
def _bits(WIDTH: tl.constexpr, T: tl.constexpr):
    """[pair, 1]: where each lies in a word of a plane."""
    return (tl.arange(0, 4 * T.rows) * WIDTH % 16)[:, None]


@triton.jit
def repeated(t, TIMES: tl.constexpr):
    """[a, b, c, thread] to [a, b, c * TIMES, thread]"""
    OUTER: tl.constexpr = t.numel // t.shape[3]
    wide = tl.broadcast_to(tl.reshape(t, (OUTER, 1, t.shape[3])), (OUTER, TIMES, t.shape[3]))
    return tl.reshape(wide, (t.shape[0], t.shape[1], t.shape[2] * TIMES, t.shape[3]))


@triton.jit
def _stretched(t, LENGTH: tl.constexpr):
    """[a, b, c, thread] to [a, LENGTH, c, thread]"""
    flat = tl.reshape(t, (t.shape[0], t.shape[1], 1, t.shape[2] * t.shape[3]))
    return tl.reshape(
        repeated(flat, LENGTH // t.shape[1]), (t.shape[0], LENGTH, t.shape[2], t.shape[3])
    )


@triton.jit
def _halves(pairs, KIND: tl.constexpr):
    """Each word as its low half and its high half."""
    shifts = tl.arange(0, 2 * pairs.shape[2])[:, None] % 2 * 16
    return (repeated(pairs, 2) >> shifts).to(tl.int16).to(KIND, bitcast=True)


@triton.jit
def _spread(t, T: tl.constexpr):
    """A term [strip, group, row, thread], once for each pair of codes."""
    UNITS: tl.constexpr = T.run // 32
    if t.shape[1] > UNITS:  # two groups in a unit
        t = tl.permute(tl.reshape(t, (T.strips * UNITS, 2, T.rows, t.shape[3])), (0, 2, 1, 3))
        return repeated(tl.reshape(t, (T.strips, UNITS, 2 * T.rows, t.shape[3])), 2)
    else:
        return _stretched(repeated(t, 4), UNITS)


@triton.jit
def _codes(w, first, k, F: tl.constexpr, T: tl.constexpr, above, onto):
    """int32 [strip, unit, pair, thread]: two codes, `above` bits up in the halves of `onto`."""
    PLANES: tl.constexpr = F.planes
    pairs = onto | _plane(w, first, k, F, T, 0, PLANES[1], above)
    for i in tl.static_range(2, len(PLANES), 2):
        # ORs would be regrouped, and then no longer share the masks' instructions.
        pairs ^= _plane(w, first, k, F, T, PLANES[i], PLANES[i + 1], above)
    return pairs


@triton.jit
def looked_up(table, w, first, k, F: tl.constexpr, T: tl.constexpr):
    """Each code's entry of `table`, which has one in each lane, so that a look-up is a shuffle."""
    index = _halves(_codes(w, first, k, F, T, 0, 0), tl.uint16).to(tl.int32)
    SHAPE: tl.constexpr = (index.numel // 32, 32)
    found = tl.gather(tl.broadcast_to(table[None, :], SHAPE), tl.reshape(index, SHAPE), 1)
    return tl.reshape(found, index.shape)


@triton.jit
def table_of(w, F: tl.constexpr):
    return tl.load(w[2] + tl.arange(0, 32) % (1 << F.bits))


@triton.jit
def _small_floats(w, first, k, F, T, KIND: tl.constexpr, SHRINK: tl.constexpr):
    """Their fields move to a half's."""
    HALF: tl.constexpr = tl.bfloat16 if tl.bfloat16 == KIND else tl.float16
    LEFT: tl.constexpr = HALF.fp_mantissa_width - F.mantissa
    SIZES: tl.constexpr = ((1 << F.bits - 1) - 1 << LEFT) * 0x10001
    pairs = _codes(w, first, k, F, T, 0, 0)
    found = _halves(pairs << LEFT & SIZES | pairs << 16 - F.bits & -0x7FFF8000, HALF).to(KIND)
    return found * literal(F.step * F.gain * 2.0 ** (HALF.exponent_bias - 15 - SHRINK), KIND)


@triton.jit
def _integers(w, first, k, F, T, KIND: tl.constexpr, SHRINK: tl.constexpr, MIDDLE: tl.constexpr):
    """Two codes at a time are ORed into the mantissas of two 16-bit floats: no conversion.

    That magic number goes at once. Taken out after a dot, it would cancel the sum's digits.
    """
    ZERO: tl.constexpr = F.zero
    DIRECT: tl.constexpr = tl.bfloat16 == KIND and F.bits < 8
    HALF: tl.constexpr = tl.bfloat16 if DIRECT else tl.float16
    DIGITS: tl.constexpr = HALF.fp_mantissa_width
    DOWN: tl.constexpr = SHRINK if DIRECT else 0
    # Codes of one plane that already lie within a mantissa need no shift.
    REACH: tl.constexpr = (DIGITS + 1 - F.step) // F.bits * F.bits if len(F.planes) == 2 else 1
    above = _bits(F.bits, T) % REACH
    power = DIGITS - above - DOWN  # at which the bit `above` counts one
    magic = (power + HALF.exponent_bias << DIGITS) * 0x10001 + _nothing(w)
    found = _halves(_codes(w, first, k, F, T, above, magic), HALF)
    if len(ZERO) > 0:  # the magic number, with the zero point in a code's place
        zero = _stored(w, first, k, F, T, ZERO[0], ZERO[2], ZERO[3], 1) & (1 << ZERO[2]) - 1
        bias = ((_spread(zero, T) << above) + magic).to(tl.int16).to(HALF, bitcast=True)
    else:
        bias = (power + 127 << 23).to(tl.float32, bitcast=True) + (MIDDLE - F.start) * 2.0**-DOWN
        bias = bias.to(HALF)[None, None]
    found -= repeated(bias, 2)
    return found if HALF == KIND else (found.to(tl.float32) * 2.0**-SHRINK).to(KIND)


@triton.jit
def _nothing(w):
    """0, unknown to the compiler. A number in a register can share an instruction with a mask."""
    return w[3] >> 31


@triton.jit
def entries(w, first, k, F, T, KIND: tl.constexpr, SHRINK: tl.constexpr, MIDDLE: tl.constexpr):
    """[strip, unit, weight, thread]: `(table[code] - zero - MIDDLE) * 2^-SHRINK`.

    It is exact: in KIND, or if entries are too long for that, in float32.
    """
    if F.mantissa > 0:
        return _small_floats(w, first, k, F, T, KIND, SHRINK)
    elif F.step == 0:
        table = table_of(w, F) * 2.0**-SHRINK
        return looked_up(table if F.long_entries else table.to(KIND), w, first, k, F, T)
    else:
        return _integers(w, first, k, F, T, KIND, SHRINK, MIDDLE)


@triton.jit
def _stored(w, first, k, F, T, START, BITS, SPAN, SPREAD: tl.constexpr):
    """int32 [strip, place, row, thread], with a factor in its lowest BITS."""
    lane, _, half, start = _threads(T)
    GROUP: tl.constexpr = min(F.group, T.run // SPREAD)
    STEP: tl.constexpr = max(SPAN, GROUP * SPREAD)
    STRIDE: tl.constexpr = max(BITS, 8)
    WORDS: tl.constexpr = max(1, T.rows * STRIDE // 32)
    BLOCK: tl.constexpr = F.factor_bytes // 4
    columns = start + tl.arange(0, max(1, T.run // STEP))[:, None] * STEP
    if SPREAD > 1:
        columns += lane % 4 * SPREAD // 4 * GROUP
    row = lane // 4 * 4 + half * 2
    bit = row % 16 * 8 + row // 16 * 4 if BITS == 4 else row * BITS
    at = (columns // F.block * BLOCK + columns % F.block // SPAN * BITS + bit // 32) // WORDS
    base = w[1] + (k // F.block * BLOCK + k % F.block // SPAN * BITS + START // 4)
    words = _fetch(base, w[4] // F.block * (BLOCK // WORDS), at, columns, w, first, k, T, WORDS)
    if T.rows * BITS < 32:
        words >>= bit % 32
    return repeated(words, T.rows // WORDS) >> (tl.arange(0, T.rows) * STRIDE % 32)[:, None]


@triton.jit
def _decoded(word, ENCODING: tl.constexpr, BITS: tl.constexpr, nothing):
    """A factor's value, or half of an e8m0's."""
    if ENCODING == F16:
        value = word.to(tl.int16).to(tl.float16, bitcast=True)
    elif ENCODING == BF16:
        value = (word << 16).to(tl.float32, bitcast=True)
    elif ENCODING == F32:
        value = word.to(tl.float32, bitcast=True)
    elif ENCODING == E8M0:  # the two smallest are subnormal
        byte = word & 255
        value = tl.where(byte < 2, byte + 1 << 21, byte - 1 << 23).to(tl.float32, bitcast=True)
    elif ENCODING == E4M3:
        value = ((word & 128) << 8 | (word & 127) << 7).to(tl.int16)
        value = value.to(tl.float16, bitcast=True) * 256.0
    else:  # into the mantissa of 2^23, since a conversion is slow
        SIGN: tl.constexpr = 128 if ENCODING == I8 else 0
        value = word & (1 << BITS) - 1 ^ 0x4B000000 + SIGN + nothing
        value = value.to(tl.float32, bitcast=True) - (2.0**23 + SIGN)
    return value.to(tl.float32)


@triton.jit
def term(w, first, k, F, T, TERM: tl.constexpr, SPREAD: tl.constexpr):
    """float32 [strip, group, row, thread]: the product of a term's factors.

    The four threads with the same rows share out each SPREAD groups.
    """
    GROUPS: tl.constexpr = max(1, T.run // (F.group * SPREAD))
    product = 1.0
    for i in tl.static_range(0, len(TERM), 4):
        word = _stored(w, first, k, F, T, TERM[i], TERM[i + 2], TERM[i + 3], SPREAD)
        product *= _stretched(_decoded(word, TERM[i + 1], TERM[i + 2], _nothing(w)), GROUPS)
    return product


@triton.jit
def operand(t, T: tl.constexpr):
    """As `entries` gives them, to [warp, the warp's row, column]."""
    t = tl.reshape(t, (T.strips, T.run // 32, T.rows, 4, 2, T.warps, 8, 4))
    t = tl.permute(t, (5, 0, 2, 6, 1, 3, 7, 4))
    return tl.reshape(t, (T.warps, T.strips * T.rows * 8, T.run))


@triton.jit
def values(w, gain, first, k, F: tl.constexpr, T: tl.constexpr, KIND: tl.constexpr):
    """[row, column] in KIND: a tile of the weights themselves, times `gain`."""
    SCALE: tl.constexpr = F.scale
    OFFSET: tl.constexpr = F.offset
    WORK: tl.constexpr = KIND if T.half_scales else tl.float32
    found = entries(w, first, k, F, T, WORK, 0, 0)
    scale = repeated(_spread((term(w, first, k, F, T, SCALE, 1) * gain).to(WORK), T), 2)
    if len(OFFSET) > 0:
        offset = repeated(_spread((term(w, first, k, F, T, OFFSET, 1) * gain).to(WORK), T), 2)
        found = tl.fma(found, scale, offset)
    else:
        found *= scale
    return tl.reshape(operand(found.to(KIND), T), (T.block_n, T.block_k))


@triton.jit
def split(x, KIND: tl.constexpr):
    """A float32 as a part that a tensor core reads whole as KIND, and the rest."""
    bits = x.to(tl.int32, bitcast=True)
    if tl.bfloat16 == KIND:
        high = (bits >> 16).to(tl.int16).to(KIND, bitcast=True)
        return high, x - (bits & -65536).to(tl.float32, bitcast=True)
    else:
        high = (bits & -8192).to(tl.float32, bitcast=True).to(KIND)
        return high, x - high.to(tl.float32)
