"""All that needs a GPU, most valuable first, within a time limit. It leaves one archive."""

import io
import json
import os
import re
import shutil
import subprocess
import time
import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import torch

from qkernels.atomic import write_atomically
from qkernels.bench.machine import describe, versions
from qkernels.kernels.gpu import tuning
from qkernels.results.store import (
    FINDING,
    RESULTS,
    ResultsError,
    check_hardware,
    gather,
    merge,
    read_all,
)
from qkernels.runner.params import ParamsError
from qkernels.runner.reports.study import REPORT
from qkernels.runner.steps import Step, read_steps

SUMMARY = "campaign.json"
_MEMBER = re.compile(rf"outputs/(\w[\w.+-]*)/(\w[\w.+-]*)/{re.escape(RESULTS)}")
_MOST_BYTES = 2**28
_CONFORMANCE = re.compile(
    rf"outputs/\w[\w.+-]*/conformance/({re.escape(REPORT)}|{re.escape(FINDING)})"
)


def _run(step: Step, outputs: Path, log: Path, root: Path, seconds: float) -> str:
    command, environment = step.arguments(outputs), os.environ | step.environment()
    if not shutil.which(command[0]):
        log.write_text(f"{command[0]} is not installed\n")
        return "skipped"
    with log.open("wb") as output:
        process = psutil.Popen(command, cwd=root, env=environment, stdout=output, stderr=output)
    try:
        return "failed" if process.wait(seconds) else "passed"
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
        kept = ("*.log", f"outputs/*/*/{RESULTS}", "outputs/*/conformance/*")
        for path in sorted(path for pattern in kept for path in folder.glob(pattern)):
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
    start, ending = time.monotonic(), ".rehearsal.work" if rehearsal else ".work"
    folder = archive.absolute().with_name(archive.name + ending)
    device = torch.device("cpu" if rehearsal else "cuda:0")
    machine = describe(str(device))
    summary: dict[str, Any] = {
        "rehearsal": rehearsal,
        "name": machine.slug,
        "machine": asdict(machine),
    }
    steps = read_steps(root, rehearsal)
    for name in set(only) - set(steps):
        raise ParamsError(name, f"the steps are {', '.join(steps)}", "--steps")
    folder.mkdir(parents=True, exist_ok=True)
    # A pass counts only for this machine and these kernels.
    record = folder / tuning.table_path(device).name
    done = json.loads(record.read_bytes()) if record.exists() else {}
    summary |= {"versions": versions(), "steps": done}
    passed = {name for name in done if done[name]["status"] == "passed"}
    waiting = [name for name in steps if (name in only if only else name not in passed)]
    waiting.sort(key=lambda name: not only and name in done)  # what has not run yet goes first
    failed = False
    while waiting and (left := start + seconds - time.monotonic()) > 0:
        name, began = waiting.pop(0), time.monotonic()
        log, limit = (
            folder / f"{name}.log",
            left if only else min(left, steps[name].share * seconds),
        )
        try:
            status = _run(steps[name], folder / "outputs", log, root, limit)
            counts = re.findall(
                r"(\d+) (passed|failed|skipped|errors?)\b", log.read_text(errors="replace")[-200:]
            )
            facts = {"status": status, "seconds": round(time.monotonic() - began)}
            done[name] = facts | {what: int(count) for count, what in counts}
            failed |= status == "failed"
            say(f"{name}: {status} after {facts['seconds']} s")
        finally:
            write_atomically(record, json.dumps(done).encode())
            _archive(folder, summary | {"tuning": tuning.read_table(device)}, archive)
    if waiting:
        say(f"Not reached: {', '.join(waiting)}. Run it again to go on.")
    return not failed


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
    for member in filter(_CONFORMANCE.fullmatch, members):
        write_atomically(outputs / member.removeprefix("outputs/"), members[member])
    _update_summary(outputs / name / SUMMARY, summary)  # the logs name folders, and stay out
    return list(found)
