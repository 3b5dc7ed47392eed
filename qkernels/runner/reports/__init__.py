"""What is shared: a page and a summary for each study and machine, and an index of them all."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from qkernels.bench.machine import describe
from qkernels.bench.sharing import alone_on
from qkernels.results.records import Results
from qkernels.results.store import TARGETS, ResultsError, gather, read_all, results_file
from qkernels.results.views import MAIN, NOTE, notes
from qkernels.runner.execute import NotebookFailed
from qkernels.runner.reports.index import write_index
from qkernels.runner.reports.study import REPORT, check_inside, finding_of, render
from qkernels.runner.study import Study


def _main_is_current(place: Path, results: Results) -> bool:
    """Whether its page is there, has its records, and says what later runs have found."""
    if not (place / REPORT).exists() or not results.main:
        return False
    said = [line for line in finding_of(place).splitlines() if line.startswith(NOTE)]
    newest = max(record.created for record in results.main.records).timestamp()
    return said == notes(results, results.main) and newest < (place / REPORT).stat().st_mtime


def _pages(place: Path, results: Results, run_id: str | None) -> list[str]:
    if run_id is None:
        return [MAIN, *results.others]
    if run_id not in results.others:
        return [MAIN]
    return [run_id, *[MAIN] * (not _main_is_current(place, results))]


def _draw(study: Study, place: Path, run_id: str | None) -> tuple[list[Path], list[str]]:
    written, failures = [], []
    try:
        check_inside(place)
        gather(place)
        results = read_all(results_file(place))
        for page in _pages(place, results, run_id):
            try:
                written.append(render(study, place, results, page))
            except NotebookFailed as error:
                failures.append(str(error))
    except ResultsError as error:
        failures.append(str(error))
    return written, [f"the report in {os.path.relpath(place)}: {cause}" for cause in failures]


def publish(
    places: Mapping[Path, Study], say: Callable[[str], None], runs: Mapping[Path, str]
) -> list[str]:
    """Write the reports and the index: of a place's run in `runs`, or else of all its runs.

    The result says what failed.
    """
    failures: list[str] = []
    if not places:
        return failures
    with alone_on("cpu"):
        with ThreadPoolExecutor(describe("cpu").threads) as pool:
            drawn = list(pool.map(_draw, places.values(), places, map(runs.get, places)))
        for written, failed in drawn:
            failures += failed
            for report in written:
                say(f"wrote {os.path.relpath(report)}")
                if (targets := report.with_name(TARGETS)).exists():
                    say(targets.read_text("utf-8"))
        for outputs in {place.parents[1] for place in places}:
            say(f"wrote {os.path.relpath(write_index(outputs))}")
    return failures
