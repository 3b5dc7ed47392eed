"""`results.json`: its schema, and writes that lose nothing."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import AwareDatetime, TypeAdapter, ValidationError

from qkernels.atomic import write_atomically
from qkernels.bench.machine import Machine
from qkernels.bench.supervisor import Measurement
from qkernels.garbage import no_collection

SCHEMA = 1
RESULTS = "results.json"
FINDING = "finding.txt"
"""A report's lead, for the index."""
TARGETS = "targets.txt"
"""A report's table of targets, for the terminal."""
_PENDING = ".pending"
_PACKAGE = Path(__file__).parents[1]
_NOT_MEASURING = ("plots", "results", "runner")


class ResultsError(ValueError):
    """A results file cannot be read, or must not be written."""


class Unreadable(ResultsError):
    """It is damaged, or from a later release. It is left as it is."""


@dataclass(frozen=True)
class Record:
    created: AwareDatetime
    source: str
    """A hash of the code that measured."""
    measurement: Measurement
    parameters: dict[str, Any] = field(default_factory=dict)
    """Its job's, with no folder in them."""

    def covers(self, other: "Record") -> bool:
        """Whether this is as new, and timed all that the other did with as many rounds."""
        if self.created < other.created or self.subject != other.subject:
            return False
        mine = self._rounds()
        return all(mine.get(case, -1) >= rounds for case, rounds in other._rounds().items())

    @property
    def subject(self) -> tuple[str, ...]:
        return self.measurement.shape, self.measurement.origin, self.measurement.cache

    def _rounds(self) -> dict[tuple[object, ...], int]:
        cases = (case for race in self.measurement.races for case in race)
        return {(c.contender, c.format, c.dtype, c.m, c.threads): len(c.samples) for c in cases}


@dataclass(frozen=True)
class _File:
    schema: int
    records: list[Record]


_FILE = TypeAdapter(_File)


@cache
def source_hash() -> str:
    digest = hashlib.sha256()
    for path in sorted(_PACKAGE.rglob("*.py")):
        if path.relative_to(_PACKAGE).parts[0] not in _NOT_MEASURING:
            digest.update(path.read_text("utf-8").encode())
    return digest.hexdigest()[:12]


def folder(outputs: Path, machine: str, study: str) -> Path:
    return outputs / machine / study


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
def read(path: Path) -> list[Record]:
    """The records of a results file or a job's file. One that does not exist has none."""
    try:
        content = json.loads(path.read_bytes())
        schema = content["schema"]
        if schema == SCHEMA:
            return _FILE.validate_python(content).records
    except FileNotFoundError:
        return []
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


def _write(path: Path, records: list[Record]) -> None:
    write_atomically(path, _FILE.dump_json(_File(SCHEMA, records), indent=1) + b"\n")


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


def merge(place: Path, new: Iterable[Record]) -> None:
    """Add records to `results.json`. An old one goes only when a new one covers it."""
    if not (new := list(new)):
        return
    file = results_file(place)
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(file.with_suffix(".lock")):
        records, subjects = read(file), defaultdict(list)
        _check_same(place, new[0].measurement.machine, [*records, *new])
        for record in records:
            subjects[record.subject].append(record)
        for record in new:
            alike = subjects[record.subject]
            if not any(old.covers(record) for old in alike):
                alike[:] = [*(old for old in alike if not record.covers(old)), record]
        kept = [record for alike in subjects.values() for record in alike]
        if set(map(id, kept)) != set(map(id, records)):
            _write(file, kept)


def announce(place: Path, job: str, parameters: Mapping[str, Any]) -> None:
    """Before a job starts. The note stays until its result is in `results.json`."""
    write_atomically(job_file(place, job).with_suffix(_PENDING), json.dumps(parameters).encode())


def gather(place: Path, also: Iterable[Record] = ()) -> None:
    """Merge what jobs have left, also those of a run that was killed.

    A job writes only its own file: merging each by itself would take the square of their number.
    """
    notes, records = [], list(also)
    for note in place.glob(f"jobs/*{_PENDING}"):
        with suppress(Unreadable):  # that job runs again
            if found := read(note.with_suffix(".json")):
                notes.append(note)
                records += found
    merge(place, sorted(records, key=lambda record: record.created))
    for note in notes:
        note.unlink(missing_ok=True)


def recorded(measurements: Iterable[Measurement], **more: Any) -> list[Record]:
    return [Record(datetime.now(UTC), source_hash(), one, **more) for one in measurements]


def save(measurement: Measurement | Iterable[Measurement], place: Path, job: str = "") -> None:
    """Store measurements. Those of a `job` go to its own file, which says that it is done."""
    several = [measurement] if isinstance(measurement, Measurement) else measurement
    note = job_file(place, job).with_suffix(_PENDING)
    if job and note.exists():
        _write(job_file(place, job), recorded(several, parameters=json.loads(note.read_bytes())))
    else:
        merge(place, recorded(several))
