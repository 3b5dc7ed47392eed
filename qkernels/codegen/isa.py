"""The few primitives that differ between instruction sets.

`Isa` states each in portable vector IR. That is the code for any CPU without a subclass, and the
meaning that the subclasses are tested against.
"""

import os
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import torch

from qkernels.codegen.vector import F16, F32, I8, I16, I32, Value, call, constant, vector


@dataclass(frozen=True)
class Isa:
    name: str
    lanes: int
    """32-bit lanes in a vector."""
    features: tuple[str, ...] = ()
    """What LLVM may use beyond the architecture's baseline."""
    fused: bool = False
    """Whether `dot4` is one instruction. If not, kernels sum `dot2` in 16 bits."""
    registers: int = 16
    signed: ClassVar[bool] = False
    """Whether `dot4` reads its first bytes as signed too."""

    @property
    def strip(self) -> int:
        """Rows in a strip: as many as a vector has bytes."""
        return 4 * self.lanes

    def dot2(self, unsigned: Value, signed: Value) -> Value:
        """Sums of two neighbouring byte products, as int16. The caller rules out overflow."""
        u, s = unsigned.view(I16), signed.view(I16)
        return (u & 255) * (s << 8).shift_signed(8) + (u >> 8) * s.shift_signed(8)

    def dot_words(self, first: Value, second: Value) -> Value:
        """Sums of two neighbouring products of int16, as int32."""
        a, b = first.view(I32), second.view(I32)
        low = (a << 16).shift_signed(16) * (b << 16).shift_signed(16)
        return low + a.shift_signed(16) * b.shift_signed(16)

    def dot4(self, total: Value, unsigned: Value, signed: Value) -> Value:
        """`total` plus the sums of four neighbouring byte products, as int32."""
        u, s = unsigned.view(I32), signed.view(I32)
        return sum(((u >> b & 255) * (s << 24 - b).shift_signed(24) for b in (0, 8, 16, 24)), total)

    def lookup(self, table: Value, indices: Value) -> Value:
        """`table[indices]`, for a table of 16 bytes."""
        indices = indices.view(I8)
        found = constant(indices.type, 0)
        for lane in range(indices.type.count):  # LLVM folds this into a byte shuffle
            found = found.with_lane(lane, table.lane(indices.lane(lane)))
        return found

    def broadcast(self, words: Value, index: int) -> Value:
        """In every lane, the int32 at `index` from an address. Its group of four is readable."""
        return (words + 4 * index).load(I32).splat(self.lanes)

    def pin(self, value: Value) -> Value:
        """Keep a running sum where it was written. LLVM would regroup the sums, and spill them."""
        return value

    def from_half(self, bits: Value) -> Value:
        """float16 bit patterns to float32, without the run-time library that LLVM would call."""
        wide = bits.to(I32)
        magnitude = (wide & 0x7FFF) << 13
        finite = (magnitude.view(F32) * 2.0**112).view(I32)
        unsigned = (magnitude < 0x7C00 << 13).where(finite, magnitude | 0x7F800000)
        return (unsigned | wide >> 15 << 31).view(F32)


class X86(Isa):
    _NAMES: ClassVar = {
        4: ("ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd", "", "ssse3.pshuf.b.128"),
        8: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd", "avx512.vpdpbusd.256", "avx2.pshuf.b"),
        16: (
            "avx512.pmaddubs.w.512",
            "avx512.pmaddw.d.512",
            "avx512.vpdpbusd.512",
            "avx512.pshuf.b.512",
        ),
    }

    def _call(self, which: int, element: object, count: int, *arguments: Value) -> Value:
        name = f"llvm.x86.{self._NAMES[self.lanes][which]}"
        return call(name, vector(element, count * self.lanes), *arguments)

    def pin(self, value: Value) -> Value:
        return value.pinned("v")

    def dot2(self, unsigned: Value, signed: Value) -> Value:
        return self._call(0, I16, 2, unsigned.view(I8), signed.view(I8))

    def dot_words(self, first: Value, second: Value) -> Value:
        return self._call(1, I32, 1, first.view(I16), second.view(I16))

    def dot4(self, total: Value, unsigned: Value, signed: Value) -> Value:
        return self._call(2, I32, 1, total, unsigned.view(I8), signed.view(I8))

    def lookup(self, table: Value, indices: Value) -> Value:
        in_every_quarter = table.pick(lane % 16 for lane in range(4 * self.lanes))
        return self._call(3, I8, 4, in_every_quarter, indices.view(I8))

    def from_half(self, bits: Value) -> Value:
        return bits.view(F16).to(F32) if "f16c" in self.features else super().from_half(bits)


class Neon(Isa):
    signed = True  # the dot product of unsigned with signed bytes needs a later extension

    def pin(self, value: Value) -> Value:
        return value.pinned("w")

    def dot_words(self, first: Value, second: Value) -> Value:
        a, b = (operand.view(I16).to(I32, signed=True) for operand in (first, second))
        halves = [(a * b).pick(range(at, at + 4)) for at in (0, 4)]
        return call("llvm.aarch64.neon.addp.v4i32", vector(I32, 4), *halves)

    def dot4(self, total: Value, unsigned: Value, signed: Value) -> Value:
        operands = (total, unsigned.view(I8), signed.view(I8))
        return call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, *operands)

    def lookup(self, table: Value, indices: Value) -> Value:
        return call("llvm.aarch64.neon.tbl1.v16i8", table.type, table, indices.view(I8))

    def broadcast(self, words: Value, index: int) -> Value:
        """`sdot` takes any lane of a register, so one load serves four steps."""
        return (words + index // 4 * 16).load(vector(I32, 4)).pick([index % 4] * 4)

    def from_half(self, bits: Value) -> Value:
        return bits.view(F16).to(F32)


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
ISAS = {
    isa.name: isa
    for isa in (  # best first
        X86("avx512vnni", 16, (*_AVX512, "avx512vnni"), fused=True, registers=32),
        X86("avxvnni", 8, (*_AVX2, "avxvnni"), fused=True),
        X86("avx512", 16, _AVX512, registers=32),
        X86("avx2", 8, _AVX2),
        X86("ssse3", 4, ("ssse3",)),
        Neon("dotprod", 4, ("neon", "dotprod"), fused=True, registers=32),
        Neon("neon", 4, ("neon",), registers=32),
        Isa("generic", 4),
    )
}
_IN_TORCH = {"fma": "fma3", "dotprod": "dot"}


def supported() -> list[Isa]:
    """The instruction sets that this CPU runs, best first."""
    has = {name.replace("_", "") for name, on in torch.cpu.get_capabilities().items() if on}
    return [isa for isa in ISAS.values() if has >= {_IN_TORCH.get(f, f) for f in isa.features}]


@cache
def host_isa() -> Isa:
    """The best instruction set of this CPU, or the lesser one that `QKERNELS_ISA` names."""
    choices = {isa.name: isa for isa in supported()}
    name = os.environ.get("QKERNELS_ISA") or next(iter(choices))
    if name not in choices:
        raise ValueError(f"QKERNELS_ISA={name}, but this CPU runs only {', '.join(choices)}")
    return choices[name]
