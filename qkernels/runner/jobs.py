"""A job is one study on one kind of device, and one shape or model."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

import torch
from IPython.core.inputtransformer2 import TransformerManager
from slugify import slugify

from qkernels.bench.exhibits.forms import INTERPRETING
from qkernels.bench.guests import file_of
from qkernels.bench.machine import versions
from qkernels.kernels.gpu import tuning
from qkernels.results import folder
from qkernels.results.identity import digest, environment, imports_hash, source_hash
from qkernels.results.records import SUBJECTS, Record, Run
from qkernels.results.store import (
    ResultsError,
    Unreadable,
    announce,
    check_hardware,
    job_file,
    read,
    results_file,
)
from qkernels.runner import runs
from qkernels.runner.execute import NotebookFailed, execute
from qkernels.runner.params import OutOfReach, Params, ParamsError, project_root
from qkernels.runner.study import Study


def _code(study: Study, kernels: Iterable[str]) -> str:
    """A hash of the notebook's measuring cells, the user's kernels, and all that they import."""
    root, cells = project_root(), study.without("report").cells
    code = [TransformerManager().transform_cell(c.source) for c in cells if c.cell_type == "code"]
    files = [repr(str(file_of(spec, root))) for spec in kernels]
    package = source_hash(*["lab/comparing.py"] * any("compare" in cell for cell in code))
    return digest(package, code, imports_hash([*code, *files], [root, root / "notebooks"]))


@dataclass(frozen=True)
class Job:
    study: Study
    title: str
    place: Path
    parameters: dict[str, Any]
    devices: tuple[str, ...]
    """Those of its kind. Any of them may run it."""
    run: Run
    kernels: list[str]
    code: str
    """As it was when the job got its name."""

    @property
    def file(self) -> Path:
        return job_file(self.place, self.parameters["job"])

    def records(self) -> list[Record]:
        """Its result, if it is done."""
        with suppress(ResultsError):
            return read(self.file)
        return []

    def _check_code(self) -> None:
        with suppress(OSError, ValueError):  # a file is gone
            if _code(self.study, self.kernels) == self.code:
                return
        self.file.unlink(missing_ok=True)
        raise NotebookFailed("the code was edited after this run began; run it again")

    def execute(self, device: str) -> None:
        self._check_code()
        announce(self.place, self.parameters["job"], runs.stored(self.parameters))
        notebook, parameters = self.study.without("report"), self.parameters | {"device": device}
        execute(notebook, parameters, self.file.with_suffix(".ipynb"))
        self._check_code()


def by_place(jobs: Iterable[Job]) -> dict[Path, list[Job]]:
    places = defaultdict(list)
    for job in jobs:
        places[job.place].append(job)
    return places


def superseded(jobs: Sequence[Job]) -> set[Path]:
    """The files of finished jobs, of which another run has since measured some case again."""
    found = set()
    for place, own in by_place(jobs).items():
        keys, latest = set(own[0].run.jobs), dict[object, datetime]()
        for record in sorted(read(results_file(place)), key=lambda record: record.created):
            latest |= dict.fromkeys(() if record.job in keys else record.cases, record.created)
        for job in own if latest else ():
            done = ((case, record.created) for record in job.records() for case in record.cases)
            if any(latest.get(case, created) > created for case, created in done):
                found.add(job.file)
    return found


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


def _conditions(params: Params, values: dict[str, Any], code: str) -> str:
    """With its subject, all that could change a job's measurement, and nothing else."""
    tuned = params.machine.kind == "cuda" and not params.tune_seconds
    return digest(
        {name: v for name, v in values.items() if name not in runs.NOT_MEASURED + SUBJECTS},
        repr(params.machine),
        versions(),
        environment(),
        code,
        params.triton,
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
            code = _code(study, kernels := params.own_kernels)
            conditions, subjects = _conditions(params, values, code), list(_subjects(params))
            keys = [f"{stem}-{digest(conditions, t, state)[:12]}" for t, _, stem, state in subjects]
            run = replace(runs.begin(study.name, values, study.main), jobs=keys)
            devices = tuple(dict.fromkeys(p.device for p in (params, *others)))
            for key, (text, label, *_) in zip(keys, subjects, strict=True):
                title = f"{study.name} {','.join(devices)} {label}"
                own = values | {params.subject: [text], "job": key}
                jobs.append(Job(study, title, place, own, devices, run, kernels, code))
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
