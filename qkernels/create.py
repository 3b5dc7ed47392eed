"""The ways to make a `QuantizedWeight` from arrays."""

import math
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qkernels.arrays import Array, stack_of
from qkernels.formats import Canonical, Format, get_format
from qkernels.formats.ggml import block_of, decode_blocks, weights_in_block
from qkernels.formats.mlx import decode_arrays, format_of
from qkernels.formats.quantizers import quantize_rows
from qkernels.formats.quantizers.rules import NV_RANGE
from qkernels.formats.random import random_rows
from qkernels.formats.row import FLOAT_TYPES
from qkernels.kernels.layout import bands
from qkernels.weight import CPU, QuantizedWeight


def _global_scales(given: Array, fmt: Format, shape: tuple[int, ...]) -> Tensor:
    """float32 [experts, 1], from one number, one for each expert, or None for 1."""
    if given is not None and not fmt.global_scale:
        raise ValueError(f"{fmt} has no global scale")
    numbers = 1 if given is None else given.tolist() if hasattr(given, "tolist") else given
    scales, experts = torch.tensor(numbers, dtype=torch.float32, device=CPU), math.prod(shape[:-2])
    if scales.numel() not in (1, experts):
        raise ValueError(f"{scales.numel()} global scales do not fit the weight {list(shape)}")
    if not scales.isfinite().all():
        raise ValueError("a global scale is NaN or infinite")
    return scales.view(-1, 1).expand(experts, 1)


def quantize(
    dense: Array, format: str | Format, *, global_scale: bool = False, kernel: str | None = None
) -> QuantizedWeight:
    """Round a dense [N, K] or [E, N, K] to `format`. The result is on the same device.

    With `global_scale`, nvfp4 spreads each matrix over its whole range.
    """
    fmt, source = get_format(format), stack_of(dense)
    if source.dtype.is_complex:
        raise TypeError(f"cannot quantize values of type {source.dtype}")
    if not isinstance(global_scale, bool) or (global_scale and not fmt.global_scale):
        raise ValueError(f"global_scale is False, or True for nvfp4; not {global_scale} for {fmt}")
    if fmt.quantizer == "mlx" and isinstance(format, str) and ":" not in format:  # as MLX does
        fmt = fmt.with_scales(source.dtype if source.dtype in FLOAT_TYPES.values() else torch.float)

    @cache
    def top(expert: int) -> Tensor:
        peaks = [source(expert, band).float().abs().max() for _, band in bands(source.shape[-2:])]
        return torch.stack(peaks).max().clamp(min=2**-100).view(1)

    def rows(expert: int, band: slice) -> Canonical:
        return quantize_rows(source(expert, band), fmt, top(expert) if global_scale else None)

    return QuantizedWeight.from_rows(rows, source.shape, fmt, source.device, kernel)


def from_ggml(
    blocks: Array, format: str | Format, *, global_scale: Array = None, kernel: str | None = None
) -> QuantizedWeight:
    """Import uint8 [..., N, bytes per row], as the `gguf` package yields it, without loss.

    nvfp4's `global_scale` is the factor itself, as in a GGUF file's ".scale" tensor.
    """
    fmt, source = get_format(format), stack_of(blocks)
    size, (*leading, row) = block_of(fmt).size, source.shape
    if source.dtype != torch.uint8:
        raise TypeError(f"ggml blocks are uint8, not {source.dtype}")
    if row % size:
        raise ValueError(f"a row of {row} bytes is not whole {fmt} blocks of {size}")
    shape = (*leading, row // size * weights_in_block(fmt))
    scales = _global_scales(global_scale, fmt, shape)

    def rows(expert: int, band: slice) -> Canonical:
        decoded = decode_blocks(source(expert, band), fmt)
        shared = {"global_scale": scales[expert]} if fmt.global_scale else {}
        return replace(decoded, shared=shared)

    return QuantizedWeight.from_rows(rows, shape, fmt, source.device, kernel)


def from_mlx(
    codes: Array,
    scales: Array,
    biases: Array = None,
    mode: str = "affine",
    bits: int | None = None,
    group_size: int | None = None,
    global_scale: Array = None,
    *,
    kernel: str | None = None,
) -> QuantizedWeight:
    """Import what `mlx.core.quantize` gives, without loss. The defaults are MLX's for the mode.

    `global_scale` is MLX's own: the largest magnitude of the matrix, or of each expert.
    """
    words, scale = stack_of(codes, "codes"), stack_of(scales, "scales")
    bias = None if biases is None else stack_of(biases, "biases")
    if words.dtype not in (torch.uint32, torch.int32):
        raise TypeError(f"MLX's codes are uint32, not {words.dtype}")
    dtype = torch.promote_types(scale.dtype, bias.dtype) if bias else scale.dtype
    fmt = format_of(str(mode).lower(), bits, group_size, dtype)
    if bool(bias) != bool(fmt.offset):
        raise ValueError(f"{fmt} {'needs' if fmt.offset else 'has no'} biases")
    shape = (*scale.shape[:-1], scale.shape[-1] * fmt.group)
    expected = (*shape[:-1], shape[-1] * fmt.bits / 32)
    if words.shape != expected or (bias and bias.shape != scale.shape):
        given = ", ".join(str(list(part.shape)) for part in (words, scale, bias) if part)
        raise ValueError(f"arrays of {given} are not {fmt.bits} bits in groups of {fmt.group}")
    factors = _global_scales(global_scale, fmt, shape) / (1 if global_scale is None else NV_RANGE)

    def rows(*band: Any) -> Canonical:
        offsets = bias(*band).to(dtype) if bias else None
        return decode_arrays(fmt, words(*band), scale(*band).to(dtype), offsets, factors[band[0]])

    return QuantizedWeight.from_rows(rows, shape, fmt, words.device, kernel)


def random_weight(
    shape: tuple[int, ...],
    format: str | Format,
    *,
    seed: int | None = None,
    kernel: str | None = None,
) -> QuantizedWeight:
    """Valid random blocks, on the CPU. Without a `seed` it follows `torch.manual_seed`."""
    fmt = get_format(format)
    rng = np.random.default_rng(int(torch.randint(2**62, ())) if seed is None else seed)

    def rows(expert: int, band: slice) -> Canonical:
        return random_rows(fmt, band.stop - band.start, shape[-1], rng)

    return QuantizedWeight.from_rows(rows, tuple(shape), fmt, CPU, kernel)
