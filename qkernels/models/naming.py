"""A checkpoint's tensors under a model's own names, and in its own arrangement."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn

from qkernels.models.guard import harmless_tensors
from qkernels.models.rearranging import Readers, Value, stacked
from qkernels.models.sites import sites
from qkernels.portable import DESCRIPTION, from_tensors
from qkernels.readers import Weights
from qkernels.readers.stored import naming

_STALE = r"rotary_emb\.inv_freq$|position_ids$|\.masked_bias$"
"""Buffers that old checkpoints hold, and that models now compute."""


def _of_state(state: Mapping[str, Any]) -> Readers:
    """In a `state_dict` of ours, several tensors make one weight."""
    ours = {key.removesuffix(DESCRIPTION) for key in state if key.endswith(f"weight{DESCRIPTION}")}

    def read(name: str) -> Value:
        with naming(name):
            return from_tensors(state, name) if name in ours else state[name]

    parts = {key for key in state if key[: key.rfind("weight_") + len("weight")] in ours}
    return {name: partial(read, name) for name in state if name in ours or name not in parts}


def _as_transformers_does(model: Any, readers: Readers) -> Readers:
    """By its own rules for renaming. Of its conversions, only stacking keeps quantized values."""
    from transformers import core_model_loading as rules
    from transformers.conversion_mapping import get_model_conversion_mapping

    state, transforms = model.state_dict(), get_model_conversion_mapping(model)
    renamings = [t for t in transforms if isinstance(t, rules.WeightRenaming)]
    converters = [t for t in transforms if isinstance(t, rules.WeightConverter)]
    by_pattern = {pattern: c for c in converters for pattern in c.source_patterns}
    ignored = "|".join([_STALE, *(model._keys_to_ignore_on_load_unexpected or ())])
    found, parts = Readers(), dict[str, dict[str, list[str]]]()
    for key in sorted(readers, key=rules.dot_natural_key):
        as_first_expert = key.replace(".switch_mlp.", ".experts.0.")  # MLX has them stacked
        name, pattern = rules.rename_source_key(
            as_first_expert, renamings, converters, model.base_model_prefix, state
        )
        if key in state or not pattern:
            name = key if key in state else name
            if name in found:
                raise ValueError(f"the checkpoint has {name} twice, the second time as {key}")
            if name in state or not re.search(ignored, name):
                found[name] = readers[key]
        else:
            order = by_pattern[pattern].source_patterns
            parts.setdefault(name, {p: [] for p in order})[pattern].append(key)

    def merged(name: str) -> Value:
        steps = [repr(step) for step in by_pattern[next(iter(parts[name]))].operations]
        with naming(name):
            if not set(steps) <= {"MergeModulelist(dim=0)", "Concatenate(dim=1)"}:
                raise ValueError(f"it needs {', '.join(steps)}, which qkernels does not do")
            return stacked([[readers[key]() for key in keys] for keys in parts[name].values()])

    return found | {name: partial(merged, name) for name in parts}


def in_model_terms(model: nn.Module, checkpoint: Mapping[str, Any]) -> Readers:
    if isinstance(checkpoint, Weights) and checkpoint.metadata is not None:
        from qkernels.models import gguf_models  # it imports the gguf package

        return gguf_models.readers(model, checkpoint)
    if isinstance(checkpoint, Weights):
        harmless = harmless_tensors(checkpoint)
        readers: Readers = {
            name: partial(checkpoint.__getitem__, name)
            for name in checkpoint
            if name not in harmless
        }
    else:
        readers = _of_state(checkpoint)
    own = {f"{site.layer}.weight": site.key for site in sites(model) if site.layer != site.path}
    if hasattr(model, "base_model_prefix"):
        readers = _as_transformers_does(model, readers)
    return {own.get(name, name): read for name, read in readers.items()}
