"""What is shared: a page and a summary for each study and machine, and an index of them all."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from qkernels.bench.machine import describe
from qkernels.results.store import TARGETS, ResultsError
from qkernels.runner.execute import NotebookFailed
from qkernels.runner.reports.index import write_index
from qkernels.runner.reports.study import render
from qkernels.runner.running import alone_on
from qkernels.runner.study import Study


def publish(places: Mapping[Path, Study], say: Callable[[str], None]) -> list[str]:
    """Write each place's report, and the index. The result says what failed."""
    failures: list[str] = []
    if not places:
        return failures
    with alone_on("cpu"):
        with ThreadPoolExecutor(describe("cpu").threads) as pool:
            reports = {place: pool.submit(render, study, place) for place, study in places.items()}
        for place, report in reports.items():
            try:
                say(f"wrote {os.path.relpath(report.result())}")
                if (place / TARGETS).exists() and not (place / TARGETS).is_symlink():
                    say((place / TARGETS).read_text("utf-8"))
            except (NotebookFailed, ResultsError) as error:
                failures.append(f"the report in {os.path.relpath(place)}: {error}")
        for outputs in {place.parents[1] for place in places}:
            say(f"wrote {os.path.relpath(write_index(outputs))}")
    return failures
