"""A model's tensors as llama.cpp names and arranges them, read from GGUF and written to it."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from qkernels.formats.ggml import BLOCKS
from qkernels.models import configs
from qkernels.models.gguf_config import FREQUENCIES, OF_TYPE, config_of, known, metadata_of
from qkernels.models.layers import Quantized
from qkernels.models.rearranging import Readers, Value, reordered, stacked
from qkernels.models.sites import sites
from qkernels.readers import UnknownArchitecture, Weights, load
from qkernels.readers.stored import naming
from qkernels.weight import QuantizedWeight


def _names(model: Any, name: str, keys: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Each key of a dense `state_dict`, with the tensors of the file that make it up."""
    number = next(number for number, its in gguf.MODEL_ARCH_NAMES.items() if its == name)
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
    return torch.arange(rows).view(-1, configs.head_dim(config) // 2, 2).mT.flatten()


def check_architecture(model: Any, file: Weights) -> str:
    kind = getattr(getattr(model, "config", None), "model_type", "no model of transformers")
    name, held = known(kind, OF_TYPE), (file.metadata or {}).get("general.architecture")
    if held != name:
        raise ValueError(f"{file.path} holds a {held} model, and this is a {name} one")
    return name


def readers(model: Any, file: Weights) -> Readers:
    name = check_architecture(model, file)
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
    used = {tensor for tensors in names.values() for tensor in tensors}
    used |= {"output.weight", *[FREQUENCIES] * (name == "llama")}  # a model may have no head
    if unused := [tensor for tensor in file if tensor not in used]:
        raise UnknownArchitecture(f"the model has no place for {unused[0]} of {file.path}")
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
    config, name = model.config, known(model.config.model_type, OF_TYPE)
    own, divisors = metadata_of(config)
    writer, values = gguf.GGUFWriter(path, name), _values(model)
    add: Any = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    for key, value in own.items():
        add[type(value)](f"{name}.{key}", value)
    writer.add_tokenizer_model("none")
    if divisors is not None:
        writer.add_tensor(FREQUENCIES, divisors)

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
    read_back = configs.read_config(config_of(load(path)), path.name)
    for field, value, _ in configs.differences(config, read_back):
        path.unlink()
        raise ValueError(f"GGUF cannot say that a {name} model's {field} is {value!r}")


def _stored(key: str, value: Value) -> tuple[Tensor, Any]:
    if not isinstance(value, QuantizedWeight):
        return value.float().cpu(), None
    if value.format.key not in BLOCKS:
        raise ValueError(f"{key} is {value.format.key}, which GGUF does not have")
    return value.to_ggml().cpu(), gguf.GGMLQuantizationType(BLOCKS[value.format.key].type_id)
