"""The command, with a notebook's cells run here. `test_runner.py` has the real kernels."""

import ast
import copy
import math
import os
import subprocess
import sys
import warnings
from threading import Lock
from types import SimpleNamespace

import nbformat
import pytest
from IPython.core.formatters import DisplayFormatter
from typer.testing import CliRunner

from qkernels.bench import stopwatch, supervisor
from qkernels.runner.cli import app
from qkernels.runner.execute import NotebookFailed

_one_at_a_time = Lock()


def _value(source, names):
    body = ast.parse(source).body
    last = body.pop() if body and isinstance(body[-1], ast.Expr) else None
    exec(compile(ast.Module(body, []), "cell", "exec"), names)
    return last and eval(compile(ast.Expression(last.value), "cell", "eval"), names)


def execute(notebook, parameters, path=None, names=None):
    notebook, shown = copy.deepcopy(notebook), []
    names = {} if names is None else names
    names["display"] = shown.append
    with _one_at_a_time, warnings.catch_warnings():
        if not any("measure" in cell.metadata.get("tags", []) for cell in notebook.cells):
            warnings.simplefilter("error")  # a report hides them, so they would go unseen
            warnings.filterwarnings("default", ".* is damaged")
        for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
            try:
                shown.append(_value(cell.source, names))
            except Exception as error:
                raise NotebookFailed(f"{error!r} in {cell.source}") from error
            bundles = (DisplayFormatter().format(value) for value in shown if value is not None)
            cell.outputs = [nbformat.from_dict({"data": d, "metadata": m}) for d, m in bundles]
            shown.clear()
            names |= parameters if "parameters" in cell.metadata.get("tags", []) else {}
    return notebook


def never_disturbed(monkeypatch):
    """Tests run side by side, on busy cores."""
    monkeypatch.setattr(stopwatch, "_WAITING", math.inf)
    monkeypatch.setattr(stopwatch, "_OUTLIER", math.inf)


def invoke(monkeypatch, *arguments):
    for user in ("jobs", "reports.study"):
        monkeypatch.setattr(f"qkernels.runner.{user}.execute", execute)
    monkeypatch.setattr(supervisor, "_supervised", lambda *race, timeout: supervisor._here(*race))
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def apart(*arguments):
    """In a process of its own, where the CPU runs vector code and not interpreted Triton."""
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    command = [sys.executable, __file__, *arguments]
    run = subprocess.run(command, capture_output=True, text=True, env=environment)
    return SimpleNamespace(exit_code=run.returncode, output=run.stdout + run.stderr)


if __name__ == "__main__":
    never_disturbed(patch := pytest.MonkeyPatch())
    outcome = invoke(patch, *sys.argv[1:])
    print(outcome.output)
    sys.exit(outcome.exit_code)
