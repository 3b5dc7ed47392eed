"""The same model as llama.cpp and as transformers describe it: its config, and its tensors."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from qkernels.formats.ggml import BLOCKS
from qkernels.models.layers import Quantized
from qkernels.models.rearranging import Readers, Value, reordered, stacked
from qkernels.models.sites import sites
from qkernels.readers import UnknownArchitecture, Weights
from qkernels.readers.stored import naming
from qkernels.weight import QuantizedWeight

_SIZES = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
}
_LLAMA = _SIZES | {
    "feed_forward_length": "intermediate_size",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_EXPERTS = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_GPT2 = {"feed_forward_length": "n_inner", "attention.layer_norm_epsilon": "layer_norm_epsilon"}
ARCHITECTURES = {  # transformers' name, and the config's name for each key
    "llama": ("llama", _LLAMA),
    "qwen2": ("qwen2", _LLAMA),
    "qwen3": ("qwen3", _LLAMA),
    "qwen3moe": ("qwen3_moe", _LLAMA | _EXPERTS),
    "gpt2": ("gpt2", _SIZES | _GPT2),
}
"""Others store some tensors changed in ways of their own, so a guess would be silently wrong."""
_OF_TYPE = {"mistral": "llama"} | {kind: name for name, (kind, _) in ARCHITECTURES.items()}
_FREQUENCIES = "rope_freqs.weight"
"""Llama 3 divides each rotary frequency by one of these."""


def _known(name: object, among: Any) -> Any:
    if name not in among:
        known = ", ".join(ARCHITECTURES)
        raise UnknownArchitecture(f"a GGUF model is one of {known}, and this one is {name}")
    return among[name]


def config_of(file: Weights) -> dict[str, Any]:
    """The arguments of `AutoConfig.for_model`."""
    facts = file.metadata or {}
    kind, keys = _known(name := str(facts.get("general.architecture")), ARCHITECTURES)
    own = {key.removeprefix(f"{name}."): value for key, value in facts.items()}
    if own.get("rope.scaling.type", "none") != "none":
        raise UnknownArchitecture(f"its rotary scaling, {own['rope.scaling.type']}, is not read")
    if own.get("expert_count") and "expert_count" not in keys:
        raise UnknownArchitecture(f"a {name} model with experts is not read from GGUF")
    if lacking := [key for key in _SIZES if not own.get(key)]:
        raise ValueError(f"{file.path} does not say its {name}.{lacking[0]}")
    config: dict[str, Any] = {
        ours: own[key] for key, ours in keys.items() if own.get(key) is not None
    } | {
        "model_type": kind,
        "vocab_size": file.info("token_embd.weight").shape[0],
        "tie_word_embeddings": "output.weight" not in file,
        **{
            f"{end}_token_id": facts.get(f"tokenizer.ggml.{end}_token_id") for end in ("bos", "eos")
        },
    }
    if name == "gpt2":
        return config
    rope = {"rope_type": "default", "rope_theta": own.get("rope.freq_base", 10000.0)}
    if _FREQUENCIES in file:  # the one kind of scaling that takes any divisors
        rope |= dict.fromkeys(
            ("short_factor", "long_factor"), file.dequantize(_FREQUENCIES).tolist()
        )
        rope |= {"rope_type": "longrope", "factor": 1.0, "attention_factor": 1.0}
        rope |= {"original_max_position_embeddings": own["context_length"]}
    config["attention_bias"] = "blk.0.attn_output.bias" in file
    heads = config["num_attention_heads"]
    usual = {"num_key_value_heads": heads, "head_dim": config["hidden_size"] // heads}
    return (
        usual
        | config
        | {"rope_parameters": rope}
        | ({"norm_topk_prob": True} if "moe" in name else {})
    )


def _names(model: Any, name: str, keys: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Each key of a dense `state_dict`, with the tensors of the file that make it up."""
    number = next(number for number, known in gguf.MODEL_ARCH_NAMES.items() if known == name)
    theirs = gguf.get_tensor_name_map(number, model.config.num_hidden_layers)
    for key in keys:
        stem, _, last = key.rpartition(".")
        if last in ("weight", "bias"):
            paths = [stem]
        else:
            parts = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
            paths, last = [f"{stem}.{part}" for part in parts], "weight"
        inner = "" if model.base_model is not model else f"{model.base_model_prefix}."
        yield key, [f"{theirs.get_name(inner + path) or path}.{last}" for path in paths]


def _rotary_order(config: Any, name: str, tensor: str, rows: int) -> Tensor | None:
    """llama.cpp's row for each of transformers'. It rotates neighbours, and not a head's halves."""
    if name != "llama" or tensor.split(".")[-2] not in ("attn_q", "attn_k"):
        return None
    return torch.arange(rows).view(-1, config.head_dim // 2, 2).mT.flatten()


def readers(model: Any, file: Weights) -> Readers:
    name = _known(
        getattr(getattr(model, "config", None), "model_type", "no model of transformers"), _OF_TYPE
    )
    if (held := (file.metadata or {}).get("general.architecture")) != name:
        raise ValueError(f"{file.path} holds a {held} model, and this is a {name} one")
    transposed = {site.key for site in sites(model) if site.transposed}

    def one(tensor: str) -> Value:
        return file[tensor] if file.info(tensor).quantized else file.dequantize(tensor)

    def read(key: str, tensors: list[str]) -> Value:
        with naming(f"{file.path}: {key}"):
            value = (
                stacked([[one(tensor)] for tensor in tensors]) if tensors[1:] else one(tensors[0])
            )
            if (order := _rotary_order(model.config, name, tensors[0], value.shape[0])) is not None:
                value = reordered(value, order)
            return value.mT if key in transposed and isinstance(value, Tensor) else value

    names = dict(_names(model, name, list(model.state_dict())))
    used = {_FREQUENCIES, *(tensor for tensors in names.values() for tensor in tensors)}
    if unused := [t for t in file if t not in used and t != "output.weight"]:
        raise ValueError(f"the model has no place for {unused[0]} of {file.path}")
    return {key: partial(read, key, ts) for key, ts in names.items() if all(t in file for t in ts)}


def _values(model: Any) -> dict[str, Value]:
    """Under the keys of the dense model, with a tied weight once, and matrices as [N, K]."""
    turned = {site.key for site in sites(model) if site.transposed}
    layers = ((p, m) for p, m in model.named_modules() if isinstance(m, Quantized) and m.saves)
    return {
        **{key: (p.mT if key in turned else p).detach() for key, p in model.named_parameters()},
        **{
            p.replace(".stacks.", ".") if ".stacks." in p else f"{p}.weight": m.held.w
            for p, m in layers
        },
    }


def write(model: Any, path: Path) -> None:
    """The model's very blocks, for llama.cpp to run. The file has no vocabulary."""
    config, name = model.config, _known(model.config.model_type, _OF_TYPE)
    writer, values = gguf.GGUFWriter(path, name), _values(model)
    usual = {
        "n_inner": 4 * config.hidden_size,
        "head_dim": config.hidden_size // config.num_attention_heads,
    }
    for key, ours in ARCHITECTURES[name][1].items():
        value = getattr(config, ours, None) or usual[ours]
        (writer.add_float32 if "epsilon" in key else writer.add_uint32)(f"{name}.{key}", value)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    if name != "gpt2":
        actual, base = model.model.rotary_emb.inv_freq, config.rope_parameters["rope_theta"]
        writer.add_rope_freq_base(base)
        if name == "llama" and config.rope_parameters["rope_type"] != "default":
            plain = base ** -(torch.arange(len(actual)) / len(actual))
            writer.add_tensor(_FREQUENCIES, (plain / actual).numpy())

    for key, tensors in _names(model, name, list(values)):
        data, kind = _stored(key, values[key])
        for tensor, part in zip(tensors, data.chunk(len(tensors), -min(2, data.ndim)), strict=True):
            order = _rotary_order(config, name, tensor, len(part))
            part = part if order is None else part[order.argsort()]
            writer.add_tensor(tensor, part.contiguous().numpy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _stored(key: str, value: Value) -> tuple[Tensor, Any]:
    if not isinstance(value, QuantizedWeight):
        return value.float().cpu(), None
    if value.format.key not in BLOCKS:
        raise ValueError(f"{key} is {value.format.key}, which GGUF does not have")
    return value.to_ggml().cpu(), gguf.GGMLQuantizationType(BLOCKS[value.format.key].type_id)
