"""What a compiled kernel's machine code says of it."""

import re
from dataclasses import dataclass
from itertools import pairwise

from qkernels.kernels.gpu.configs import Config, Problem

TENSOR_CORE = re.compile(r"HMMA|HGMMA|UTC\w*MMA|v_mfma")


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

    @property
    def instructions_per_weight(self) -> float:
        return sum(self.loop.values()) / self.weights

    @property
    def overtakes_tensor_cores(self) -> bool:
        """Whether the loop goes round while Hopper's tensor cores may still read its registers."""
        marks = re.findall(r"HGMMA\S* R\d+, R\d+|DEPBAR.LE gsb0, 0x0|BRA", self.assembly)
        return any(a.startswith("HGMMA") and b == "BRA" for a, b in pairwise(marks))

    @property
    def tensor_core_steps(self) -> int:
        return sum(count for name, count in self.loop.items() if TENSOR_CORE.match(name))
