"""Copying between strided tensors, several times faster than torch when it has to transpose."""

from collections.abc import Callable
from functools import cache, lru_cache, partial

import numpy as np
import torch
from llvmlite import ir
from torch import Tensor

from qkernels.codegen.isa import host_isa
from qkernels.codegen.jit import compile_function, pointer
from qkernels.codegen.threads import LAUNCHER, available_threads, parallel
from qkernels.codegen.vector import I64, POINTER, Type, Value, function, loop

_PARALLEL_ELEMENTS = 2**15
_UNROLL = 4
"""Tiles that are copied together, so that their offsets are read once."""


def _tiles(element: Type, a: Value, columns: Value, count: Value, *rest: Value) -> None:
    target_a, target_b, source_a, source_b, target, source, to, of = rest
    whole = columns // _UNROLL * _UNROLL
    for start, stop, step in ((0, whole, _UNROLL), (whole, columns, 1)):
        for b in loop(start, stop, step):
            out = target + (a * target_a + b * target_b)
            tile = source + (a * source_a + b * source_b)
            for j in loop(0, count * 8, 8):
                at, found = out + (to + j).load(I64), tile + (of + j).load(I64)
                for i in range(step):
                    (at + target_b * i).store((found + source_b * i).load(element))


def _generate(size: int) -> ir.Module:
    module = ir.Module()
    with (
        function(module, "main", *[I64] * 9, *[POINTER] * 4) as (launcher, threads, *arguments),
        parallel(launcher, threads, *arguments) as (a, *shared),
    ):
        _tiles(ir.IntType(8 * size), a, *shared)
    return module


@cache
def _compiled(size: int) -> Callable[..., int]:
    return compile_function(partial(_generate, size), ("copy", size), host_isa(), 13)


@lru_cache(maxsize=64)
def _offsets(shape: tuple[int, ...], strides: tuple[int, ...], size: int) -> np.ndarray:
    offsets = np.zeros(1, np.int64)
    for length, stride in zip(shape, strides, strict=True):
        offsets = np.add.outer(offsets, np.arange(length) * (stride * size)).ravel()
    return offsets


def copy_with_torch(target: Tensor, source: Tensor, order: np.ndarray | None = None) -> None:
    tiles = source.flatten(2)
    target.copy_((tiles if order is None else tiles[..., torch.from_numpy(order)]).view_as(target))


def copy(target: Tensor, source: Tensor, order: np.ndarray | None = None) -> None:
    """`target[a, b].flat[j] = source[a, b].flat[order[j]]`. Such a tile should fit the cache."""
    size = source.element_size()
    to, of = (_offsets(t.shape[2:], t.stride()[2:], size) for t in (target, source))
    of = of if order is None else of[order]
    alike = (target.shape[:2], target.dtype, len(to)) == (source.shape[:2], source.dtype, len(of))
    if not (alike and source.is_cpu and target.is_cpu):
        return copy_with_torch(target, source, order)
    _compiled(size)(
        LAUNCHER,
        available_threads() if source.numel() > _PARALLEL_ELEMENTS else 1,
        *source.shape[:2],
        len(to),
        *(stride * size for tensor in (target, source) for stride in tensor.stride()[:2]),
        *(pointer(target), pointer(source), to.ctypes.data, of.ctypes.data),
    )
