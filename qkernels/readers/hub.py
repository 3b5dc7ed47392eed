"""A model's files from the Hugging Face Hub, in its own cache."""

import glob
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

from qkernels.readers.files import (
    ADAPTER,
    CONFIGS,
    GENERATION,
    INDEX,
    choose,
    part_names,
    shards_of,
)
from qkernels.readers.stored import Unreachable, WeightFileError


class _WhenSlow(tqdm):
    """A model that is in the cache needs no progress bar."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"delay": 1})


def _download(repo: str, revision: str | None, file: str, weights: bool) -> Path:
    def get(*patterns: str, nested: bool = True) -> Path:
        """Without a network, this gives what the cache has."""
        allowed, ignored = (
            [*CONFIGS, ADAPTER, *[GENERATION] * (not weights), *patterns],
            None if nested else "*/*",
        )
        found = hub.snapshot_download(
            repo,
            revision=revision,
            allow_patterns=allowed,
            ignore_patterns=ignored,
            tqdm_class=_WhenSlow,
        )
        return Path(found)

    if not file and not weights and ((folder := get()) / CONFIGS[0]).is_file():
        return folder
    if not file:
        for patterns in (("model.safetensors", f"*{INDEX}"), ("*.safetensors",)):
            folder = get(*patterns, nested=False)
            if names := [path.name for pattern in patterns for path in folder.glob(pattern)]:
                if (chosen := choose(names, repo)[0]).endswith(INDEX):
                    get(*map(glob.escape, set(shards_of(folder / chosen).values())))
                return folder
        file = choose(hub.list_repo_files(repo, revision=revision), repo)[0]
    path = get(*map(glob.escape, part_names(file))) / file
    if not path.is_file():
        raise FileNotFoundError(f"{repo} has no {file}")
    return path


def fetch(name: str, revision: str | None, weights: bool) -> Path:
    """The folder of owner/model, or the file of owner/model/file. Only weights are downloaded.

    Without `weights`, a config.json is enough.
    """
    owner, model, *inside = name.split("/")
    try:
        return _download(f"{owner}/{model}", revision, "/".join(inside), weights)
    except WeightFileError:
        raise
    except Exception as error:  # its HTTP client's errors share no other class
        cause = " ".join(str(error).split())
        raise Unreachable(f"{name} is no file or folder, and the Hub says: {cause}") from error
