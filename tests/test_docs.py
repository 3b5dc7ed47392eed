"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import LocalEntryNotFoundError, RepositoryNotFoundError

from qkernels.formats import table

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def examples(name):
    return re.findall(r"(?s)```python\n(.*?)```", PAGES[name].read_text())


def need_models(text):
    """Skips only if the Hub's own client cannot reach a model. Any later error is ours."""
    for model in set(re.findall(r"(?:HuggingFaceTB|openai-community)/[\w.-]+", text)):
        try:
            huggingface_hub.hf_hub_download(model, "config.json")
        except (LocalEntryNotFoundError, RepositoryNotFoundError) as error:
            pytest.skip(f"{model} is out of reach: {error}")


@pytest.mark.parametrize("name", [*filter(examples, PAGES)])
def test_a_pages_python_runs(name, project):
    if name == "gpu.md" and not torch.cuda.is_available():
        pytest.skip("it needs a GPU")
    need_models(code := "\n".join(examples(name)))
    for stored in ROOT.glob("outputs/*/bit_scaling"):
        shutil.copytree(stored, stored.relative_to(ROOT), ignore=shutil.ignore_patterns("jobs"))
    formats = dict(table.FORMATS)
    try:
        exec(code, {})
    finally:
        for added in table.FORMATS.keys() - formats.keys():
            del table.FORMATS[added]


MAKE_LINES = [
    line
    for page in PAGES.values()
    for line in re.findall(r"(?m)^    make figures (\w.*)", page.read_text())
]


@pytest.mark.parametrize("line", MAKE_LINES)
def test_every_make_figures_line_plans(project, command, line):
    assert len(MAKE_LINES) > 3
    need_models(line)
    Path("mine.py").write_text("def fast(x, w): ...")
    settings = (word.split("=", 1) for word in shlex.split(line, comments=True))
    run = command("figures", "--dry-run", *(f"--{k.lower()}={v}" for k, v in settings))
    assert run.exit_code == 0, run.output
    assert re.match("to run|for a node", run.stdout)


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_a_file_and_a_heading(name):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[name].read_text()):
        target = PAGES[name].parent / path if path else PAGES[name]
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
