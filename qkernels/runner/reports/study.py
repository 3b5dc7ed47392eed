"""The report: the study's own notebook, run over stored results, with its finding put first."""

import base64
import re
from contextlib import suppress
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd
from markdown_it import MarkdownIt
from nbformat import NotebookNode

from qkernels.atomic import write_atomically
from qkernels.bench.guests import SEPARATOR
from qkernels.privacy import anonymous, without_folders
from qkernels.results.records import Results, RunRecords
from qkernels.results.store import FINDING, TARGETS, ResultsError
from qkernels.results.table import stored
from qkernels.results.views import MAIN, RUNS, notes, page_folder
from qkernels.runner.execute import NotebookFailed, execute
from qkernels.runner.params import Params, ParamsError
from qkernels.runner.reports import text
from qkernels.runner.reports.command import command
from qkernels.runner.reports.page import write_page
from qkernels.runner.runs import NOT_MEASURED
from qkernels.runner.study import COMMAND_LINE, Study

REPORT, SUMMARY = "report.html", "summary.md"
_markdown = MarkdownIt("commonmark", {"html": False}).enable("table").render
_LEAD = '<p class="finding">'


def check_inside(place: Path) -> None:
    """A folder from someone else may hold links, which would lead reads and writes elsewhere."""
    for path in (
        place.parent,
        place,
        place / "jobs",
        *place.glob("*"),
        *place.glob("jobs/report*"),
        *place.glob(f"{RUNS}/*"),
        *place.glob(f"{RUNS}/*/*"),
    ):
        if path.is_symlink() and not path.resolve().is_relative_to(place.parents[1].resolve()):
            raise ResultsError(f"{path.relative_to(place.parents[1])} is a link out of the outputs")


def finding_of(place: Path) -> str:
    file = place / FINDING
    return file.read_text("utf-8", "replace").strip() if file.is_file() else ""


def _html(output: NotebookNode) -> str:
    """Warnings are left out: they name this machine's folders."""
    data = output.get("data", {})
    if "image/png" in data:
        about = output.metadata.get("image/png", {}).get("alt", "")
        return (
            f'<img src="data:image/png;base64,{data["image/png"].strip()}" alt="{escape(about)}">'
        )
    if "text/html" in data or "text/markdown" in data:
        return str(data.get("text/html") or _markdown(data["text/markdown"]))
    plain = output.text if output.get("name") == "stdout" else data.get("text/plain")
    return f"<pre>{escape(without_folders(plain))}</pre>" if plain else ""


def _sections(notebook: NotebookNode) -> list[list[str]]:
    """Each text, with the outputs that follow it."""
    sections: list[list[str]] = [[]]
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            sections.append([_markdown(cell.source)])
        sections[-1] += filter(None, map(_html, cell.get("outputs", ())))
    return list(filter(None, sections))


def _body(study: Study, done: NotebookNode, where: str) -> list[str]:
    """The title, the finding and the first figure; then the rest in the notebook's order."""
    (opening, *early), *sections = _sections(done)
    title, end, question = opening.partition("</h1>")
    lead = [part for section in sections for part in section if part.startswith(_LEAD)]
    rest = [[part for part in section if part not in lead] for section in sections]
    rest = [s for s in rest if len(s) > 1 or (s and not s[0].rstrip().endswith("</h2>"))]
    figure = next((s for s in rest if any(part.startswith("<img") for part in s)), [])
    pictures = [part for part in figure if part.startswith("<img")]
    method = [
        _markdown(cell.source)
        for cell in study.notebook.cells
        if cell.cell_type == "markdown" and "measure" in cell.metadata.get("tags", [])
    ]
    return [
        *(title, end, f'<p class="where">{escape(where)}</p>', *lead),
        *pictures,
        *(
            re.sub(r"\A<h2>(.*)</h2>\s*<p>", r"<p><b>\1.</b> ", part)
            for part in figure
            if part not in pictures
        ),
        *("<h2>The question</h2>", question, *early, *method),
        *(part for section in rest if section is not figure for part in section),
    ]


def _ending(study: Study, table: pd.DataFrame, again: str, stem: str) -> list[str]:
    data = base64.b64encode(text.csv(table.drop(columns=["waits", "race"]))).decode()
    code = (cell.source for cell in study.notebook.cells if cell.cell_type == "code")
    return [
        "<h2>Reproduce it</h2>",
        f"<pre>{escape(again)}</pre>",
        "<p>In a checkout, <code>make setup</code> puts that command in <code>.venv/bin</code>. "
        f'<a download="{escape(stem)}.csv" href="data:text/csv;base64,{data}">Download the data as '
        "CSV</a>, with every sample.</p>",
        "<details><summary>The notebook's code</summary>",
        *(f"<pre><code>{escape(without_folders(source))}</code></pre>" for source in code),
        "</details>",
    ]


def _summary(study: Study, page: Path, table: pd.DataFrame, again: str) -> str:
    """For a pull request, so it has no link to a file."""
    from qkernels import plots  # it takes a second to import

    tables = {
        "Speedups": plots.speedups(table).iloc[:, :8],
        "Conditions": plots.conditions(table),
        "Timed, with a caveat": plots.caveats(table),
        "Not timed": plots.not_timed(table),
    }
    folded = (
        f"<details><summary>{name}</summary>\n\n{text.markdown_table(rows.head(60))}\n\n"
        + f"The report has {len(rows) - 60} more rows.\n\n" * (len(rows) > 60)
        + "</details>"
        for name, rows in tables.items()
        if len(rows)
    )
    head = f"### {text.markdown(study.question)}"
    where = text.markdown(f"{study.name} on {table.machine.iloc[0]}")
    parts = [head, f"{where}:", text.markdown(finding_of(page)), *folded, text.fenced(again)]
    return "\n\n".join(parts) + "\n"


def _parameters(study: Study, one: RunRecords, table: pd.DataFrame) -> dict[str, Any]:
    """The run's own. If they are unknown or no longer valid, those that its records show."""
    unset = (*NOT_MEASURED, "revisions", "kernels")
    own = {k: v for k, v in one.run.parameters.items() if k in study.values and k not in unset}
    for key in ("contenders", "without"):  # drawing loads nobody's file
        if isinstance(own.get(key), list):
            names = [name for name in own[key] if SEPARATOR not in str(name)]
            own[key] = names or (None if key == "contenders" else [])
    seen = {"cache": str(table.cache.min()), "m": sorted(map(int, set(table.m)))}
    base = study.values | {"device": "cpu", "name": table.machine.iloc[0]}
    restyling = {
        k: v
        for k, v in base.items()
        if k not in Params.model_fields and study.sources[k] == COMMAND_LINE
    }
    base |= {key: value for key, value in seen.items() if key in base}
    with suppress(ParamsError):
        Params.of(base | own)
        return base | own | restyling
    return base


def _undrawn(page: Path, table: pd.DataFrame, lead: list[str]) -> list[str]:
    """In place of a report that failed, for the one before it may show other results."""
    from qkernels import plots

    for old in [*page.glob("*.png"), *page.glob("*.pdf"), *page.glob(TARGETS)]:
        if old.stat().st_mtime < table.created.max().timestamp():
            old.unlink()
    return [
        plots.headline([f"{line}\n" for line in lead], page).data,
        plots.particulars(table).data,
    ]


def render(study: Study, place: Path, results: Results, run_id: str) -> Path:
    """Draw one run's figures, and write its page and its summary."""
    if not (one := results.main if run_id == MAIN else results.others[run_id]):
        raise ResultsError(f"there are no results in {place}")
    machine, page = place.parent.name, page_folder(place, run_id)
    table, again = stored(place, one.records).assign(machine=machine), command(study, one)
    notebook = study.with_parameter("run_id", run_id).without("measure")
    executed = place / "jobs" / ("report.ipynb" if run_id == MAIN else f"report-{run_id}.ipynb")
    title, failure = f"{study.name} on {machine}", None
    where = f"{title}: {table.device.iloc[0]}, {table.created.max():%Y-%m-%d}"
    try:
        body = _body(study, execute(notebook, _parameters(study, one, table), executed), where)
    except NotebookFailed as error:
        failure = error
        lead = [*notes(results, one), f"The report could not be drawn: {anonymous(str(error))}"]
        body = [f"<h1>{escape(where)}</h1>", *_undrawn(page, table, lead)]
    body += _ending(study, table, again, f"{study.name} {machine}")
    write_atomically(page / SUMMARY, _summary(study, page, table, again).encode(errors="replace"))
    write_page(page / REPORT, title, "\n".join(body))
    if failure:
        raise failure
    return page / REPORT
