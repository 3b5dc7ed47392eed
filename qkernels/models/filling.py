"""A checkpoint's weights into a model, as they are."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qkernels.models.naming import in_model_terms
from qkernels.models.rearranging import Readers, Value
from qkernels.models.sites import Site, install, lone_stacks, sites
from qkernels.models.summaries import REASONS, summary
from qkernels.weight import CPU, QuantizedWeight


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)


def _read(names: list[str], readers: Readers) -> dict[str, Value]:
    """For the names of one tied tensor. They part only if the checkpoint has them differ."""
    found = {name: readers[name]() for name in names if name in readers}
    first = next(iter(found.values()))

    def same(other: Value) -> bool:
        a, b = (v.data if isinstance(v, QuantizedWeight) else v for v in (first, other))
        return other is first or (type(other) is type(first) and torch.equal(a, b))

    return {name: first if same(own := found.get(name, first)) else own for name in names}


def _check_shape(name: str, found: Value, wanted: Tensor) -> None:
    if found.shape != wanted.shape:
        sizes = f"{list(found.shape)} in the checkpoint, and {list(wanted.shape)} in the model"
        raise ValueError(f"{name} is {sizes}")


def _device(old: Tensor) -> torch.device:
    return CPU if old.is_meta else old.device


def _as_dense(value: Value, old: Tensor, site: Site | None) -> Tensor:
    if isinstance(value, QuantizedWeight):
        value = value.dequantize().mT if site and site.transposed else value.dequantize()
    new = value.detach().to(_device(old), old.dtype, copy=True).contiguous()
    return nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new


def fill(model: nn.Module, checkpoint: Mapping[str, Any], activations: str | None) -> None:
    """All is read and checked before anything is changed. The parameters may be on "meta".

    Without `activations`, every weight is dequantized.
    """
    if summary(model).formats:
        raise ValueError("this model is quantized already; fill a new one, or use load_state_dict")
    state = model.state_dict(keep_vars=True)
    where = {(site.module, site.attribute): site for site in sites(model)}
    if lost := [name for name, b in model.named_buffers() if b.is_meta and name not in state]:
        raise ValueError(
            f"no checkpoint holds {_some(lost)}, on the meta device; use qk.load_model"
        )
    readers = in_model_terms(model, checkpoint)
    ties: dict[int, list[str]] = {}
    for name, tensor in state.items():
        ties.setdefault(id(tensor), []).append(name)
    if missing := [names[0] for names in ties.values() if not readers.keys() & names]:
        raise ValueError(f"the checkpoint lacks {_some(missing)}")

    weights: dict[Site, QuantizedWeight] = {}
    dense: dict[str, Tensor] = {}
    for names in ties.values():
        moved, copied = dict[int, QuantizedWeight](), dict[int, Tensor]()
        for name, value in _read(names, readers).items():
            site, old = where.get(_owner(model, name)), state[name]
            if activations and isinstance(value, QuantizedWeight) and site and not site.obstacle:
                _check_shape(name, value, site.dense)
                weights[site] = moved.setdefault(id(value), value.to(_device(old)))
            else:
                dense[name] = copied.setdefault(id(value), _as_dense(value, old, site))
                _check_shape(name, dense[name], old)
    for site in lone_stacks(weights):
        dense[site.key] = _as_dense(weights.pop(site), site.parameter, site)

    for name, tensor in dense.items():
        setattr(*_owner(model, name), tensor)
        if (site := where.get(_owner(model, name))) and not site.obstacle:
            vars(site.module).setdefault(REASONS, {})[site.attribute] = (
                "the checkpoint has it dense"
            )
    install(model, weights, activations or "exact")
    if unused := sorted(readers.keys() - state.keys()):
        warnings.warn(f"the model has no place for the checkpoint's {_some(unused)}", stacklevel=3)


def _owner(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute
