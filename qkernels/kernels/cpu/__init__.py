"""CPU kernels: vector code, generated from a format's row for this CPU's instruction set."""

from dataclasses import astuple, replace
from functools import partial

import torch
from torch import Tensor

from qkernels.codegen.isa import Isa
from qkernels.codegen.jit import compile_function
from qkernels.codegen.threads import LAUNCHER, available_threads
from qkernels.kernels.cpu.digits import unit_of
from qkernels.kernels.cpu.dot import Dot
from qkernels.kernels.cpu.experts import backward, by_expert
from qkernels.kernels.cpu.floats import Floats
from qkernels.kernels.cpu.lut import Lut
from qkernels.kernels.cpu.program import BATCH, generate
from qkernels.kernels.cpu.scheme import CHUNK, Scheme
from qkernels.kernels.layout import Kernels, Layout, allocate

# Bits of a typical activation that exact mode keeps: some beyond those that the bound needs.
_PRECISION = {torch.float32: 14, torch.float16: 13, torch.bfloat16: 10}
# Below this many multiply-adds, a second thread costs more than it brings.
_PARALLEL_WORK = 2**18
# Every strip reads all the prepared tokens, so a batch of them has to stay in the cache.
_RECORD_BYTES = 2**22
# From this size malloc maps fresh pages for every output, and faulting them in takes real time.
_HUGE_OUTPUTS = 2**23


def scheme_for(layout: Layout, isa: Isa) -> Scheme:
    table = layout.format.table
    if layout.kernel == "lut":
        return Lut(layout, isa)
    return (Dot if isinstance(table, range) or unit_of(table) else Floats)(layout, isa)


def launcher(layout: Layout, isa: Isa) -> Kernels:
    scheme = scheme_for(layout, isa)
    anonymous = replace(layout.format, name="", quantizer="", permuted=False)  # twins share code
    variant = (layout.kernel, layout.rows, astuple(anonymous))
    main = compile_function(partial(generate, scheme), variant, isa, parameters=9)
    cached_activations = _RECORD_BYTES * CHUNK // scheme.record.size

    def multiply(at_x: int, at_w: int, at_y: int, m: int, n: int, k: int, precision: int) -> None:
        threads = available_threads() if m * n * k >= _PARALLEL_WORK else 1
        batch = m
        if m > 32:
            batch = min(BATCH, max(32, cached_activations // (k << bool(precision)) & -32))
        while m > 0:
            if main(
                at_x, at_w, at_y, m if m < batch else batch, n, k, precision, threads, LAUNCHER
            ):
                raise MemoryError(f"no memory to prepare {batch} tokens of K={k}")
            m, at_x, at_y = m - batch, at_x + 4 * batch * k, at_y + 4 * batch * n

    def matmul(x: Tensor, data: Tensor, n: int, exact: bool) -> Tensor:
        dtype, (*leading, k) = x.dtype, x.shape
        x = (x if dtype is torch.float32 else x.float()).contiguous()
        m, precision = x.numel() // k, _PRECISION[dtype] if exact else 0
        if m * n < _HUGE_OUTPUTS:
            y = x.new_empty(*leading, n)
        else:
            y = allocate((*leading, n), x.device, x.dtype)
        multiply(x.data_ptr(), data.data_ptr(), y.data_ptr(), m, n, k, precision)
        return y if dtype is torch.float32 else y.to(dtype)

    def gather(x: Tensor, data: Tensor, n: int, exact: bool, ids: Tensor) -> Tensor:
        """Each expert multiplies its own tokens at once, so it is read once."""
        k, precision, (order, runs) = (
            x.shape[-1],
            _PRECISION[x.dtype] if exact else 0,
            by_expert(ids, len(data)),
        )
        tokens = x.reshape(-1, k)
        ordered = tokens.index_select(0, order // (len(order) // len(tokens))).float()
        y = allocate((len(order), n), x.device, torch.float32)
        at_x, at_w, at_y, stride = ordered.data_ptr(), data.data_ptr(), y.data_ptr(), data.stride(0)
        for expert, start, count in runs:
            at = (at_x + 4 * start * k, at_w + expert * stride, at_y + 4 * start * n)
            multiply(*at, count, n, k, precision)
        result = allocate((*ids.shape, n), x.device, x.dtype)
        result.view(-1, n).index_copy_(0, order, y.to(x.dtype))
        return result

    return Kernels(matmul, gather, partial(backward, layout))
