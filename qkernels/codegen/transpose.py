"""Transposing a matrix of bytes."""

from collections.abc import Callable
from functools import cache

import torch
from llvmlite import ir
from torch import Tensor

from qkernels.codegen.isa import host_isa
from qkernels.codegen.jit import compile_function, pointer
from qkernels.codegen.threads import LAUNCHER, available_threads, parallel
from qkernels.codegen.vector import I8, I64, POINTER, Value, function, loop, stack, vector

_LINE = 64
_PIECE = vector(I8, 16)


def _square(source: Value, target: Value) -> None:
    """64 by 64 bytes. Four rounds of zipping transpose each 16 by 16."""
    for row in loop(0, _LINE, 32):
        for column in loop(0, _LINE, 16):
            start = source + (row * _LINE + column)
            pieces = [(start + r * _LINE).load(_PIECE) for r in range(32)]
            tile = [a.pick(range(32), b) for a, b in zip(pieces, pieces[16:], strict=False)]
            for _ in range(4):
                tile = [half for a, b in zip(tile, tile[8:], strict=False) for half in a.zipped(b)]
            for c, values in enumerate(tile):
                (target + (column * _LINE + row) + c * _LINE).store(values)


def _columns(index: Value, rows: Value, source: Value, starts: Value, target: Value) -> None:
    """Whole cache lines go through buffers: rows a power of two apart would evict each other."""
    before, after, line = stack(_LINE**2), stack(_LINE**2), vector(I8, _LINE)
    for row in loop(0, rows, _LINE):
        for i in loop(0, _LINE):
            start = (starts + (row + i) * 8).load(I64)
            (before + i * _LINE).store((source + (start + index * _LINE)).load(line))
        _square(before, after)
        for i in loop(0, _LINE):
            (target + ((index * _LINE + i) * rows + row)).store((after + i * _LINE).load(line))


@cache
def _compiled() -> Callable[..., int]:
    def generate() -> ir.Module:
        module = ir.Module()
        with (
            function(module, "main", *[I64] * 4, *[POINTER] * 3) as (launcher, threads, *arguments),
            parallel(launcher, threads, *arguments) as (index, *shared),
        ):
            _columns(index, *shared)
        return module

    return compile_function(generate, "transpose", host_isa(), 7)


def transposed(matrix: Tensor, order: Tensor | None = None) -> Tensor:
    """`matrix[order].T`, contiguous, for uint8 on the CPU. `order` is a permutation."""
    (rows, columns), result = matrix.shape, matrix.new_empty(matrix.shape[::-1])
    if rows % _LINE or columns % _LINE or matrix.stride(1) != 1:
        return result.copy_((matrix if order is None else matrix[order]).T)
    starts = (torch.arange(rows) if order is None else order.long()) * matrix.stride(0)
    pointers = map(pointer, (matrix, starts, result))
    _compiled()(LAUNCHER, available_threads(), columns // _LINE, rows, *pointers)
    return result
