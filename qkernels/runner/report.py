"""The report: the study's own notebook, run over stored results, as a page that stands alone."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from html import escape
from pathlib import Path
from urllib.parse import quote

from nbconvert import HTMLExporter

from qkernels.atomic import write_atomically
from qkernels.bench.machine import describe
from qkernels.results.store import FINDING, TARGETS
from qkernels.runner.execute import NotebookFailed, execute
from qkernels.runner.study import Study

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
body {{ font: 16px/1.5 system-ui, sans-serif; max-width: 75rem; margin: 2rem auto; padding: 1rem }}
img {{ max-width: 100% }}
.output_subarea {{ overflow-x: auto }}
.anchor-link {{ display: none }}
table {{ border-collapse: collapse; font-size: 13px; margin: .5rem 0 }}
th, td {{ text-align: left; padding: .15rem .6rem; border-bottom: 1px solid #ddd }}
summary {{ cursor: pointer }}
</style>
{body}
</html>
"""


def write_page(path: Path, title: str, body: str) -> Path:
    write_atomically(path, _PAGE.format(title=escape(title), body=body).encode())
    return path


def render(study: Study, place: Path) -> Path:
    """Draw the figures and write `report.html` in a machine's folder. Nothing is measured."""
    parameters = study.values | {"device": "cpu", "name": place.parent.name}
    done = execute(study.without("measure"), parameters, place / "jobs" / "report.ipynb")
    exporter = HTMLExporter(template_name="basic", exclude_input=True, exclude_output_prompt=True)
    body, _ = exporter.from_notebook_node(done)
    return write_page(place / "report.html", f"{study.name} on {place.parent.name}", body)


def write_index(outputs: Path) -> Path:
    """A page that lists every report under `outputs`, with its finding."""
    rows = []
    for report in sorted(outputs.glob("*/*/report.html"), key=lambda p: p.parts[-2:-4:-1]):
        machine, study, finding = *report.parts[-3:-1], report.with_name(FINDING)
        link = f'<a href="{quote(f"{machine}/{study}")}/report.html">{escape(study)}</a>'
        text = finding.read_text("utf-8", "replace") if finding.exists() else ""
        rows.append(f"<tr><td>{link}</td><td>{escape(machine)}</td><td>{escape(text)}</td></tr>")
    head = "<tr><th>study</th><th>machine</th><th>finding</th></tr>"
    body = "\n".join(["<h1>qkernels results</h1>", "<table>", head, *rows, "</table>"])
    return write_page(outputs / "index.html", "qkernels", body)


def publish(places: dict[Path, Study], say: Callable[[str], None]) -> list[str]:
    """Write each place's report, and the index. The result says what failed."""
    failures = []
    with ThreadPoolExecutor(describe("cpu").threads) as pool:
        reports = {place: pool.submit(render, study, place) for place, study in places.items()}
    for place, report in reports.items():
        try:
            say(f"wrote {os.path.relpath(report.result())}")
            if (place / TARGETS).exists():
                say((place / TARGETS).read_text("utf-8"))
        except NotebookFailed as error:
            failures.append(f"the report in {os.path.relpath(place)}: {error}")
    for outputs in {place.parents[1] for place in places}:
        say(f"wrote {os.path.relpath(write_index(outputs))}")
    return failures
