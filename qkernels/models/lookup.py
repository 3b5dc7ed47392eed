"""A quantized weight's values, for an embedding, or for code that reads `.weight`."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from qkernels.kernels.layout import float_band
from qkernels.ops import observed, weight_in
from qkernels.weight import QuantizedWeight


def rows(w: QuantizedWeight, ids: Tensor) -> Tensor:
    """`w.dequantize()[ids]`"""
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"indices are int32 or int64, not {ids.dtype}")
    return (
        _op(w.data, w.format.key, w.layout.tag or w.kernel, w.shape, ids)
        if observed(ids)
        else _rows(w, ids)
    )


def _rows(w: QuantizedWeight, ids: Tensor) -> Tensor:
    (n, k), flat = w.shape, ids.flatten().long()
    inside = flat.clamp(0, n - 1).eq(flat).all()
    if not ids.is_cpu:
        torch._assert_async(inside)
    elif not inside:
        raise IndexError(f"an index is outside 0 to {n - 1}")
    if not len(flat):
        return ids.new_empty((*ids.shape, k), dtype=torch.float32)
    parts = flat.split(max(1, 4 * float_band(w.device) // (k * w.layout.rows)))
    values = [w.layout.take(w.data[0], k, part).dequantize() for part in parts]
    return torch.cat(values).view(*ids.shape, k)


@torch.library.custom_op("qkernels::values", mutates_args=())
def _op(data: Tensor, format: str, layout: str, shape: list[int], ids: Tensor | None) -> Tensor:
    w = weight_in(data, format, layout, shape[-2], shape[-1], len(shape) == 3)
    return w.dequantize() if ids is None else _rows(w, ids)


@_op.register_fake
def _(data: Tensor, format: str, layout: str, shape: list[int], ids: Tensor | None) -> Tensor:
    return data.new_empty(shape if ids is None else (*ids.shape, shape[-1]), dtype=torch.float32)


def values(w: QuantizedWeight, dtype: torch.dtype, transposed: bool) -> Tensor:
    """Mostly only its type or device is wanted, so it is dequantized when it is computed with."""
    if not torch.compiler.is_compiling():
        like = torch.empty(w.shape, dtype=dtype, device="meta")
        lazy = _Lazy(lambda: w.dequantize().to(dtype), like, w.device)
        return lazy.mT if transposed else lazy
    dense = _op(w.data, w.format.key, w.layout.tag or w.kernel, w.shape, None).to(dtype)
    return dense.mT if transposed else dense


def read_only() -> RuntimeError:
    return RuntimeError(
        "a quantized layer's weight cannot be changed in place, replaced or trained. "
        "Change the dense model, as by merging an adapter into it, and quantize that"
    )


def _written(func: Any, args: Any, kwargs: Any) -> list[Any]:
    """The tensors that an op writes to, by its schema."""
    names = [argument.name for argument in func._schema.arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    changed = (a.name for a in func._schema.arguments if a.alias_info and a.alias_info.is_write)
    return tree_leaves([given.get(name) for name in changed])


class _Lazy(Tensor):
    """Its views are lazy too: a write to a view of a dense copy would be lost without a word."""

    dense: Callable[[], Tensor]
    like: Tensor
    """On the meta device."""

    def __new__(cls, dense: Callable[[], Tensor], like: Tensor, device: torch.device) -> Self:
        self = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=like.dtype, device=device
        )
        self.dense, self.like = dense, like
        return self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.dense())

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data" or (name == "requires_grad" and value):
            raise read_only()
        super().__setattr__(name, value)

    def requires_grad_(self, mode: bool = True) -> Self:
        self.requires_grad = mode
        return self

    def numpy(self, *, force: bool = False) -> Any:
        array = self.dense().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.dense().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return torch.clone, (self.dense(),)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.dense()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Having this also keeps torch's fused layers from passing over ours."""
        if func in _OF_MEMORY:
            raise RuntimeError("a quantized layer's weight has no dense memory; use weight.clone()")
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if any(isinstance(tensor, cls) for tensor in _written(func, args, kwargs)):
            raise read_only()
        if func.is_view and isinstance(base := args[0], cls):
            # Under `inference_mode`, ops that may or may not copy arrive here whole.
            if (parts := func.decompose(*args, **kwargs)) is not NotImplemented:
                return parts

            def view(of: Tensor) -> Any:
                return func(of, *args[1:], **kwargs)

            if isinstance(like := view(base.like), Tensor):
                return cls(lambda: view(base.dense()), like, base.device)
            parts = enumerate(like)
            return [cls(lambda i=i: view(base.dense())[i], p, base.device) for i, p in parts]  # type: ignore[misc]
        args, kwargs = tree_map_only(cls, lambda lazy: lazy.dense(), (args, kwargs))
        return func(*args, **kwargs)


_OF_MEMORY = (Tensor.__dlpack__, Tensor.share_memory_)
