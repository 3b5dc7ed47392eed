"""`matmul`: validate, choose a kernel, call it."""

from typing import Any

import torch
from torch import Tensor

from qkernels.formats import get_format
from qkernels.kernels.choice import launcher, layout_for
from qkernels.weight import QuantizedWeight, bands

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
ACTIVATIONS = ("exact", "int8")


def matmul(
    x: Tensor, w: QuantizedWeight, *, activations: str = "exact", kernel: str | None = None
) -> Tensor:
    """`x @ w.dequantize().T`: x [..., K] to [..., N], in x's dtype.

    `activations="int8"` first rounds x in groups, as llama.cpp does. A `kernel` other than the
    weight's own repacks the weight for this one call: use `w.pack(kernel)` to keep the result.
    """
    _validate(x, w, activations)
    exact = activations == "exact"
    if _observed(x):
        return _op(x, w.data, w.format.key, w.kernel, kernel or w.kernel, w.shape[0], exact)
    return _run(x, w if kernel is None else w.pack(kernel), exact)


def _validate(x: Tensor, w: QuantizedWeight, activations: str) -> None:
    if not isinstance(x, Tensor) or not isinstance(w, QuantizedWeight):
        given = f"{type(x).__name__} and {type(w).__name__}"
        raise TypeError(f"matmul takes a torch tensor and a QuantizedWeight, not {given}")
    if activations not in ACTIVATIONS:
        raise ValueError(f"activations is 'exact' or 'int8', not {activations!r}")
    if x.dtype not in DTYPES:
        raise TypeError(f"x must be float32, float16 or bfloat16, not {x.dtype}")
    if len(w.shape) != 2:
        raise ValueError(f"matmul takes a weight [N, K], not the stack {list(w.shape)}")
    if not x.ndim or x.shape[-1] != w.shape[1]:
        raise ValueError(f"x is {list(x.shape)}, but the weight has K={w.shape[1]}")
    if x.device != w.data.device:
        raise ValueError(f"x is on device {x.device} and the weight on {w.device}; use w.to()")


def _observed(x: Tensor) -> bool:
    """Whether torch must see the call. The registered op costs more than a small kernel."""
    return bool(
        torch.compiler.is_compiling()
        or (x.requires_grad and torch.is_grad_enabled())
        or type(x) is not Tensor
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


def _run(x: Tensor, w: QuantizedWeight, exact: bool) -> Tensor:
    n = w.shape[0]
    if not n or not x.numel():
        return x.new_empty((*x.shape[:-1], n))
    if w.format.permuted:
        x = x.index_select(-1, w.layout.shared(w.data[0], w.shape[1])["order"])
    return launcher(w.layout)(x, w.data, n, exact)


def _weight(data: Tensor, format: str, kernel: str, n: int, k: int) -> QuantizedWeight:
    """A traced graph reaches the ops without `matmul`."""
    layout = layout_for(get_format(format), kernel, data.device.type)
    layout.format.check_k(k)
    if data.dtype != torch.uint8 or data.shape != (1, layout.nbytes(n, k)):
        raise ValueError(f"these bytes are not a {n}x{k} {format} weight in the {kernel} layout")
    return QuantizedWeight(data.contiguous(), layout, (n, k))


@torch.library.custom_op("qkernels::matmul", mutates_args=())
def _op(
    x: Tensor, data: Tensor, format: str, layout: str, kernel: str, n: int, exact: bool
) -> Tensor:
    w = _weight(data, format, layout, n, x.shape[-1])
    _validate(x, w, "exact")
    return _run(x, w.pack(kernel), exact)


@_op.register_fake
def _(
    x: Tensor, data: Tensor, format: str, layout: str, kernel: str, n: int, exact: bool
) -> Tensor:
    return x.new_empty((*x.shape[:-1], n))


@_op.register_vmap
def _(info: Any, dims: tuple[Any, ...], x: Tensor, *weight: Any) -> tuple[Tensor, int]:
    return _op(x.movedim(dims[0], 0), *weight), 0


@torch.library.custom_op("qkernels::matmul_backward", mutates_args=())
def _backward_op(grad: Tensor, data: Tensor, format: str, layout: str, k: int) -> Tensor:
    """`grad @ w.dequantize()`, a band at a time. Rounding x counts as the identity."""
    w = _weight(data, format, layout, grad.shape[-1], k)
    total = grad.new_zeros((*grad.shape[:-1], k), dtype=torch.float32)
    with torch.autocast(grad.device.type, enabled=False):
        for expert, band in bands(w.shape):
            total += grad[..., band].float() @ w.rows(expert, band).dequantize()
    return total.to(grad.dtype)


@_backward_op.register_fake
def _(grad: Tensor, data: Tensor, format: str, layout: str, k: int) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], k))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.weight = (*inputs[2:4], inputs[0].shape[-1])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _backward_op(grad, *ctx.saved_tensors, *ctx.weight), *[None] * 6


_op.register_autograd(_backward, setup_context=_remember)
