"""A job is one study on one kind of device, and one shape or model."""

import hashlib
import json
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePath
from typing import Any

import torch
from slugify import slugify

from qkernels.bench.exhibits.forms import INTERPRETING
from qkernels.bench.guests import fingerprint
from qkernels.bench.machine import versions
from qkernels.kernels.gpu import tuning
from qkernels.results.store import (
    Record,
    ResultsError,
    Unreadable,
    announce,
    check_hardware,
    folder,
    job_file,
    read,
    source_hash,
)
from qkernels.runner.execute import execute
from qkernels.runner.params import SUBJECTS, OutOfReach, Params, ParamsError, project_root
from qkernels.runner.study import Study

NOT_MEASURED = ("figure", "outputs", "name", "job", "device")
_WITH_FILES = ("kernels", "contenders", "without", "text")


def _placeless(key: str, value: Any) -> Any:
    """A file by its name alone. Of shapes and models, what is relative is a Hub's id."""
    if isinstance(value, list):
        return [_placeless(key, item) for item in value]
    is_file = key in _WITH_FILES or (key in SUBJECTS and PurePath(value).is_absolute())
    return PurePath(value).name if is_file and isinstance(value, str) else value


@dataclass(frozen=True)
class Job:
    study: Study
    title: str
    place: Path
    parameters: dict[str, Any]
    devices: tuple[str, ...]
    """Those of its kind. Any of them may run it."""

    @property
    def file(self) -> Path:
        return job_file(self.place, self.parameters["job"])

    def records(self) -> list[Record]:
        """Its result, if it is done."""
        with suppress(ResultsError):
            return read(self.file)
        return []

    def execute(self, device: str) -> None:
        told = {k: _placeless(k, v) for k, v in self.parameters.items() if k not in NOT_MEASURED}
        announce(self.place, self.parameters["job"], told)
        notebook, parameters = self.study.without("report"), self.parameters | {"device": device}
        execute(notebook, parameters, self.file.with_suffix(".ipynb"))


def _devices(study: Study) -> list[object]:
    """ "auto" is the CPU and the GPUs; "cpu, cuda:1" and a list are several devices."""
    asked, gpus = study.values["device"], [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    several = asked.split(",") if isinstance(asked, str) else asked
    names = list(several) if isinstance(several, list) and several else [asked]
    words = {"auto": ["cpu", *gpus], "gpus": gpus}
    found: list[object] = [
        d for name in names for d in words.get(str(name).strip().lower(), [name])
    ]
    if study.needs_cpu:
        return [device for device in found if not str(device).strip().lower().startswith("cuda")]
    if study.needs_gpu and not INTERPRETING:
        return [device for device in found if str(device).strip().lower() != "cpu"]
    return found


def _digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()


def _conditions(study: Study, params: Params, values: dict[str, Any]) -> str:
    """With its subject, all that could change a job's measurement, and nothing else."""
    tuned = params.machine.kind == "cuda" and not params.tune_seconds
    return _digest(
        {name: value for name, value in values.items() if name not in NOT_MEASURED + SUBJECTS},
        repr(params.machine),
        versions(),
        source_hash(),
        [cell.source for cell in study.without("report").cells if cell.cell_type == "code"],
        params.triton,
        [fingerprint(spec, project_root()) for spec in params.own_kernels],
        tuned and tuning.read_table(torch.device(params.device)),
        params.content,
    )


def _state(model: Path) -> list[object]:
    """Changes when a file of a model does."""
    files = sorted(model.iterdir()) if model.is_dir() else [model]
    return [
        (file, file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file()
    ]


def _subjects(params: Params) -> Iterator[tuple[str, str, str, object]]:
    """As a notebook takes it, its label, the start of its files' names, and its state."""
    if params.models:
        for source in params.sources:
            try:
                params.course.check(source.config)
            except ValueError as error:
                raise ParamsError("prompt", f"{source.name}: {error}") from None
            here = Path(source.given)  # a Hub's snapshot never changes, but fills up
            state = _state(source.path), here.is_absolute() and _state(here)
            yield source.given, source.name, slugify(source.name, max_length=60), state
    else:
        state_of = cache(_state)
        for w in params.workloads:
            files = w.path and (w.path if w.hub_id else state_of(w.path))
            yield str(w), w.label, f"{w.n}x{w.k}", files


def plan(study: Study, warn: Callable[[str], None] = warnings.warn) -> list[Job]:
    """Every check that can refuse a run happens here, before any job starts."""
    with study.blaming():
        kinds: dict[str, list[Params]] = {}
        for device in _devices(study):
            params = Params.of(study.values | {"device": device})
            kinds.setdefault(params.machine_name, []).append(params)
        jobs = []
        for name, (params, *others) in kinds.items():
            if any(other.machine != params.machine for other in others):
                cause = "one name cannot hold two devices; choose one with DEVICE="
                raise ParamsError("name", cause)
            place = folder(params.outputs_path, name, study.name)
            params.check_threads()
            params.check_figure(kinds)
            check_hardware(place, params.machine)
            values = study.values | params.model_dump(include=set(study.values)) | {"name": name}
            conditions = _conditions(study, params, values)
            devices = tuple(dict.fromkeys(p.device for p in (params, *others)))
            for text, label, stem, state in _subjects(params):
                key = f"{stem}-{_digest(conditions, text, state)[:12]}"
                title = f"{study.name} {','.join(devices)} {label}"
                own = {params.subject: [text], "job": key}
                jobs.append(Job(study, title, place, values | own, devices))
            for reason in params.unreachable:
                warn(f"{study.name} skips a model: {reason}")
    return jobs


def plan_all(studies: Iterable[Study], warn: Callable[[str], None]) -> tuple[list[Job], list[str]]:
    """The jobs, and what failed. A lost model or a damaged file costs only its own study."""
    jobs, lost = [], dict[str, OutOfReach | Unreadable]()
    for study in studies:
        try:
            jobs += plan(study, warn)
        except (OutOfReach, Unreadable) as error:
            lost[study.name] = error
    for name, reason in lost.items():
        if not jobs:
            raise reason
        if isinstance(reason, OutOfReach):
            warn(f"{name} skips a model: {reason.cause}")
    return jobs, [
        f"{name} did not run: {e}" for name, e in lost.items() if isinstance(e, Unreadable)
    ]
