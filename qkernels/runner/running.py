"""Workers that share out jobs. One claims a job by locking a file, and knows no other.

So it is the same for the GPUs of one run, for two runs at once, and for the nodes of a cluster.
"""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.pool import ThreadPool
from pathlib import Path

from filelock import FileLock, Timeout
from tqdm import tqdm

from qkernels.bench.sharing import alone_on
from qkernels.results.records import Record
from qkernels.results.store import ResultsError, announce_run, gather
from qkernels.runner.execute import NotebookFailed
from qkernels.runner.jobs import Job, by_place, superseded

Say = Callable[[str], None]


class _Progress:
    def __init__(self, jobs: Sequence[Job]) -> None:
        self.records = {job.file: job.records() for job in jobs}
        self.failures: dict[Path, str] = {}
        done = sum(map(bool, self.records.values()))
        self.progress = tqdm(total=len(self.records), initial=done, unit="job")

    def open(self, job: Job) -> bool:
        return not self.records[job.file] and job.file not in self.failures

    def work(self, device: str, jobs: Sequence[Job]) -> None:
        """First all that nobody has claimed. Then it waits for the rest, in case a worker died."""
        for patience in (0, -1):
            for job in (job for job in jobs if device in job.devices and self.open(job)):
                job.file.parent.mkdir(parents=True, exist_ok=True)
                claim = FileLock(job.file.with_suffix(".lock"), patience)
                with suppress(Timeout), alone_on(device), claim:
                    if self.open(job):
                        self._settle(job, device)

    def _settle(self, job: Job, device: str) -> None:
        self.progress.set_postfix_str(job.title)
        try:
            if not (records := job.records()):
                job.execute(device)
            self.records[job.file] = records or job.records()
            if self.open(job):
                raise NotebookFailed("the notebook ended without saving a result")
        except NotebookFailed as error:
            notebook = os.path.relpath(job.file.with_suffix(".ipynb"))
            self.failures[job.file] = f"{job.title}: {error} (see {notebook})"
        self.progress.update()


def _lost_cases(job: Job, records: Iterable[Record], warn: Say) -> Iterator[str]:
    """Our own kernels that were wrong or failed. A peer's mishap is only a warning."""
    cases = [case for record in records for race in record.measurement.races for case in race]
    if busy := sum(case.disturbed for case in cases):
        warn(
            f"{job.title}: a busy machine disturbed {busy} of its cases; FORCE=1 measures it again"
        )
    lines = {
        f"{job.title}: {case.contender} on {case.format}, {case.status}: {case.reason}": case.ours
        for case in cases
        if case.status in ("wrong", "failed") or (case.over_bound and case.guest)
    }
    for line, ours in lines.items():
        if ours:
            yield line
        else:
            warn(line)


def _forget(jobs: Sequence[Job], stale_before: float) -> None:
    """The files of jobs to measure again. With them gone, a run that is stopped resumes rightly.

    Their results stay in `results.json`.
    """
    for place in by_place(jobs):
        gather(place)
    now, outdated = time.time(), superseded(jobs)
    for job in jobs:
        with suppress(FileNotFoundError):
            if job.file.stat().st_mtime < (now if job.file in outdated else stale_before):
                job.file.unlink()


def run(jobs: Sequence[Job], warn: Say, stale_before: float = 0, parallel: int = 1) -> list[str]:
    """Do what is not done, or was done before a time. The result says what failed.

    Each GPU has `parallel` workers. The CPU's jobs come after theirs, which need cores too.
    """
    _forget(jobs, stale_before)
    for place, (first, *_) in by_place(jobs).items():
        announce_run(place, first.run)
    state, failures = _Progress(jobs), []
    gpus = [*dict.fromkeys(d for job in jobs for d in job.devices if d != "cpu")] * parallel
    try:
        with state.progress, ThreadPool(max(1, len(gpus))) as pool:
            pool.map(lambda device: state.work(device, jobs), gpus, chunksize=1)
            state.work("cpu", jobs)
    finally:
        for place, own in by_place(jobs).items():
            try:
                records = [record for job in own for record in state.records[job.file]]
                gather(place, records, [own[0].run])
            except ResultsError as error:
                failures.append(str(error))
    lost = (line for job in jobs for line in _lost_cases(job, state.records[job.file], warn))
    return [*state.failures.values(), *failures, *lost]
