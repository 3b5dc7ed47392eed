"""YAML as people type it: in a params file, and on the command line."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from qkernels.runner.params import ParamsError

_SUFFIX = re.compile(r"(?i)\.ya?ml(\.txt)?$")
_BY = "xX*\N{MULTIPLICATION SIGN}"
_GROUPED = r"\d{1,3}(,\d{3})+(?![\d,])"
_THOUSANDS = re.compile(rf"(^|\s){_GROUPED}|[{_BY}]{_GROUPED}(?![{_BY}])")
"""Not in 64x256,128x256, which can only be two shapes."""


def yaml_files(folder: Path) -> dict[str, Path]:
    """By their names without the ending. Hidden files, like a Mac's "._" ones, are none."""
    found: dict[str, Path] = {}
    for path in sorted(folder.glob("[!.]*")):
        name, endings = _SUFFIX.subn("", path.name)
        if endings and found.setdefault(name, path) != path:
            both = f"both {found[name].name} and {path.name} are there; keep one"
            raise ParamsError(name, both, f"{folder.name}/")
    return found


@contextmanager
def _naming(source: object) -> Iterator[None]:
    try:
        yield
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or error
        raise ParamsError(f"line {mark.line + 1}" if mark else "text", cause, source) from None


def _grouped_numbers(node: Node, seen: set[int]) -> Iterator[tuple[Node, str]]:
    """Where a comma may separate thousands, as in 2,048. YAML would make a list of those."""
    if id(node) in seen:
        return
    seen.add(id(node))
    if isinstance(node, ScalarNode):
        plain = not node.style and re.fullmatch(rf"[\d\s,{_BY}]+", node.value)
        if plain and _THOUSANDS.search(node.value):
            yield node, node.value
    elif isinstance(node, MappingNode):
        yield from (found for _, value in node.value for found in _grouped_numbers(value, seen))
    elif isinstance(node, SequenceNode):
        tight = {p: p[1].start_mark.index - p[0].end_mark.index == 1 for p in pairwise(node.value)}
        for (a, b), close in tight.items():
            text = f"{a.value},{b.value}" if close and isinstance(a.value, str) else ""
            if _THOUSANDS.search(text) and (",0" in text or not all(tight.values())):
                yield b, text
        yield from (found for item in node.value for found in _grouped_numbers(item, seen))


def parse_yaml(content: bytes | str, source: object) -> Any:
    """YAML 1.2, in which `no` is a word and a repeated key is an error."""
    with _naming(source):
        tree = YAML(typ="safe", pure=True).compose(content)
        for node, text in _grouped_numbers(tree, set()) if tree else ():
            ways = f"{text.replace(',', '')} for one number, or put a space after a list's commas"
            cause = f"{text} is ambiguous; write {ways}"
            raise ParamsError(f"line {node.start_mark.line + 1}", cause, source)
        return YAML(typ="safe", pure=True).load(content)


def parse_settings(text: str, source: object) -> Any:
    """From "m: 1,16, seed: 3". What follows a comma, and is no `key:`, continues the value."""
    braced = f"{{{text}}}"
    with _naming(source):
        pairs = YAML(typ="safe", pure=True).compose(braced).value
    keys = [key for key, _ in pairs if braced[key.end_mark.index :].lstrip().startswith(":")]
    if pairs and keys[:1] != [pairs[0][0]]:
        raise ParamsError(text, "write each setting as 'name: value', with that space", source)
    starts = [*(key.start_mark.index for key in keys), -1]
    lines = (" ".join(braced[a:b].rstrip(", \t\r\n").splitlines()) for a, b in pairwise(starts))
    return parse_yaml("\n".join(lines), source) or {}
