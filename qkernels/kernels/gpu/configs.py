"""The words for choosing a kernel: a `Problem` on a `Gpu` is solved with a `Config`."""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from qkernels.formats import Encoding, Format
from qkernels.kernels.gpu.layout import STRIP

ROUTES = ("plain", "gathered", "grouped")
INT8_PADDING = 128
"""Rounded to int8, K is padded to a multiple of this."""
_GROUPED_PAIRS = 2
"""For each expert: the crossover that the study `moe_map` measures."""
_REGISTERS = 2**16
"""Of a multiprocessor."""


class Config(NamedTuple):
    kernel: str
    """A name from the table in docs/gpu.md."""
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    splits: int = 1
    """Programs that share a tile, each with a part of K."""
    resident: int = 1
    """Programs that should fit on a multiprocessor together."""
    digits: int = 0
    """Of each activation, if the decode kernel multiplies integers."""
    prefetch: bool = False
    """Whether the decode kernel starts early, and asks for its weights before it waits for x."""

    def __str__(self) -> str:
        tile = f"{self.block_m}x{self.block_n}x{self.block_k}"
        extras = (
            f", K in {self.splits}" * (self.splits > 1),
            f", x in {self.digits} int8 digits" * (self.digits > 0),
            ", prefetching" * self.prefetch,
        )
        return f"{self.kernel} {tile}, {self.warps} warps, {self.stages} stages{''.join(extras)}"

    @property
    def in_gluon(self) -> bool:
        return self.kernel in ("hopper", "hopper-int8")

    @property
    def rounds_tokens(self) -> bool:
        return self.kernel in ("int8", "hopper-int8")

    @property
    def experimental(self) -> bool:
        """Whether no stored campaign has passed it. Then only a trial on the GPU can choose it."""
        return self.in_gluon or self.prefetch or self.digits > 0

    @property
    def registers(self) -> int:
        """The most that a thread may have. Hopper's three warpgroups share theirs out again."""
        threads = 32 * self.warps * (3 if self.in_gluon else self.resident)
        return min(255, _REGISTERS // threads // 8 * 8)

    @property
    def share(self) -> tuple[int, int, int]:
        """A thread's strips, its rows in each, and its warp's columns: see `threads.position`."""
        if self.kernel == "decode":
            return self.block_n // STRIP, 4, self.block_k // self.warps
        return 1, 2, 64 if self.in_gluon else self.block_k

    @property
    def spread(self) -> int:
        """The groups in one of the decode kernel's dots."""
        return max(1, 8 // (self.block_m * max(1, self.digits))) if self.kernel == "decode" else 1


class Gpu(NamedTuple):
    shared_bytes: int
    """What one program may have."""
    multiprocessors: int
    generation: int
    """NVIDIA's major compute capability; 0 for AMD and for the interpreter."""
    amd: bool = False


GPUS = {
    "sm_80": Gpu(163 * 1024, 108, 8),
    "sm_86": Gpu(99 * 1024, 82, 8),
    "sm_89": Gpu(99 * 1024, 128, 8),
    "sm_90": Gpu(227 * 1024, 132, 9),
    "sm_100": Gpu(227 * 1024, 148, 10),
    "sm_120": Gpu(99 * 1024, 170, 12),
    "gfx942": Gpu(64 * 1024, 304, 0, amd=True),
}
"""Those that the kernels are compiled for in the tests."""
INTERPRETER = Gpu(GPUS["sm_90"].shared_bytes, 1, 0)
"""It takes an H100's tiles, but none of its splits, which would only cost it time."""


def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return INTERPRETER
    facts: Any = torch.cuda.get_device_properties(device)  # torch's stubs lack some fields
    if torch.version.hip:
        return GPUS["gfx942"]._replace(multiprocessors=facts.multi_processor_count)
    if facts.major < 8:
        raise ValueError(
            f"the GPU kernels need the tensor cores of sm_80 (Ampere) or newer, and {facts.name} "
            f"is sm_{facts.major}{facts.minor}; use the CPU kernels, or w.dequantize()"
        )
    return Gpu(facts.shared_memory_per_block_optin, facts.multi_processor_count, facts.major)


class Problem(NamedTuple):
    format: Format
    dtype: torch.dtype
    m: int
    """Tokens, as `token_class` rounds them. With experts, those that each expert has on average."""
    n: int
    k: int
    route: str = "plain"
    activations: str = "exact"
    """What a kernel may round. With experts it is always "exact"."""

    @property
    def weight_bytes(self) -> float:
        factors = sum(factor.encoding.bits / factor.span for factor in self.format.factors)
        return self.n * self.k * (self.format.bits + factors) / 8


def token_class(m: int) -> int:
    """Up to the next power of two, and at most 8192."""
    return min(1 << (m - 1).bit_length(), 8192)


def routed(
    fmt: Format, dtype: torch.dtype, n: int, k: int, pairs: int, experts: int, route: str = ""
) -> Problem:
    if route == "gathered" or (not route and pairs < _GROUPED_PAIRS * experts):
        return Problem(fmt, dtype, 1, n, k, "gathered")
    return Problem(fmt, dtype, token_class(max(8, -(-pairs // experts))), n, k, "grouped")


@cache
def long_entries(fmt: Format) -> bool:
    """Whether any has more bits than a bfloat16. Rounded, they would err in step."""
    return any(math.frexp(entry)[0] * 2**8 % 1 for entry in fmt.table)


@cache
def byte_table(fmt: Format) -> tuple[int, ...]:
    """If a table lists 16 entries that fit an int8, they are given four to a word."""
    fits = len(fmt.table) == 16 and all(entry in range(-128, 128) for entry in fmt.table)
    if isinstance(fmt.table, range) or not fits:
        return ()
    return tuple(np.array(fmt.table, np.int8).view("<i4").tolist())


def half_scales(p: Problem) -> bool:
    """Whether scales can apply in x's own type, two weights an instruction, and err as dense does.

    A rounded scale would not cancel its offset, and float16 lacks the range of the wider scales.
    """
    fmt, encoding = p.format, p.format.scale[0].encoding
    if p.dtype is torch.float32 or long_entries(fmt):
        return False
    if fmt.offset:
        return len(fmt.scale) == 1 and encoding.dtype is p.dtype
    return p.dtype is torch.bfloat16 or encoding in (Encoding.F16, Encoding.E4M3)
