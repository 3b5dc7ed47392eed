"""The same jobs on Slurm. Each task is a worker that plans for its own node, and claims jobs.

So the submitting machine needs no GPU, a task that is requeued just goes on, and 10,000 jobs are
as many tasks as there are workers.
"""

import os
import shutil
import subprocess
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import submitit
import torch
from pydantic import AfterValidator, BeforeValidator, Field, ValidationError

from qkernels.bench.machine import unseen_gpu
from qkernels.runner.jobs import plan_all
from qkernels.runner.params import (
    MAY_BE_BLANK,
    OutOfReach,
    Params,
    ParamsError,
    Strict,
    first_fault,
)
from qkernels.runner.running import Say, run
from qkernels.runner.study import COMMAND_LINE, Study
from qkernels.runner.yaml import parse_yaml, yaml_files

FETCHED_WEIGHTS = 10**10
"""The weights of a larger model are not downloaded unasked, for nodes whose memory is unknown."""
_REQUEUES = 50
_KINDS = {"cpu": "cpu", "gpu": "gpus"}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "cpu": {"exclusive": True, "mem": 0},  # all of the node's memory
    "gpu": {"gpus_per_node": 1, "cpus_per_task": 4},
}
_IN_PLACE_OF = {"mem": ("mem_per_cpu", "mem_per_gpu"), "gpus_per_node": ("gres", "gpus")}


def _options(given: dict[str, Any]) -> dict[str, Any]:
    """As submitit spells them."""
    options = {key.lstrip("-").replace("-", "_"): value for key, value in given.items()}
    for key, value in options.items():
        if not key.replace("_", "").isalnum() or "\n" in str(value):
            raise ValueError(f"{key!r}: {value!r} is no option of sbatch")
        if key in ("array", "output", "error"):
            raise ValueError(f"qkernels sets {key} itself")
    return options


Options = Annotated[dict[str, str | int | float | bool], MAY_BE_BLANK, AfterValidator(_options)]
Lines = Annotated[
    list[str], BeforeValidator(lambda v: v.splitlines() if type(v) is str else v or [])
]


class Cluster(Strict):
    workers: Annotated[int, Field(gt=0, le=1000)] = 1
    sbatch: Options = {}
    setup: Lines = []
    cpu: Options = {}
    gpu: Options = {}
    python: str = ""

    @classmethod
    def load(cls, root: Path, name: str) -> "Cluster":
        """`params/clusters/<name>.yaml`, or a file."""
        named = yaml_files(root / "params/clusters").get(name, Path(f"{name}.yaml"))
        file = name if Path(name).suffix else f"params/clusters/{named.name}"
        try:
            cluster = cls.model_validate(parse_yaml((root / file).read_bytes(), file) or {})
        except OSError as error:
            raise ParamsError(
                "cluster", f"cannot read {file}: {error.strerror}", COMMAND_LINE
            ) from None
        except ValidationError as error:
            raise ParamsError(*first_fault(error, cls.model_fields), file) from None
        if (cpu := cluster.options("cpu")).get("exclusive") is not True or "oversubscribe" in cpu:
            raise ParamsError("exclusive", "timing a CPU takes a node to itself", file)
        return cluster

    def options(self, kind: str) -> dict[str, Any]:
        given = self.sbatch | getattr(self, kind)
        usual = {
            k: v for k, v in _DEFAULTS[kind].items() if not given.keys() & _IN_PLACE_OF.get(k, ())
        }
        every = {"job_name": f"qkernels-{kind}", "time": 120, "requeue": True} | usual | given
        return {key: value for key, value in every.items() if value is not False}

    def kinds(self, study: Study) -> list[str]:
        """ "auto" is those that the file has a section for, or else the CPU."""
        asked = study.values["device"]
        names = {
            str(n).strip().lower()
            for n in (asked if type(asked) is list else str(asked).split(","))
        }
        if unknown := names - {"auto", "cpu", "gpus", "cuda"}:
            raise ParamsError("device", f"on a cluster it is auto, cpu or gpus, not {min(unknown)}")
        offered = {*_KINDS} & self.model_fields_set or {"cpu"}
        named = {"cpu" if name == "cpu" else "gpu" for name in names - {"auto"}}
        wanted = named & offered if study.sources["device"] != COMMAND_LINE else named
        wanted |= offered if "auto" in names else set()
        barred = {"cpu": study.needs_gpu, "gpu": study.needs_cpu}
        return [kind for kind in _KINDS if kind in wanted and not barred[kind]]


@dataclass(frozen=True)
class Worker:
    root: Path
    kind: str
    studies: list[Study]
    stale_before: float
    parallel: int

    def __call__(self) -> tuple[list[str], list[str]]:
        """On a node. The failures, and the warnings."""
        os.chdir(self.root)
        warnings: list[str] = []
        if self.kind == "gpu" and not torch.cuda.is_available():
            return [unseen_gpu() or "a node that was asked for a GPU has none"], warnings
        here = [replace(s, values=s.values | {"device": _KINDS[self.kind]}) for s in self.studies]
        try:
            jobs, failures = plan_all(here, warnings.append)
            return failures + run(jobs, warnings.append, self.stale_before, self.parallel), warnings
        except ValueError as error:
            return [f"on a node: {error}"], warnings

    def checkpoint(self) -> Any:
        """submitit calls this before the time limit. All that is done is on disk."""
        return submitit.helpers.DelayedSubmission(self)


def _prepare(study: Study, fetch: bool, warn: Say) -> list[str]:
    """Checks all but the hardware, and downloads for nodes that cannot. Gives the jobs' labels."""
    with study.blaming():
        params = Params.of(study.values | {"device": "cpu"})
        labels = (
            [s.name for s in params.sources] if params.models else [w.label for w in params.weights]
        )
        wants_weights = fetch and params.models and (params.content or "text" not in study.values)
    for reason in params.unreachable:
        warn(f"{study.name} skips a model: {reason}")
    for source in params.sources if wants_weights else ():
        if sum(p.numel() for p in source.skeleton().parameters()) <= FETCHED_WEIGHTS:
            try:
                source.weights()
                source.tokenizer()
            except (OSError, ValueError) as error:
                warn(f"{study.name}: {error}")
    return labels


def _wait(ids: set[str], say: Say) -> None:
    """submitit asks sacct, which not every cluster has. A task may wait for ever: this says why."""
    query = ["squeue", "--me", "--noheader", "--array", "--format=%F %T (%r)"]
    start, before = time.monotonic(), ""
    while True:
        time.sleep(min(30, 0.5 + (time.monotonic() - start) / 30))
        queue = subprocess.run(query, capture_output=True, text=True, check=False)
        rows = (line.partition(" ") for line in queue.stdout.splitlines())
        states = Counter(state.removesuffix(" (None)") for job, _, state in rows if job in ids)
        if not queue.returncode and not states:
            return
        now = queue.stderr.strip() or ", ".join(f"{n} {state}" for state, n in states.items())
        if now != before:
            say(before := now)


def _outcome(task: Any, warn: Say) -> list[str]:
    """Of a task that has left the queue."""
    if not task.paths.result_pickle.exists():
        cause = "was cancelled, or did not start"
    elif (done := submitit.core.utils.pickle_load(task.paths.result_pickle))[0] == "error":
        cause = f"failed: {done[1].strip().splitlines()[-1]}"
    else:
        failures, warnings = done[1]
        for line in warnings:
            warn(line)
        return list(failures)
    return [f"Slurm's job {task.job_id} {cause} (see {os.path.relpath(task.paths.stderr)})"]


def submit(
    cluster: Cluster,
    root: Path,
    studies: Sequence[Study],
    say: Say,
    warn: Say,
    dry_run: bool = False,
    stale_before: float = 0,
    parallel: int = 1,
) -> list[str]:
    """Run the studies, and wait for them. The result says what failed."""
    work, counts, lost = {kind: list[Study]() for kind in _KINDS}, dict.fromkeys(_KINDS, 0), []
    for study in (study for study in studies if cluster.kinds(study)):
        try:
            labels = _prepare(study, not dry_run, warn)
        except OutOfReach as error:
            lost.append(error)
            warn(f"{study.name} skips a model: {error.cause}")
            continue
        for kind in cluster.kinds(study):
            work[kind].append(study)
            counts[kind] += len(labels)
            if dry_run:
                say("\n".join(f"for a node  {study.name} {kind} {label}" for label in labels))
    if not any(counts.values()):
        raise lost[0] if lost else ParamsError("device", "no study runs on this cluster's devices")
    if dry_run:
        return []
    if not shutil.which("sbatch"):
        raise ParamsError(
            "cluster", "there is no sbatch here; run this on a login node", COMMAND_LINE
        )

    logs, tasks = Params.of(studies[0].values | {"device": "cpu"}).outputs_path / ".slurm", []
    for kind in filter(counts.__getitem__, _KINDS):
        executor = submitit.SlurmExecutor(logs, _REQUEUES, python=cluster.python or None)
        executor.update_parameters(
            additional_parameters=cluster.options(kind),
            setup=["export HF_HUB_OFFLINE=1", *cluster.setup],
            array_parallelism=cluster.workers,
            srun_args=["--cpu-bind=none"],
        )
        worker = Worker(root, kind, work[kind], stale_before, parallel)
        try:
            tasks += executor.submit_array([worker] * min(cluster.workers, counts[kind]))
        except submitit.core.utils.FailedJobError as error:
            for task in tasks:
                task.cancel(check=False)
            raise ParamsError("sbatch", str(error).strip(), f"the cluster's {kind} jobs") from None
    ids = {task.job_id.partition("_")[0] for task in tasks}
    say(
        f"submitted {len(tasks)} workers as Slurm's {' '.join(sorted(ids))}; their logs are in "
        f"{os.path.relpath(logs)}. They go on if you stop this, and `qkernels report` then draws."
    )
    _wait(ids, say)
    return list(dict.fromkeys(line for task in tasks for line in _outcome(task, warn)))
