"""Weight files in, weights out. Opening a model reads only its headers."""

import os
import re
from pathlib import Path

from qkernels.readers.files import INDEX, PICKLES, choose, present
from qkernels.readers.stored import UnknownArchitecture, Unreachable, WeightFileError
from qkernels.readers.weights import Weights

__all__ = ["UnknownArchitecture", "Unreachable", "WeightFileError", "Weights", "load", "locate"]

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(/[^\\]+\.(gguf|safetensors))?", re.ASCII)


def locate(
    source: str | os.PathLike[str],
    revision: str | None = None,
    root: Path = Path(),
    weights: bool = True,
) -> Path:
    """A file or folder, from `root`. Only a string that cannot be a path here goes to the Hub."""
    path = root / Path(source).expanduser()
    if path.exists():
        return path
    if isinstance(source, str) and _HUB_ID.fullmatch(source):
        owner, model, *_ = source.split("/")
        if not (root / owner).exists() and not model.endswith((".gguf", ".safetensors")):
            from qkernels.readers.hub import fetch

            return fetch(source, revision, weights)
    raise FileNotFoundError(
        f"{source} is no file or folder, nor a Hugging Face id like owner/model"
    )


def load(path: str | os.PathLike[str], *, revision: str | None = None) -> Weights:
    """A lazy mapping from names to `QuantizedWeight`s, or to tensors where they are dense.

    `path` is a GGUF or safetensors file, a folder, or a Hugging Face id: "owner/model", or
    "owner/model/file.gguf". `revision` is that model's branch, tag or commit.
    """
    path = locate(path, revision)
    whole = path.is_dir()
    folder, names = (
        (path, choose([file.name for file in path.iterdir()], path))
        if whole
        else (path.parent, [path.name])
    )
    first = folder / names[0]
    with present(folder, names)[0].open("rb") as file:
        start = file.read(9)
    if start.startswith(b"GGUF") or first.suffix == ".gguf":
        from qkernels.readers import gguf  # these two import their libraries

        return Weights(first, *gguf.contents(first))
    if first.suffix in PICKLES and not start.endswith(b"{"):
        raise WeightFileError(f"{path} looks like a pickle. Those can run code, so none is read")
    from qkernels.readers import safetensors

    entries, framework = safetensors.entries(folder, names, whole or path.name.endswith(INDEX))
    return Weights(path, entries, framework=framework)
