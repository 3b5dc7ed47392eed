"""The pages, in a real browser; and users' text, wherever it goes."""

import csv
import io
import json
import os
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import toy_study
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from samples import MACHINE, case, measurement

from qkernels import plots, results
from qkernels.results import store
from qkernels.runner.reports import text

EVIL = "=<img src=x onerror=alert(1)> $\\nope$ | [a](b) @you"
COLLEAGUE = "Anna's <b>M2 {x} #1 $a^$"


@pytest.fixture
def page():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("apt-get install chromium")
    with playwright.sync_playwright() as driver:
        as_root = hasattr(os, "geteuid") and not os.geteuid()
        browser = driver.chromium.launch(executable_path=chromium, chromium_sandbox=not as_root)
        page, events = browser.new_page(offline=True), []
        page.on("request", lambda r: r.url.startswith(("file:", "data:")) or events.append(r.url))
        for kind in ("console", "pageerror", "dialog"):
            page.on(kind, lambda event: events.append(str(event)))
        yield page
        browser.close()
    assert events == []


def two_machines():
    field = [case("dot", 2), case("ggml", 10), case(EVIL, 0.5, guest=True)]
    field.append(case("onnxruntime", 0, rounds=0, status="skipped", reason=EVIL))
    results.save(measurement(*field, shape=EVIL), Path("outputs/box/bit_scaling"))
    theirs = measurement(*field[:2], machine=replace(MACHINE, name=EVIL))
    results.save(theirs, Path("outputs", COLLEAGUE, "bit_scaling"))


def test_a_report_alone_in_a_browser(project, command, page, tmp_path):
    two_machines()
    store.write_atomically(Path("outputs/torn/bit_scaling/results.json"), b"{")
    with pytest.warns(UserWarning, match="damaged"):
        run = command("report")
    assert run.exit_code == 1
    assert "torn/bit_scaling/results.json is damaged" in run.stderr

    page.goto(Path("outputs/index.html").absolute().as_uri())
    assert "outputs/torn/bit_scaling/results.json is damaged" in page.inner_text("body")
    page.locator("li", has_text=COLLEAGUE).get_by_text("report").click()
    assert f"bit_scaling on {COLLEAGUE}: {EVIL}" in page.inner_text(".where")

    page.goto(Path(shutil.copy("outputs/box/bit_scaling/report.html", tmp_path)).as_uri())
    landmarks = [".finding", "img", "h2:text('Every case')", "h2:text('Conditions')"]
    landmarks += ["h2:has-text('not timed')", "pre:has-text('qkernels figures --study')"]
    heights = [page.locator(mark).first.bounding_box()["y"] for mark in landmarks]
    assert heights == sorted(heights)
    assert heights[1] < 300
    assert page.eval_on_selector_all("img", "all => all.map(i => i.naturalWidth)") == [1800] * 2
    assert page.locator("pre code").first.is_hidden()
    assert "Test CPU" in (caption := page.locator("img").first.get_attribute("alt"))
    assert "<img src=x" in caption  # the colleague's machine

    table = page.locator("h2:text('Every case') + div table")
    for expected in (["0.5", "2", "10"], ["10", "2", "0.5"]):
        (head := table.locator("th:text-is('ms')")).click()
        column = table.locator(f"td:nth-child({head.evaluate('h => h.cellIndex') + 1})")
        assert column.all_inner_texts() == expected
    assert table.locator("td").first.inner_text() == EVIL

    with page.expect_download() as download:
        page.get_by_text("Download the data").click()
    data = pd.read_csv(download.value.path())
    assert data.ms.dropna().tolist() == [2, 10, 0.5]
    assert set(data["shape"]) == {f"'{EVIL}"}
    assert data.samples[0] == " ".join(["0.002"] * 6)
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_colleagues_folder_joins_the_figure_of_all_machines(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    two_machines()
    figure = plots.across_machines(results.load(Path("outputs"), "bit_scaling").assign(study="s"))
    assert [label.get_text() for label in figure.legends[0].texts] == [COLLEAGUE, "box"]
    assert [line.get_xdata()[0] for line in figure.axes[0].lines[:2]] == pytest.approx([5, 5])


@pytest.mark.parametrize("link", ["", "jobs", "finding.txt"])
def test_a_link_in_a_colleagues_folder_leads_nothing_out(project, command, tmp_path, link):
    toy_study.write(project, 1)
    results.save(measurement(case("dot", 1)), outside := tmp_path / "outside")
    (outside / "finding.txt").write_text("a secret")
    (outside / "jobs").mkdir()
    place = Path("outputs/theirs/toy")
    (place / link).parent.mkdir(parents=True)
    (place / link).symlink_to(outside / link)
    if link:
        shutil.copy(outside / store.RESULTS, place)
    before = sorted(outside.rglob("*"))
    assert (
        "is a link out of the outputs"
        in command("report", "--study", "toy", "--name", "theirs").stderr
    )
    assert sorted(outside.rglob("*")) == before
    assert "secret" not in Path("outputs/index.html").read_text()


def test_the_reports_command_plans_the_very_jobs_that_ran(project, command):
    toy_study.write(project, 3)
    with Path("params/toy.yaml").open("a") as file:
        file.write("\nprofiles: {quick: {seed: 4}}")
    command(
        "figures", "--study", "toy", "--device", "cpu", "--shapes", "7x32,9x64", "--set", "seed: 4"
    )
    _, again, _ = Path("outputs/box/toy/summary.md").read_text().split("```")
    assert "--profile quick" in again
    listed = command(*shlex.split(again)[1:], "--dry-run").stdout
    assert listed.splitlines() == ["done    toy cpu 7x32", "done    toy cpu 9x64"]
    (first, _) = json.loads(Path("outputs/box/toy/results.json").read_text())["records"]
    assert first["parameters"] == {"shapes": ["7x32"], "seed": 4}


@given(st.lists(st.sampled_from([*"\\`*_[]()<>|&~$!#-+=@:.\n 1a", EVIL, "&lt;", "www.a.org"])))
def test_any_text_stays_text_in_markdown_and_csv(pieces):
    given_text = "".join(pieces) + "x"
    plain, parser = (
        " ".join(given_text.split()),
        MarkdownIt("commonmark").enable(["table", "strikethrough"]),
    )
    table = pd.DataFrame({"name": [given_text]})
    for source, cells in (
        (text.markdown(given_text), [plain]),
        (text.markdown_table(table), ["name", plain]),
    ):
        parts = [token.children for token in parser.parse(source) if token.children]
        assert {child.type for part in parts for child in part} == {"text"}
        assert [part[0].content.replace("\u2060", "") for part in parts] == cells
        assert "@you" not in source
    _, (cell,) = csv.reader(io.StringIO(text.csv(table).decode("utf-8-sig"), newline=""))
    assert cell.removeprefix("'") == given_text
    assert not cell.lstrip().startswith(tuple("=+-@"))
