"""A notebook that runs by itself, in JupyterLab or through plain papermill."""

import ast
import difflib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import nbformat
from IPython.core.inputtransformer2 import TransformerManager

from qkernels.results.records import Run
from qkernels.runner import runs
from qkernels.runner.params import Params, project_root
from qkernels.runner.study import check_known, defaults_of

_INJECTED = "# Parameters\n"
"""How papermill begins the cell that it adds."""
_PLAIN = (str, int, float, list, dict, type(None))


def _names(cells: Iterable[str], use: type[ast.expr_context]) -> set[str]:
    found = set[str]()
    for cell in cells:
        with suppress(SyntaxError):
            nodes = ast.walk(ast.parse(TransformerManager().transform_cell(cell)))
            found |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, use)}
    return found


def _set_so_far(namespace: Mapping[str, Any]) -> tuple[set[str], set[str]]:
    """The names that papermill has set, and the others since the parameters cell last ran."""
    if not (history := namespace.get("In")):
        return set(), set(namespace)
    injected, typed = set[str](), set[str]()
    for cell in history:
        names = _names([cell], ast.Store)
        if cell.startswith(_INJECTED) and typed:
            injected |= names
        else:  # a misspelling that has been mended stays in the kernel, and is forgiven
            typed = names if {"outputs", "job"} & names else typed | names
    return injected, typed


def _check_spelling(namespace: Mapping[str, Any], declared: set[str], code: list[str]) -> None:
    """Refuses what papermill set and the notebook does not have, and what is nearly a parameter.

    `code` is the notebook's other cells, which may have parameters and variables of their own.
    """
    (injected, typed), assigned = _set_so_far(namespace), _names(code, ast.Store)
    read = _names(code, ast.Load) - assigned
    known = declared & (Params.model_fields.keys() | read)
    spellings = known | (Params.model_fields.keys() if known else set())
    for name in sorted(injected - typed):
        check_known(name, typed, "parameter", "the notebook")
    for name in sorted(typed - known - read - (assigned - declared) - Params.model_fields.keys()):
        plain = isinstance(namespace.get(name, ...), _PLAIN)
        if plain and difflib.get_close_matches(name.lower(), spellings, cutoff=0.75):
            check_known(name, spellings, "parameter", "the notebook")


def begin(params: Params, namespace: Mapping[str, Any], study: str) -> Run:
    declared, code = set[str](), []
    with suppress(OSError, ValueError, SyntaxError):  # it may be unsaved, or have another name
        notebook = nbformat.read(project_root() / "notebooks" / f"{study}.ipynb", as_version=4)
        cells = (c for c in notebook.cells if "parameters" not in c.metadata.get("tags", []))
        code = [cell.source for cell in cells if cell.cell_type == "code"]
        declared = set(defaults_of(notebook))
    _check_spelling(namespace, declared, code)
    own = {
        name: namespace[name] for name in declared if isinstance(namespace.get(name, ...), _PLAIN)
    }
    return runs.begin(study, own | params.model_dump(include=params.model_fields_set))
