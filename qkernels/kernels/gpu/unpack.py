"""From a tile's packed `words` to numbers, for every kernel. `F` is a `Row`, and `T` a `Tiling`.

Tensors here are as `threads` describes. Each thread holds just the weights that an NVIDIA tensor
core takes from it, so when `operand` puts them in order, no data moves. On other hardware Triton
moves it, and the result is the same.
"""

import triton
import triton.language as tl

from qkernels.formats import Encoding
from qkernels.kernels.gpu.fetch import first_bit
from qkernels.kernels.gpu.threads import along, arange, own, position, repeated, stretched

ENCODINGS = {encoding: number for number, encoding in enumerate(Encoding)}
F16, BF16, F32, I8, E8M0, E4M3 = (
    tl.constexpr(ENCODINGS[Encoding[name]]) for name in ("F16", "BF16", "F32", "I8", "E8M0", "E4M3")
)


@triton.jit
def literal(VALUE: tl.constexpr, KIND: tl.constexpr):
    """Triton 3.6 would round a bfloat16 literal to six decimal places."""
    return tl.cast(VALUE, tl.float32).to(KIND)


@triton.jit
def nothing(w):
    """0, unknown to the compiler. A number in a register can share an instruction with a mask."""
    return w[2] >> 31


@triton.jit
def _moved(words, source, target):
    """With bit `source` at `target`."""
    return tl.where(
        source > target, words >> (source - target & 31), words << (target - source & 31)
    )


@triton.jit
def fields(words, w, F: tl.constexpr, T: tl.constexpr):
    """int32 [strip, unit, word, thread], with a code in the low bits of each field of `F.field`.

    The planes are merged a word at a time, so that 3 bits cost little more to unpack than 4.
    """
    PLANES: tl.constexpr = F.planes
    WORDS: tl.constexpr = max(1, F.field * T.rows // 4)
    ONES: tl.constexpr = (2**32 - 1) // (2**F.field - 1)  # the lowest bit of each field
    for i in tl.static_range(0, len(PLANES), 2):
        plane = words[len(F.factors) // 4 + i // 2]
        if PLANES[i + 1] * T.rows < 4:  # both halves of the strip are in one word
            plane >>= position(T)[2] * (F.field // 2 if F.field > 1 else 4)
        if len(PLANES) > 2:
            source = along(2, WORDS, T) * PLANES[i + 1] % F.field
            plane = _moved(repeated(plane, WORDS // plane.shape[2], T), source, PLANES[i])
        if i == 0:
            merged = plane
        else:
            merged = plane ^ (plane ^ merged) & ((1 << PLANES[i]) - 1) * ONES + nothing(w)
    return merged


@triton.jit
def _pair_bits(F: tl.constexpr, T: tl.constexpr):
    """Where each pair of codes lies in its word of `fields`."""
    pair = along(2, 4 * T.rows, T)
    return pair % 2 * 8 + pair // 2 * F.field % 8


@triton.jit
def _pairs(words, w, F: tl.constexpr, T: tl.constexpr, above):
    """int32 [strip, unit, pair, thread]: two codes, `above` bits up in the halves of a word."""
    found, target = fields(words, w, F, T), above + (F.step == 2)
    pairs = _moved(repeated(found, 4 * T.rows // found.shape[2], T), _pair_bits(F, T), target)
    return pairs & ((1 << F.bits) - 1) * 0x10001 << target


@triton.jit
def _halves(pairs, KIND: tl.constexpr, T: tl.constexpr):
    """Each word as its low half and its high half."""
    # After a shift, the assembler often really takes the word apart. In `decode` it is the reverse.
    if T.gluon or (T.generation == 9 and T.rows == 2):
        ASM: tl.constexpr = "mov.b32 {$0, $1}, $2;"
        low, high = tl.inline_asm_elementwise(
            ASM, "=h,=h,r", (pairs,), (tl.int16, tl.int16), True, 1
        )
        both = tl.permute(tl.join(low, high), (0, 1, 2, 4, 3)).to(KIND, bitcast=True)
        return own(
            tl.reshape(both, (T.strips, pairs.shape[1], 2 * pairs.shape[2], pairs.shape[3])), T
        )
    else:
        shifts = along(2, 2 * pairs.shape[2], T) % 2 * 16
        return (repeated(pairs, 2, T) >> shifts).to(tl.int16).to(KIND, bitcast=True)


@triton.jit
def _for_pairs(t, T: tl.constexpr):
    """A term [strip, group, row, thread], once for each pair of codes."""
    UNITS: tl.constexpr = T.run // 32
    if t.shape[1] > UNITS:  # two groups in a unit
        t = tl.permute(tl.reshape(t, (T.strips * UNITS, 2, T.rows, t.shape[3])), (0, 2, 1, 3))
        return repeated(tl.reshape(t, (T.strips, UNITS, 2 * T.rows, t.shape[3])), 2, T)
    else:
        return stretched(repeated(t, 4, T), UNITS, T)


@triton.jit
def table_of(F: tl.constexpr, T: tl.constexpr):
    """float32 [1, 32]. It is made of constants, so the compiler keeps it out of any loop."""
    TABLE: tl.constexpr = F.table
    code, found = arange(32, T)[None, :] % len(TABLE), 0.0
    for i in tl.static_range(len(TABLE)):
        found = tl.where(code == i, TABLE[i], found)
    return found


@triton.jit
def looked_up(table, words, w, F: tl.constexpr, T: tl.constexpr):
    """Each code's entry of `table`, which has one in each lane, so that a look-up is a shuffle."""
    codes = _halves(_pairs(words, w, F, T, 0), tl.uint16, T).to(tl.int32)
    table, index = tl.broadcast(table, tl.reshape(codes, (codes.numel // 32, 32)))
    return own(tl.reshape(tl.gather(table, index, 1), codes.shape), T)


@triton.jit
def _small_floats(words, w, F, T, KIND: tl.constexpr, SHRINK: tl.constexpr):
    """Their fields move to a half's."""
    HALF: tl.constexpr = tl.bfloat16 if tl.bfloat16 == KIND else tl.float16
    LEFT: tl.constexpr = HALF.fp_mantissa_width - F.mantissa
    SIZES: tl.constexpr = ((1 << F.bits - 1) - 1 << LEFT) * 0x10001
    pairs = _pairs(words, w, F, T, 0)
    found = _halves(pairs << LEFT & SIZES | pairs << 16 - F.bits & -0x7FFF8000, HALF, T).to(KIND)
    return found * literal(F.step * F.gain * 2.0 ** (HALF.exponent_bias - 15 - SHRINK), KIND)


@triton.jit
def _integers(words, w, F, T, KIND: tl.constexpr, SHRINK: tl.constexpr, MIDDLE: tl.constexpr):
    """Two codes at a time are ORed into the mantissas of two 16-bit floats: no conversion.

    That magic number goes at once. Taken out after a dot, it would cancel the sum's digits.
    """
    DIRECT: tl.constexpr = tl.bfloat16 == KIND and F.bits < 8
    HALF: tl.constexpr = tl.bfloat16 if DIRECT else tl.float16
    DIGITS: tl.constexpr = HALF.fp_mantissa_width
    DOWN: tl.constexpr = SHRINK if DIRECT else 0
    # Codes that already lie within a mantissa need no shift.
    REACH: tl.constexpr = ((DIGITS + 1 - F.step - F.bits) // F.field + 1) * F.field
    above = _pair_bits(F, T) % REACH
    power = DIGITS - above - DOWN  # at which the bit `above` counts one
    magic = (power + HALF.exponent_bias << DIGITS) * 0x10001 + nothing(w)
    if T.gluon:  # were it the same in all threads, it would be copied to a register for each use
        magic += w[2] + position(T)[0] >> 31
    found = _halves(_pairs(words, w, F, T, above) | magic, HALF, T)
    if F.zeros > 0:  # the magic number, with the zero point in a code's place
        bias = _for_pairs(zero_points(words, F, T), T) * (0x10001 << above) + magic
        found -= _halves(bias, HALF, T)
    else:
        bias = (power + 127 << 23).to(tl.float32, bitcast=True) + (MIDDLE - F.start) * 2.0**-DOWN
        found -= repeated(bias.to(HALF), 2, T)
    return found if HALF == KIND else (found.to(tl.float32) * 2.0**-SHRINK).to(KIND)


@triton.jit
def entries(words, w, F, T, KIND: tl.constexpr, SHRINK: tl.constexpr, MIDDLE: tl.constexpr):
    """[strip, unit, weight, thread]: `(table[code] - zero - MIDDLE) * 2^-SHRINK`.

    It is exact: in KIND, or if entries are too long for that, in float32.
    """
    if F.mantissa > 0:
        return _small_floats(words, w, F, T, KIND, SHRINK)
    elif F.step == 0:
        table = table_of(F, T) * 2.0**-SHRINK
        return looked_up(table if F.long_entries else table.to(KIND), words, w, F, T)
    else:
        return _integers(words, w, F, T, KIND, SHRINK, MIDDLE)


@triton.jit
def _stored(words, INDEX: tl.constexpr, F: tl.constexpr, T: tl.constexpr):
    """int32 [strip, place, row, thread], with a factor in its lowest bits."""
    FACTORS: tl.constexpr = F.factors
    BITS: tl.constexpr = FACTORS[4 * INDEX + 2]
    found = words[INDEX]
    if T.rows * BITS < 32:
        found >>= first_bit(BITS, T) % 32
    return repeated(found, T.rows // found.shape[2], T) >> along(2, T.rows, T) * max(BITS, 8) % 32


@triton.jit
def zero_points(words, F: tl.constexpr, T: tl.constexpr):
    FACTORS: tl.constexpr = F.factors
    INDEX: tl.constexpr = F.scales + F.offsets
    return _stored(words, INDEX, F, T) & (1 << FACTORS[4 * INDEX + 2]) - 1


@triton.jit
def _decoded(word, ENCODING: tl.constexpr, BITS: tl.constexpr, zero):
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
        value = word & (1 << BITS) - 1 ^ 0x4B000000 + SIGN + zero
        value = value.to(tl.float32, bitcast=True) - (2.0**23 + SIGN)
    return value.to(tl.float32)


@triton.jit
def _term(words, w, F, T, FIRST: tl.constexpr, COUNT: tl.constexpr):
    FACTORS: tl.constexpr = F.factors
    GROUPS: tl.constexpr = max(1, T.run // (F.group * T.spread))
    product = 1.0
    for i in tl.static_range(FIRST, FIRST + COUNT):
        word = _stored(words, i, F, T)
        factor = _decoded(word, FACTORS[4 * i + 1], FACTORS[4 * i + 2], nothing(w))
        product *= stretched(factor, GROUPS, T)
    return product


@triton.jit
def scales(words, w, F: tl.constexpr, T: tl.constexpr):
    """float32 [strip, group, row, thread]. A row's threads share out each `T.spread` groups."""
    return _term(words, w, F, T, 0, F.scales)


@triton.jit
def offsets(words, w, F: tl.constexpr, T: tl.constexpr):
    """As `scales`."""
    return _term(words, w, F, T, F.scales, F.offsets)


@triton.jit
def operand(t, T: tl.constexpr):
    """As `entries` gives them, to [warp, the warp's row, column]."""
    EACH: tl.constexpr = 4 if t.dtype == tl.int8 else 2  # neighbours that a thread has
    t = tl.reshape(t, (T.strips, T.run // 32, T.rows, 8 // EACH, EACH, T.warps, 8, 4))
    t = tl.permute(t, (5, 0, 2, 6, 1, 3, 7, 4))
    return tl.reshape(t, (T.warps, T.strips * T.rows * 8, T.run))


@triton.jit
def values(words, w, gain, F: tl.constexpr, T: tl.constexpr, KIND: tl.constexpr):
    """[row, column] in KIND: the weights themselves, times `gain`."""
    WORK: tl.constexpr = KIND if T.half_scales else tl.float32
    found = entries(words, w, F, T, WORK, 0, 0)
    scale = repeated(_for_pairs((scales(words, w, F, T) * gain).to(WORK), T), 2, T)
    if F.offsets > 0:
        offset = repeated(_for_pairs((offsets(words, w, F, T) * gain).to(WORK), T), 2, T)
        found = tl.fma(found, scale, offset)
    else:
        found *= scale
    return tl.reshape(operand(found.to(KIND), T), (16 * T.warps, T.run))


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


@triton.jit
def nearest(x):
    """int32 whose low 22 bits are the integer nearest to x. A conversion would be slower."""
    return (x + 1.5 * 2**23).to(tl.int32, bitcast=True)
