"""What a time depends on besides its parameters: code, libraries and their settings."""

import ast
import hashlib
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path

from qkernels.bench.machine import PACKAGES

_PACKAGE = Path(__file__).parents[1]
_NOT_MEASURING = ("plots/", "results/", "runner/", "lab/", "bench/conformance/")
_MEASURING = ("runner/params.py", "runner/lineup.py")
"""These two choose a notebook's cases."""
_VARIABLES = ("OMP_", "GOMP_", "MKL_", "OPENBLAS_", "ONEDNN_", "DNNL_", "ATEN_CPU_", "GGML_")


def digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


@cache
def _statements(source: bytes) -> str:
    """A hash that comments, docstrings and layout do not change."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # it is being edited
        return digest(source)
    for body in (getattr(node, "body", None) for node in ast.walk(tree)):
        if isinstance(body, list):
            body[:] = (statement for statement in body if not _is_docstring(statement))
    return digest(ast.dump(tree))


def _sources(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*.py") if not path.name.startswith("."))


def source_hash(*also: str) -> str:
    """Of the package's measuring code as it is on disk now, and of `also`, within the package."""
    names = {path: path.relative_to(_PACKAGE).as_posix() for path in _sources(_PACKAGE)}
    return digest(
        [
            _statements(path.read_bytes())
            for path, name in names.items()
            if name in (*_MEASURING, *also) or not name.startswith(_NOT_MEASURING)
        ]
    )[:12]


def environment() -> list[object]:
    """The libraries' very files, since one version has many builds, and what steers them."""
    builds = {}
    for package in set(PACKAGES) - {"qkernels"}:
        with suppress(metadata.PackageNotFoundError):
            builds[package] = digest(metadata.distribution(package).read_text("RECORD"))
    return [builds, {name: v for name, v in os.environ.items() if name.startswith(_VARIABLES)}]


def _named(source: str | bytes) -> Iterator[str]:
    """The top-level modules that it imports anywhere, and the Python files that it names."""
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                file = node.value.partition("::")[0]
                yield from [file] * file.endswith(".py")


def _files_of(name: str, folders: Sequence[Path]) -> list[Path]:
    if name.endswith(".py"):
        return [folder / name for folder in folders if os.path.isfile(folder / name)]  # noqa: PTH113
    if name == _PACKAGE.name or name in sys.stdlib_module_names:
        return []
    if not (spec := PathFinder.find_spec(name, [*map(str, folders), *sys.path])):
        return []
    origin = [Path(spec.origin)] if spec.origin else []
    inside = [Path(folder) for folder in spec.submodule_search_locations or ()]
    if not inside or _is_installed(inside[0]):
        return origin
    return [file for folder in inside for file in _sources(folder)]


def _is_installed(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def imports_hash(sources: Iterable[str], folders: Sequence[Path]) -> str:
    """Of all the code that `sources` reach by importing. Nothing is run.

    A user's files count by their contents, and an installed package by when it was installed.
    """
    found: dict[Path, object] = {}
    waiting: list[tuple[str | bytes, Sequence[Path]]] = [(source, folders) for source in sources]
    while waiting:
        source, beside = waiting.pop()
        for file in (f for name in sorted(set(_named(source))) for f in _files_of(name, beside)):
            if file in found:
                continue
            if _is_installed(file):
                found[file] = file.stat().st_mtime_ns
            else:
                found[file] = hashlib.sha256(content := file.read_bytes()).hexdigest()
                waiting.append((content, [file.parent, *folders]))
    return digest([(file.name, state) for file, state in sorted(found.items())])
