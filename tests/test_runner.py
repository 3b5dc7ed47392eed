"""The whole path, from params through papermill to the report, on tiny shapes."""

import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import nbformat
import papermill
import psutil
import torch
from in_process import apart
from PIL import Image
from safetensors.torch import save_file
from samples import case, measurement

from qkernels import results

COMMAND = Path(sys.executable).with_name("qkernels")
TINY = {
    "device": "cpu",
    "name": "box",
    "formats": ["q4_0"],
    "paper_formats": ["int4g128"],
    "m": [1, 8],
    "threads": [1],
    "rounds": 2,
    "batch_rounds": 2,
    "cache": "hot",
}
SET = ", ".join(f"{key}: {value}" for key, value in TINY.items())
PLACE = Path("outputs/box/bit_scaling")


def qkernels(*arguments, more=""):
    command = [COMMAND, *arguments, "--study", "bit_scaling", "--set", f"{SET}, {more}"]
    return subprocess.run(command, capture_output=True, text=True, timeout=400)


def hear_ctrl_c():
    """A shell's background jobs ignore it."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def measured_shapes():
    return set(results.load(Path("outputs"), "bit_scaling")["shape"])


def replace_measuring(code):
    notebook = nbformat.read("notebooks/bit_scaling.ipynb", 4)
    (cell,) = (cell for cell in notebook.cells if "bench.measure" in cell.source)
    cell.source = f"{code}\n{cell.source}"
    nbformat.write(notebook, "notebooks/bit_scaling.ipynb")


def test_an_interrupted_run_resumes_and_leaves_a_report(project):
    shapes = ["--shapes", "64x256,32x128"]
    command = [COMMAND, "figures", *shapes, "--study", "bit_scaling", "--set", SET]
    run = subprocess.Popen(command, stderr=subprocess.DEVNULL, preexec_fn=hear_ctrl_c)
    while not list(PLACE.glob("jobs/32x128*.ipynb")):
        assert run.poll() is None
        time.sleep(0.05)
    while not (kernels := psutil.Process(run.pid).children()):
        time.sleep(0.05)
    run.send_signal(signal.SIGINT)
    assert run.wait(60) != 0
    for kernel in kernels:  # one that is still starting may not notice that its parent has gone
        with suppress(psutil.NoSuchProcess):
            kernel.kill()
    (finished,) = PLACE.glob("jobs/*.json")
    before = finished.read_bytes()
    listing = qkernels("figures", *shapes, "--dry-run").stdout
    assert re.fullmatch(r"done .* 64x256\nto run .* 32x128\n", listing)

    resumed = qkernels("figures", *shapes)
    assert resumed.returncode == 0, resumed.stderr
    assert "2/2" in resumed.stderr
    assert finished.read_bytes() == before
    assert measured_shapes() == {"64x256", "32x128"}
    figures = {f"figure{n}.{kind}" for n in (6, 7) for kind in ("png", "pdf")}
    assert figures <= {file.name for file in PLACE.iterdir()}
    report = (PLACE / "report.html").read_text()
    assert report.count('src="data:image/png') == 2
    assert "as fast as the best peer" in report
    for text in (report, (PLACE / "results.json").read_text()):
        assert not re.search(rf"(src|href)=\"http|{re.escape(str(project.parent))}", text)


def test_failed_jobs_are_named_and_the_others_go_on(project):
    replace_measuring(
        "import os, sys\n"
        "if shapes == ['16x128']: raise OSError('no such tile')\n"
        "if shapes == ['32x128']: os._exit(0)\n"
        "if shapes == ['48x128']: sys.exit(0)\n"
        "zero = lambda x, w: x.new_zeros(len(x), 64)\n"
        "bench.registry.CONTENDERS['lut'] = bench.Contender.of(zero, ours=True)"
    )
    run = qkernels("figures", "--shapes", "16x128 32x128 48x128 64x128")
    assert run.returncode == 1
    assert re.search(r"16x128: cell \d+: OSError: no such tile", run.stderr)
    assert "32x128: the notebook's kernel died" in run.stderr
    assert "48x128: the notebook ended without saving" in run.stderr
    assert re.search("failed: .*64x128: lambda on int4g128, wrong: NMSE is 1", run.stderr)
    assert measured_shapes() == {"64x128"}
    assert (PLACE / "report.html").exists()


def test_redrawing_measures_nothing_and_needs_no_peer(project, command):
    replace_measuring("raise AssertionError('measured')")
    results.save(measurement(case("dot", 1)), PLACE)
    before = (PLACE / "results.json").read_bytes()
    run = command("report", "--set", "figure: {width: 4}")
    assert run.exit_code == 0, run.output
    assert (PLACE / "results.json").read_bytes() == before
    assert Image.open(PLACE / "figure6.png").width == 4 * 150
    assert "No peer ran the same work" in (PLACE / "report.html").read_text()


def test_plain_papermill_runs_the_notebook_from_its_own_folder(project):
    parameters = TINY | {"shapes": ["64x256"]}
    papermill.execute_notebook("notebooks/bit_scaling.ipynb", None, parameters, cwd="notebooks")
    table = results.load(Path("outputs"), "bit_scaling")
    assert set(table.status) <= {"timed", "skipped"}
    assert {"dot", "lut", "dot-exact", "torch-int4"} <= set(table.dropna(subset="ms").contender)
    assert (PLACE / "figure7.pdf").exists()


def test_a_models_layer_runs_in_the_formats_that_can_hold_it(project):
    save_file({"up.weight": torch.randn(64, 288) / 50}, "model.safetensors")
    chosen = SET.replace("['q4_0']", "[q4_0, q4_k, nvfp4, uint4g32], exact_formats: [q4_0]")
    studies = "bit_scaling, format_survey, gpu_race, fusion, issue_reduction"
    run = apart("figures", "--shapes", "model.safetensors", "--set", chosen, "--study", studies)
    assert run.exit_code == 0, run.output
    assert not Path("outputs/box/gpu_race").exists()
    assert (PLACE / "report.html").exists()
    assert "multiple of 256" in Path("outputs/box/issue_reduction/report.html").read_text()
    table = results.load(Path("outputs"), "format_survey")
    assert set(table.status) == {"timed", "skipped"}
    ours = table.query("contender == 'dot' and m == 1").set_index("format")
    assert "multiple of 256" in ours.reason["q4_k"]
    assert ours.bits_per_weight["q4_0"] == 4.5
    assert ours.error.drop("q4_k").between(0.07, 0.11).all()
    report = Path("outputs/box/format_survey/report.html").read_text()
    assert report.count('src="data:image/png') == 2
    assert str(project.parent) not in report


def test_notebooks_are_committed_without_outputs(project):
    cells = [c for path in project.glob("notebooks/*.ipynb") for c in nbformat.read(path, 4).cells]
    assert cells
    assert not any(cell.get("outputs") for cell in cells)
