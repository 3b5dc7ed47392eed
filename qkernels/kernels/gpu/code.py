"""What a compiled kernel's machine code says of it."""

import re
from dataclasses import dataclass

from qkernels.kernels.gpu.configs import Config, Gpu, Problem

TENSOR_CORE = re.compile(r"[HI]MMA|[HI]GMMA|UTC\w*MMA|v_mfma")
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);")
_WARPGROUP_MMA = re.compile(r"[HI]GMMA\.64x(\d+)x")


def instructions(assembly: str) -> list[tuple[int, str, str]]:
    """The address, name and operands of each of NVIDIA's."""
    return [(int(at, 16), name, rest.strip()) for at, name, rest in _INSTRUCTION.findall(assembly)]


def _registers(operand: str, count: int) -> set[int]:
    first = re.fullmatch(r"\s*R(\d+)(\.reuse)?", operand)
    return set(range(int(first[1]), int(first[1]) + count)) if first else set()


def _written(name: str, operands: str) -> set[int]:
    """An instruction's result comes first, but for any predicate."""
    result = re.sub(r"^U?P\w+, ", "", operands).partition(",")[0]
    four, two = r"\.128|^LDSM.*\.4$", r"\.64|\.WIDE|^CS2R$|^LDSM.*\.2$"
    return _registers(result, 4 if re.search(four, name) else 2 if re.search(two, name) else 1)


@dataclass(frozen=True)
class MachineCode:
    gpu: str
    problem: Problem
    config: Config
    registers: int
    """Of each thread."""
    spilled_bytes: int
    shared_bytes: int
    atomics: int
    """On global memory."""
    loop: dict[str, int]
    """Each instruction of the loop that holds the tensor-core steps, with its count."""
    weights: float
    """The weights of one pass of that loop, over its threads."""
    weight_load_bits: int
    """A thread's load of the codes' widest plane from global memory."""
    assembly: str
    others: tuple["MachineCode", ...] = ()
    """The kernels that a call launches before or after this one."""

    @property
    def instructions_per_weight(self) -> float:
        return sum(self.loop.values()) / self.weights

    @property
    def overtakes_tensor_cores(self) -> bool:
        """Whether a register is written while Hopper's tensor cores may still be reading it.

        They read until a wait for all of them. To go round a loop before that counts as writing.
        """
        in_use: set[int] = set()
        for at, name, operands in instructions(self.assembly):
            if shape := _WARPGROUP_MMA.match(name):
                sums, left, *_ = operands.split(",")
                if operand := _registers(left, 4):
                    in_use |= operand | _registers(sums, int(shape[1]) // 2)
            elif name.startswith("WARPGROUP.DEPBAR") and operands.endswith("0x0"):
                in_use.clear()
            elif in_use and name.startswith("BRA"):
                if int(operands.split()[-1], 16) < at:
                    return True
            elif in_use & _written(name, operands):
                return True
        return False

    def fault(self, gpu: Gpu) -> str:
        """Why this kernel, or one of the `others`, should not be run on that GPU."""
        for code in (self, *self.others):
            for broken, reason in (
                (code.shared_bytes > gpu.shared_bytes, "needs too much shared memory"),
                (code.spilled_bytes, "spills"),
                (code.overtakes_tensor_cores, "writes a register that a tensor core is reading"),
            ):
                if broken:
                    return reason
        return ""

    @property
    def tensor_core_steps(self) -> int:
        return sum(count for name, count in self.loop.items() if TENSOR_CORE.match(name))
