"""A user's own function as a contender: given as it is, or named as `file.py::function`."""

import hashlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from qkernels.bench.contender import Call, Contender
from qkernels.bench.registry import CONTENDERS, get_contender
from qkernels.weight import QuantizedWeight

Kernel = str | Contender | Callable[..., Any]
F = TypeVar("F", bound=Callable[..., Any])
SEPARATOR = "::"


def declare(**limits: Any) -> Callable[[F], F]:
    """Say once what `check`, `compare` and the studies should know of a function."""

    def mark(fn: F) -> F:
        Contender.of(fn, **limits)  # so that a mistake is named here
        vars(fn)["limits"] = limits
        return fn

    return mark


def contender_of(kernel: Kernel, root: Path = Path(), **limits: Any) -> Contender:
    """From a name, a file's function, a function or a contender. `limits` override its own."""
    if isinstance(kernel, str):
        kernel = _from_file(kernel, root) if SEPARATOR in kernel else get_contender(kernel.lower())
    if isinstance(kernel, Contender):
        if "prepare" in limits:
            raise ValueError(f"{kernel.name} has its own prepare")
        return kernel.limited(**limits)
    if not callable(kernel):
        raise TypeError(f"a kernel is a function fn(x, w) or a name, not {type(kernel).__name__}")
    return Contender.of(kernel, **limits)


def _parts(spec: str, root: Path) -> tuple[Path, str]:
    file, _, name = spec.rpartition(SEPARATOR)
    path = (root / Path(file.strip()).expanduser()).absolute()
    if not path.is_file():
        raise ValueError(f"there is no file {file.strip()}")
    return path, name.strip()


def name_of(spec: str) -> str:
    """As results store it: never with a folder."""
    return spec.rpartition(SEPARATOR)[2].strip()


def file_of(spec: str, root: Path) -> Path:
    return _parts(spec, root)[0]


@contextmanager
def _beside(folder: Path) -> Iterator[list[Path]]:
    """Lets a file import its neighbours, and forgets them after: another's may share a name."""
    before, files = set(sys.modules), list[Path]()
    sys.path.insert(0, str(folder))
    # Python's cache of bytecode misses an edit that keeps the size, within the same second.
    writes, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield files
    finally:
        sys.dont_write_bytecode = writes
        sys.path.remove(str(folder))
        for name in sorted(set(sys.modules) - before):
            file, top = vars(sys.modules[name]).get("__file__"), name.partition(".")[0]
            own = (folder / top, folder / f"{top}.py")
            if file and top not in before and any(map(Path(file).is_relative_to, own)):
                files.append(Path(file))
                del sys.modules[name]


_modules: dict[Path, tuple[ModuleType, list[Path], list[bytes]]] = {}


def _module(path: Path) -> ModuleType:
    """It is loaded again if its file, or a neighbour that it imports, has been edited."""
    if path not in _modules or _modules[path][2] != list(map(Path.read_bytes, _modules[path][1])):
        name = f"guest_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
        spec = spec_from_file_location(name, path)
        if not spec or not spec.loader:
            raise ValueError(f"{path.name} is not a Python file")
        module = sys.modules[name] = module_from_spec(spec)
        try:
            with _beside(path.parent) as neighbours:
                spec.loader.exec_module(module)
        except Exception as error:
            raise ValueError(
                f"{path.name} does not load: {type(error).__name__}: {error}"
            ) from error
        files = [path, *neighbours]
        _modules[path] = module, files, list(map(Path.read_bytes, files))
    return _modules[path][0]


def _loaded(path: Path, name: str) -> Contender:
    found = getattr(_module(path), name, None)
    if not callable(found) and not isinstance(found, Contender):
        raise ValueError(f"{path.name} has no function {name!r}")
    return contender_of(found)


def _prepare(path: Path, name: str, w: QuantizedWeight, **more: Any) -> Call:
    return _loaded(path, name).prepare(w, **more)


def _from_file(spec: str, root: Path) -> Contender:
    """A worker process loads the file itself: compiled kernels cannot be pickled."""
    path, name = _parts(spec, root)
    if name in CONTENDERS:
        raise ValueError(f"{name} is the name of a built-in contender; rename the function")
    return replace(_loaded(path, name), name=name, prepare=partial(_prepare, path, name))
