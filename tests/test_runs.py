"""What is shown is what was last measured, of what was asked."""

import os
import shutil
from pathlib import Path

import in_process
import nbformat
import pytest
import toy_study
from filelock import FileLock, Timeout
from samples import case, measurement
from toy_study import logged

import qkernels as qk
from qkernels import results
from qkernels.results import identity
from qkernels.runner import jobs
from qkernels.runner.execute import NotebookFailed
from qkernels.runner.study import Study

TOY = ["figures", "--study", "toy", "--device", "cpu"]
PLACE = Path("outputs/box/toy")
RIGHT = "from helper import SCALE\ndef mine(x, w):\n    return SCALE * x @ w.dequantize().T.to(x)"


def finding(folder=PLACE):
    return (folder / "finding.txt").read_text().strip()


def test_an_edit_that_breaks_a_kernel_takes_its_time_away(project, command):
    def run(scale):
        Path("helper.py").write_text(f"SCALE = {scale}")
        command("figures", "--study=batch_sweep", "--shapes=64x256", "--set", settings)
        return results.load("outputs", "batch_sweep").query("guest").status.tolist()

    settings = "kernels: mine.py::mine, contenders: [dot], formats: q4_0, m: 1, threads: 1, "
    settings += "rounds: 1, cache: hot, name: box, device: cpu"
    Path("mine.py").write_text(RIGHT)
    assert run("1") == ["timed"]
    shutil.copytree(place := Path("outputs/box/batch_sweep"), "before")
    assert run("2") == ["wrong"]
    assert finding(place).startswith("Note: mine was wrong or failed in 1 case")
    assert command("diff", "before", place).exit_code == 1
    assert run("1") == ["timed"]


def test_a_then_b_then_a_shows_a(project, command):
    toy_study.write(project, 1)
    for seed in (0, 1, 0):
        assert command(*TOY, "--set", f"seed: {seed}").exit_code == 0
        assert finding() == f"1x32 took {1 + seed} ms."
        assert results.load("outputs", "toy").ms.tolist() == [1 + seed]


def test_a_narrowed_run_has_its_own_report(project, command):
    toy_study.write(project, 2)
    command(*TOY)
    whole = finding()
    assert whole == "1x32 took 1 ms. 2x32 took 1 ms."
    run = command(*TOY, "--shapes", "2x32,9x32", "--set", "seed: 4")
    (own,) = PLACE.glob("runs/*")
    assert f"wrote {own / 'report.html'}" in run.stdout
    for _ in range(2):
        assert (finding(), finding(own)) == (whole, "2x32 took 5 ms. 9x32 took 5 ms.")
        assert f"runs/{own.name}/report.html" in Path("outputs/index.html").read_text()
        assert command("report", "--study", "toy").exit_code == 0
    assert results.load("outputs", "toy", main=True).ms.tolist() == [1, 1]
    assert sorted(results.load("outputs", "toy").ms) == [1, 5, 5]
    command(*TOY, "--shapes", "9x32", "--main")
    assert finding() == "9x32 took 1 ms."


def test_a_job_that_fails_leaves_no_older_time_in_the_report(project, command):
    toy_study.write(project, 2)
    command(*TOY)
    toy_study.write(project, 2, first="assert shapes != ['2x32']")
    assert command(*TOY).exit_code == 1
    assert finding() == "Note: 1 of this run's 2 jobs gave no result.\n1x32 took 1 ms."


def test_a_report_takes_its_parameters_from_its_records(project, command):
    settings = "formats: q4_0, contenders: [dot], m: 1, threads: 1, rounds: 1, cache: hot, "
    settings += "name: box, device: cpu"
    command("figures", "--study=bit_scaling", "--shapes=64x256", "--set", settings)
    files = [Path("outputs/box/bit_scaling", name) for name in ("figure6.png", "summary.md")]
    before = [file.read_bytes() for file in files]
    assert command("report").exit_code == 0
    assert [file.read_bytes() for file in files] == before
    assert b'cache: "hot"' in before[1]
    assert "cache has no effect" in command("report", "--set", "cache: cold").stderr


def test_a_report_says_when_its_parameters_are_unknown(project, command):
    toy_study.write(project, 1)
    results.save(measurement(case("dot", 1)), PLACE)
    command("report")
    assert "parameters of these results are unknown" in (PLACE / "summary.md").read_text()


@pytest.fixture
def key(project):
    toy_study.write(project, 1, first="import helper")
    Path("helper.py").write_text("import deeper")
    Path("deeper.py").write_text("TILE = 1")
    return lambda: jobs.plan(Study.load(project, "toy", "default", {"device": "cpu"}))[0].file


def test_only_measuring_code_names_a_job(key, tmp_path, monkeypatch):
    copy = shutil.copytree(
        identity._PACKAGE, tmp_path / "qkernels", ignore=shutil.ignore_patterns("*.pyc")
    )
    monkeypatch.setattr(identity, "_PACKAGE", copy)
    for file, added, counts in [
        (copy / "runner/params.py", "ROUNDS = 1", True),
        (copy / "runner/lineup.py", "ROUNDS = 1", True),
        (copy / "ops.py", "ROUNDS = 1", True),
        (Path("deeper.py"), "TILE = 2", True),
        (copy / "ops.py", '"""Words."""  # and more', False),
        (copy / "lab/checking.py", '"""Words."""', False),
        (copy / "plots/style.py", "WIDTH = 1", False),
    ]:
        before = key()
        file.write_text(f"{file.read_text()}\n{added}\n")
        assert (key() != before) == counts, file


def test_a_new_peer_or_a_threading_variable_names_another_job(key, tmp_path, monkeypatch):
    keys = [key()]
    (installed := tmp_path / "site/vllm-1.dist-info").mkdir(parents=True)
    (installed / "METADATA").write_text("Name: vllm\nVersion: 1")
    monkeypatch.syspath_prepend(installed.parent)
    keys.append(key())
    monkeypatch.setenv("OMP_PROC_BIND", "spread")
    assert len({*keys, key()}) == 3


def test_a_job_whose_code_is_edited_while_it_runs_is_not_kept(project, command):
    Path("helper.py").touch()
    toy_study.write(project, 1, first="open('helper.py', 'a').write('x = 1\\n')")
    assert "the code was edited" in command(*TOY).stderr
    assert not (PLACE / "results.json").exists()


def by_hand(**parameters):
    notebook = nbformat.read("notebooks/toy.ipynb", 4)
    in_process.execute(notebook, {"device": "cpu", "name": "box"} | parameters, names=(names := {}))
    return finding(names["here"])


def test_a_notebook_by_hand_shows_only_its_own_run(project, command):
    toy_study.write(project, 2)
    command(*TOY)
    whole = finding()
    assert by_hand(shapes=["7x32"]) == "7x32 took 1 ms."
    assert by_hand(shapes=["1x32"], seed=2) == "1x32 took 3 ms."
    assert finding() == whole


@pytest.mark.parametrize("name", ["shape", "Seed", "sead"])
def test_a_notebook_by_hand_refuses_a_misspelt_parameter(project, name):
    toy_study.write(project, 1)
    with pytest.raises(NotebookFailed, match=f"{name}: unknown parameter; the nearest are s"):
        by_hand(**{name: 1})
    assert not logged()


def test_measuring_holds_the_cpu_wherever_it_is_called():
    def spy(x, w):
        (file,) = Path(os.environ["TMPDIR"]).glob("qkernels-*.lock")
        with pytest.raises(Timeout):
            FileLock(file).acquire(timeout=0)
        return x @ w.dequantize().T

    race = qk.compare(spy, "64x256", device="cpu", rivals=[], cache="hot", rounds=1)
    assert set(race.to_dataframe().status) == {"timed"}
