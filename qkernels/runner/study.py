"""A study: `params/<name>.yaml`, read against the parameters cell of `notebooks/<name>.ipynb`."""

import ast
import difflib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import nbformat
from nbformat import NotebookNode

from qkernels.results.records import SUBJECTS
from qkernels.runner.params import Params, ParamsError
from qkernels.runner.yaml import parse_yaml, yaml_files

COMMAND_LINE = "command line"


def spelt_as_in(known: Collection[str], name: Any) -> Any:
    """Names ignore case."""
    alike = (one for one in known if str(one).lower() == str(name).strip().lower())
    return name if name in known else next(alike, name)


def check_known(name: object, known: Collection[str], what: str, source: object) -> None:
    if name not in known:
        nearest = ", ".join(difflib.get_close_matches(str(name), map(str, known), cutoff=0))
        raise ParamsError(str(name), f"unknown {what}; the nearest are {nearest}", source)


def _spelt_alike(
    layer: Mapping[str, Any], known: Collection[str], source: object
) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in layer.items():
        if (name := spelt_as_in(known, key)) in found:
            raise ParamsError(name, "it is set twice", source)
        found[name] = value
    return found


def _mapping(value: object, key: str, source: object) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise ParamsError(key, f"expected lines of 'name: value', not {value!r}", source)
    return dict(value or {})


def defaults_of(notebook: NotebookNode) -> dict[str, Any]:
    cells = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", [])]
    return {
        ast.unparse(line.targets[0]): ast.literal_eval(line.value)
        for cell in cells
        for line in ast.parse(cell.source).body
        if isinstance(line, ast.Assign)
    }


@dataclass(frozen=True)
class Study:
    name: str
    notebook: NotebookNode
    values: dict[str, Any]
    sources: dict[str, str]
    """Where each value was set."""
    profiles: list[str]
    on_request: bool = False
    """Whether it is measured only when it is named."""
    main: bool = False
    """Whether this run's report is to be the study's, even if the run is narrowed."""

    @classmethod
    def load(cls, root: Path, name: str, profile: str, overrides: Mapping[str, Any]) -> "Study":
        """The notebook's defaults, then the file, then its profile, then the overrides."""
        files = yaml_files(root / "params")
        check_known(name := spelt_as_in(files, name), files, "study", COMMAND_LINE)
        file, notebook_file = f"params/{files[name].name}", f"notebooks/{name}.ipynb"
        try:
            notebook = nbformat.read(root / notebook_file, as_version=4)
            defaults = defaults_of(notebook)
        except (OSError, ValueError, SyntaxError) as error:
            raise ParamsError("cannot read its parameters", error, notebook_file) from None

        top = _mapping(parse_yaml((root / file).read_bytes(), file), "top level", file)
        top = _spelt_alike(top, ["profiles", "on_request"], file)
        listed = _mapping(top.pop("profiles", None), "profiles", file)
        if not isinstance(on_request := top.pop("on_request", False), bool):
            raise ParamsError("on_request", f"expected true or false, not {on_request!r}", file)
        profiles = {"default": dict[str, Any]()} | {
            p: _mapping(v, f"profiles.{p}", file) for p, v in listed.items()
        }
        check_known(profile := spelt_as_in(profiles, profile), profiles, "profile", file)
        layers = {file: top} | {f"{file}, profile {p}": v for p, v in profiles.items()}
        layers[COMMAND_LINE] = dict(overrides)
        layers = {source: _spelt_alike(v, defaults, source) for source, v in layers.items()}
        for source, layer in layers.items():
            for key, value in layer.items():
                check_known(key, defaults, "parameter", source)
                if key not in Params.model_fields and type(value) is not type(defaults[key]):
                    raise ParamsError(key, f"expected a value like {defaults[key]!r}", source)

        values, sources = dict(defaults), dict.fromkeys(defaults, notebook_file)
        for source in (file, f"{file}, profile {profile}", COMMAND_LINE):
            for key, value in layers[source].items():
                both = isinstance(value, dict) and isinstance(values[key], dict)
                values[key], sources[key] = values[key] | value if both else value, source
        return cls(name, notebook, values, sources, list(profiles), on_request)

    @property
    def question(self) -> str:
        """The notebook's title."""
        texts = (cell.source for cell in self.notebook.cells if cell.cell_type == "markdown")
        return str(next(texts, self.name).partition("\n")[0].lstrip("# "))

    @property
    def needs_gpu(self) -> bool:
        return bool(defaults_of(self.notebook).get("device") == "gpus")

    @property
    def needs_cpu(self) -> bool:
        return bool(defaults_of(self.notebook).get("device") == "cpu")

    @contextmanager
    def blaming(self) -> Iterator[None]:
        """Say in a ParamsError where the value at fault was set."""
        try:
            yield
        except ParamsError as error:
            raise type(error)(
                error.key, error.cause, self.sources.get(error.key.split(".")[0], self.name)
            ) from None

    def with_parameter(self, name: str, value: object) -> "Study":
        """One that only the runner sets, so that no notebook has to declare it."""
        notebook = deepcopy(self.notebook)
        for cell in notebook.cells:
            if "parameters" in cell.metadata.get("tags", []):
                cell.source += f"\n{name} = {value!r}"
        return replace(self, notebook=notebook)

    def without(self, tag: str) -> NotebookNode:
        """A job leaves out the cells tagged "report", and a report those tagged "measure"."""
        cells = [cell for cell in self.notebook.cells if tag not in cell.metadata.get("tags", [])]
        return NotebookNode(self.notebook, cells=cells)


def study_names(root: Path) -> list[str]:
    return sorted(yaml_files(root / "params"))


def several_studies(
    root: Path, names: list[str], profile: str, overrides: Mapping[str, Any]
) -> list[Study]:
    """Those that have the profile, each with the overrides that it knows. A typo is an error.

    Given only shapes, the studies of models are left out, and the other way round.
    """
    plain = [Study.load(root, name, "default", {}) for name in dict.fromkeys(names)]
    chosen = [
        study for study in plain if spelt_as_in(study.profiles, profile) in study.profiles
    ] or plain
    known = {key for study in chosen for key in study.values}
    overrides = _spelt_alike(overrides, known, COMMAND_LINE)
    for key in overrides:
        check_known(key, known, "parameter", COMMAND_LINE)
    if subjects := overrides.keys() & SUBJECTS:
        chosen = [study for study in chosen if subjects & study.values.keys()]
    return [
        Study.load(root, s.name, profile, {k: v for k, v in overrides.items() if k in s.values})
        for s in chosen
    ]
