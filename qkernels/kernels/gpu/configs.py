"""How a product is cut into tiles: the default for each case, and what the tuner may try."""

import math
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import torch

from qkernels.formats import Encoding, Format

ROUTES = ("plain", "gathered", "grouped")
DECODE_TOKENS = 16
_DENSE_TOKENS = 4096
_DENSE_WEIGHTS = 2**28
"""The most that are dequantized whole for a dense matmul: that takes two bytes for each."""
_GROUPED_PAIRS = 2
"""For each expert. With fewer, few weights are read twice, and sorting would not pay."""
_LEAST_PROGRAMS = 100
"""To keep a large GPU's multiprocessors busy."""


class Config(NamedTuple):
    kernel: str
    """"decode", "prefill", or "dequantize" followed by torch's dense matmul."""
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int

    def __str__(self) -> str:
        tile = f"{self.block_m}x{self.block_n}x{self.block_k}"
        return f"{self.kernel} {tile}, {self.warps} warps, {self.stages} stages"


class Gpu(NamedTuple):
    shared_bytes: int
    """What one program may have."""
    amd: bool = False


GPUS = {
    **dict.fromkeys(("sm_90", "sm_100"), Gpu(227 * 1024)),
    **dict.fromkeys(("sm_86", "sm_89", "sm_120"), Gpu(99 * 1024)),
    "sm_80": Gpu(163 * 1024),
    "gfx942": Gpu(64 * 1024, amd=True),
}
"""Those that the kernels are compiled for in the tests."""


class Problem(NamedTuple):
    format: Format
    dtype: torch.dtype
    m: int
    """Tokens, as `token_class` rounds them. With experts, those that each expert has on average."""
    n: int
    k: int
    route: str = "plain"


def token_class(m: int) -> int:
    """Up to the next power of two, from 8 to 8192."""
    return min(max(8, 1 << (m - 1).bit_length()), 8192)


def routed(fmt: Format, dtype: torch.dtype, n: int, k: int, pairs: int, experts: int) -> Problem:
    if pairs < _GROUPED_PAIRS * experts:
        return Problem(fmt, dtype, token_class(1), n, k, "gathered")
    return Problem(fmt, dtype, token_class(-(-pairs // experts)), n, k, "grouped")


def gpu_of(device: torch.device) -> Gpu:
    """The interpreter takes an H100's choices."""
    if device.type != "cuda" or torch.version.hip:
        return GPUS["gfx942" if device.type == "cuda" else "sm_90"]
    facts: Any = torch.cuda.get_device_properties(device)  # torch's stubs lack this field
    return Gpu(facts.shared_memory_per_block_optin)


def _looked_up(fmt: Format) -> bool:
    """Pipelining would pass each of a table's entries through shared memory."""
    return not isinstance(fmt.table, range) and not fmt.minifloat


@cache
def long_entries(fmt: Format) -> bool:
    """Whether any has more bits than a bfloat16. Rounded, they would err in step."""
    return any(math.frexp(entry)[0] * 2**8 % 1 for entry in fmt.table)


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


def scale_first(p: Problem) -> bool:
    """Whether the decode kernel scales each weight, rather than each group's sums."""
    return half_scales(p) and (p.format.group <= 32 or bool(p.format.offset))


def _decode(p: Problem, rows: int, warps: int, stages: int) -> Config:
    """Each warp takes a run of K, as long as its registers hold the codes and each group's sums."""
    heavy = p.dtype is torch.float32 or _looked_up(p.format)
    codes = (1024 if heavy else 2048 if p.format.bits > 4 else 4096) // max(rows, 2 * p.m)
    sums = 128 if scale_first(p) else p.format.group * max(1, 1024 // (rows * p.m))
    run = max(32, min(codes, sums, 128))
    return Config("decode", p.m, rows, run * warps, warps, 1 if _looked_up(p.format) else stages)


def _prefill(p: Problem, tokens: int, rows: int, stages: int) -> Config:
    fmt = p.format
    busy = not half_scales(p) and (fmt.bits.bit_count() > 1 or fmt.group < 32)  # so it would spill
    columns = 32 if p.dtype is torch.float32 or _looked_up(fmt) or busy else 64
    warps = 8 if rows > 64 else 4
    return Config("prefill", tokens, rows, columns, warps, 1 if _looked_up(p.format) else stages)


def _dense(p: Problem) -> list[Config]:
    """float16 could overflow, and float32's speed depends on torch's settings."""
    fits = p.dtype is torch.bfloat16 and p.route == "plain" and p.n * p.k <= _DENSE_WEIGHTS
    return [Config("dequantize", 0, 32, 128, 4, 1)] * fits


def _fits(p: Problem, c: Config, shared_bytes: int) -> bool:
    """By an estimate, with room for scales and for what passes through on its way elsewhere."""
    stage = c.block_k * (c.block_n * (p.format.bits + 2) // 8 + c.block_m * p.dtype.itemsize)
    return stage * (c.stages - (c.kernel == "decode")) + 2**13 <= shared_bytes


def default(p: Problem, gpu: Gpu) -> Config:
    """From the compiled code and from counts of bytes; no GPU has timed these."""
    if p.m >= _DENSE_TOKENS and _dense(p):
        return _dense(p)[0]
    if gpu.amd:  # whose matrix cores take at least 16 tokens
        p = p._replace(m=max(p.m, 16))
        return _decode(p, 32, 4, 2) if p.m == 16 else _prefill(p, min(p.m, 128), 64, 2)
    if p.m <= DECODE_TOKENS:
        few = p.route == "plain" and p.n // 32 < 4 * _LEAST_PROGRAMS and p.k >= 2048
        wishes = [_decode(p, 32, w, s) for w, s in ((8, 3), (4, 3), (4, 2))][not few :]
    else:
        tokens = min(p.m, 64 if p.dtype is torch.float32 else 128)
        enough = math.ceil(p.n / 128) * (p.m // tokens) >= _LEAST_PROGRAMS or p.route != "plain"
        wishes = [_prefill(p, tokens, 128 if enough else 64, stages) for stages in (4, 3, 2)]
    return next((config for config in wishes if _fits(p, config, gpu.shared_bytes)), wishes[-1])


def backward(p: Problem) -> Config:
    return Config("backward", min(max(p.m, 16), 64), 32, 64, 4, 1 if _looked_up(p.format) else 2)


def candidates(p: Problem, gpu: Gpu) -> list[Config]:
    """The default first, and then the likeliest. Some may spill, or not fit a given GPU."""
    found = [default(p, gpu)]
    if p.m <= 2 * DECODE_TOKENS:
        found += (_decode(p, r, w, s) for s, w, r in product((3, 4, 2), (8, 4, 16), (32, 64, 16)))
    if p.m > DECODE_TOKENS:
        found += _dense(p) * (p.m >= 512)
        tiles = product((4, 3), dict.fromkeys(min(p.m, t) for t in (256, 128, 64)), (128, 64))
        found += (_prefill(p, tokens, rows, stages) for stages, tokens, rows in tiles)
    return list(dict.fromkeys(found))
