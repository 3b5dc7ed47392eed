"""Three ways to multiply tokens by their experts, and the library's choice among them.

| name | each program multiplies |
|---|---|
| gathered | one pair's vector by its expert |
| tiled | a whole tile of tokens, of which only one is real, by that pair's expert |
| grouped | all of an expert's tokens, after the pairs are sorted |
"""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from qkernels.bench.contender import Bound, Call, Contender, Unsupported
from qkernels.bench.exhibits import forms
from qkernels.codegen.isa import host_isa
from qkernels.kernels.choice import launcher
from qkernels.kernels.cpu.dot import Dot
from qkernels.kernels.gpu import configs, tilings
from qkernels.kernels.layout import Layout, Product, Run
from qkernels.weight import QuantizedWeight


@cache
def _plan(layout: Layout, *product: Any) -> Run:
    return launcher(layout).plan(Product(*product))


def _routed(x: Tensor, w: QuantizedWeight, experts: Tensor, route: str) -> Tensor:
    run = _plan(w.layout, x.shape, x.dtype, w.shape[1], "int8", experts.shape, route, x.device)
    return run(x, w.data, experts)


def _tiled_on_a_cpu(x: Tensor, w: QuantizedWeight, experts: Tensor) -> Tensor:
    """A pair's copies fill its tile."""
    return _routed(x, w, experts.repeat_interleave(Dot.tokens, 1), "tiled")[:, :: Dot.tokens]


def _tiled(w: QuantizedWeight) -> Call:
    from qkernels.kernels.gpu.plans import Plan, plan_for

    @cache
    def plan(dtype: torch.dtype) -> Plan:
        problem = configs.Problem(w.format, dtype, 16, w.shape[1], w.shape[2], "gathered")
        config = tilings.tiled(problem, configs.gpu_of(w.device), 16, 64)._replace(stages=3)
        return plan_for(w.layout, problem, config, w.device, w.shape[0])

    return lambda x, w, experts: plan(x.dtype)(x, w.data, experts)


def _prepare(w: QuantizedWeight, route: str) -> Bound:
    if len(w.shape) != 3 or w.format.permuted:
        raise Unsupported("takes a stack of experts, with their columns in order")
    triton = forms.uses_triton(w.device)
    w = w.pack("triton" if triton else "dot")
    call: Call = partial(_routed, route=route)
    if route == "tiled":
        call = _tiled(w) if triton else _tiled_on_a_cpu
    return Bound(call, (w,), forms.detail(w.device, host_isa()), own_threads=False, placed=True)


CONTENDERS = [
    Contender(route or "chosen", partial(_prepare, route=route), "int8", ours=True, stacks=True)
    for route in ("gathered", "tiled", "grouped", "")
]
