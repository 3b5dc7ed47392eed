"""The GEMV ladder's three lower rungs, as contenders. The top one is the library's kernel."""

import inspect
import textwrap
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from qkernels.bench.contender import Bound, Contender, Unsupported
from qkernels.bench.exhibits import forms
from qkernels.codegen.isa import host_isa
from qkernels.kernels.cpu.dot import Dot
from qkernels.weight import QuantizedWeight

RUNGS = ("naive-float32", "optimised-float32", "naive-int4")


def _kernel(rung: str, triton: bool) -> Any:
    module = import_module(f"{__name__}_{'gpu' if triton else 'cpu'}")
    return getattr(module, rung.replace("-", "_"))


def source(rung: str, triton: bool) -> str:
    """Of "library", the top rung, it is the part that multiplies."""
    if rung != "library":
        kernel = _kernel(rung, triton)
    else:
        kernel = import_module("qkernels.kernels.gpu.decode").step if triton else Dot.sums
    return textwrap.dedent(inspect.getsource(getattr(kernel, "fn", kernel)))


def _prepare(w: QuantizedWeight, rung: str) -> Bound:
    if w.format.key != "int4g128":
        raise Unsupported("the ladder is written for int4g128")
    (n, k), triton, naive = w.shape, forms.uses_triton(w.device), rung.startswith("naive")
    held: tuple[Tensor, ...]
    if rung.endswith("int4"):
        rows = w.canonical()
        held = (rows.codes[:, ::2] | rows.codes[:, 1::2] << 4, rows.factors["scale"].float())
    else:
        held = (w.dequantize(),)
    each = (128 if triton else 1) if naive else 4
    kernel, count = _kernel(rung, triton), -(-n // each)
    run: Callable[..., object]
    if triton:
        run = partial(kernel[count,], ROWS=each)
    else:
        run = partial(forms.compiled(kernel, 2 + len(held), host_isa()), count)

    def call(x: Tensor, *weights: Tensor) -> Tensor:
        if len(x) != 1:
            raise Unsupported("takes one token")
        run(n, k, x, y := x.new_empty(1, n), *weights)
        return y

    return Bound(call, held, forms.detail(w.device, host_isa()), own_threads=False)


CONTENDERS = [
    Contender(rung, partial(_prepare, rung=rung), dtypes=(torch.float32,), ours=True)
    for rung in RUNGS
]
