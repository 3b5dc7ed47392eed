"""CPU kernels: vector code, generated from a format's row for this CPU's instruction set."""

import math
from collections.abc import Callable
from dataclasses import astuple, replace
from functools import cache, partial

import torch
from torch import Tensor

from qkernels.codegen.isa import Isa
from qkernels.codegen.jit import address_of, compile_function, pointer
from qkernels.codegen.threads import LAUNCHER, available_threads
from qkernels.kernels.cpu import router
from qkernels.kernels.cpu.call import pack
from qkernels.kernels.cpu.digits import digits_of
from qkernels.kernels.cpu.dot import Dot
from qkernels.kernels.cpu.floats import ByteLayout, Floats
from qkernels.kernels.cpu.gradient import backward, check_experts
from qkernels.kernels.cpu.lut import Lut
from qkernels.kernels.cpu.program import BATCH, generate
from qkernels.kernels.cpu.scheme import CHUNK, Scheme
from qkernels.kernels.cpu.words import Words
from qkernels.kernels.layout import Kernels, Layout, Product, Run, allocate

# Bits of a typical activation that exact mode keeps: some beyond those that the bound needs.
_PRECISION = {torch.float32: 14, torch.float16: 13, torch.bfloat16: 10}
# Below this many multiply-adds, a second thread costs more than it brings.
_PARALLEL_WORK = 400_000
# Every strip reads all the prepared tokens, so a batch of them has to stay in the cache.
_RECORD_BYTES = 2**22
# From this size malloc maps fresh pages for every output, and faulting them in takes real time.
_HUGE_OUTPUTS = 2**23


def scheme_for(layout: Layout, isa: Isa, exact: bool) -> type[Scheme]:
    """The narrowest numbers that hold the format's table."""
    if layout.kernel == "lut":
        return Lut
    if isinstance(layout, ByteLayout):
        return Floats
    digits = digits_of(layout.format)
    if exact and not digits.exact:
        return Floats
    # Two products of 8-bit codes overflow the 16 bits in which an unfused dot product adds them.
    return Dot if digits.top < (256 if isa.fused else 128) else Words


@cache
def _router(isa: Isa) -> Callable[..., int]:
    return compile_function(router.generate, "router", isa, parameters=2)


def launcher(layout: Layout, isa: Isa) -> Kernels:
    @cache
    def compiled(kind: type[Scheme]) -> tuple[Scheme, Callable[..., int]]:
        scheme = kind(layout, isa)
        anonymous = replace(layout.format, name="", quantizer="", permuted=False)  # twins share
        variant = (kind.__name__, layout.rows, astuple(anonymous))
        return scheme, compile_function(partial(generate, scheme), variant, isa, parameters=1)

    def plan(product: Product) -> Run:
        run = _plan(*compiled(scheme_for(layout, isa, product.exact)), product)
        if product.dtype is torch.float16:
            return lambda x, *rest: run(x.float(), *rest).half()
        return run

    return Kernels(plan, partial(backward, layout))


def _plan(scheme: Scheme, main: Callable[..., int], product: Product) -> Run:
    """All that does not depend on the tensors is worked out here, and not in each call."""
    shape, n, k, m = product.y, product.n, product.x[-1], math.prod(product.y[:-1])
    size = 2 if product.dtype is torch.bfloat16 else 4
    precision, share = _PRECISION[product.dtype] * product.exact, m * k // math.prod(product.x)
    fixed = (share, size, n, k, precision, LAUNCHER)
    threads = available_threads if m * n * k >= _PARALLEL_WORK else lambda: 1
    cached = _RECORD_BYTES * CHUNK // scheme.record.size // (k << product.exact)
    batch = min(BATCH, max(32, cached & -32))
    batches = [(t * size * k, t * size * n, min(batch, m - t)) for t in range(0, m, batch)]
    huge, no_memory = m * n >= _HUGE_OUTPUTS, f"no memory to prepare {batch} tokens of K={k}"

    def output(x: Tensor) -> Tensor:
        return allocate(shape, x.device, x.dtype) if huge else x.new_empty(*shape)

    def matmul(x: Tensor, data: Tensor) -> Tensor:
        x, y = x.contiguous(), output(x)
        for to_x, to_y, tokens in batches:
            # No subclass gets this far, so only a null address needs the slower check.
            at_x, at_y = (x.data_ptr() or pointer(x)) + to_x, y.data_ptr() + to_y
            if main(pack(at_x, data.data_ptr(), at_y, 0, tokens, threads(), *fixed)):
                raise MemoryError(no_memory)
        return y

    if product.experts is None:
        return matmul
    # Sorting costs next to nothing here, so pairs are grouped unless the route says not.
    longest = {"gathered": 1, "tiled": scheme.tokens}.get(product.route, batch)
    route = _router(scheme.isa)

    def gather(x: Tensor, data: Tensor, ids: Tensor) -> Tensor:
        x, ids, y = x.contiguous(), ids.contiguous(), output(x)
        at_x, at_ids = x.data_ptr() or pointer(x), ids.data_ptr() or pointer(ids)
        status = route(
            pack(at_x, data.data_ptr(), y.data_ptr(), at_ids, m, threads(), *fixed),
            router.pack(data.shape[0], data.stride(0), longest, address_of(main)),
        )
        if status == router.BAD_EXPERT:
            check_experts(ids, len(data))
        if status:
            raise MemoryError(no_memory)
        return y

    return gather
