"""A notebook sees one run: it saves into it, loads only it, and draws into its folder.

Its `p.outputs_path` carries the run, and `folder` hands it on to the study's folder.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self
from uuid import uuid4

from qkernels.bench.supervisor import Measurement
from qkernels.results import store
from qkernels.results.identity import digest
from qkernels.results.records import Record, Results, Run, RunRecords

MAIN, RUNS = "main", "runs"
NOTE = "Note: "


def page_folder(place: Path, run_id: str) -> Path:
    """Where a run's report and figures go."""
    return place if run_id == MAIN else place / RUNS / run_id


@dataclass
class View:
    machine: str
    run_id: str = MAIN
    """Of the stored run that a report shows."""
    begin: Callable[[str], Run] | None = None
    """In a notebook that runs by itself: starts its run of the study with this name."""
    runs: dict[str, Run] = field(default_factory=dict)

    def choose(self, results: Results, study: str) -> RunRecords | None:
        """A notebook that has measured nothing shows the main run."""
        own = self.runs[study].jobs if study in self.runs else None
        found = [one for one in results.measured if own and one.run.jobs == own]
        return found[-1] if found else results.others.get(self.run_id, results.main)


if TYPE_CHECKING:
    _Path = Path
else:
    _Path = type(Path())  # before Python 3.12, Path itself cannot have subclasses


class Viewed(_Path):
    """The outputs, or a run's folder in them. A path that is made from it has no view."""

    view: View | None = None
    place: Path
    """Where the results are stored."""

    @classmethod
    def of(cls, path: Path, view: View, place: Path) -> Self:
        viewed = cls(path)
        viewed.view, viewed.place = view, Path(place)
        return viewed


def view_of(path: str | Path) -> View | None:
    return path.view if isinstance(path, Viewed) else None


def _place_of(path: Path) -> Path:
    return path.place if isinstance(path, Viewed) and path.view else path


def folder(outputs: Path, machine: str, study: str) -> Path:
    """A study's, to save to and to draw in. A narrowed run's figures have a folder of their own."""
    place, view = Path(outputs, machine, study), view_of(outputs)
    if not view or view.machine != machine:
        return place
    run_id = view.run_id
    if view.begin:
        run = view.runs[study] = view.runs.get(study) or view.begin(study)
        main = store.read_all(store.results_file(place)).main
        run_id = run.id if main and main.run.full and not run.full else MAIN
    return Viewed.of(page_folder(place, run_id), view, place)


def shown(here: Path) -> tuple[Results, RunRecords | None]:
    """All that a study's folder has, and the run that it shows."""
    place, view = _place_of(here), view_of(here)
    results = store.read_all(store.results_file(place))
    return results, view.choose(results, place.name) if view else results.main


def save(measurement: Measurement | Iterable[Measurement], place: Path, job: str = "") -> None:
    """Store measurements. Those of a `job` go to its own file, which says that it is done."""
    several = [measurement] if isinstance(measurement, Measurement) else list(measurement)
    if not (isinstance(place, Viewed) and place.view and place.view.begin):
        return store.save(several, _place_of(place), job)
    # A cell that is run again may have been edited, so its new records replace all its old ones.
    runs, study = place.view.runs, place.place.name
    subject = digest([(one.shape, one.origin, one.cache) for one in several])[:8]
    job, run = f"{subject}-{uuid4().hex[:12]}", runs[study]
    runs[study] = replace(run, jobs=[*(j for j in run.jobs if not j.startswith(subject)), job])
    records = store.recorded(several, parameters=run.parameters, job=job)
    store.merge(
        place.place, records, [replace(runs[study], started=records[0].created)] * bool(records)
    )


def _broken(records: Iterable[Record]) -> Counter[str]:
    cases = (case for record in records for case in record.cases.values())
    return Counter(
        c.contender for c in cases if (c.ours or c.guest) and c.status in ("wrong", "failed")
    )


def _cases(count: int) -> str:
    return f"{count} case{'s' * (count != 1)}"


def _caveats(results: Results, one: RunRecords) -> Iterator[str]:
    run, records = one
    for name, count in _broken(records).items():
        yield f"{name} was wrong or failed in {_cases(count)}, and has no time there."
    if busy := sum(case.disturbed for record in records for case in record.cases.values()):
        yield f"the findings leave out {_cases(busy)} that a busy machine disturbed."
    if lacking := set(run.jobs) - {record.job for record in records}:
        yield f"{len(lacking)} of this run's {len(run.jobs)} jobs gave no result."
    names = {case.contender for record in records for case in record.cases.values()}
    later: dict[str, str] = {}
    for other, newer in (other for other in results.measured if other.run.started > run.started):
        broken = _broken(newer)
        for name in names & {case.contender for r in newer for case in r.cases.values()}:
            later[name] = f"{other.started:%Y-%m-%d}" if name in broken else ""
    for name, day in sorted(later.items()):
        if day:
            yield f"a later run, on {day}, found {name} wrong or failing."
    last = max(results.runs, key=lambda run: run.started, default=run)
    if last.started > results.measured[-1].run.started:
        yield f"the latest run, on {last.started:%Y-%m-%d}, gave no result."


def notes(results: Results, one: RunRecords | None) -> list[str]:
    """What a reader must know before a run's findings."""
    return [NOTE + caveat for caveat in _caveats(results, one)] if one else []
