"""A q5_k matrix-vector product over ggml's own blocks, for CPUs, with narrow loads or wide ones."""

import re
from collections import Counter
from collections.abc import Callable
from functools import cache, partial

from llvmlite import binding
from torch import Tensor

from qkernels.bench.exhibits import forms
from qkernels.codegen.isa import ISAS, Isa, host_isa
from qkernels.codegen.jit import optimised, target_machine
from qkernels.codegen.vector import F32, I8, I16, I32, Value, Variable, constant, loop, vector

_BLOCK, _RECORD = 176, 320
"""Bytes for 256 weights; and for as many activations: int8, eight steps, eight sums."""
_FLOATS = vector(F32, 8)
_BITS = {"byte": 8, "word": 16, "dword": 32, "qword": 64, "xmmword": 128, "ymmword": 256}


def isa() -> Isa:
    """A sub-block of 32 weights fills 256 bits, so wider vectors are left aside."""
    return ISAS["avx2"] if host_isa().lanes > 8 else host_isa()


def _words(at: Value, count: int, wide: bool) -> Value:
    """All that the two kernels differ in. Unpinned, LLVM would make the narrow loads wide."""
    if wide:
        return at.load(vector(I32, count))
    words = constant(vector(I32, count), 0)
    for i in range(count):
        words = words.with_lane(i, (at + 4 * i).load(I32).pinned("r"))
    return words


def _scales_and_mins(header: Value) -> tuple[Value, Value]:
    """Eight of each: six bits, times the block's float16."""
    low, high = header.pick([1, 2]), header.pick([3, 3]) >> constant(vector(I32, 2), [0, 4])
    parts = (low & 0x3F3F3F3F).pick([0, 2, 1, 3], high & 0x0F0F0F0F | low >> 2 & 0x30303030)
    numbers, halves = parts.view(I8).to(I32).to(F32), isa().from_half(header.view(I16))
    return numbers.pick(range(8)) * halves.lane(0), numbers.pick(range(8, 16)) * halves.lane(1)


def _product(rows: int, wide: bool, index: Value, *shared: Value) -> None:
    n, k, x, y, w = shared
    mine = [(index * rows + row).min(n - 1) for row in range(rows)]
    totals = [[Variable(constant(_FLOATS, 0)) for _ in range(2)] for _ in mine]
    for b in loop(0, k // 256):
        record = x + b * _RECORD
        steps, sums = (record + 256).load(_FLOATS), (record + 288).load(_FLOATS)
        inputs = cache(lambda j, record=record: (record + 32 * j).load(vector(I32, 8)))
        for row, total in zip(mine, totals, strict=True):
            block = w + (row * (k // 256) + b) * _BLOCK
            scales, mins = _scales_and_mins(_words(block, 4, wide))
            scales, high = scales * steps, _words(block + 16, 8, wide)
            total[0].value = (mins * -1).fma(sums, total[0].value)
            for j in range(8):
                if j % 2 == 0:
                    low = _words(block + 48 + 16 * j, 8, wide)
                fifth = (high << 4 - j if j < 4 else high >> j - 4) & 0x10101010
                codes = low >> 4 * (j % 2) & 0x0F0F0F0F | fifth
                dots = isa().dot_words(isa().dot2(codes, inputs(j)), constant(vector(I16, 16), 1))
                total[j % 2].value = dots.to(F32).fma(scales.lane(j), total[j % 2].value)
    for row, (even, odd) in zip(mine, totals, strict=True):
        (y + row * 4).store((even.value + odd.value).fold())


def _round(_: Value, n: Value, k: Value, x: Value, records: Value) -> None:
    for group in loop(0, k // 32):
        values, record = (x + group * 128).load(vector(F32, 32)), records + group // 8 * _RECORD
        step = (abs(values).fold(Value.max) / 127).max(2.0**-120)
        integers = (values / step).rounded()
        (record + (group & 7) * 32).store(integers.to(I8))
        (record + 256 + (group & 7) * 4).store(step)
        (record + 288 + (group & 7) * 4).store(integers.fold().to(F32) * step)


def _loads(body: Callable[..., None]) -> dict[int, int] | None:
    """In the innermost loop of the x86 assembly, but for constants and the stack."""
    if "avx2" not in isa().features:
        return None
    binding.set_option("", "--x86-asm-syntax=intel")
    machine = target_machine(isa())
    text = machine.emit_assembly(optimised(str(forms.looped(body, 3)), machine))
    inner = next(
        part for part in re.split(r"^\.LBB|^\tj", text, flags=re.M) if "vpmaddubsw" in part
    )
    sizes = re.findall(r", (\w+) ptr \[(?!rip|rsp)", inner)
    return dict(sorted(Counter(_BITS[size] for size in sizes).items()))


def kernel(
    n: int, k: int, rows: int, wide: bool, blocks: Tensor
) -> tuple[Callable[[Tensor, Tensor], Tensor], dict[int, int] | None]:
    body = partial(_product, rows, wide)
    round_off, multiply = forms.compiled(_round, 2, isa()), forms.compiled(body, 3, isa())

    def call(x: Tensor, blocks: Tensor) -> Tensor:
        records, y = blocks.new_empty(k // 256 * _RECORD), x.new_empty(1, n)
        round_off(1, n, k, x, records)
        multiply(-(-n // rows), n, k, records, y, blocks)
        return y

    return call, _loads(body)
