"""Safetensors files and their config. A quantized layer is several tensors with one prefix."""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import safetensors
import torch

from qkernels.garbage import no_collection
from qkernels.portable import DESCRIPTION, described, from_tensors
from qkernels.readers import compressed, gptq, mlx
from qkernels.readers.files import INDEX, part_names, present, shards_of
from qkernels.readers.layer import Layer
from qkernels.readers.quantization import quantization_of
from qkernels.readers.stored import File, Stored, WeightFileError
from qkernels.readers.weights import Entries, Entry
from qkernels.weight import QuantizedWeight

_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2},
    **{"F8_E8M0": torch.float8_e8m0fnu, "BOOL": torch.bool, "C64": torch.complex64},
}
_METHODS: dict[str, Callable[[Layer], Entry]] = {
    "mlx": mlx.entry,
    "gptq": gptq.gptq_entry,
    "awq": gptq.awq_entry,
    "compressed-tensors": compressed.entry,
}
_CODES = ("qweight", "weight_packed", "W_q")
_COMPANIONS = ("scales", "biases", "global_scale", "qzeros", "g_idx", "SCB")


def _refuse(cause: str) -> NoReturn:
    raise ValueError(cause)


def _header(path: Path) -> tuple[dict[str, Any], int]:
    """With where the data starts. The library checks the header, but does not tell that."""
    try:
        with safetensors.safe_open(path, "np"), path.open("rb") as handle:
            return json.loads(handle.read(int.from_bytes(handle.read(8), "little"))), handle.tell()
    except safetensors.SafetensorError as error:
        raise WeightFileError(f"{path} is truncated or not a safetensors file: {error}") from error


def _tensors(paths: list[Path]) -> tuple[dict[str, Stored], Entries, str]:
    """Those that torch has a type for, the rest, and the framework that wrote them."""
    tensors: dict[str, Stored] = {}
    others: Entries = {}
    framework = ""
    for path in paths:
        file, (header, start) = File.of(path), _header(path)
        framework = (header.pop("__metadata__", None) or {}).get("format", framework)
        for name, facts in header.items():
            if name in tensors:
                raise WeightFileError(f"{name} is in both {tensors[name].file.path} and {path}")
            if dtype := _DTYPES.get(facts["dtype"]):
                offset = start + facts["data_offsets"][0]
                tensors[name] = Stored(file, offset, tuple(facts["shape"]), dtype)
            else:
                others[name] = partial(_refuse, f"its type is {facts['dtype']}, which is not read")
    return tensors, others, framework


def _unreadable(method: str, codes: Stored) -> NoReturn:
    if method:
        raise ValueError(f"it is quantized with {method}, which qkernels cannot run")
    raise ValueError(
        f"it holds {codes.dtype} codes, and no config.json beside it says what they mean"
    )


@no_collection()  # a model of experts has 100,000 tensors
def entries(folder: Path, names: list[str], whole: bool) -> tuple[Entries, str]:
    """With their framework. `whole` says that `names` are all of a model, not one shard."""
    shards = shards_of(folder / names[0]) if names[0].endswith(INDEX) else {}
    if shards or whole:
        names = sorted(set(shards.values()) or {part for n in names for part in part_names(n)})
    tensors, found, framework = _tensors(present(folder, names))
    for name, shard in shards.items():
        if name not in tensors and name not in found:
            raise WeightFileError(f"{folder / shard} lacks {name}, which the index says is there")

    method, config = quantization_of(folder)
    modules: dict[str, dict[str, Stored]] = defaultdict(dict)
    for name, stored in tensors.items():
        cut = name.rfind(".") + 1
        modules[name[:cut]][name[cut:]] = stored
    for prefix, parts in modules.items():
        own = {
            n: s for n, s in parts.items() if n in _CODES + _COMPANIONS or n.startswith("weight")
        }
        codes = next((own[name] for name in (*_CODES, "weight") if name in own), None)
        narrow = codes and (not codes.dtype.is_floating_point or codes.dtype.itemsize == 1)
        has_state = f"{prefix}weight." in modules  # bitsandbytes', whose codes may pose as floats
        if f"weight{DESCRIPTION}" in own:
            found[f"{prefix}weight"] = partial(_saved, own)
            parts = {name: stored for name, stored in parts.items() if name not in own}
        elif codes and (has_state or (narrow and (method or len(own) > 1))):
            layer = Layer(prefix[:-1], own, config)
            read = partial(_METHODS[method], layer) if method in _METHODS else None
            found[f"{prefix}weight"] = read or partial(_unreadable, method, codes)
            parts = {name: stored for name, stored in parts.items() if name not in own}
        for name in [n.removesuffix("_blocks") for n in parts if n.endswith("_blocks")]:
            if method == "mxfp4" and f"{name}_scales" in parts:
                blocks, scales = parts.pop(f"{name}_blocks"), parts.pop(f"{name}_scales")
                found[prefix + name] = partial(_mxfp4_blocks, blocks, scales)
        found |= {prefix + name: partial(Entry.dense, stored) for name, stored in parts.items()}
    return {name: found[name] for name in sorted(found)}, framework


def _saved(parts: dict[str, Stored]) -> Entry:
    """A layer of a `state_dict` of ours."""
    fmt, shape = described(parts[f"weight{DESCRIPTION}"].read())
    if others := [name for name in parts if not name.startswith("weight")]:
        raise ValueError(f"it has {', '.join(others)}, which qkernels cannot apply")

    def read() -> QuantizedWeight:
        return from_tensors({name: stored.read() for name, stored in parts.items()}, "weight")

    return Entry(shape, fmt.key, True, read)


def _mxfp4_blocks(blocks: Stored, scales: Stored) -> Entry:
    """gpt-oss's experts, in which each group's 16 bytes have an axis of their own."""
    if blocks.shape != (*scales.shape, 16) or blocks.dtype != torch.uint8:
        raise ValueError(f"its blocks {list(blocks.shape)} do not fit its scales")
    rows = replace(blocks, shape=(*scales.shape[:-1], 16 * scales.shape[-1]))
    return mlx.floats_entry(rows, scales)
