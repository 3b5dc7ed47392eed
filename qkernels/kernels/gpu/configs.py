"""How a product is cut into tiles: the default for each case, and what the tuner may try."""

import math
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import torch

from qkernels.formats import Encoding, Format
from qkernels.kernels.gpu.layout import STRIP, planes

ROUTES = ("plain", "gathered", "grouped")
DECODE_TOKENS = 16
_DENSE_TOKENS = 2048
_DENSE_WEIGHTS = 2**28
"""The most that are dequantized whole for a dense matmul: that takes two bytes for each."""
_GROUPED_PAIRS = 2
"""For each expert: the crossover that the study `moe_map` measures."""
_MOST_SPLITS = 8


class Config(NamedTuple):
    kernel: str
    """"decode", "prefill", or "dequantize" followed by torch's dense matmul."""
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    splits: int = 1
    """Programs that share a tile, each with a part of K."""

    def __str__(self) -> str:
        tile = f"{self.block_m}x{self.block_n}x{self.block_k}"
        splits = f", K in {self.splits}" * (self.splits > 1)
        return f"{self.kernel} {tile}, {self.warps} warps, {self.stages} stages{splits}"

    @property
    def share(self) -> tuple[int, int, int]:
        """A thread's strips, its rows in each, and its warp's columns: see `unpack`."""
        if self.kernel == "decode":
            return self.block_n // STRIP, 4, self.block_k // self.warps
        return 1, 2, self.block_k

    @property
    def spread(self) -> int:
        """The groups in one of the decode kernel's dots."""
        return max(1, 8 // self.block_m) if self.kernel == "decode" else 1


DEQUANTIZE = Config("dequantize", 0, 64, 128, 4, 1)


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


class Problem(NamedTuple):
    format: Format
    dtype: torch.dtype
    m: int
    """Tokens, as `token_class` rounds them. With experts, those that each expert has on average."""
    n: int
    k: int
    route: str = "plain"


def token_class(m: int) -> int:
    """Up to the next power of two, from 2 to 8192."""
    return min(max(2, 1 << (m - 1).bit_length()), 8192)


def routed(
    fmt: Format, dtype: torch.dtype, n: int, k: int, pairs: int, experts: int, route: str = ""
) -> Problem:
    if route == "gathered" or (not route and pairs < _GROUPED_PAIRS * experts):
        return Problem(fmt, dtype, token_class(1), n, k, "gathered")
    return Problem(fmt, dtype, token_class(max(8, -(-pairs // experts))), n, k, "grouped")


def gpu_of(device: torch.device) -> Gpu:
    """The interpreter takes an H100's choices, but for the splits, which only cost it time."""
    if device.type != "cuda":
        return Gpu(GPUS["sm_90"].shared_bytes, 1, 0)
    facts: Any = torch.cuda.get_device_properties(device)  # torch's stubs lack some fields
    if torch.version.hip:
        return GPUS["gfx942"]._replace(multiprocessors=facts.multi_processor_count)
    return Gpu(facts.shared_memory_per_block_optin, facts.multi_processor_count, facts.major)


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


def _decode(p: Problem, rows: int, warps: int, stages: int, splits: int = 1) -> Config:
    """Each warp takes a run of K, as long as its registers hold the codes and each group's sums."""
    sums = max(1, p.m * rows // 256) * max(1, 32 // p.format.group) * (1 + (p.m > 4))
    run = 128 if sums <= 2 and p.dtype is not torch.float32 else 64
    heavy = sums > 8 or (p.dtype is torch.float32 and p.m > 8)
    return Config("decode", p.m, rows, (32 if heavy else run) * warps, warps, stages, splits)


def tiled(p: Problem, gpu: Gpu, tokens: int, rows: int, stages: int) -> Config:
    """K is split until each multiprocessor has as many programs as it can hold."""
    fmt = p.format
    short = tokens <= 64 and gpu.generation == 9 and p.route == "plain" and fmt.group >= 32
    busy = not half_scales(p) and (fmt.bits.bit_count() > 1 or fmt.group < 32)  # so it would spill
    columns = (32 if p.dtype is torch.float32 or busy else 64) * (1 + short)
    room = gpu.multiprocessors * (4 if tokens * rows < 4096 else 2)
    splits = _splits(p, room // (math.ceil(p.n / rows) * max(1, p.m // tokens)), 512)
    return Config("prefill", tokens, rows, columns, rows // 16, stages, splits)


def _splits(p: Problem, wanted: int, least_columns: int) -> int:
    return max(1, min(wanted, p.k // least_columns, _MOST_SPLITS)) if p.route == "plain" else 1


def _dense(p: Problem) -> list[Config]:
    """float16 could overflow, and float32's speed depends on torch's settings."""
    fits = p.dtype is torch.bfloat16 and p.route == "plain" and p.n * p.k <= _DENSE_WEIGHTS
    return [DEQUANTIZE] * fits


def _staged_bytes(p: Problem, c: Config) -> int:
    """The loop's shared memory. Each thread stages its own codes and factors, in whole words."""
    (strips, rows, run), fmt = c.share, p.format
    own = run // 32 * sum(max(4, rows * width) for _, width in planes(fmt.bits))
    for factor in fmt.factors:
        step = max(factor.span, fmt.group * c.spread * (factor not in fmt.zero))
        own += max(1, run // step) * max(4, rows * factor.encoding.bits // 8)
    x = c.block_k * c.block_m * c.spread * p.dtype.itemsize
    return (32 * c.warps * strips * own + x) * (c.stages - 1) + x * (c.kernel == "prefill")


def _few_tokens(p: Problem, gpu: Gpu) -> tuple[list[Config], int]:
    """K is split where multiprocessors would stand idle, or a few would have twice the work."""
    load = math.ceil(p.n / STRIP) / gpu.multiprocessors
    splits = _splits(p, 2, 4096) if 1 < load < 4 / 3 else _splits(p, int(1 / load), 1024)
    together = min(math.ceil(load * splits), 3)
    short = _decode(p, STRIP, 1, 1).block_k < 128 and together < 3
    depths = (4, 3) if together < 3 or p.m > 8 else (3,)
    warps = (8, 4) if short else (4,)
    return [_decode(p, STRIP, w, stages, splits) for w in warps for stages in depths], together


def _many_tokens(p: Problem, gpu: Gpu) -> tuple[list[Config], int]:
    small = p.n * p.k * p.m < 2**23 * gpu.multiprocessors
    tokens = min(p.m, 64 if small or p.dtype is torch.float32 else 128)
    rows = 64 if small or p.m < 64 else 128
    return [tiled(p, gpu, tokens, rows, stages) for stages in (4, 3)], 2


def _experts(p: Problem, gpu: Gpu) -> tuple[list[Config], int]:
    """There are programs enough, so each is narrow. Tokens seldom fill an expert's last tile."""
    if p.route == "gathered" or (p.m <= DECODE_TOKENS and gpu.generation != 9):
        return [_decode(p, STRIP, 2, 3)], 1
    tokens = max(16, min(p.m, 64 if p.m <= 128 or p.dtype is torch.float32 else 128))
    return [tiled(p, gpu, tokens, 128, stages) for stages in (4, 3)], 2


def default(p: Problem, gpu: Gpu) -> Config:
    """These rules are fitted to timings on an H100. Other GPUs scale them by their size.

    Each offers configs, best first, and the number of programs that should share a multiprocessor.
    """
    if p.m >= (_DENSE_TOKENS if half_scales(p) else _DENSE_TOKENS // 2) and _dense(p):
        return _dense(p)[0]
    if gpu.amd:  # whose matrix cores take at least 16 tokens
        p = p._replace(m=max(p.m, 16))
        return _decode(p, 32, 4, 2) if p.m == 16 else tiled(p, gpu, min(p.m, 128), 64, 2)
    rule = _few_tokens if p.m <= DECODE_TOKENS else _many_tokens
    wishes, together = (rule if p.route == "plain" else _experts)(p, gpu)
    fitting = [c for c in wishes if _staged_bytes(p, c) * together <= gpu.shared_bytes]
    if fitting:
        return fitting[0]
    # Before Hopper, the unpacked tile passes through shared memory too.
    roomy = _staged_bytes(p, wishes[-1]) <= gpu.shared_bytes * 2 // 3
    return wishes[-1] if roomy else wishes[-1]._replace(stages=2)


def backward(p: Problem) -> Config:
    columns = 32 if p.dtype is torch.float32 else 64
    return Config("backward", min(max(p.m, 16), 64), 64, columns, 4, 2)


def candidates(p: Problem, gpu: Gpu) -> list[Config]:
    """The default first, and then the likeliest. Some may spill, or not fit a given GPU."""
    found = [default(p, gpu)]
    if p.m <= 2 * DECODE_TOKENS:
        splits = dict.fromkeys(_splits(p, wanted, 512) for wanted in (1, 2, 4))
        shapes = [(32, 4), (32, 8), *([(64, 4), (64, 8)] if p.m >= 8 else [(32, 2), (64, 2)])]
        for parts, (rows, warps), stages in product(splits, shapes, (4, 3)):
            found.append(_decode(p, rows, warps, stages, parts))
    if p.m > DECODE_TOKENS:
        found += _dense(p) * (p.m >= 512)
        tiles = product((4, 3), dict.fromkeys(min(p.m, t) for t in (128, 64, 256)), (128, 64))
        for config in (tiled(p, gpu, tokens, rows, stages) for stages, tokens, rows in tiles):
            found += (config, config._replace(splits=max(1, config.splits // 2)))
    return list(dict.fromkeys(found))
