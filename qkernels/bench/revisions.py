"""Our kernels as another revision has them, so that two revisions can run in the same race."""

import re
import sys
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from qkernels.bench.contender import Bound, Call, Contender, Unsupported
from qkernels.weight import QuantizedWeight

_PACKAGE = "qkernels"


def rename_package(tree: Path) -> None:
    """Give a copy of the source a package and torch ops of its own, named after its folder."""
    if (tree / _PACKAGE).is_dir():
        folder = (tree / _PACKAGE).rename(tree / _name(tree))
        for file in folder.rglob("[!.]*.py"):
            uses = rf"\b{_PACKAGE}(?=\.\w|::| import)|(?<=import ){_PACKAGE}\b"
            file.write_text(re.sub(uses, folder.name, file.read_text("utf-8")), "utf-8")


def _name(tree: Path) -> str:
    return f"{_PACKAGE}_{tree.name}"


def has_package(tree: Path) -> bool:
    return (tree / _name(tree)).is_dir()


def _adopted(call: Any) -> Call:
    if type(call).__name__ != Bound.__name__:
        return call
    return Bound(
        call.fn,
        call.held,
        call.detail,
        own_threads=False,
        again=lambda: _adopted(call.clone()),  # type: ignore[arg-type,return-value]
    )


def _prepare(tree: Path, name: str, w: QuantizedWeight, **more: Any) -> Call:
    """The weight crosses over as a pickle would."""
    if str(tree) not in sys.path:
        sys.path.append(str(tree))
    registry, weight = (import_module(f"{_name(tree)}.{m}") for m in ("bench.registry", "weight"))
    if name not in registry.CONTENDERS:
        raise Unsupported(f"this revision has no {name}")
    restore, saved = w.__reduce__()
    try:
        theirs = getattr(weight, restore.__name__)(*saved)
        return _adopted(registry.CONTENDERS[name].prepare(theirs, **more))
    except registry.Unsupported as reason:
        raise Unsupported(str(reason)) from reason


def ours_in(tree: Path, contender: Contender) -> Contender:
    return replace(contender, prepare=partial(_prepare, tree, contender.name), baseline="")


def labelled(contender: Contender, tree: Path) -> Contender:
    return replace(contender, name=f"{contender.name}@{tree.name}")
