"""Choosing the plan for a call: the tuning table's config if it has one, or else the default."""

import math
from functools import cache

import torch
import triton
from torch import Tensor

from qkernels.kernels.gpu import tilings, tuning
from qkernels.kernels.gpu.configs import Problem, gpu_of, routed, token_class
from qkernels.kernels.gpu.plans import Plan, plan_for
from qkernels.kernels.layout import Kernels, Layout, Product, Run


@cache
def plan(
    layout: Layout, problem: Problem, device: torch.device, experts: int, backward: bool
) -> Plan:
    if device.type != "cuda" and not triton.knobs.runtime.interpret:
        raise ValueError("the triton kernel needs a GPU, or TRITON_INTERPRET=1 on a CPU")
    if backward:
        return plan_for(layout, problem, tilings.backward(problem), device, experts)
    config = tuning.tuned(problem, device) or tilings.default(problem, gpu_of(device))
    return plan_for(layout, problem, config, device, experts)


def launcher(layout: Layout) -> Kernels:
    fmt = layout.format

    def planned(product: Product) -> Run:
        dtype, n, k, m = product.dtype, product.n, product.x[-1], math.prod(product.y[:-1])
        if product.experts is None:
            problem = Problem(fmt, dtype, token_class(m), n, k, "plain", product.activations)
            return plan(layout, problem, product.device, 1, False).run(product.y)

        @cache
        def among(experts: int) -> Run:
            problem = routed(fmt, dtype, n, k, m, experts, product.route)
            return plan(layout, problem, product.device, experts, False).run(product.y)

        return lambda x, data, ids: among(len(data))(x, data, ids)

    def backward(grad: Tensor, data: Tensor, k: int, ids: Tensor | None) -> Tensor:
        n = grad.shape[-1]
        problem = Problem(fmt, grad.dtype, token_class(grad.numel() // n), n, k)
        if ids is not None:
            problem = routed(fmt, grad.dtype, n, k, ids.numel(), len(data))
        return plan(layout, problem, grad.device, len(data), True)(grad, data, ids)

    return Kernels(planned, backward)
