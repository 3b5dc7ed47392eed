"""`matmul` and `gather_matmul`: validate, choose a kernel, call it."""

from functools import lru_cache
from typing import Any

import torch
from torch import Size, Tensor
from torch import device as Device
from torch.utils.weak import WeakIdKeyDictionary

from qkernels.formats import get_format
from qkernels.kernels.choice import check_device, launcher, layout_for
from qkernels.kernels.gpu.layout import STRIP, FirstTritonLayout
from qkernels.kernels.layout import Layout, Product, Run
from qkernels.weight import QuantizedWeight

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
ACTIVATIONS = ("exact", "int8", "int8-token")
_INDICES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint32)


def matmul(
    x: Tensor, w: QuantizedWeight, *, activations: str = "exact", kernel: str | None = None
) -> Tensor:
    """`x @ w.dequantize().T`: x [..., K] to [..., N], in x's dtype.

    `activations="int8"` first rounds x in groups, as llama.cpp does. `"int8-token"` lets a GPU
    round each token and each row of the weight as a whole. A `kernel` other than the weight's own
    repacks the weight for this one call: use `w.pack(kernel)` to keep the result.
    """
    facts = _facts(x, w, activations)
    if observed(x):
        _validate(*facts)
        return _visible(x, w, None, activations, kernel)
    w = w if kernel is None else w.pack(kernel)
    return _plan(w.layout, facts)(x, w.data)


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
    if not isinstance(experts, Tensor) or experts.dtype not in _INDICES:
        given = getattr(experts, "dtype", type(experts).__name__)
        raise TypeError(f"experts must be a torch tensor of integers, not {given}")
    facts: tuple[Any, ...] = (*_facts(x, w, activations), experts.shape, experts.device)
    if observed(x) or type(experts) is not Tensor:
        _validate(*facts)
        return _visible(x, w, experts, activations, kernel)
    w = w if kernel is None else w.pack(kernel)
    return _plan(w.layout, facts)(x, w.data, experts.long())


def _facts(x: Tensor, w: QuantizedWeight, activations: str) -> tuple[Any, ...]:
    """The first arguments of `_validate`."""
    if not isinstance(x, Tensor) or not isinstance(w, QuantizedWeight):
        given = f"{type(x).__name__} and {type(w).__name__}"
        raise TypeError(f"expected a torch tensor and a QuantizedWeight, not {given}")
    return x.shape, x.dtype, x.device, w.shape, w.data.device, activations


def check_activations(activations: str) -> None:
    if activations not in ACTIVATIONS:
        raise ValueError(f"activations is 'exact', 'int8' or 'int8-token', not {activations!r}")


def _validate(
    x: Size,
    dtype: torch.dtype,
    device: Device,
    w: Size,
    w_device: Device,
    activations: str,
    experts: Size | None = None,
    experts_device: Device | None = None,
) -> None:
    check_activations(activations)
    if dtype not in DTYPES:
        raise TypeError(f"x must be float32, float16 or bfloat16, not {dtype}")
    if len(w) != (2 if experts is None else 3):
        takes = "matmul takes a weight [N, K], and gather_matmul a stack [E, N, K]"
        raise ValueError(f"{takes}; this is {list(w)}")
    if not len(x) or x[-1] != w[-1]:
        raise ValueError(f"x is {list(x)}, but the weight has K={w[-1]}")
    if device != w_device:
        check_device(device)
        raise ValueError(f"x is on device {device} and the weight on {w_device}; use w.to()")
    if experts is None:
        return
    if len(experts) != 2 or x[:-1] not in (experts[:1], experts):
        given = f"{list(experts)} and {list(x)}"
        raise ValueError(f"experts is [T, topk] and x is [T, K] or [T, topk, K], not {given}")
    if experts_device != device:
        raise ValueError(f"x is on device {device} and experts on {experts_device}")
    if not w[0] and experts[0] and experts[1]:
        raise ValueError("the weight has no experts")


def observed(x: Tensor) -> bool:
    """Whether torch must see the call. The registered op costs more than a small kernel."""
    return bool(
        torch.compiler.is_compiling()
        or (x.requires_grad and torch.is_grad_enabled())
        or type(x) is not Tensor
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


def _visible(
    x: Tensor, w: QuantizedWeight, experts: Tensor | None, activations: str, kernel: str | None
) -> Tensor:
    """An op with a gradient takes 24 us of Python a call, and one without takes 6."""
    plain = torch.compiler.is_compiling() and not torch.is_grad_enabled()
    op = torch.ops.qkernels.inference.default if plain else _op
    weight = (w.data, w.format.key, w.layout.tag or w.kernel, kernel or w.kernel, w.shape[-2])
    return op(x, *weight, activations == "exact", experts, activations == "int8-token")


def _orders(layout: Layout, data: Tensor, k: int, experts: Tensor | None) -> Tensor:
    """int64 [K] or [T, topk, K]: the column of x that meets each stored column."""
    orders = layout.orders(data, k)
    return (orders[0] if experts is None else orders[experts.clamp(0, len(orders) - 1)]).long()


@lru_cache(maxsize=4096)
def _plan(layout: Layout, facts: tuple[Any, ...]) -> Run:
    """Facts are checked once: on a small layer, that takes longer than the kernel."""
    _validate(*facts)
    x, dtype, device, w, _, activations, *routing = facts
    product = Product(x, dtype, w[-2], activations, routing[0] if routing else None, device=device)
    if not all(product.y):
        return lambda x, *_: x.new_empty(product.y)
    if not layout.format.permuted:
        return launcher(layout).plan(product)
    run = launcher(layout).plan(product._replace(x=(*product.y[:-1], w[-1])))

    def permuted(x: Tensor, data: Tensor, experts: Tensor | None = None) -> Tensor:
        orders = _orders(layout, data, w[-1], experts)
        if experts is None:
            return run(x.index_select(-1, orders), data)
        return run((x[:, None] if x.ndim == 2 else x).take_along_dim(orders, -1), data, experts)

    return permuted


def forget_plans() -> None:
    """So that the next calls on a GPU read the tuning table again."""
    from qkernels.kernels.gpu import dispatch

    dispatch.plan.cache_clear()
    _plan.cache_clear()


@lru_cache(maxsize=1024)
def _holding(
    format: str,
    tag: str,
    device: Device,
    dtype: torch.dtype,
    data: Size,
    n: int,
    k: int,
    stacked: bool,
) -> tuple[Layout, tuple[int, ...]]:
    """The layout and shape of the weight in some bytes. A traced graph has nothing else."""
    fmt, experts, kernel = get_format(format), data[:stacked], tag.partition("-")[0]
    outdated = tag == FirstTritonLayout.tag
    layout = FirstTritonLayout(fmt, STRIP) if outdated else layout_for(fmt, kernel, device.type)
    layout.format.check_k(k)
    if dtype != torch.uint8 or data != (*(experts or [1]), layout.nbytes(n, k)):
        raise ValueError(f"these bytes are not a {n}x{k} {format} weight in the {kernel} layout")
    return layout, (*experts, n, k)


_repacked = WeakIdKeyDictionary()


def weight_in(
    data: Tensor, format: str, tag: str, n: int, k: int, stacked: bool
) -> QuantizedWeight:
    """From the arguments of a registered op. Bytes of an earlier release are repacked once."""
    held = _holding(format, tag, data.device, data.dtype, data.shape, n, k, stacked)
    w = QuantizedWeight(data.contiguous(), *held)
    if tag != FirstTritonLayout.tag:
        return w
    if data not in _repacked:
        _repacked[data] = w.from_rows(w.host_copy().rows, w.shape, w.format, w.device, "triton")
    return _repacked[data]


def _product(
    x: Tensor,
    data: Tensor,
    format: str,
    layout: str,
    kernel: str,
    n: int,
    exact: bool,
    experts: Tensor | None = None,
    by_token: bool = False,
) -> Tensor:
    k, activations = x.shape[-1], "exact" if exact else "int8-token" if by_token else "int8"
    w = weight_in(data, format, layout, n, k, experts is not None).pack(kernel)
    facts = (x.shape, x.dtype, x.device, w.shape, data.device, activations)
    if experts is None:
        return _plan(w.layout, facts)(x, w.data)
    return _plan(w.layout, (*facts, experts.shape, experts.device))(x, w.data, experts.long())


def _fake(
    x: Tensor,
    data: Tensor,
    format: str,
    layout: str,
    kernel: str,
    n: int,
    exact: bool,
    experts: Tensor | None = None,
    by_token: bool = False,
) -> Tensor:
    return x.new_empty((*(x.shape[:-1] if experts is None else experts.shape), n))


def _mapped(info: Any, dims: tuple[Any, ...], x: Tensor, *rest: Any) -> tuple[Tensor, int]:
    if len(rest) < 7 or rest[6] is None:
        return _op(x.movedim(dims[0], 0), *rest), 0
    x, experts = (  # the mapped axis joins the tokens
        t.expand(info.batch_size, *t.shape) if dim is None else t.movedim(dim, 0)
        for t, dim in ((x, dims[0]), (rest[6], dims[7]))
    )
    y = _op(x.flatten(0, 1), *rest[:6], experts.flatten(0, 1), *rest[7:])
    return y.unflatten(0, x.shape[:2]), 0


_op = torch.library.custom_op("qkernels::matmul", _product, mutates_args=())
torch.library.define("qkernels::inference", torch.library.infer_schema(_product, mutates_args=()))
torch.library.impl("qkernels::inference", "default", _product)
for _name in ("qkernels::matmul", "qkernels::inference"):
    torch.library.register_fake(_name, _fake)
    torch.library.register_vmap(_name, _mapped)


@torch.library.custom_op("qkernels::matmul_backward", mutates_args=())
def _backward_op(
    grad: Tensor, data: Tensor, format: str, layout: str, k: int, experts: Tensor | None = None
) -> Tensor:
    """`grad @ w.dequantize()`, for each row of grad. Rounding x counts as the identity."""
    w = weight_in(data, format, layout, grad.shape[-1], k, experts is not None)
    if not grad.numel():
        return grad.new_zeros((*grad.shape[:-1], k))
    experts = None if experts is None else experts.long()
    stored = launcher(w.layout).backward(grad, w.data, k, experts)
    if w.format.permuted:
        orders = _orders(w.layout, w.data, k, experts).expand_as(stored)
        return torch.empty_like(stored).scatter_(-1, orders, stored)
    return stored


@_backward_op.register_fake
def _(
    grad: Tensor, data: Tensor, format: str, layout: str, k: int, experts: Tensor | None = None
) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], k))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, data, format, layout, *_, experts, _ = inputs
    ctx.save_for_backward(data, experts)
    ctx.weight, ctx.shared = (format, layout, x.shape[-1]), x.ndim < output.ndim


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    data, experts = ctx.saved_tensors
    by_pair = _backward_op(grad, data, *ctx.weight, experts)
    return by_pair.sum(1) if ctx.shared else by_pair, *[None] * 8


_op.register_autograd(_backward, setup_context=_remember)
