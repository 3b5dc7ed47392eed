"""What `results.json` holds: records of measurements, and the runs that they belong to."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from pydantic import AwareDatetime

from qkernels.bench.cases import Case
from qkernels.bench.supervisor import Measurement
from qkernels.results.identity import digest

SUBJECTS = ("shapes", "models")
"""A study has one of these parameters, and a job for each of its values."""


@dataclass(frozen=True)
class Record:
    created: AwareDatetime
    source: str
    """A hash of the package's measuring code."""
    measurement: Measurement
    parameters: dict[str, Any] = field(default_factory=dict)
    """Its job's, with no folder in them."""
    job: str = ""
    """Names all that its times depend on: parameters, code, libraries, machine and weights."""

    @property
    def subject(self) -> tuple[str, ...]:
        return self.measurement.shape, self.measurement.origin, self.measurement.cache

    @property
    def cases(self) -> dict[tuple[object, ...], Case]:
        found = (case for race in self.measurement.races for case in race)
        return {(*self.subject, c.contender, c.format, c.dtype, c.m, c.threads): c for c in found}

    def covers(self, other: "Record") -> bool:
        """Whether this is as new, and timed all that the other did with as many rounds."""
        mine = self.cases
        return self.created >= other.created and all(
            key in mine and len(mine[key].samples) >= len(case.samples)
            for key, case in other.cases.items()
        )


@dataclass(frozen=True)
class Run:
    """One command's, or one notebook's, measuring of a study. A report shows one run."""

    started: AwareDatetime
    parameters: dict[str, Any]
    """Empty if they are unknown."""
    jobs: list[str]
    full: bool
    """Whether it asked for all the cases of the params file."""

    @property
    def id(self) -> str:
        """Runs with equal parameters share it, and the latest stands for them."""
        return digest(self.parameters or self.started)[:8]


class RunRecords(NamedTuple):
    run: Run
    records: list[Record]


def _implied_run(records: list[Record], full: bool) -> RunRecords:
    parameters = dict(records[0].parameters)
    for key in parameters.keys() & SUBJECTS:
        parameters[key] = [*dict.fromkeys(s for r in records for s in r.parameters.get(key, ()))]
    return RunRecords(Run(records[0].created, parameters, [], full), records)


def _implied_runs(records: list[Record]) -> Iterator[RunRecords]:
    """Records from before runs were stored, or saved without one.

    Those of equal code and parameters are one run, until a case of ours is measured again.
    """
    groups: list[tuple[list[Record], set[object]]] = []
    latest: dict[str, int] = {}
    for record in records:
        shared = {k: v for k, v in record.parameters.items() if k not in SUBJECTS}
        ours = {key for key, case in record.cases.items() if case.ours}
        key = digest(record.source, shared)
        if key not in latest or not groups[latest[key]][1].isdisjoint(ours):
            latest[key] = len(groups)
            groups.append(([], set()))
        groups[latest[key]][0].append(record)
        groups[latest[key]][1].update(record.cases)
    most = 0
    for group, cases in groups:
        yield _implied_run(group, len(cases) >= most)
        most = max(most, len(cases))


@dataclass(frozen=True)
class Results:
    """One study's, on one machine."""

    schema: int
    records: list[Record]
    runs: list[Run] = field(default_factory=list)

    @cached_property
    def measured(self) -> list[RunRecords]:
        """The runs that have any record, oldest first."""
        by_job = defaultdict(list)
        for record in sorted(self.records, key=lambda record: record.created):
            by_job[record.job].append(record)
        known = (RunRecords(run, [r for job in run.jobs for r in by_job[job]]) for run in self.runs)
        every = [*_implied_runs(by_job[""]), *(one for one in known if one.records)]
        return sorted(every, key=lambda one: one.run.started)

    @property
    def main(self) -> RunRecords | None:
        """The latest full run, or else the latest. Its report is the study's."""
        return next(reversed([one for one in self.measured if one.run.full] or self.measured), None)

    @property
    def others(self) -> dict[str, RunRecords]:
        """By their ids, the runs that have a report of their own."""
        latest = {one.run.id: one for one in self.measured}
        return {key: one for key, one in latest.items() if one is not self.main}
