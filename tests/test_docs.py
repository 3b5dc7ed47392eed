"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch

from qkernels.formats import table
from qkernels.readers import Unreachable

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def examples(name):
    return re.findall(r"(?s)```python\n(.*?)```", PAGES[name].read_text())


@pytest.mark.parametrize("name", filter(examples, PAGES))
def test_a_pages_python_runs(name, project):
    if name == "gpu.md" and not torch.cuda.is_available():
        pytest.skip("it needs a GPU")
    for stored in ROOT.glob("outputs/*/bit_scaling"):
        shutil.copytree(stored, stored.relative_to(ROOT), ignore=shutil.ignore_patterns("jobs"))
    formats = dict(table.FORMATS)
    try:
        exec("\n".join(examples(name)), {})
    except (Unreachable, OSError) as error:
        if not isinstance(error, Unreachable) and "huggingface.co" not in str(error):
            raise
        pytest.skip(str(error))
    finally:
        for added in table.FORMATS.keys() - formats.keys():
            del table.FORMATS[added]


def test_every_make_figures_line_plans(project, command):
    Path("mine.py").write_text("def fast(x, w): ...")
    text = "\n".join(page.read_text() for page in PAGES.values())
    lines = re.findall(r"(?m)^    make figures (\w.*)", text)
    assert len(lines) > 3
    for line in lines:
        settings = (word.split("=", 1) for word in shlex.split(line, comments=True))
        run = command("figures", "--dry-run", *(f"--{k.lower()}={v}" for k, v in settings))
        assert (run.exit_code == 0 and run.stdout) or "the Hub says" in run.stderr, run.output


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_a_file_and_a_heading(name):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[name].read_text()):
        target = PAGES[name].parent / path if path else PAGES[name]
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
