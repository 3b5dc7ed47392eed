"""CPU kernels: vector code, generated from a format's row for this CPU's instruction set."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, replace
from functools import cache, partial

import torch
from torch import Tensor

from qkernels.codegen.isa import Isa
from qkernels.codegen.jit import address_of, compile_function
from qkernels.codegen.threads import LAUNCHER, available_threads
from qkernels.kernels.cpu import router
from qkernels.kernels.cpu.digits import unit_of
from qkernels.kernels.cpu.dot import Dot
from qkernels.kernels.cpu.floats import Floats
from qkernels.kernels.cpu.gradient import backward, check_experts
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


@cache
def _router(isa: Isa) -> Callable[..., int]:
    return compile_function(router.generate, "router", isa, parameters=16)


def launcher(layout: Layout, isa: Isa) -> Kernels:
    scheme = scheme_for(layout, isa)
    anonymous = replace(layout.format, name="", quantizer="", permuted=False)  # twins share code
    variant = (layout.kernel, layout.rows, astuple(anonymous))
    main = compile_function(partial(generate, scheme), variant, isa, parameters=12)
    cached_activations = _RECORD_BYTES * CHUNK // scheme.record.size

    def batch_of(k: int, precision: int) -> int:
        return min(BATCH, max(32, cached_activations // (k << bool(precision)) & -32))

    def matmul(x: Tensor, data: Tensor, n: int, exact: bool) -> Tensor:
        dtype, (*leading, k) = x.dtype, x.shape
        x = (x.float() if dtype is torch.float16 else x).contiguous()
        m, precision, size = x.numel() // k, _PRECISION[dtype] if exact else 0, x.element_size()
        y = _output(x, leading, m, n)
        threads = available_threads() if m * n * k >= _PARALLEL_WORK else 1
        at_x, at_w, at_y = x.data_ptr(), data.data_ptr(), y.data_ptr()
        batch = m if m <= 32 else batch_of(k, precision)
        while m > 0:
            tokens = m if m < batch else batch
            if main(at_x, at_w, at_y, 0, 1, size, tokens, n, k, precision, threads, LAUNCHER):
                raise MemoryError(f"no memory to prepare {batch} tokens of K={k}")
            m, at_x, at_y = m - batch, at_x + size * batch * k, at_y + size * batch * n
        return y.half() if dtype is torch.float16 else y

    def gather(
        x: Tensor, data: Tensor, n: int, exact: bool, ids: Tensor, route: str = ""
    ) -> Tensor:
        """Sorting costs next to nothing here, so pairs are grouped unless `route` says not."""
        dtype, k, count, ids = x.dtype, x.shape[-1], ids.numel(), ids.contiguous()
        x = (x.float() if dtype is torch.float16 else x).contiguous()
        y, precision = _output(x, ids.shape, count, n), _PRECISION[dtype] if exact else 0
        longest = {"gathered": 1, "tiled": scheme.tokens}.get(route) or batch_of(k, precision)
        threads = available_threads() if count * n * k >= _PARALLEL_WORK else 1
        status = _router(isa)(
            *(ids.data_ptr(), count, data.shape[0], data.stride(0), longest, address_of(main)),
            *(x.data_ptr(), data.data_ptr(), y.data_ptr(), count * k // x.numel()),
            *(x.element_size(), n, k, precision, threads, LAUNCHER),
        )
        if status == router.BAD_EXPERT:
            check_experts(ids, len(data))
        if status:
            raise MemoryError(f"no memory to prepare {count} tokens of K={k}")
        return y.half() if dtype is torch.float16 else y

    return Kernels(matmul, gather, partial(backward, layout))


def _output(x: Tensor, leading: Sequence[int], m: int, n: int) -> Tensor:
    if m * n < _HUGE_OUTPUTS:
        return x.new_empty(*leading, n)
    return allocate((*leading, n), x.device, x.dtype)
