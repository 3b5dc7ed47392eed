"""Valid random rows of any format, made without dense values."""

import numpy as np
import torch
from torch import Tensor

from qkernels.formats.canonical import Canonical
from qkernels.formats.row import E4M3, Encoding, Factor, Format

_LARGEST = 0.025
"""About the largest value, so that the rows are of a trained layer's size."""


def _codes(fmt: Format, count: int, rng: np.random.Generator) -> Tensor:
    noise = torch.from_numpy(rng.bit_generator.random_raw(count // 8).view(np.uint8))
    if fmt.minifloat == E4M3:  # other libraries read the largest magnitude as NaN
        return (noise & 127).clamp_(max=126) | noise & 128
    if len(fmt.table) == 2**fmt.bits:
        return noise & (2**fmt.bits - 1)
    return (noise.short() * len(fmt.table) >> 8).byte()


def _factor(
    factor: Factor, size: float, shape: tuple[int, int], rng: np.random.Generator
) -> Tensor:
    if factor.values:
        numbers = rng.integers(factor.values.start, factor.values.stop, shape, dtype=np.int16)
        return torch.from_numpy(numbers).to(factor.encoding.dtype)
    values = torch.from_numpy(size * (0.5 + rng.random(shape, dtype=np.float32)))
    if factor.encoding is Encoding.E8M0:
        return values.to(torch.float8_e8m0fnu).view(torch.uint8)
    if factor.encoding is Encoding.E4M3:  # whose smallest normal number is 2^-6
        return (values * 8).to(torch.float8_e4m3fn).view(torch.uint8)
    return values.to(factor.encoding.dtype)


def random_rows(fmt: Format, rows: int, k: int, rng: np.random.Generator) -> Canonical:
    """Uniform codes. An offset puts zero near the middle of them, as a quantizer would."""
    step = 2 * _LARGEST / (max(fmt.table) - min(fmt.table))
    factors = {}
    for term, size in ((fmt.scale, step), (fmt.offset, -_LARGEST), (fmt.zero, 0)):
        size /= np.prod([factor.values.stop / 2 for factor in term if factor.values]).item()
        for factor in term:
            factors[factor.name] = _factor(factor, size, (rows, k // factor.span), rng)
    shared = {"global_scale": torch.ones(1, dtype=torch.float32)} if fmt.global_scale else {}
    if fmt.permuted:
        shared["order"] = torch.from_numpy(rng.permutation(k)).int()
    return Canonical(fmt, _codes(fmt, rows * k, rng).view(rows, k), factors, shared)
