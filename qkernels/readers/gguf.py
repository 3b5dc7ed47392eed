"""The tensors of a GGUF file, whole or split."""

import math
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

import gguf
import numpy as np
import torch
from torch import Tensor

from qkernels.create import from_ggml
from qkernels.formats import FORMATS
from qkernels.formats.ggml import BLOCKS, weights_in_block
from qkernels.readers.files import numbered_parts
from qkernels.readers.gguf_header import TensorInfo, read_header
from qkernels.readers.stored import File, Stored, naming
from qkernels.readers.weights import Entries, Entry
from qkernels.weight import QuantizedWeight

_DENSE = {
    **{"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64},
    **{"i8": torch.int8, "i16": torch.int16, "i32": torch.int32, "i64": torch.int64},
}
_TYPES = {  # name, weights and bytes in a block
    **{kind.value: (kind.name.lower(), *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()},
    **{b.type_id: (name, weights_in_block(FORMATS[name]), b.size) for name, b in BLOCKS.items()},
}


def _type(tensor: TensorInfo) -> tuple[str, int, int]:
    return _TYPES.get(tensor.type_id, (f"ggml type {tensor.type_id}", 1, 0))


def _stored(file: File, tensor: TensorInfo) -> Stored:
    kind, weights, size = _type(tensor)
    if kind in _DENSE:
        return Stored(file, tensor.offset, tensor.shape, _DENSE[kind])
    *leading, k = tensor.shape or (1,)
    if k % weights:
        raise ValueError(f"{tensor.name} has rows of {k}, which are not whole {kind} blocks")
    return Stored(file, tensor.offset, (*leading, k // weights * size), torch.uint8)


def _check_places(file: File, tensors: dict[str, Stored]) -> None:
    spans = sorted((s.offset, s.offset + s.nbytes, name) for name, s in tensors.items())
    for _, end, name in spans:
        if end > file.size:
            raise ValueError(f"it is truncated: {name} ends at byte {end} of {file.size}")
    for (_, end, name), (start, _, other) in pairwise(spans):
        if end > start:
            raise ValueError(f"it is damaged: {name} and {other} overlap")


def _entry(tensor: TensorInfo, stored: Stored, scale: Stored | None) -> Entry:
    kind, is_matrix = _type(tensor)[0], len(tensor.shape) in (2, 3)
    held = kind == "nvfp4"  # the one type that has a place for a scale

    def blocks(array: Stored | Tensor = stored) -> QuantizedWeight:
        return from_ggml(array, kind, global_scale=scale.read() if scale and held else None)

    def values() -> Tensor:
        if kind in _DENSE:
            return stored.read()
        if kind in BLOCKS:
            rows = stored.read().view(math.prod(stored.shape[:-1]), stored.shape[-1])
            return blocks(rows).dequantize().view(tensor.shape)
        try:
            known = gguf.GGMLQuantizationType(tensor.type_id)
            return torch.from_numpy(np.array(gguf.dequantize(stored.read().numpy(), known)))
        except (ValueError, NotImplementedError):
            refuse()

    def refuse() -> NoReturn:
        raise ValueError(f"its type is {kind}, which qkernels cannot run")

    if scale and not held and (factors := scale.read().float()).ne(1).any():

        def scaled() -> Tensor:
            return values().float() * factors.view(*[-1] * (len(tensor.shape) - 2), 1, 1)

        def unheld() -> NoReturn:
            raise ValueError(f"it has a .scale tensor, which {kind} cannot hold; dequantize it")

        return Entry(tensor.shape, kind, False, scaled if kind in _DENSE else unheld, scaled)
    if kind in _DENSE:
        return Entry.dense(stored)
    if kind not in BLOCKS:
        return Entry(tensor.shape, kind, False, refuse, values)
    return Entry(tensor.shape, kind, is_matrix, blocks if is_matrix else values)


def contents(path: Path) -> tuple[Entries, dict[str, Any]]:
    """The tensors, and the metadata."""
    facts: dict[str, Any] = {}
    parts, infos, stored = numbered_parts(path), dict[str, TensorInfo](), dict[str, Stored]()
    for number, part in enumerate(parts):
        with naming(part):
            file = File.of(part)
            metadata, tensors = read_header(file)
            facts = metadata | facts
            no, count = metadata.get("split.no", 0), metadata.get("split.count") or 1
            if (no, count) != (number, len(parts)):
                raise ValueError(
                    f"it holds part {no + 1} of {count}, but is named as part {number + 1} of "
                    f"{len(parts)}; parts are named like model-00001-of-{count:05}.gguf"
                )
            for tensor in tensors:
                if infos.setdefault(tensor.name, tensor) is not tensor:
                    raise ValueError(f"the model has two tensors named {tensor.name}")
            stored |= (here := {tensor.name: _stored(file, tensor) for tensor in tensors})
            _check_places(file, here)
            expected = metadata.get("split.tensors.count", len(infos))
            if part == parts[-1] and expected != len(infos):
                raise ValueError(f"its parts hold {len(infos)} tensors, and should hold {expected}")

    # llama.cpp multiplies by "x.scale" after "x.weight": one number for each matrix.
    scales = {
        name: scale
        for name, tensor in infos.items()
        if name.endswith(".weight") and (scale := name.removesuffix("weight") + "scale") in infos
        if _type(tensor)[0] == "nvfp4"
        or (len(tensor.shape) in (2, 3) and infos[scale].shape in ((1,), tensor.shape[:-2]))
    }
    taken = set(scales.values())
    return {
        name: partial(_entry, tensor, stored[name], stored.get(scales.get(name, "")))
        for name, tensor in infos.items()
        if name not in taken
    }, facts
