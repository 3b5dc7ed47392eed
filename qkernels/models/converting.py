"""`quantize_model`: from a format or a plan to each layer's weight."""

import difflib
import os
import warnings
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import Any, TypeVar

from torch import Tensor, nn

from qkernels.create import quantize
from qkernels.formats import Format, get_format
from qkernels.models.filling import check_built_for, fill
from qkernels.models.sites import Site, heads, install, lone_stacks, matrices, sites
from qkernels.models.summaries import REASONS, grouped, summary
from qkernels.ops import check_activations
from qkernels.readers import Weights, load
from qkernels.weight import QuantizedWeight

Name = str | Format
Choice = Name | Sequence[Name] | None
"""A format, or several of which the first that fits is taken, or None for dense."""
M = TypeVar("M", bound=nn.Module)
HEAD = "q8_0"
_NOT_PLANNED = "the plan gives it no format"


def _listed(choice: Choice) -> list[Name]:
    names: list[Any] = (
        list(choice) if isinstance(choice, list | tuple) else [choice] * (choice is not None)
    )
    for name in names:
        get_format(name)
    return names


def _wanted(group: list[Site], plan: Mapping[str, list[Name]], patterns: list[str]) -> list[Name]:
    """A layer's own name comes before any pattern, and an earlier pattern before a later."""
    named = [site.name for site in group if site.name in plan]
    if len({tuple(map(get_format, plan[name])) for name in named}) > 1:
        raise ValueError(
            f"{' and '.join(named)} are tied, and the plan gives them different formats"
        )
    if named or group[0].optional:
        return plan[named[0]] if named else []
    return next((plan[key] for key in patterns if fnmatchcase(group[0].name, key)), [])


def _choose(
    model: nn.Module, plan: Mapping[str, list[Name]]
) -> tuple[dict[Site, Name], dict[Site, str]]:
    """Each site's format, and the reasons for those that get none."""
    patterns = [key for key in plan if set(key) & set("*?[")]
    chosen, left = dict[Site, Name](), dict[Site, str]()
    for group in matrices(model):
        wanted, k = _wanted(group, plan, patterns), group[0].dense.shape[-1]
        if fitting := [name for name in wanted if not k % get_format(name).block]:
            chosen |= dict.fromkeys(group, fitting[0])
        elif wanted:
            last = get_format(wanted[-1])
            left |= dict.fromkeys(group, f"K={k} is no multiple of {last.block}, as {last} needs")
        else:
            left |= {site: site.optional or _NOT_PLANNED for site in group}
    for site in lone_stacks(chosen):
        del chosen[site]
        left[site] = "its block's other stack stays dense, and the two run together"
    return chosen, left


def _check_names(model: nn.Module, plan: Mapping[str, object]) -> None:
    before = summary(model)
    names = dict.fromkeys([*before.left, *before.formats])
    for key in plan:
        if not isinstance(key, str):
            raise TypeError(f"a plan's keys are layers' names or patterns, not {key!r}")
        if key != "*" and key not in names and not any(fnmatchcase(name, key) for name in names):
            nearest = ", ".join(difflib.get_close_matches(key, names, cutoff=0))
            raise ValueError(f"no layer matches the plan's {key!r}; the nearest are {nearest}")


def _with_a_wide_head(model: Any, names: list[Name]) -> dict[str, list[Name]]:
    """The plan for a model whose layers all get `names`, but for its head.

    A narrow head does more harm than all other layers together. llama.cpp gives it q6_k or q8_0,
    and q6_k still adds up to a fifth to GPT-2's perplexity.
    """
    formats = map(get_format, names)
    wide = [n for n, f in zip(names, formats, strict=True) if f.bits == 8 and not f.minifloat]
    last, plan = heads(model), {"*": names}
    for first, *tied in matrices(model) if names else ():
        if first.multiplies and (first.module in last or any(not site.multiplies for site in tied)):
            plan[first.name] = [*wide, HEAD]
    return plan


def quantized(site: Site, name: Name) -> QuantizedWeight:
    if site.parameter.is_meta:
        raise ValueError(f"{site.name} is on the meta device, and has no values to quantize")
    try:
        return quantize(site.dense, name, global_scale=get_format(name).global_scale)
    except ValueError as error:
        raise ValueError(f"{site.name}: {error}") from error


def _convert(model: nn.Module, plan: Mapping[str, list[Name]], activations: str) -> None:
    _check_names(model, plan)
    chosen, left = _choose(model, plan)
    made: dict[object, QuantizedWeight] = {}
    weights = {}
    for site, name in chosen.items():
        if (key := (id(site.parameter), site.transposed)) not in made:
            made[key] = quantized(site, name)
        weights[site] = made[key]
    surprises = {
        **{s.name: s.obstacle for s in sites(model) if s.multiplies or s.dense.ndim == 3},
        **{s.name: why for s, why in left.items() if why not in (s.optional, _NOT_PLANNED)},
    }
    install(model, weights, activations)
    for site, reason in left.items():
        vars(site.module).setdefault(REASONS, {})[site.attribute] = reason
    lines = grouped({name: why for name, why in surprises.items() if why})
    if lines or not weights:
        lead = "some layers stay dense" if weights else "it found no dense layer to quantize"
        warnings.warn("\n  ".join([f"quantize_model: {lead}", *lines]), stacklevel=3)


def quantize_model(
    model: M,
    format: Choice | Mapping[str, Any] | os.PathLike[str],
    activations: str = "exact",
) -> M:
    """Swap a model's linear layers, its head and its experts for quantized ones, in place.

    `format` is a format; or a list, of which each layer takes the first that fits; or a plan, from
    layers' names or patterns to either of those or None. Without a plan, the head gets 8 bits.
    It may also be a checkpoint: a path, what `load` gives, or a quantized model's `state_dict`.
    After an error the model is as it was.
    `summary(model)` says which layers are left, and why.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch module, not {type(model).__name__}")
    check_activations(activations)
    if isinstance(format, os.PathLike) or (
        isinstance(format, str) and ("/" in format or PurePath(format).suffix)
    ):
        format = load(format)
    if not isinstance(format, Mapping):
        _convert(model, _with_a_wide_head(model, _listed(format)), activations)
    elif isinstance(format, Weights) or any(
        isinstance(value, Tensor | QuantizedWeight) for value in format.values()
    ):
        check_built_for(model, format)
        fill(model, format, activations)
    else:
        _convert(model, {key: _listed(choice) for key, choice in format.items()}, activations)
    return model
