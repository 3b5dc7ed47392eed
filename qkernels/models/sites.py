"""Where a model has matrices, which of them can be quantized, and putting ours in their place."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from qkernels.models.counting import count_quantized_weights
from qkernels.models.layers import (
    Held,
    Projection,
    Quantized,
    QuantizedEmbedding,
    QuantizedLinear,
    QuantizedStack,
    conv1d_class,
    through_experts,
)
from qkernels.ops import DTYPES
from qkernels.weight import QuantizedWeight

_STACKS = ("gate_up_proj", "up_proj", "down_proj")


def _joined(*names: str) -> str:
    return ".".join(filter(None, names))


@dataclass(frozen=True, eq=False)
class Site:
    """One module's use of one parameter of two or more axes."""

    path: str
    module: nn.Module
    attribute: str
    parameter: Tensor
    kind: type[Quantized] | None
    transposed: bool = False
    obstacle: str = ""
    """Why it cannot be quantized."""
    optional: str = ""
    """Why it is quantized only where a plan has its very name."""

    @property
    def name(self) -> str:
        return self.path if self.attribute == "weight" else self.key

    @property
    def key(self) -> str:
        """In the dense model's `state_dict`."""
        return _joined(self.path, self.attribute)

    @property
    def layer(self) -> str:
        """The path of the quantized module."""
        stacked = self.kind is QuantizedStack
        return _joined(self.path, "stacks", self.attribute) if stacked else self.path

    @property
    def multiplies(self) -> bool:
        """Whether it is a linear layer's matrix, or a stack of experts."""
        return self.kind is not None and issubclass(self.kind, Projection | QuantizedStack)

    @property
    def dense(self) -> Tensor:
        """[..., N, K]"""
        return self.parameter.detach().mT if self.transposed else self.parameter.detach()


def _kind(module: Any, attribute: str) -> tuple[type[Quantized] | None, bool]:
    """Ours for it, and whether its matrix is transposed."""
    if attribute in _STACKS and hasattr(module, "_apply_gate") and hasattr(module, "is_transposed"):
        return QuantizedStack, module.is_transposed
    if attribute != "weight":
        return None, False
    if type(module).__name__ == "Conv1D" and hasattr(module, "nf"):  # GPT-2's
        return conv1d_class(), True
    if isinstance(module, nn.Linear):
        return QuantizedLinear, False
    return QuantizedEmbedding if isinstance(module, nn.Embedding) else None, False


def _scaled(module: nn.Module) -> bool:
    """transformers has a class like this for each model that scales its embeddings."""
    return type(module).__name__.endswith("ScaledWordEmbedding") and hasattr(module, "embed_scale")


def _obstacle(module: Any, parent: nn.Module, weight: Tensor, kind: object) -> str:
    stock = next((c for c in (nn.Linear, nn.Embedding) if isinstance(module, c)), type(module))
    own_forward = type(module).forward is not stock.forward and not _scaled(module)
    causes = {
        f"{type(module).__name__} is no linear layer or block of experts that qkernels knows": (
            not kind
        ),
        f"{type(module).__name__} has a forward of its own": own_forward
        or "forward" in vars(module),
        "its weight is computed from other parameters": not isinstance(weight, nn.Parameter),
        "MultiheadAttention reads its weight itself": isinstance(parent, nn.MultiheadAttention),
        "it renormalises its rows": getattr(module, "max_norm", None) is not None,
        f"it is {weight.dtype}, which the kernels do not take": weight.dtype not in DTYPES,
        "it is empty": not weight.numel(),
    }
    return next((cause for cause, holds in causes.items() if holds), "")


def sites(model: nn.Module) -> Iterator[Site]:
    modules = dict(model.named_modules())
    for path, module in modules.items():
        above, _, last = path.rpartition(".")
        own = dict(module.named_parameters(recurse=False))
        if isinstance(module, nn.Linear) and not isinstance(module, Quantized):
            own["weight"] = module.weight
        for attribute, weight in own.items():
            if weight.ndim < 2 or attribute.endswith("bias"):
                continue
            kind, transposed = _kind(module, attribute)
            obstacle, optional = _obstacle(module, modules[above], weight, kind), ""
            if last in ("gate", "router") and hasattr(modules[above], "experts"):
                optional = "it chooses the experts, which a small error can change"
            elif isinstance(module, nn.Embedding):
                optional = "it is an embedding, which is looked up and not multiplied by"
            yield Site(path, module, attribute, weight, kind, transposed, obstacle, optional)


def matrices(model: nn.Module) -> list[list[Site]]:
    """The sites that can be quantized, with those that are tied together. A matmul's is first."""
    groups: dict[object, list[Site]] = {}
    for site in sites(model):
        if not site.obstacle:
            groups.setdefault((id(site.parameter), site.transposed), []).append(site)
    return [sorted(group, key=lambda site: bool(site.optional)) for group in groups.values()]


def lone_stacks(chosen: Mapping[Site, object]) -> list[Site]:
    """A block's two stacks run in one forward, so neither can be quantized without the other."""
    stacks: dict[nn.Module, list[Site]] = {}
    for site in chosen:
        if site.kind is QuantizedStack:
            stacks.setdefault(site.module, []).append(site)
    return [found[0] for found in stacks.values() if len(found) == 1]


def heads(model: nn.Module) -> set[nn.Module]:
    """The layers that give the logits."""
    owners: list[Any] = [m for m in model.modules() if hasattr(m, "get_output_embeddings")]
    named = (m for path, m in model.named_modules() if path.rpartition(".")[2] == "lm_head")
    return {*(owner.get_output_embeddings() for owner in owners), *named}


def install(model: nn.Module, weights: Mapping[Site, QuantizedWeight], activations: str) -> None:
    """Sites that are given the same weight are tied. Nothing here can fail halfway."""
    order = {module: place for place, module in enumerate(model.modules())}
    holders: dict[QuantizedWeight, Held] = {}
    # Rounding by token in the head would add a third to a model's error.
    in_groups = heads(model) if activations == "int8-token" else ()
    for site in sorted(weights, key=lambda site: order[site.module]):
        w, module, dtype = weights[site], site.module, site.parameter.dtype
        assert site.kind
        delattr(module, site.attribute)
        if site.kind is QuantizedStack:
            if not hasattr(module, "stacks"):
                module.stacks = nn.ModuleDict()
                vars(module)["forward"] = partial(through_experts, module)
            module.get_submodule("stacks").add_module(site.attribute, module := QuantizedStack())
        vars(module).update(
            saves=w not in holders,
            held=holders.setdefault(w, Held(w, dtype)),
            activations="int8" if module in in_groups else activations,
            transposed=site.transposed,
            scaled=_scaled(module),
        )
        module.__class__ = site.kind
    _forget_ties(model, {site.key for site in weights})
    count_quantized_weights(model)


def _forget_ties(model: nn.Module, keys: set[str]) -> None:
    """transformers ties parameters by name, and these are parameters no longer."""
    for path, module in model.named_modules():
        if hasattr(module, "all_tied_weights_keys"):
            ties: Any = module.all_tied_weights_keys
            kept = {
                a: b for a, b in ties.items() if not {_joined(path, a), _joined(path, b)} & keys
            }
            vars(module).update(all_tied_weights_keys=kept, _tied_weights_keys=dict(kept))
