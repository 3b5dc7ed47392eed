"""A job is one study on one device and one shape. It is done when its validated result exists."""

import hashlib
import json
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from qkernels.bench.exhibits.forms import INTERPRETING
from qkernels.bench.guests import fingerprint
from qkernels.bench.machine import versions
from qkernels.bench.workload import Workload
from qkernels.kernels.gpu import tuning
from qkernels.results.store import (
    Record,
    ResultsError,
    check_hardware,
    folder,
    job_file,
    read,
    source_hash,
)
from qkernels.runner.params import Params, ParamsError, project_root
from qkernels.runner.study import Study

_NOT_MEASURED = ("figure", "outputs", "name", "job", "device", "shapes")


@dataclass(frozen=True)
class Job:
    study: Study
    title: str
    place: Path
    parameters: dict[str, Any]

    @property
    def file(self) -> Path:
        return job_file(self.place, self.parameters["job"])

    def records(self) -> list[Record]:
        """Its result, if it is done."""
        with suppress(ResultsError):
            return read(self.file)
        return []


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


def _key(study: Study, params: Params, values: dict[str, Any], workload: Workload) -> str:
    """Changes with all that could change the measurement, and with nothing else."""
    code = [cell.source for cell in study.without("report").cells if cell.cell_type == "code"]
    chosen = {name: value for name, value in values.items() if name not in _NOT_MEASURED}
    modified = workload.path and (
        workload.origin(),
        workload.path.is_file() and workload.path.stat().st_mtime_ns,
    )
    facts = [
        chosen,
        str(workload),
        modified,
        repr(params.machine),
        versions(),
        source_hash(),
        code,
        params.triton,
        [fingerprint(spec, project_root()) for spec in params.own_kernels],
    ]
    if params.machine.kind == "cuda" and not params.tune_seconds:
        facts.append(tuning.read_table(torch.device(params.device)))
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode())
    return f"{workload.n}x{workload.k}-{digest.hexdigest()[:12]}"


def plan(study: Study, warn: Callable[[str], None] = warnings.warn) -> list[Job]:
    """Every check that can refuse a run happens here, before any job starts."""
    with study.blaming():
        chosen: dict[str, Params] = {}
        for device in _devices(study):
            params = Params.of(study.values | {"device": device})
            if chosen.setdefault(params.machine_name, params).machine != params.machine:
                raise ParamsError(
                    "name", "one name cannot hold two devices; choose one with DEVICE="
                )
        jobs = []
        for name, params in chosen.items():
            place = folder(params.outputs_path, name, study.name)
            params.check_figure(chosen)
            check_hardware(place, params.machine)
            values = study.values | params.model_dump(include=set(study.values))
            for workload in params.workloads:
                own = {"shapes": [str(workload)], "job": _key(study, params, values, workload)}
                title = f"{study.name} {params.device} {workload.label}"
                jobs.append(Job(study, title, place, values | own))
            for reason in params.unreachable:
                warn(f"{study.name} skips a model: {reason}")
    return jobs
