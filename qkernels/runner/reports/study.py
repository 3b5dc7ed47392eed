"""The report: the study's own notebook, run over stored results, with its finding put first."""

import base64
import re
from html import escape
from pathlib import Path

import pandas as pd
from markdown_it import MarkdownIt
from nbformat import NotebookNode

from qkernels.atomic import write_atomically
from qkernels.results.store import FINDING, ResultsError, gather, read, results_file
from qkernels.results.table import stored
from qkernels.runner.execute import execute
from qkernels.runner.reports import text
from qkernels.runner.reports.command import commands
from qkernels.runner.reports.page import write_page
from qkernels.runner.study import Study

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
        *place.glob("jobs/report.*"),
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
    return f"<pre>{escape(plain)}</pre>" if plain else ""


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
        *(f"<pre><code>{escape(source)}</code></pre>" for source in code),
        "</details>",
    ]


def _summary(study: Study, place: Path, table: pd.DataFrame, again: str) -> str:
    """For a pull request, so it has no link to a file."""
    from qkernels import plots  # it takes a second to import

    tables = {
        "Speedups over the fastest peer": plots.speedups(table).iloc[:, :6],
        "Conditions": plots.conditions(table),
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
    where = text.markdown(f"{study.name} on {place.parent.name}")
    parts = [head, f"{where}:", text.markdown(finding_of(place)), *folded, text.fenced(again)]
    return "\n\n".join(parts) + "\n"


def render(study: Study, place: Path) -> Path:
    """Draw the figures, and write the page and the summary in a machine's folder."""
    check_inside(place)
    gather(place)
    machine, table = place.parent.name, stored(place).assign(machine=place.parent.name)
    times = set(table.created)
    shown = (record for record in read(results_file(place)) if record.created in times)
    again = "\n".join(commands(study, sorted(shown, key=lambda record: record.created)))
    parameters = study.values | {"device": "cpu", "name": machine}
    done = execute(study.without("measure"), parameters, place / "jobs" / "report.ipynb")
    where = f"{study.name} on {machine}: {table.device.iloc[0]}, {table.created.max():%Y-%m-%d}"
    body = [*_body(study, done, where), *_ending(study, table, again, f"{study.name} {machine}")]
    write_atomically(place / SUMMARY, _summary(study, place, table, again).encode(errors="replace"))
    return write_page(place / REPORT, f"{study.name} on {machine}", "\n".join(body))
