"""What a product of many tokens should take, in microseconds, so that the quickest can be chosen.

Each estimate is a sum of amounts of work, each at its price. The prices are a least-squares fit to
the H100's stored results, which `notebooks/cost_model.ipynb` repeats. Other GPUs count as an H100
of their own size.
"""

import math

from qkernels.kernels.gpu.configs import GPUS, Config, Gpu, Problem, half_scales
from qkernels.kernels.gpu.layout import planes

PRICES = {
    "fused call": 1.49,
    "fused multiply-adds": 1.63,
    "unpacking instructions": 56.6,
    "partial sums": 0.508,
    "dense call": 3.13,
    "dense multiply-adds": 2.39,
    "dequantized weights": 1.0,
}
"""Microseconds for each call, billion multiply-adds or instructions, megabyte, million weights."""

_DENSE_TOKENS = 270
"""With so many, a dense matmul takes as long to read its weights as to multiply them."""
_ALONE = 0.3
"""Eight warps take so much longer on a multiprocessor of their own than beside eight others."""
_L2_BYTES = 5.7e6
"""In a microsecond: the most that a stored result has read from the L2 cache."""
_INT8_RATE = 1.7
"""Over bfloat16. This is an assumption, as is that rounding costs what dequantizing does."""


def unpacking_instructions(p: Problem) -> float:
    """For each weight in the prefill kernel's loop, roughly as the compiled code has them."""
    fmt = p.format
    codes = 0.5 * (len(planes(fmt.bits)) - 1) + 0.4 * (fmt.bits > 4)
    table = 0 if isinstance(fmt.table, range) else 1.8
    factors = sum(0.2 + 24 / factor.span for factor in fmt.factors)
    in_float32 = 0 if half_scales(p) else 1 + bool(fmt.offset)
    return 3.7 + codes + table + factors + in_float32


def partial_bytes(p: Problem, config: Config, m: int, whole: int) -> int:
    """What split-K writes, if the first `whole` blocks of rows are not split."""
    width = (math.ceil(p.n / config.block_n) - whole) * config.block_n
    return 4 * config.splits * m * width * (config.splits > 1)


def full_waves(p: Problem, config: Config, m: int, gpu: Gpu) -> int:
    """The blocks of rows whose tiles give every multiprocessor as many as any other."""
    tiles, blocks = math.ceil(m / config.block_m), math.ceil(p.n / config.block_n)
    whole = tiles * blocks // gpu.multiprocessors * gpu.multiprocessors // tiles
    return whole if config.splits > 1 else blocks


def whole_blocks(p: Problem, config: Config, m: int, gpu: Gpu) -> int:
    """Those that are not split: all, if the parts would take more bytes than the weight."""
    whole = full_waves(p, config, m, gpu)
    affordable = partial_bytes(p, config, m, whole) <= min(p.weight_bytes, 2**32)
    return whole if affordable else math.ceil(p.n / config.block_n)


def waves(p: Problem, config: Config, gpu: Gpu, whole: int) -> tuple[int, int]:
    """How many whole tiles the busiest multiprocessor has, and how many parts of tiles."""
    tiles, blocks = math.ceil(p.m / config.block_m), math.ceil(p.n / config.block_n)
    unsplit = math.ceil(tiles * whole / gpu.multiprocessors)
    return unsplit, math.ceil(tiles * (blocks - whole) * config.splits / gpu.multiprocessors)


def fused_work(p: Problem, config: Config, gpu: Gpu, whole: int) -> dict[str, float]:
    """As if every multiprocessor had as much to do as the busiest."""
    unsplit, parts = waves(p, config, gpu, whole)
    load = unsplit + parts / config.splits
    together = min(config.resident, load if unsplit else parts)
    load *= 1 + _ALONE * max(0, 16 / (config.warps * together) - 1)
    weights = load * config.block_n * p.k * GPUS["sm_90"].multiprocessors
    return {
        "fused call": 1,
        "fused multiply-adds": weights * config.block_m / 1e9,
        "unpacking instructions": weights * unpacking_instructions(p) / 1e9,
        "partial sums": partial_bytes(p, config, p.m, whole) * _slowness(gpu) / 1e6,
    }


def dense_work(p: Problem, gpu: Gpu, dequantized: bool = True) -> dict[str, float]:
    weights = p.n * p.k * _slowness(gpu)
    return {
        "dense call": 1 + dequantized,
        "dense multiply-adds": weights * math.hypot(p.m, _DENSE_TOKENS) / 1e9,
        "dequantized weights": weights * dequantized / 1e6,
    }


def _slowness(gpu: Gpu) -> float:
    return GPUS["sm_90"].multiprocessors / gpu.multiprocessors


def priced(work: dict[str, float]) -> float:
    return sum(PRICES[name] * amount for name, amount in work.items())


def microseconds(p: Problem, config: Config, gpu: Gpu) -> float:
    if config.kernel == "prefill":
        work = fused_work(p, config, gpu, whole_blocks(p, config, p.m, gpu))
        x_bytes = math.ceil(p.n / config.block_n) * p.m * p.k * p.dtype.itemsize
        return max(priced(work), PRICES["fused call"] + x_bytes * _slowness(gpu) / _L2_BYTES)
    work = dense_work(p, gpu)
    if config.kernel == "int8":  # which has two more launches, and rounds x too
        work["dense call"] += 2
        work["dense multiply-adds"] /= _INT8_RATE
        work["dequantized weights"] *= 1 + p.m / p.n
    return priced(work)
