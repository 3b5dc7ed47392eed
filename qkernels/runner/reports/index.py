"""Every study and machine under `outputs/`, as a page for a static site and as Markdown."""

import base64
from html import escape
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import pandas as pd

from qkernels.atomic import write_atomically
from qkernels.privacy import anonymous
from qkernels.results.store import RESULTS, ResultsError, read_all
from qkernels.results.table import stored
from qkernels.results.views import page_folder
from qkernels.runner.params import ParamsError, project_root
from qkernels.runner.reports.page import write_page
from qkernels.runner.reports.study import REPORT, SUMMARY, check_inside, finding_of
from qkernels.runner.reports.text import markdown
from qkernels.runner.study import Study

FIGURE = "machines"


class _Entry(NamedTuple):
    machine: str
    said: str
    """Its finding, or what is wrong with it."""
    links: dict[str, str]


def _entries(place: Path, tables: list[pd.DataFrame]) -> list[_Entry]:
    """The main run's, and then those of the other runs that have a report."""
    outputs, machine = place.parents[1], place.parent.name
    try:
        check_inside(place)
        results = read_all(place / RESULTS)
        if results.main:
            table = stored(place, results.main.records)
            tables.append(table.assign(machine=machine, study=place.name))
    except ResultsError as error:
        return [_Entry(machine, anonymous(str(error).replace(str(outputs), outputs.name)), {})]

    def entry(name: str, page: Path) -> _Entry:
        files = {"report": page / REPORT, "summary": page / SUMMARY, "data": place / RESULTS}
        links = {
            what: quote(bytes(file.relative_to(outputs)).replace(b"\\", b"/"))
            for what, file in files.items()
            if file.exists()
        }
        return _Entry(name, finding_of(page) or "Not drawn yet: run qkernels report.", links)

    others = (
        (f"{machine}, another run on {one.run.started:%Y-%m-%d}", page_folder(place, key))
        for key, one in results.others.items()
    )
    return [entry(machine, place), *(entry(*o) for o in others if (o[1] / REPORT).exists())]


def _question(name: str) -> str:
    try:
        return f"{name}: {Study.load(project_root(), name, 'default', {}).question}"
    except ParamsError:
        return name


def write_index(outputs: Path) -> Path:
    from qkernels import plots  # it takes a second to import

    studies, tables = dict[str, list[_Entry]](), list[pd.DataFrame]()
    files = (file for name in (REPORT, RESULTS) for file in outputs.glob(f"*/*/{name}"))
    for place in sorted({file.parent for file in files}, key=lambda p: p.parts[::-1]):
        studies.setdefault(place.name, []).extend(_entries(place, tables))
    page, text = ["<h1>qkernels results</h1>"], ["# qkernels results"]
    if tables and (figure := plots.across_machines(pd.concat(tables, ignore_index=True))):
        picture, about = plots.save(figure, outputs / FIGURE), "Each study on each machine"
        data = base64.b64encode(picture.data).decode()
        page.append(f'<img src="data:image/png;base64,{data}" alt="{about}">')
        text.append(f"![{about}]({FIGURE}.png)")
    for name, entries in studies.items():
        page += [f"<h2>{escape(title := _question(name))}</h2>", "<ul>"]
        lines = []
        for machine, said, links in entries:
            anchors = ", ".join(f'<a href="{to}">{what}</a>' for what, to in links.items())
            page.append(f"<li><b>{escape(machine)}</b> {anchors}<br>{escape(said)}</li>")
            more = f" [More]({links['summary']})" if "summary" in links else ""
            lines.append(f"- **{markdown(machine)}**: {markdown(said)}{more}")
        page.append("</ul>")
        text += [f"## {markdown(title)}", "\n".join(lines)]
    write_atomically(outputs / "README.md", "\n\n".join(text).encode(errors="replace") + b"\n")
    return write_page(outputs / "index.html", "qkernels results", "\n".join(page))
