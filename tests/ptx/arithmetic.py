"""The instructions that each lane does by itself. A register is the low bits of 32 uint64."""

import re
from functools import cache

import numpy as np

U = np.uint64


@cache
def width(kind):
    return 1 if kind == "pred" else 32 if kind.endswith("x2") else int(re.search(r"\d+", kind)[0])


def low(bits, count):
    return bits & U((1 << count) - 1)


def decoded(bits, kind):
    """As float64, int64 or uint64."""
    if kind in ("f32", "tf32", "bf16"):
        word = bits << U(16) if kind == "bf16" else bits & U(0xFFFFE000) if kind == "tf32" else bits
        return word.astype(np.uint32).view(np.float32).astype(float)
    if kind == "f16":
        return bits.astype(np.uint16).view(np.float16).astype(float)
    spare = 64 - width(kind)
    return (bits << U(spare)).view(np.int64) >> spare if kind[0] == "s" else low(bits, width(kind))


def encoded(numbers, kind):
    if kind == "f16":
        return numbers.astype(np.float16).view(np.uint16).astype(U)
    if kind in ("f32", "bf16"):
        word = numbers.astype(np.float32).view(np.uint32).astype(U)
        nearest = word + U(0x7FFF) + (word >> U(16) & U(1)) >> U(16)
        return word if kind == "f32" else np.where(np.isnan(numbers), U(0x7FFF), nearest)
    return low(numbers if numbers.dtype == U else numbers.astype(np.int64).view(U), width(kind))


_PLAIN = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "abs": np.abs},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{
        "popc": np.bitwise_count,
        "neg": np.negative,
        "rcp": np.reciprocal,
        "max": np.fmax,
        "min": np.fmin,
    },
    **dict.fromkeys(("mad", "fma"), lambda a, b, c: a * b + c),
}
_COMPARISONS = {
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less},
    **{"le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
}


def _on_numbers(name, numbers, kind):
    what, first = name[0], numbers[0]
    if "hi" in name:
        assert (what, width(kind) < 64) == ("mul", True)
        return first * numbers[1] >> first.dtype.type(width(kind))
    if what in ("div", "rem") and "f" not in kind:  # toward zero
        divisor = np.where(numbers[1] == 0, 1, numbers[1]).astype(first.dtype)
        rest = np.fmod(first, divisor)
        return rest if what == "rem" else (first - rest) // divisor
    return getattr(np, f"{what}imum")(*numbers) if "NaN" in name else _PLAIN[what](*numbers)


def _permuted(a, b, choices):
    both, found = low(a, 32) | b << U(32), U(0)
    for i in range(4):
        choice = choices >> U(4 * i)
        byte = low(both >> low(choice, 3) * U(8), 8)
        found = found | np.where(choice & U(8), (byte >> U(7)) * U(255), byte) << U(8 * i)
    return found


def _on_bits(name, a, kind):
    match name[0]:
        case "selp":
            return np.where(a[2] & U(1), a[0], a[1])
        case "prmt":
            return _permuted(*a)
        case "bfe":
            spare = U(64) - a[2]
            top = encoded(decoded(a[0], kind), "b64") >> a[1] << spare
            return (
                (top.view(np.int64) >> spare.astype(int)).view(U)
                if kind[0] == "s"
                else top >> spare
            )
        case "bfi":
            mask = (U(1) << a[3]) - U(1) << a[2]
            return a[1] & ~mask | a[0] << a[2] & mask
        case "shf":
            both, shift = low(a[0], 32) | a[1] << U(32), low(a[2], 5)
            return both << shift >> U(32) if name[1] == "l" else both >> shift


def result(name, arguments):
    what, kind = name[0], name[-1]
    if what in ("selp", "prmt", "bfe", "bfi", "shf"):
        return low(_on_bits(name, arguments, kind), width(kind))
    if kind.endswith("x2"):
        half = [*name[:-1], kind[:-2]]
        return sum(
            result(half, [low(a >> U(at), 16) for a in arguments]) << U(at) for at in (0, 16)
        )
    numbers = [decoded(bits, kind) for bits in arguments]
    if what == "cvt":
        if name[-2].endswith("x2"):
            return encoded(numbers[0], name[-2][:-2]) << U(16) | encoded(numbers[1], name[-2][:-2])
        return encoded(np.rint(numbers[0]) if "rni" in name else numbers[0], name[-2])
    if what == "setp":
        found = _COMPARISONS[name[1][:2]](*numbers)
        unordered = np.isnan(numbers[0]) | np.isnan(numbers[1])
        return (found | unordered if name[1].endswith("u") else found & ~unordered).astype(U)
    if "wide" in name:
        return low(
            encoded(numbers[0] * numbers[1], "b64") + sum(arguments[2:], U(0)), 2 * width(kind)
        )
    if what in ("shl", "shr"):
        shift = np.minimum(low(arguments[1], 32), U(63)).astype(numbers[0].dtype)
        return encoded(numbers[0] << shift if what == "shl" else numbers[0] >> shift, kind)
    return encoded(_on_numbers(name, numbers, kind), kind)
