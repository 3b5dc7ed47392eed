"""`results.json`: its schema, and writes that lose nothing."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

from filelock import FileLock
from pydantic import TypeAdapter, ValidationError

from qkernels.atomic import write_atomically
from qkernels.bench.machine import Machine
from qkernels.bench.supervisor import Measurement

SCHEMA = 1
RESULTS = "results.json"
FINDING = "finding.txt"
"""A report's lead, for the index."""
TARGETS = "targets.txt"
"""A report's table of targets, for the terminal."""
_PACKAGE = Path(__file__).parents[1]
_NOT_MEASURING = ("plots", "results", "runner")


class ResultsError(ValueError):
    """A results file cannot be read, or must not be written."""


@dataclass(frozen=True)
class Record:
    created: datetime
    source: str
    """A hash of the code that measured."""
    measurement: Measurement

    def covers(self, other: "Record") -> bool:
        """Whether this is as new, and timed all that the other did with as many rounds."""
        mine, theirs = self._rounds(), other._rounds()
        return (
            self.created >= other.created
            and self._subject() == other._subject()
            and all(mine.get(case, -1) >= rounds for case, rounds in theirs.items())
        )

    def _subject(self) -> tuple[str, ...]:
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


def results_file(place: Path) -> Path:
    """A folder stands for its `results.json`."""
    return place if place.suffix == ".json" or place.is_file() else place / RESULTS


def job_file(place: Path, job: str) -> Path:
    return place / "jobs" / f"{job}.json"


def read(path: Path) -> list[Record]:
    """The records of a results file or a job's file. One that does not exist has none."""
    if not path.exists():
        return []
    try:
        content = json.loads(path.read_bytes())
        schema = content["schema"]
        if schema == SCHEMA:
            return _FILE.validate_python(content).records
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise ResultsError(f"{path} is damaged at {where}: {first['msg']}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise ResultsError(f"{path} is damaged: {error}") from error
    raise ResultsError(f"{path} has schema {schema}, and this release reads {SCHEMA}: upgrade")


def _write(path: Path, records: list[Record]) -> None:
    write_atomically(path, _FILE.dump_json(_File(SCHEMA, records), indent=1) + b"\n")


def check_hardware(place: Path, machine: Machine) -> list[Record]:
    """The folder's records, unless they are from other hardware."""
    records = read(results_file(place))
    for other in {record.measurement.machine for record in records} - {machine}:
        theirs, ours = (f"{m} and {m.cache_bytes >> 20} MiB of cache" for m in (other, machine))
        raise ResultsError(
            f"{results_file(place)} is from {theirs}, but this is {ours}; "
            "give these results a folder of their own with NAME="
        )
    return records


def merge(place: Path, new: Iterable[Record]) -> None:
    """Add records to `results.json`. An old one goes only when a new one covers it."""
    file = results_file(place)
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(file.with_suffix(".lock")):
        for record in new:
            records = check_hardware(place, record.measurement.machine)
            if not any(old.covers(record) for old in records):
                _write(file, [*(r for r in records if not record.covers(r)), record])


def recorded(measurements: Iterable[Measurement]) -> list[Record]:
    return [Record(datetime.now(UTC), source_hash(), one) for one in measurements]


def save(measurement: Measurement | Iterable[Measurement], place: Path, job: str = "") -> None:
    """Store measurements. With a `job`, also leave the file that tells the runner it is done."""
    records = recorded([measurement] if isinstance(measurement, Measurement) else measurement)
    if job:
        _write(job_file(place, job), records)
    merge(place, records)
