"""Decoding on integer tensor cores: the codes as they are, and x as int8 digits.

Four codes then unpack with one shift and one mask. Each group of x becomes integers of 15 bits, in
two digits, times a power of two. For an exact result, what that leaves is written in the same way,
with a step of its own. So x is kept to 2^-28 of its group's largest value at worst, and a group's
outlier takes nothing from the others.

Each digit of each token is one of the eight columns of the dot. `T.digits` is 2 or 4.
"""

import triton
import triton.language as tl

from qkernels.kernels.gpu import fetch, unpack
from qkernels.kernels.gpu.program import launch_next, wait
from qkernels.kernels.gpu.threads import along, position, repeated

BLOCK = tl.constexpr(512)
"""Activations for each program of `to_digits`."""


@triton.jit(do_not_specialize=["M"])
def to_digits(x_ptr, digits_ptr, M, K, F: tl.constexpr, T: tl.constexpr):
    """Writes int8 [token, digit, K], and then each group's step and the sum of its integers."""
    GROUP: tl.constexpr = min(F.group, T.run // T.spread)
    token = tl.program_id(1)
    groups = tl.program_id(0) * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP)
    at = groups[:, None] * GROUP + tl.arange(0, GROUP)
    wait(T)
    launch_next(T)
    # In the order in which `bytes_of` gives a unit's codes: [half, quarter, byte].
    if F.step == 0:
        column = at // 32 * 32 + at // 4 % 4 * 2 + at % 2 * 16 + at // 2 % 2 * 8 + at // 16 % 2
    else:
        column = at // 16 * 16 + at // 4 % 4 * 2 + at % 2 * 8 + at // 2 % 2
    x = tl.load(x_ptr + token * K + column, at < K, 0.0).to(tl.float32)
    steps_ptr = (digits_ptr + M * T.digits * K).to(tl.pointer_type(tl.int32))
    for digit in tl.static_range(0, T.digits, 2):
        exponent = tl.maximum(tl.max(x.to(tl.int32, bitcast=True) >> 23 & 255, 1), 15)
        step = tl.where(exponent < 255, exponent - 13 << 23, 0x7FC00000)
        over_step = (267 - exponent << 23).to(tl.float32, bitcast=True)
        integers = unpack.nearest(x * over_step[:, None]).to(tl.int16).to(tl.int32)
        x -= integers.to(tl.float32) * step.to(tl.float32, bitcast=True)[:, None]
        row = token * T.digits + digit
        tl.store(digits_ptr + row * K + at, integers.to(tl.int8), at < K)
        tl.store(digits_ptr + row * K + K + at, (integers + 128 >> 8).to(tl.int8), at < K)
        pair_ptr = steps_ptr + row * (K // GROUP) + 2 * groups
        tl.store(pair_ptr, step, groups < K // GROUP)
        tl.store(pair_ptr + 1, tl.sum(integers, 1), groups < K // GROUP)


@triton.jit
def steps_at(digits_ptr, M, w, k, F: tl.constexpr, T: tl.constexpr):
    """The step and the sum that go with a thread's two columns of each dot."""
    GROUP: tl.constexpr = min(F.group, T.run // T.spread)
    WIDTH: tl.constexpr = T.block_m * T.digits // 2  # pairs of digits
    lane, _, _, start = position(T)
    K, pair = w[3], tl.minimum(lane % WIDTH, M * (T.digits // 2) - 1)
    start += lane % 4 // WIDTH * GROUP
    places = along(1, T.run // (GROUP * T.spread), T) * T.spread
    base = (digits_ptr + M * T.digits * K).to(tl.pointer_type(tl.int32)) + k // GROUP * 2
    at, there = pair * (K // GROUP) + start // GROUP, start + places * GROUP < K - k
    both = fetch.load(fetch.address(base, 0, at, places, there, w, 0, T, 2), T)
    step, total = tl.split(tl.permute(both, (0, 1, 3, 2)))
    return step.to(tl.float32, bitcast=True)[:, :, None, :], total[:, :, None, :]


@triton.jit
def permute_bytes(low, high, choice, T: tl.constexpr):
    """The four of these eight bytes that the lowest nibbles of `choice` name, each from 0 to 7."""
    if T.generation > 0:
        ASM: tl.constexpr = "prmt.b32 $0, $1, $2, $3;"
        return tl.inline_asm_elementwise(ASM, "=r,r,r,r", (low, high, choice), tl.int32, True, 1)
    else:
        found = 0
        for i in tl.static_range(4):
            byte = choice >> 4 * i & 7
            found |= (tl.where(byte < 4, low, high) >> byte % 4 * 8 & 255) << 8 * i
        return found


@triton.jit
def _looked_up(fields, w, F: tl.constexpr, T: tl.constexpr):
    """A table of 16 bytes lies in four registers, and each look-up takes four codes."""
    TABLE: tl.constexpr = F.byte_table
    shifts, zero = tl.arange(0, 8)[:, None] % 2 * 16, unpack.nothing(w)
    which = repeated(fields & 0x77777777, 2, T) >> shifts
    upper = repeated(fields >> 1 & 0x44444444 + zero | 0x32103210, 2, T) >> shifts
    low = permute_bytes(TABLE[0] + zero, TABLE[1] + zero, which, T)
    high = permute_bytes(TABLE[2] + zero, TABLE[3] + zero, which, T)
    return permute_bytes(low, high, upper, T)


@triton.jit
def bytes_of(words, w, F: tl.constexpr, T: tl.constexpr):
    """int8 [strip, unit, weight, thread]: a table's entries, or the codes (less 128 at 8 bits)."""
    found = unpack.fields(words, w, F, T)
    if F.step == 0:
        found = _looked_up(found, w, F, T)
    elif F.bits == 8:
        found ^= -0x7F7F7F80
    else:
        found = repeated(found, 8 // F.field, T) >> tl.arange(0, 8)[:, None] * F.field % 8
        found &= ((1 << F.bits) - 1) * 0x01010101 + unpack.nothing(w)
    return (repeated(found, 4, T) >> tl.arange(0, 32)[:, None] % 4 * 8).to(tl.int8)


@triton.jit
def scaled(sums, steps, words, w, F: tl.constexpr, T: tl.constexpr):
    """float32 [strip, dot, row, thread], from the dots with `bytes_of`, one for each digit."""
    step, total = steps
    sums = tl.reshape(sums, (T.strips, sums.shape[1], 4, 2, sums.shape[3]))
    low, high = tl.split(tl.permute(sums, (0, 1, 2, 4, 3)))
    sums = high * 256 + low
    if F.step > 0:  # in integers, so that a zero weight gives exactly zero
        start = F.start + 128 * (F.bits == 8)
        if F.zeros > 0:
            start -= unpack.zero_points(words, F, T)
        sums = sums * F.step + start * total
    # A wide factor times a sum could overflow, so the step goes into it first.
    inner, outer = step if F.wide else 1.0, 1.0 if F.wide else step
    found = sums.to(tl.float32) * (unpack.scales(words, w, F, T) * inner)
    if F.offsets > 0:
        found += total.to(tl.float32) * (unpack.offsets(words, w, F, T) * inner)
    return found * outer
