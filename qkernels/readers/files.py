"""Which files make up a model, on disk or on the Hugging Face Hub."""

import json
import re
from pathlib import Path, PurePath
from typing import Any

from qkernels.readers.stored import WeightFileError, naming

CONFIGS = ("config.json", "quantize_config.json", "quant_config.json")
ADAPTER = "adapter_config.json"
GENERATION = "generation_config.json"
INDEX = ".safetensors.index.json"
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_PART = re.compile(r"(.+)-(\d{5})-of-(\d{5,6})(\.gguf|\.safetensors)")


def read_json(path: Path) -> dict[str, Any]:
    with naming(f"{path} is not valid JSON"):
        content = json.loads(path.read_bytes())
    if not isinstance(content, dict):
        raise WeightFileError(f"{path} does not hold a JSON object")
    return content


def part_names(name: str) -> list[str]:
    """All the parts that a name like "model-00002-of-00003.gguf" is one of, or else itself."""
    if not (match := _PART.fullmatch(name)):
        return [name]
    stem, number, count, suffix = match.groups()
    first = min(int(number), 1)
    return [f"{stem}-{i:05}-of-{count}{suffix}" for i in range(first, int(count) + 1)] or [name]


def present(folder: Path, names: list[str]) -> list[Path]:
    for name in names:
        if not (folder / name).is_file():
            raise WeightFileError(f"{folder / name} is missing, and the model needs it")
    return [folder / name for name in names]


def numbered_parts(path: Path) -> list[Path]:
    return present(path.parent, part_names(path.name))


def shards_of(index: Path) -> dict[str, str]:
    """The file of each tensor."""
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise WeightFileError(f"{index} has no weight_map of tensors to files")
    for name in set(shards.values()):
        if PurePath(name).anchor or ".." in PurePath(name).parts:
            raise WeightFileError(f"{index} names {name}, which is outside its folder")
    return shards


def choose(names: list[str], where: object) -> list[str]:
    """Of a folder's files, those with the model: an index, safetensors files, or a GGUF's parts."""
    top = sorted(name for name in names if "/" not in name and not name.startswith("."))
    for usual in (f"model{INDEX}", "model.safetensors"):
        if usual in top:
            return [usual]
    if found := [name for name in top if name.endswith(INDEX)][:1]:
        return found
    if found := [name for name in top if name.endswith(".safetensors")]:
        return found
    shown = (name for name in names if not PurePath(name).name.startswith("."))
    ggufs = sorted({part_names(name)[0] for name in shown if name.endswith(".gguf")})
    if len(ggufs) == 1:
        return ggufs
    if ggufs:
        raise WeightFileError(f"{where} has several GGUF models; add one of {', '.join(ggufs)}")
    pickles = " Pickles can run code, so they are never read." * any(
        n.endswith(PICKLES) for n in top
    )
    raise WeightFileError(f"{where} has no GGUF or safetensors file.{pickles}")
