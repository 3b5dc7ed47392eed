"""How a product is cut into tiles: the default for each case, and what the tuner may try."""

import math
from itertools import product

import torch

from qkernels.kernels.gpu import costs
from qkernels.kernels.gpu.configs import INTERPRETER, Config, Gpu, Problem, byte_table
from qkernels.kernels.gpu.layout import STRIP, planes

DECODE_TOKENS = 16
DEQUANTIZE = Config("dequantize", 0, 64, 128, 4, 1)
ROUND_WEIGHTS = Config("int8", 0, 64, 64, 4, 3)
_WORKSPACE_BYTES = 2**29
"""The most that a weight may take when it is dequantized or rounded whole."""
_INT8_COLUMNS = 2**17
"""With more, a sum of products of two int8 could overflow an int32."""
_MOST_SPLITS = 8


def _decode(p: Problem, rows: int, warps: int, stages: int, splits: int = 1) -> Config:
    """Each warp takes a run of K, as long as its registers hold the codes and each group's sums."""
    sums = max(1, p.m * rows // 256) * max(1, 32 // p.format.group) * (1 + (p.m > 4))
    run = 128 if sums <= 2 and p.dtype is not torch.float32 else 64
    heavy = sums > 8 or (p.dtype is torch.float32 and p.m > 8)
    columns = (32 if heavy else run) * warps
    return Config("decode", max(2, p.m), rows, columns, warps, stages, splits)


def _splits(p: Problem, wanted: int, least_columns: int) -> int:
    affordable = int(p.weight_bytes // (4 * p.m * p.n))
    most = min(wanted, p.k // least_columns, affordable, _MOST_SPLITS)
    return max(1, most) if p.route == "plain" else 1


def _thread_bytes(p: Problem, c: Config) -> int:
    """Each thread stages its own codes and factors in shared memory, in whole words."""
    (strips, rows, run), fmt = c.share, p.format
    own = run // 32 * sum(max(4, rows * width) for _, width in planes(fmt.bits))
    for factor in fmt.factors:
        step = max(factor.span, fmt.group * c.spread * (factor not in fmt.zero))
        own += max(1, run // step) * max(4, rows * factor.encoding.bits // 8)
    return strips * own


def _staged_bytes(p: Problem, c: Config) -> int:
    """The shared memory of the loop of `decode` or `prefill`."""
    x = c.block_k * c.block_m * c.spread * p.dtype.itemsize
    return (32 * c.warps * _thread_bytes(p, c) + x) * (c.stages - 1) + x * (c.kernel == "prefill")


def _fitting(p: Problem, gpu: Gpu, wishes: list[Config]) -> Config:
    """The first whose resident programs fit in shared memory. Or else the last, with fewer."""
    for config in wishes:
        if _staged_bytes(p, config) * config.resident <= gpu.shared_bytes:
            return config
    # Before Hopper, the unpacked tile passes through shared memory too.
    config = wishes[-1]
    if _staged_bytes(p, config) > gpu.shared_bytes * 2 // 3:
        config = config._replace(stages=2)
    room = gpu.shared_bytes // _staged_bytes(p, config)
    return config._replace(resident=max(1, min(config.resident, room)))


def _few_tokens(p: Problem, gpu: Gpu) -> Config:
    """K is split where multiprocessors would stand idle, or a few would have twice the work."""
    load = math.ceil(p.n / STRIP) / gpu.multiprocessors
    splits = _splits(p, 2, 4096) if 1 < load < 4 / 3 else _splits(p, int(1 / load), 1024)
    resident = min(math.ceil(load * splits), 3)
    short = _decode(p, STRIP, 1, 1).block_k < 128 and resident < 3
    depths = (4, 3) if resident < 3 or p.m > 8 else (3,)
    wishes = [_decode(p, STRIP, w, s, splits) for w in ((8, 4) if short else (4,)) for s in depths]
    return _fitting(p, gpu, [config._replace(resident=resident) for config in wishes])


def tiled(p: Problem, gpu: Gpu, tokens: int, rows: int) -> Config:
    fmt = p.format
    short = tokens <= 64 and gpu.generation == 9 and p.route == "plain" and fmt.group >= 32
    columns = (32 if p.dtype is torch.float32 else 64) * (1 + short)
    # Two programs of eight warps have 128 registers a thread. Only Hopper keeps x out of them.
    # Unless 16 divides N, y is stored number by number, and that takes a register for each address.
    light = (gpu.generation == 9 or costs.unpacking_instructions(p) < 5) and p.n % 16 == 0
    most = 0 if p.dtype is torch.float32 else 128 if light else 64
    resident = 4 if tokens * rows < 4096 else 1 if rows > 64 and tokens > most else 2
    depths = (2,) if gpu.amd else (4, 3)
    wishes = [Config("prefill", tokens, rows, columns, rows // 16, s, 1, resident) for s in depths]
    return _fitting(p, gpu, wishes)


def _with_splits(p: Problem, config: Config, gpu: Gpu) -> list[Config]:
    """As it is, and with each number of splits that would be used."""
    split = (config._replace(splits=s) for s in range(2, min(_MOST_SPLITS, p.k // 512) + 1))
    blocks = math.ceil(p.n / config.block_n)
    return [config, *(c for c in split if costs.whole_blocks(p, c, p.m, gpu) < blocks)]


def _dense(p: Problem) -> list[Config]:
    """Not in float32, where its speed and its error depend on torch's settings."""
    return [DEQUANTIZE] * (p.dtype is not torch.float32 and 2 * p.n * p.k <= _WORKSPACE_BYTES)


def _may_round(p: Problem) -> bool:
    return p.activations == "int8-token" and p.m > DECODE_TOKENS and p.k <= _INT8_COLUMNS


def _int8(p: Problem, gpu: Gpu) -> list[Config]:
    """Those that fit, the largest tile first. Triton 3.6 aborts on tiles of 256 rows."""
    if not _may_round(p) or p.n * p.k > _WORKSPACE_BYTES:
        return []
    shapes = [(256, 128, 8, 4), (256, 128, 8, 3), (128, 128, 8, 3), (128, 64, 4, 4)]
    if gpu.amd:
        shapes = [(128, 128, 8, 2)]
    return [
        Config("int8", tokens, 128, columns, warps, stages)
        for tokens, columns, warps, stages in shapes
        if (tokens + 128) * columns * stages <= gpu.shared_bytes and tokens <= max(p.m, 128)
    ]


def _many_tokens(p: Problem, gpu: Gpu) -> list[Config]:
    """By their estimated times."""
    most = 64 if p.dtype is torch.float32 else 128
    tiles = product(
        dict.fromkeys(min(p.m, most, t) for t in (128, 64)), (64,) if gpu.amd else (128, 64)
    )
    fused = [c for tile in tiles for c in _with_splits(p, tiled(p, gpu, *tile), gpu)]
    found = [*fused, *_dense(p), *_int8(p, gpu)[:1]]
    return sorted(found, key=lambda config: costs.microseconds(p, config, gpu))


def _experts(p: Problem, gpu: Gpu) -> Config:
    """There are programs enough, so each is narrow. Tokens seldom fill an expert's last tile."""
    if p.route == "gathered" or (p.m <= DECODE_TOKENS and gpu.generation != 9):
        return _fitting(p, gpu, [_decode(p, STRIP, 2, 3)])
    tokens = max(16, min(p.m, 64 if p.m <= 128 or p.dtype is torch.float32 else 128))
    return tiled(p, gpu, tokens, 64 if gpu.amd else 128)


def default(p: Problem, gpu: Gpu) -> Config:
    """The rules for few tokens and for experts are fitted to timings on an H100, as `costs` is."""
    if gpu == INTERPRETER and _int8(p, gpu):  # it is there to show the error, and has no speed
        return _int8(p, gpu)[0]
    if gpu.amd and p.m <= DECODE_TOKENS:  # whose matrix cores take at least 16 tokens
        return _decode(p._replace(m=16), 32, 4, 2)
    if p.route != "plain":
        return _experts(p, gpu)
    return _few_tokens(p, gpu) if p.m <= DECODE_TOKENS else _many_tokens(p, gpu)[0]


def backward(p: Problem) -> Config:
    columns = 32 if p.dtype is torch.float32 else 64
    return Config("backward", min(max(p.m, 16), 64), 64, columns, 4, 2)


def _in_digits(p: Problem, gpu: Gpu) -> list[Config]:
    """Eight columns hold all the digits, and a dot of 32 weights at least."""
    digits, fmt = 4 if p.activations == "exact" else 2, p.format
    whole_numbers = isinstance(fmt.table, range) or (byte_table(fmt) and fmt.group >= 32)
    if not whole_numbers or p.m * digits > min(8, fmt.group // 4) or gpu.amd:
        return []
    if p.dtype is torch.float32 and digits == 4:  # two parts of 15 bits are too few for outliers
        return []
    usual = _few_tokens(p._replace(dtype=torch.half), gpu)._replace(block_m=p.m, digits=digits)
    runs = (256, 128) if fmt.bits <= 2 else (128,)
    return [usual._replace(block_k=run * w, warps=w) for run in runs for w in (4, 8)]


def _hopper_tile(p: Problem, gpu: Gpu, kernel: str, tokens: int, rows: int, columns: int) -> Config:
    """With as many stages as fit beside the epilogue's room and the rotation's matrix."""
    config = Config(kernel, tokens, rows, columns, warps=4, stages=0)
    x = tokens * columns * (1 if config.rounds_tokens else 2)
    stage = x + rows * columns // 32 * _thread_bytes(p, config)
    return config._replace(stages=min(8, (gpu.shared_bytes - 42 * 1024) // stage))


def _hopper(p: Problem, gpu: Gpu) -> list[Config]:
    """Each tile with the splits that fill its last wave best; the one with least to do first."""
    if gpu.generation != 9 or p.m < 64:
        return []
    tiles = [("hopper-int8", 256, 128, 128)] * (_may_round(p) and p.m >= 256)
    if p.dtype is not torch.float32:
        tokens = min(p.m, 128)
        tiles += [("hopper", tokens, 256, 64), ("hopper", tokens, 128, 128)]
        tiles += [("hopper", 64, 128, 128)] * (64 < p.m <= 512)

    def load(config: Config) -> float:
        whole = costs.whole_blocks(p, config, p.m, gpu)
        unsplit, parts = costs.waves(p, config, gpu, whole)
        # Rounding the weights takes the tensor cores for as long as 64 tokens in bfloat16.
        tokens = config.block_m / 2 + 64 if config.rounds_tokens else config.block_m
        tokens += 4096 / config.block_n  # a guess at what unpacking and reading x add
        sums = (unsplit + parts / config.splits) * tokens * config.block_n * p.k
        work = {
            "dense multiply-adds": sums * gpu.multiprocessors / 1e9,
            "partial sums": costs.partial_bytes(p, config, p.m, whole) / 1e6,
        }
        return costs.priced(work)

    configs = (_hopper_tile(p, gpu, *tile) for tile in tiles)
    return sorted((min(_with_splits(p, c, gpu), key=load) for c in configs), key=load)


def experimental(p: Problem, gpu: Gpu) -> list[Config]:
    """The likeliest first. `matmul` uses one only after the tuner has tried it on this GPU."""
    if p.route != "plain":
        return []
    if p.m > DECODE_TOKENS:
        return _hopper(p, gpu)
    integers = _in_digits(p, gpu)
    if gpu.generation < 9:
        return integers
    return [c._replace(prefetch=True) for c in (_few_tokens(p, gpu), *integers)] + integers[:1]


def candidates(p: Problem, gpu: Gpu) -> list[Config]:
    """The default first, and then the likeliest. Some may spill, or not fit a given GPU."""
    found = [default(p, gpu), *experimental(p, gpu)]
    if p.m <= 2 * DECODE_TOKENS:
        splits = dict.fromkeys(_splits(p, wanted, 512) for wanted in (1, 2, 4))
        shapes = [(32, 4), (32, 8), *([(64, 4), (64, 8)] if p.m >= 8 else [(32, 2), (64, 2)])]
        for parts, (rows, warps), stages in product(splits, shapes, (4, 3)):
            found.append(_decode(p, rows, warps, stages, parts))
    if p.m > DECODE_TOKENS:
        if p.route == "plain":
            found += [*_int8(p, gpu), *_many_tokens(p, gpu)[:8], *_dense(p) * (p.m >= 128)]
        for tokens, rows in product((128, 64, 256), (128, 64)):
            config = tiled(p, gpu, min(p.m, tokens), rows)
            found += (config, config._replace(stages=3))
    named = {str(config): config for config in reversed(found)}  # some differ only in `resident`
    return [named[name] for name in dict.fromkeys(map(str, found))]
