"""All that needs a GPU, most valuable first, within a time limit. It leaves one archive."""

import io
import json
import os
import re
import subprocess
import sys
import time
import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import psutil
import torch

from qkernels.atomic import write_atomically
from qkernels.bench.machine import describe, free_bytes, versions
from qkernels.kernels.gpu import tuning
from qkernels.results.store import RESULTS, ResultsError, check_hardware, gather, merge, read_all
from qkernels.runner.params import ParamsError

SUMMARY = "campaign.json"
_MEMBER = re.compile(rf"outputs/(\w[\w.+-]*)/(\w[\w.+-]*)/{re.escape(RESULTS)}")
_MOST_BYTES = 2**28
_GPU_TESTS = [f"tests/test_{name}.py" for name in ("matmul", "gather", "triton", "exhibits")]
_WORKERS = 14
_JOB_BYTES = 8 * 2**30
_EXPERIMENTS = "moe_models,moe_map,batch_sweep,gemv_ladder,issue_reduction,fusion"
_WITHOUT_GEMLITE = "without: [gemlite]"
"""It tunes itself for each case, alone on the GPU, so it races only on the largest shape."""
_SURVEY = (
    f"{_WITHOUT_GEMLITE}, formats: [q1_0, q2_k, q3_k, q4_0, q4_k, q5_k, q6_k, q8_0, iq4_xs, nf4, "
    "mxfp4, nvfp4, mxfp8, affine4g64, uint4g128]"
)
_ONCE = "threads: [1], rounds: 1"
_TINY = {
    "gpu_race": f"{_ONCE}, m: [1], cache: hot, formats: [int4g128]",
    "moe_models": f"{_ONCE}, m: [1], cache: hot, formats: [q4_0], experts: 8, contenders: [triton]",
    "bit_scaling": f"{_ONCE}, m: [1], cache: hot, formats: [int4g128], contenders: [dot]",
    "format_survey": f"{_ONCE}, cache: hot, formats: [int4g128], contenders: [dot]",
}


class Step(NamedTuple):
    name: str
    until: float
    """The share of the time by which it must be over. What one leaves, the next may use."""
    arguments: list[str]
    many: bool = True
    """Whether it has a process on each core already, so that none should start threads or pools."""


def _steps(folder: Path, seconds: float, rehearsal: bool) -> list[Step]:
    workers = min(_WORKERS, describe("cpu").threads)
    jobs = 1 if rehearsal else max(1, min(workers, free_bytes("cuda:0") // _JOB_BYTES))

    def studies(names: str, settings: str = "", *arguments: str) -> list[str]:
        if rehearsal:
            names, arguments = names.partition(",")[0], ("--shapes", "256x128")
            settings = ", ".join(filter(None, [settings * ("tune" in settings), _TINY[names]]))
        everything = f"outputs: {json.dumps(str(folder / 'outputs'))}, timeout: 120, {settings}"
        device = ("--device", "cpu" if rehearsal else "cuda:0", "--parallel", str(jobs))
        command = ("-m", "qkernels.runner", "figures", "--no-report", "--study", names, *device)
        return [*command, "--set", everything, *arguments, *["--main"] * ("tune" not in settings)]

    which = "triton and global_scale" if rehearsal else "triton"
    tests = ["-m", "pytest", "-q", "--tb=short", "-n", str(workers * (not rehearsal)), "-k", which]
    tuned = f"tune_seconds: {1 if rehearsal else seconds / 20}, dtypes: [bfloat16]"
    largest = ("--shapes", "8192x8192")
    return [
        Step("conformance", 0.2, [*tests, *_GPU_TESTS]),
        Step("race", 0.45, studies("gpu_race", _WITHOUT_GEMLITE)),
        Step("experiments", 0.85, studies(_EXPERIMENTS, _WITHOUT_GEMLITE)),
        Step("tuning", 1, studies("gpu_race", tuned, *largest), many=False),
        Step("bit_scaling", 1, studies("bit_scaling", _WITHOUT_GEMLITE)),
        Step("format_survey", 1, studies("format_survey", _SURVEY, *largest), many=False),
    ]


def _run(step: Step, log: Path, root: Path, deadline: float) -> str:
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    if step.many:
        environment |= {"LOKY_MAX_CPU_COUNT": "1", "OMP_NUM_THREADS": "1"}
    with log.open("wb") as output:
        command = [sys.executable, *step.arguments]
        process = psutil.Popen(command, cwd=root, env=environment, stdout=output, stderr=output)
    try:
        return "failed" if process.wait(max(0, deadline - time.monotonic())) else "passed"
    except (psutil.TimeoutExpired, subprocess.TimeoutExpired):
        return "out of time"
    finally:
        with suppress(psutil.NoSuchProcess):  # kernels and workers have sessions of their own
            for member in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()


def _archive(folder: Path, summary: dict[str, Any], archive: Path) -> None:
    for jobs in folder.glob("outputs/*/*/jobs"):  # of a step that was killed
        gather(jobs.parent)
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as bundle:
        bundle.writestr(SUMMARY, json.dumps(summary, indent=1) + "\n")
        for path in sorted([*folder.glob("*.log"), *folder.glob(f"outputs/*/*/{RESULTS}")]):
            bundle.write(path, path.relative_to(folder).as_posix())
    write_atomically(archive, content.getvalue())


def run_campaign(
    root: Path,
    archive: Path,
    seconds: float,
    rehearsal: bool,
    say: Callable[[str], None],
    only: Collection[str] = (),
) -> bool:
    """Whether no step failed. Work goes on in a folder beside the archive, and resumes from it."""
    start, folder = time.monotonic(), archive.absolute().with_name(f"{archive.name}.work")
    device = torch.device("cpu" if rehearsal else "cuda:0")
    machine = describe(str(device))
    summary: dict[str, Any] = {
        "rehearsal": rehearsal,
        "name": machine.slug,
        "machine": asdict(machine),
    }
    summary |= {"versions": versions(), "steps": {}}
    steps = _steps(folder, seconds, rehearsal)
    for name in set(only) - {step.name for step in steps}:
        raise ParamsError(name, f"the steps are {', '.join(s.name for s in steps)}", "--steps")
    if only:
        steps = [step._replace(until=1) for step in steps if step.name in only]
    folder.mkdir(parents=True, exist_ok=True)
    for step in steps:
        began, log = time.monotonic(), folder / f"{step.name}.log"
        try:
            status = _run(step, log, root, start + step.until * seconds)
            counts = re.findall(
                r"(\d+) (passed|failed|skipped|errors?)\b", log.read_text(errors="replace")[-200:]
            )
            facts = {"status": status, "seconds": round(time.monotonic() - began)}
            summary["steps"][step.name] = facts | {what: int(count) for count, what in counts}
            say(f"{step.name}: {status} after {facts['seconds']} s")
        finally:
            _archive(folder, summary | {"tuning": tuning.read_table(device)}, archive)
    return all(step["status"] != "failed" for step in summary["steps"].values())


def _members(archive: Path) -> Iterator[tuple[str, bytes]]:
    try:
        with zipfile.ZipFile(archive) as bundle:
            if sum(member.file_size for member in bundle.infolist()) > _MOST_BYTES:
                raise ResultsError(f"{archive} unpacks to over {_MOST_BYTES >> 20} MiB")
            yield from ((name, bundle.read(name)) for name in bundle.namelist())
    except (OSError, zipfile.BadZipFile) as error:
        raise ResultsError(f"{archive} cannot be read as a campaign's archive: {error}") from error


def _update_summary(path: Path, summary: dict[str, Any]) -> None:
    """What an earlier campaign said of other steps and other tuned cases stays."""
    with suppress(OSError, ValueError, TypeError, AttributeError):
        old = json.loads(path.read_bytes())
        summary |= {key: old.get(key, {}) | summary.get(key, {}) for key in ("steps", "tuning")}
    write_atomically(path, (json.dumps(summary, indent=1) + "\n").encode())


def merge_campaign(archive: Path, outputs: Path) -> list[Path]:
    """The folders that gained results. Nothing is written unless all of the archive is sound."""
    members, found = dict(_members(archive)), {}
    try:
        summary = json.loads(members[SUMMARY])
        name, rehearsal = summary["name"], summary["rehearsal"]
    except (KeyError, ValueError, TypeError):
        raise ResultsError(f"{archive} has no readable {SUMMARY}") from None
    if rehearsal:
        raise ResultsError(f"{archive} is a rehearsal: an interpreter's times are not results")
    if not _MEMBER.fullmatch(f"outputs/{name}/study/{RESULTS}") or "/" in name:
        raise ResultsError(f"{archive} names its machine {name!r}, which cannot name a folder")
    with TemporaryDirectory() as scratch:
        for member, content in members.items():
            if match := _MEMBER.fullmatch(member):
                (copy := Path(scratch, RESULTS)).write_bytes(content)
                try:
                    found[outputs / match[1] / match[2]] = read_all(copy)
                except ResultsError as error:
                    raise ResultsError(
                        str(error).replace(str(copy), f"{archive}: {member}")
                    ) from None
    for place, results in found.items():
        for record in results.records:
            check_hardware(place, record.measurement.machine)
    for place, results in found.items():
        merge(place, results.records, results.runs)
    _update_summary(outputs / name / SUMMARY, summary)  # the logs name folders, and stay out
    return list(found)
