"""The GEMV ladder's lower rungs for CPUs. `loop` emits a loop, and addresses count bytes."""

from qkernels.codegen.vector import F32, I8, I32, Value, Variable, constant, loop, vector


def naive_float32(row: Value, n: Value, k: Value, x: Value, y: Value, w: Value) -> None:
    """One row, one number at a time. Each addition waits for the one before."""
    total = Variable(constant(F32, 0))
    for i in loop(0, k):
        total.value = (w + (row * k + i) * 4).load(F32).fma((x + i * 4).load(F32), total.value)
    (y + row * 4).store(total.value)


def optimised_float32(first: Value, n: Value, k: Value, x: Value, y: Value, w: Value) -> None:
    """Four rows at once, 16 numbers at a time, into independent sums.

    The rows lie a quarter of the matrix apart: a core reads four streams faster than one.
    """
    floats = vector(F32, 16)
    rows = [(first + (n + 3) // 4 * quarter).min(n - 1) for quarter in range(4)]
    totals = [Variable(constant(floats, 0)) for _ in rows]
    for i in loop(0, k, 16):
        inputs = (x + i * 4).load(floats)
        for row, total in zip(rows, totals, strict=True):
            total.value = (w + (row * k + i) * 4).load(floats).fma(inputs, total.value)
    for row, total in zip(rows, totals, strict=True):
        (y + row * 4).store(total.value.fold())


def naive_int4(
    row: Value, n: Value, k: Value, x: Value, y: Value, codes: Value, scales: Value
) -> None:
    """As the first rung, but each weight is half a byte, times its group's scale."""
    total = Variable(constant(F32, 0))
    for i in loop(0, k):
        at = row * k + i
        code = (codes + at // 2).load(I8).to(I32) >> (at & 1).to(I32) * 4 & 15
        weight = (code - 8).to(F32) * (scales + at // 128 * 4).load(F32)
        total.value = weight.fma((x + i * 4).load(F32), total.value)
    (y + row * 4).store(total.value)
