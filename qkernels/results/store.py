"""`results.json`: reading it, and writes that lose nothing."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import TypeAdapter, ValidationError

from qkernels.atomic import write_atomically
from qkernels.bench.machine import Machine
from qkernels.bench.supervisor import Measurement
from qkernels.garbage import no_collection
from qkernels.privacy import anonymous, without_folders
from qkernels.results.identity import source_hash
from qkernels.results.records import Record, Results, Run

SCHEMA = 1
RESULTS = "results.json"
FINDING = "finding.txt"
"""A report's lead, for the index."""
TARGETS = "targets.txt"
"""A report's table of targets, for the terminal."""
_PENDING, _STARTED = ".pending", ".run"
_FILE, _RUN = TypeAdapter(Results), TypeAdapter(Run)


class ResultsError(ValueError):
    """A results file cannot be read, or must not be written."""


class Unreadable(ResultsError):
    """It is damaged, or from a later release. It is left as it is."""


def places_of(outputs: Path, study: str) -> list[Path]:
    """The folders that have results, also those that a killed run has not merged."""
    found = sorted(outputs.glob(f"*/{study}"))
    return [p for p in found if (p / RESULTS).exists() or any(p.glob("jobs/*.json"))]


def results_file(place: Path) -> Path:
    """A folder stands for its `results.json`."""
    return place if place.suffix == ".json" or place.is_file() else place / RESULTS


def job_file(place: Path, job: str) -> Path:
    return place / "jobs" / f"{job}.json"


@no_collection()
def read_all(path: Path) -> Results:
    """A results file, or a job's file. One that does not exist is empty."""
    try:
        content = json.loads(path.read_bytes())
        schema = content["schema"]
        if schema == SCHEMA:
            return _FILE.validate_python(content)
    except FileNotFoundError:
        return Results(SCHEMA, [])
    except OSError as error:
        raise Unreadable(f"{path} cannot be read: {error.strerror}") from error
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise Unreadable(f"{path} is damaged at {where}: {first['msg']}") from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise Unreadable(f"{path} is damaged: {error}") from error
    raise Unreadable(
        f"{path} has schema {schema}, and this release reads {SCHEMA}: upgrade qkernels"
    )


def read(path: Path) -> list[Record]:
    return read_all(path).records


def _write(path: Path, results: Results) -> None:
    write_atomically(path, _FILE.dump_json(results, indent=1) + b"\n")


def _check_same(place: Path, machine: Machine, records: Iterable[Record]) -> None:
    for other in {record.measurement.machine for record in records} - {machine}:
        theirs, ours = (f"{m} and {m.cache_bytes >> 20} MiB of cache" for m in (other, machine))
        raise ResultsError(
            f"{results_file(place)} is from {theirs}, but this is {ours}; "
            "give these results a folder of their own with NAME="
        )


def check_hardware(place: Path, machine: Machine) -> None:
    """That the folder has no records from other hardware."""
    _check_same(place, machine, read(results_file(place)))


def _with_runs(old: list[Run], new: Sequence[Run]) -> list[Run]:
    """A run that only repeats the latest one changes nothing."""
    runs = list(old)
    for run in sorted(new, key=lambda run: run.started):
        if not runs or replace(run, started=runs[-1].started) != runs[-1]:
            runs = sorted([*(r for r in runs if r != run), run], key=lambda run: run.started)
    return runs


def _pruned(results: Results, new: list[Record]) -> Results:
    """An old record goes if a new one covers it, unless a report of another run still shows it."""
    reported = [results.main, *(one for one in results.others.values() if not one.run.full)]
    needed = {id(record) for one in filter(None, reported) for record in one.records}
    subjects = defaultdict(list)
    for record in new:
        subjects[record.subject].append(record)

    def goes(old: Record) -> bool:
        return any(
            record is not old
            and (record.job == old.job or id(old) not in needed)
            and record.covers(old)
            for record in subjects.get(old.subject, ())
        )

    kept = Results(SCHEMA, [record for record in results.records if not goes(record)], results.runs)
    latest = {one.run.id: one.run for one in kept.measured}
    wanted = [*latest.values(), *results.runs[-1:], kept.main and kept.main.run]
    return replace(kept, runs=[run for run in results.runs if any(run is one for one in wanted)])


def merge(place: Path, records: Iterable[Record], runs: Sequence[Run] = ()) -> None:
    """Add to `results.json`."""
    file, given = results_file(place), {(r.job, r.created, r.subject): r for r in records}
    if not given and not (runs and file.exists()):
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(file.with_suffix(".lock")):
        old = read_all(file)
        for record in old.records:
            given.pop((record.job, record.created, record.subject), None)
        new, every = list(given.values()), _with_runs(old.runs, runs)
        if new:
            _check_same(place, new[0].measurement.machine, [*old.records, *new])
        if new or every != old.runs:
            _write(file, _pruned(Results(SCHEMA, [*old.records, *new], every), new))


def announce_run(place: Path, run: Run) -> None:
    """Before its jobs start, in case it is killed."""
    write_atomically(job_file(place, run.id).with_suffix(_STARTED), _RUN.dump_json(run))


def announce(place: Path, job: str, parameters: Mapping[str, Any]) -> None:
    """Before a job starts. The note stays until its result is in `results.json`."""
    note = {"parameters": parameters, "source": source_hash()}
    write_atomically(job_file(place, job).with_suffix(_PENDING), json.dumps(note).encode())


def gather(place: Path, also: Iterable[Record] = (), runs: Sequence[Run] = ()) -> None:
    """Merge what jobs have left, also those of a run that was killed.

    A job writes only its own file: merging each by itself would take the square of their number.
    """
    notes, records, started = [], list(also), list(runs)
    for note in place.glob(f"jobs/*{_PENDING}"):
        with suppress(Unreadable):  # that job runs again
            if found := read(note.with_suffix(".json")):
                notes.append(note)
                records += found
    for note in place.glob(f"jobs/*{_STARTED}"):
        with suppress(OSError, ValidationError):
            started.append(_RUN.validate_json(note.read_bytes()))
            notes.append(note)
    merge(place, sorted(records, key=lambda record: record.created), started)
    for note in notes if results_file(place).exists() else ():
        note.unlink(missing_ok=True)


def _shareable(done: Measurement) -> Measurement:
    """Kernels and libraries say what they like, and often where they lie."""
    races = [
        [replace(c, reason=anonymous(c.reason), detail=without_folders(c.detail)) for c in race]
        for race in done.races
    ]
    model = done.model and replace(done.model, notes=list(map(anonymous, done.model.notes)))
    return replace(done, races=races, model=model)


def recorded(measurements: Iterable[Measurement], source: str = "", **more: Any) -> list[Record]:
    source = source or source_hash()
    return [Record(datetime.now(UTC), source, _shareable(one), **more) for one in measurements]


def save(measurements: Iterable[Measurement], place: Path, job: str = "") -> None:
    note = job_file(place, job).with_suffix(_PENDING)
    if job and note.exists():
        records = recorded(measurements, job=job, **json.loads(note.read_bytes()))
        _write(job_file(place, job), Results(SCHEMA, records))
    else:
        merge(place, recorded(measurements))
