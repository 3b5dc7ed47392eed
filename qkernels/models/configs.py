"""transformers' configs: reading one within limits, and telling whether two compute the same."""

import dataclasses
import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from qkernels.readers import UnknownArchitecture
from qkernels.readers.files import CONFIGS
from qkernels.readers.quantization import QUANTIZATION

LIMITS = {  # the ending of a config's or a GGUF file's key, and the most that it may say
    r"layers?|blocks|block_count|depths?|repeats|attention_types": 512,
    r"experts|expert_count|heads?|head_count(_kv)?|codebooks|groups|labels": 2**16,
    "vocab_size": 2**24,
    r"(hidden|intermediate|state|embedding)_size|dim|embd|inner|d_model|d_ff"
    r"|(embedding|forward|key|value)_length": 2**18,
}
_NO_MATHS = re.compile(
    r"(_token_id|drop|dropout|dropout_prob|_loss_coef|jitter_noise|_bias)$|^(output_|summary_|init)"
    r"|^(use_cache|tie_word_embeddings|pretraining_tp|max_window_layers|n_inner|is_decoder"
    r"|max_position_embeddings|reorder_and_upcast_attn|task_specific_params|rope_parameters)$"
)
"""Fields for training or generating, and those that the tensors' names and shapes settle."""


def check_limits(facts: Mapping[str, Any], source: object) -> None:
    """Building a config or a model loops over such numbers, and allocates by them."""
    for key, value in facts.items():
        if isinstance(value, Mapping):
            check_limits(value, source)
            continue
        largest = max((n for n in tree_leaves(value) if isinstance(n, int | float)), default=0)
        for ending, most in LIMITS.items():
            if largest > most and re.search(rf"(^|[._])({ending})$", key):
                raise ValueError(f"{source} has {largest} for {key}, and the limit is {most}")


def read_config(facts: Mapping[str, Any], source: object) -> Any:
    """Through `AutoConfig`, which decodes infinities and corrects some `model_type`s."""
    check_limits(facts, source)
    import transformers

    kind = facts.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise UnknownArchitecture(
            f"transformers {transformers.__version__} does not know {source}'s model_type, "
            f"{kind!r}; no model's own code is run"
        )
    with TemporaryDirectory() as folder:
        dense = {key: value for key, value in facts.items() if key not in QUANTIZATION}
        Path(folder, CONFIGS[0]).write_text(json.dumps(dense))
        try:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # its validation has classes of its own
            raise ValueError(f"{source} has a faulty config: {error}") from error
    config.name_or_path = ""
    return config


def head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def plain_frequencies(config: Any) -> Tensor:
    size = head_dim(config)
    return config.rope_parameters["rope_theta"] ** -(torch.arange(0, size, 2) / size)


def rotary(config: Any) -> tuple[Tensor, float] | None:
    """The frequencies and the factor on them, unless they depend on the layer or the length."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = getattr(config, "rope_parameters", None) or {}
    kind = str(rope.get("rope_type"))
    if kind == "default" and rope.get("partial_rotary_factor", 1) == 1:
        return plain_frequencies(config), 1.0
    fixed = kind == "longrope" and rope["short_factor"] == rope["long_factor"]
    return (
        ROPE_INIT_FUNCTIONS[kind](config) if fixed or kind in ("linear", "yarn", "llama3") else None
    )


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, float) and isinstance(b, float):  # GGUF holds float32
        return math.isclose(a, b, rel_tol=1e-5)
    return bool(a == b)


def differences(built: Any, saved: Any) -> Iterator[tuple[str, Any, Any]]:
    """Each field that can change the maths, with the two values, if they differ."""
    import transformers

    built, saved = (config.get_text_config(decoder=True) for config in (built, saved))
    own = {field.name for field in dataclasses.fields(saved)} - saved.sub_configs.keys()
    own -= {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    mine, theirs = built.to_dict(), saved.to_dict()
    for name in sorted({*own, "per_layer_config"} & mine.keys() & theirs.keys()):
        if not _NO_MATHS.search(name) and not _same(mine[name], theirs[name]):
            yield name, mine[name], theirs[name]
    if (ropes := [config.get("rope_parameters") for config in (mine, theirs)])[0] != ropes[1]:
        a, b = (r and [*r[0].tolist(), float(r[1])] for r in map(rotary, (built, saved)))
        if not a or not _same(a, b):
            yield "rope_parameters", ropes[0], ropes[1]
