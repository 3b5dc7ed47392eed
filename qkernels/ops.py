"""`matmul` and `gather_matmul`: validate, choose a kernel, call it."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from qkernels.formats import get_format
from qkernels.kernels.choice import launcher, layout_for
from qkernels.kernels.layout import Layout
from qkernels.weight import QuantizedWeight

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
ACTIVATIONS = ("exact", "int8")
_INDICES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint32)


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


def gather_matmul(
    x: Tensor,
    w: QuantizedWeight,
    experts: Tensor,
    *,
    activations: str = "exact",
    kernel: str | None = None,
) -> Tensor:
    """Each token times each of its experts, of a weight [E, N, K].

    `experts` is [T, topk], and x is [T, K] or [T, topk, K]. The result is [T, topk, N]. An index
    out of range raises on a CPU. The Triton kernels give NaN there: a check would synchronise.
    """
    _validate(x, w, activations, stacked=True)
    _validate_experts(x, w, experts)
    exact = activations == "exact"
    if _observed(x) or type(experts) is not Tensor:
        return _op(
            x, w.data, w.format.key, w.kernel, kernel or w.kernel, w.shape[1], exact, experts
        )
    return _run(x, w if kernel is None else w.pack(kernel), exact, experts)


def _validate(x: Tensor, w: QuantizedWeight, activations: str, stacked: bool = False) -> None:
    if not isinstance(x, Tensor) or not isinstance(w, QuantizedWeight):
        given = f"{type(x).__name__} and {type(w).__name__}"
        raise TypeError(f"expected a torch tensor and a QuantizedWeight, not {given}")
    if activations not in ACTIVATIONS:
        raise ValueError(f"activations is 'exact' or 'int8', not {activations!r}")
    if x.dtype not in DTYPES:
        raise TypeError(f"x must be float32, float16 or bfloat16, not {x.dtype}")
    if len(w.shape) != 2 + stacked:
        takes = "matmul takes a weight [N, K], and gather_matmul a stack [E, N, K]"
        raise ValueError(f"{takes}; this is {list(w.shape)}")
    if not x.ndim or x.shape[-1] != w.shape[-1]:
        raise ValueError(f"x is {list(x.shape)}, but the weight has K={w.shape[-1]}")
    if x.device != w.data.device:
        raise ValueError(f"x is on device {x.device} and the weight on {w.device}; use w.to()")


def _validate_experts(x: Tensor, w: QuantizedWeight, experts: Tensor) -> None:
    if not isinstance(experts, Tensor) or experts.dtype not in _INDICES:
        given = getattr(experts, "dtype", type(experts).__name__)
        raise TypeError(f"experts must be a torch tensor of integers, not {given}")
    if experts.ndim != 2 or x.shape[:-1] not in (experts.shape[:1], experts.shape):
        given = f"{list(experts.shape)} and {list(x.shape)}"
        raise ValueError(f"experts is [T, topk] and x is [T, K] or [T, topk, K], not {given}")
    if experts.device != x.device:
        raise ValueError(f"x is on device {x.device} and experts on {experts.device}")
    if not w.shape[0] and experts.numel():
        raise ValueError("the weight has no experts")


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


def _output_shape(x: Tensor, n: int, experts: Tensor | None) -> tuple[int, ...]:
    return (*(x.shape[:-1] if experts is None else experts.shape), n)


def _orders(w: QuantizedWeight, experts: Tensor | None) -> Tensor:
    """int64 [K] or [T, topk, K]: the column of x that meets each stored column."""
    orders = w.layout.orders(w.data, w.shape[-1])
    return (orders[0] if experts is None else orders[experts.clamp(0, len(orders) - 1)]).long()


def _run(x: Tensor, w: QuantizedWeight, exact: bool, experts: Tensor | None = None) -> Tensor:
    n = w.shape[-2]
    if not n or not (x if experts is None else experts).numel():
        return x.new_empty(_output_shape(x, n, experts))
    if experts is None:
        x = x.index_select(-1, _orders(w, None)) if w.format.permuted else x
        return launcher(w.layout).matmul(x, w.data, n, exact)
    experts = experts.long()
    if w.format.permuted:
        x = (x[:, None] if x.ndim == 2 else x).take_along_dim(_orders(w, experts), -1)
    return launcher(w.layout).gather(x, w.data, n, exact, experts)


@lru_cache(maxsize=1024)
def _layout(format: str, kernel: str, device_type: str, n: int, k: int) -> tuple[Layout, int]:
    layout = layout_for(get_format(format), kernel, device_type)
    layout.format.check_k(k)
    return layout, layout.nbytes(n, k)


def _weight(
    data: Tensor, format: str, kernel: str, n: int, k: int, stacked: bool
) -> QuantizedWeight:
    """A traced graph reaches the ops without `matmul`."""
    layout, nbytes = _layout(format, kernel, data.device.type, n, k)
    experts = data.shape[0] if stacked else 1
    if data.dtype != torch.uint8 or data.shape != (experts, nbytes):
        raise ValueError(f"these bytes are not a {n}x{k} {format} weight in the {kernel} layout")
    return QuantizedWeight(data.contiguous(), layout, (experts, n, k) if stacked else (n, k))


@torch.library.custom_op("qkernels::matmul", mutates_args=())
def _op(
    x: Tensor,
    data: Tensor,
    format: str,
    layout: str,
    kernel: str,
    n: int,
    exact: bool,
    experts: Tensor | None = None,
) -> Tensor:
    w = _weight(data, format, layout, n, x.shape[-1], experts is not None)
    _validate(x, w, "exact", experts is not None)
    if experts is not None:
        _validate_experts(x, w, experts)
    return _run(x, w.pack(kernel), exact, experts)


@_op.register_fake
def _(
    x: Tensor,
    data: Tensor,
    format: str,
    layout: str,
    kernel: str,
    n: int,
    exact: bool,
    experts: Tensor | None = None,
) -> Tensor:
    return x.new_empty(_output_shape(x, n, experts))


@_op.register_vmap
def _(info: Any, dims: tuple[Any, ...], x: Tensor, *rest: Any) -> tuple[Tensor, int]:
    if len(rest) < 7 or rest[6] is None:
        return _op(x.movedim(dims[0], 0), *rest), 0
    x, experts = (  # the mapped axis joins the tokens
        t.expand(info.batch_size, *t.shape) if dim is None else t.movedim(dim, 0)
        for t, dim in ((x, dims[0]), (rest[6], dims[7]))
    )
    return _op(x.flatten(0, 1), *rest[:6], experts.flatten(0, 1)).unflatten(0, x.shape[:2]), 0


@torch.library.custom_op("qkernels::matmul_backward", mutates_args=())
def _backward_op(
    grad: Tensor, data: Tensor, format: str, layout: str, k: int, experts: Tensor | None = None
) -> Tensor:
    """`grad @ w.dequantize()`, for each row of grad. Rounding x counts as the identity."""
    w = _weight(data, format, layout, grad.shape[-1], k, experts is not None)
    if not grad.numel():
        return grad.new_zeros((*grad.shape[:-1], k))
    experts = None if experts is None else experts.long()
    stored = launcher(w.layout).backward(grad, w.data, k, experts)
    if w.format.permuted:
        return torch.empty_like(stored).scatter_(-1, _orders(w, experts).expand_as(stored), stored)
    return stored


@_backward_op.register_fake
def _(
    grad: Tensor, data: Tensor, format: str, layout: str, k: int, experts: Tensor | None = None
) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], k))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, data, format, layout, *_, experts = inputs
    ctx.save_for_backward(data, experts)
    ctx.weight, ctx.shared = (format, layout, x.shape[-1]), x.ndim < output.ndim


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    data, experts = ctx.saved_tensors
    by_pair = _backward_op(grad, data, *ctx.weight, experts)
    return by_pair.sum(1) if ctx.shared else by_pair, *[None] * 7


_op.register_autograd(_backward, setup_context=_remember)
