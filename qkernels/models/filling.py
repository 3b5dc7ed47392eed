"""A checkpoint's weights into a model, as they are."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qkernels.models import configs, guard
from qkernels.models.guard import some
from qkernels.models.naming import in_model_terms
from qkernels.models.rearranging import Readers, Value
from qkernels.models.sites import Site, install, lone_stacks, sites
from qkernels.models.summaries import REASONS, summary
from qkernels.readers import UnknownArchitecture, Weights
from qkernels.readers.files import CONFIGS, read_json
from qkernels.weight import CPU, QuantizedWeight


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


def _as_dense(name: str, value: Value, old: Tensor, site: Site | None) -> Tensor:
    if isinstance(value, Tensor) and old.is_floating_point() and not value.is_floating_point():
        raise ValueError(f"{name} holds {value.dtype} codes, and nothing says what they mean")
    if isinstance(value, QuantizedWeight):
        value = value.dequantize().mT if site and site.transposed else value.dequantize()
    new = value.detach().to(_device(old), old.dtype, copy=True).contiguous()
    return nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new


def check_built_for(model: Any, checkpoint: Mapping[str, Any]) -> None:
    """That a model of transformers has the config that the checkpoint's weights were made for."""
    built = getattr(model, "config", None)
    if not isinstance(checkpoint, Weights) or not hasattr(built, "get_text_config"):
        return
    found: list[tuple[str, Any, Any]] = []
    if checkpoint.metadata is not None:
        from qkernels.models import gguf_config, gguf_models  # they import the gguf package

        gguf_models.check_architecture(model, checkpoint)
        saved = configs.read_config(gguf_config.config_of(checkpoint), checkpoint.path)
    elif (file := guard.folder_of(checkpoint) / CONFIGS[0]).is_file():
        if "model_type" not in (facts := read_json(file)):
            return
        try:
            saved = configs.read_config(facts, checkpoint.path)
        except UnknownArchitecture:  # the caller has built it, so its class is at hand
            saved = type(model.config).from_dict(facts)
        kinds = [
            config.get_text_config(decoder=True).model_type for config in (model.config, saved)
        ]
        found += [("model_type", kinds[0], kinds[1])] * (kinds[0] != kinds[1])
    else:
        return
    for field, mine, theirs in [*found, *configs.differences(built, saved)]:
        raise ValueError(
            f"{field} is {theirs!r:.200} in the checkpoint, and {mine!r:.200} in the model. "
            "qk.load_model builds the model that the checkpoint describes"
        )


def _stop_as_llama_cpp_does(model: Any, file: Weights) -> None:
    from qkernels.models.gguf_config import generation_of

    for name, tokens in generation_of(file).items():
        before = getattr(model.generation_config, name)
        listed = [*dict.fromkeys([*([before] if type(before) is int else before or ()), *tokens])]
        if listed != [before] and listed:
            setattr(model.generation_config, name, listed)


def fill(model: nn.Module, checkpoint: Mapping[str, Any], activations: str | None) -> None:
    """All is read and checked before anything is changed. The parameters may be on "meta".

    Without `activations`, every weight is dequantized.
    """
    if summary(model).formats:
        raise ValueError("this model is quantized already; fill a new one, or use load_state_dict")
    is_gguf = isinstance(checkpoint, Weights) and checkpoint.metadata is not None
    if isinstance(checkpoint, Weights) and not is_gguf:
        guard.check_checkpoint(checkpoint)
    state = model.state_dict(keep_vars=True)
    where = {(site.module, site.attribute): site for site in sites(model)}
    if lost := [name for name, b in model.named_buffers() if b.is_meta and name not in state]:
        raise ValueError(f"no checkpoint holds {some(lost)}, on the meta device; use qk.load_model")
    readers = in_model_terms(model, checkpoint)
    ties: dict[int, list[str]] = {}
    for name, tensor in state.items():
        ties.setdefault(id(tensor), []).append(name)
    if missing := [names[0] for names in ties.values() if not readers.keys() & names]:
        raise ValueError(f"the checkpoint lacks {some(missing)}")
    guard.check_leftovers(model, readers.keys() - state.keys())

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
                dense[name] = copied.setdefault(id(value), _as_dense(name, value, old, site))
                _check_shape(name, dense[name], old)
    for site in lone_stacks(weights):
        dense[site.key] = _as_dense(site.key, weights.pop(site), site.parameter, site)

    for name, tensor in dense.items():
        setattr(*_owner(model, name), tensor)
        if (site := where.get(_owner(model, name))) and not site.obstacle:
            vars(site.module).setdefault(REASONS, {})[site.attribute] = (
                "the checkpoint has it dense"
            )
    install(model, weights, activations or "exact")
    if isinstance(checkpoint, Weights) and is_gguf and getattr(model, "generation_config", None):
        _stop_as_llama_cpp_does(model, checkpoint)


def _owner(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute
