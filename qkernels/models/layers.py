"""The layers that hold a quantized weight."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Self

import torch
from torch import Tensor, nn

from qkernels.models.lookup import read_only, rows, values
from qkernels.ops import DTYPES, gather_matmul, matmul
from qkernels.portable import DESCRIPTION, from_tensors, to_tensors
from qkernels.weight import QuantizedWeight


@dataclass(eq=False)
class Held:
    """Tied layers share one, and so stay tied when the model is moved, copied or loaded."""

    w: QuantizedWeight
    dtype: torch.dtype
    """What the dense weight's would be."""


class Quantized(nn.Module):
    """A dense layer becomes one of these in place, so its bias, hooks and other names stay."""

    held: Held
    activations: str
    transposed: bool
    """Whether the dense weight was [K, N]."""
    saves: bool
    """Of tied layers, only the first has the weight in its `state_dict`."""

    @property
    def weight(self) -> Tensor:
        return values(self.held.w, self.held.dtype, self.transposed)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise read_only()
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        w = self.held.w
        return f"{'x'.join(map(str, w.shape))}, {w.format.key}, activations={self.activations}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        held = self.held
        like = fn(torch.empty(0, dtype=held.dtype, device=held.w.device))
        held.w, held.dtype = held.w.to(like.device), like.dtype
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep: bool) -> None:
        if self.saves:
            destination.update(to_tensors(self.held.w, f"{prefix}weight"))
        super()._save_to_state_dict(destination, prefix, keep)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """The saved format replaces this layer's."""
        _, _, missing, _, errors = rest
        name, old = f"{prefix}weight", self.held.w
        if name + DESCRIPTION in state:
            try:
                new = from_tensors(state, name, old.device)
                if new.shape != old.shape:
                    raise ValueError(f"it is {list(new.shape)}, and the layer {list(old.shape)}")
                self.held.w = new
            except ValueError as error:
                errors.append(f"{name}: {error}")
        elif name in state:
            errors.append(f"{name} is dense: load it first, and then quantize the model")
        elif self.saves:
            missing.append(name)
        others = {key: value for key, value in state.items() if not key.startswith(name)}
        super()._load_from_state_dict(others, prefix, *rest)


def _autocast(x: Tensor) -> Tensor:
    """As torch's matmuls do."""
    if not torch._C._is_any_autocast_enabled() or x.dtype not in DTYPES:
        return x
    kind = x.device.type
    return x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x


class Projection(Quantized):
    """`x @ w.T + bias`"""

    bias: Any

    def forward(self, input: Tensor) -> Tensor:
        if input.is_nested:
            return self._nested(input)
        y, bias = matmul(_autocast(input), self.held.w, activations=self.activations), self.bias
        return y if bias is None else y.add_(bias)

    def _nested(self, x: Any) -> Tensor:
        """`nn.TransformerEncoder` makes such a tensor of a padded batch."""
        if x.layout == torch.jagged:
            y = self.forward(x.values())
            return torch.nested.nested_tensor_from_jagged(
                y, x.offsets(), x.lengths(), x._ragged_idx
            )
        parts = x.unbind()
        y = self.forward(torch.cat([part.flatten(0, -2) for part in parts]))
        pieces = zip(y.split([part.shape[:-1].numel() for part in parts]), parts, strict=True)
        return torch.nested.as_nested_tensor([p.unflatten(0, of.shape[:-1]) for p, of in pieces])


class QuantizedLinear(Projection, nn.Linear):  # type: ignore[override]
    """Libraries like peft find their layers by torch's classes."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.transposed:  # release 0.5.0 pickled GPT-2's layers under this class
            self.__class__ = conv1d_class()  # type: ignore[assignment]


def conv1d_class() -> type[Projection]:
    """For GPT-2's layer, whose weight is [K, N]."""
    if not find_spec("transformers"):
        return Projection
    from qkernels.models.conv1d import QuantizedConv1D

    return QuantizedConv1D


class QuantizedEmbedding(Quantized, nn.Embedding):  # type: ignore[override]
    scaled: bool

    def forward(self, input: Tensor) -> Tensor:
        y = rows(self.held.w, input).to(self.held.dtype)
        if not self.scaled:
            return y
        scale: Any = self.embed_scale
        return y * (scale.to(y.dtype) if isinstance(scale, Tensor) else scale)


class QuantizedStack(Quantized):
    def forward(self, x: Tensor, experts: Tensor) -> Tensor:
        return gather_matmul(_autocast(x), self.held.w, experts, activations=self.activations)


def through_experts(
    block: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """The forward of a transformers block of experts. Its gating remains its own."""

    def project(name: str, x: Tensor) -> Tensor:
        y: Tensor = block.stacks[name](x, top_k_index)
        y = y + getattr(block, f"{name}_bias")[top_k_index] if block.has_bias else y
        return y.flatten(0, 1)

    if block.has_gate:
        inner = block._apply_gate(project("gate_up_proj", hidden_states))
    else:
        inner = block.act_fn(project("up_proj", hidden_states))
    y = project("down_proj", inner.unflatten(0, top_k_index.shape))
    if getattr(block, "has_post_expert_norm", False):
        y = block._apply_post_expert_norm(y, top_k_index.flatten())
    weighted = y.unflatten(0, top_k_index.shape) * top_k_weights.unsqueeze(-1)
    return weighted.sum(1).to(hidden_states.dtype)
