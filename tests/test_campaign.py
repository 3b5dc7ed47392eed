"""The GPU campaign, rehearsed in the interpreter, and the merging of its archive."""

import json
import os
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import papermill
import psutil
import pytest
import torch
from samples import MACHINE, case, measurement
from typer.testing import CliRunner

from qkernels import results
from qkernels.runner import campaign, steps
from qkernels.runner.cli import app

ROOT = Path(__file__).parents[1]
GPU = replace(MACHINE, kind="cuda", name="Test GPU", threads=0)
MEMBER = "outputs/test-gpu/gpu_race/results.json"


@pytest.mark.skipif(torch.cuda.is_available(), reason="rehearses without a GPU")
def test_the_rehearsal(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "sitecustomize.py").write_text("import interpreter\ninterpreter.mend_interpreter()")
    paths = os.pathsep.join(map(str, [tmp_path, ROOT / "tests", ROOT]))
    archive = tmp_path / "a campaign.zip"
    options = ["--archive", archive, "--steps", "conformance,race,tuning"]
    run = subprocess.run(
        [sys.executable, "-m", "qkernels.runner", "campaign", "--rehearse", *options],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": paths, "QKERNELS_CACHE": str(tmp_path / "cache")},
    )
    with zipfile.ZipFile(archive) as bundle:
        assert run.returncode == 0, [
            bundle.read(n)[-2000:] for n in bundle.namelist() if "log" in n
        ]
        bundle.extractall(tmp_path)
    summary = json.loads((tmp_path / "campaign.json").read_text())
    assert [step["status"] for step in summary["steps"].values()] == ["passed"] * 3
    assert summary["steps"]["conformance"]["passed"] > 0
    assert len(summary["tuning"]) == 1
    timed = results.load(tmp_path / "outputs", "gpu_race").query("status == 'timed'")
    timed = timed[(timed.machine == summary["name"]) & (timed.dtype == "bfloat16")]
    details = timed.set_index("contender").detail
    assert details["triton"].endswith(", tuned, interpreted")
    assert details["triton-untuned"].endswith(", untuned, interpreted")
    refused = CliRunner().invoke(app, ["merge", str(archive)])
    assert (refused.exit_code, "is a rehearsal" in refused.stderr) == (2, True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="plans without a GPU")
def test_every_steps_parameters_are_sound(project, monkeypatch):
    monkeypatch.setattr(steps, "free_bytes", lambda _: 2**36)
    monkeypatch.setattr("qkernels.bench.supervisor.check_fits", lambda *_: None)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: pytest.fail("Hub"))
    for step in steps.read_steps(project, rehearsal=False).values():
        assert all((ROOT / "tests" / f"{name}.py").exists() for name in step.tests)
        arguments = ["cpu" if word == "cuda:0" else word for word in step.arguments(project)[3:]]
        if step.studies:
            outcome = CliRunner().invoke(app, [*arguments, "--dry-run"])
            assert (outcome.exit_code, "to run" in outcome.stdout) == (0, True), outcome.stderr
        elif step.command:
            outcome = CliRunner().invoke(app, arguments)
            assert (outcome.exit_code, "device" in outcome.stderr) == (2, True), outcome.stderr


def test_an_unknown_step_is_refused(tmp_path):
    with pytest.raises(ValueError, match="rase: the steps are new_kernels, conformance, race"):
        campaign.run_campaign(ROOT, tmp_path / "c.zip", 60, True, print, ["rase"])


def planned(monkeypatch, **programs):
    made = {
        name: steps.Step(share=share, command=[code]) for name, (share, code) in programs.items()
    }
    monkeypatch.setattr(campaign, "read_steps", lambda *_: made)
    monkeypatch.setattr(steps.Step, "arguments", lambda s, _: [sys.executable, "-c", *s.command])


def test_a_second_run_starts_with_what_the_first_did_not_reach(tmp_path, monkeypatch):
    planned(monkeypatch, quick=(1, ""), slow=(1, "import time; time.sleep(99)"), last=(1, ""))
    said = []
    for _ in range(2):
        assert campaign.run_campaign(tmp_path, tmp_path / "c.zip", 2, True, said.append)
    assert [line.split(" after")[0] for line in said] == [
        *("quick: passed", "slow: out of time", "Not reached: last. Run it again to go on."),
        *("last: passed", "slow: out of time"),
    ]


def test_a_pass_does_not_outlive_the_kernels_that_earned_it(tmp_path, monkeypatch):
    planned(monkeypatch, quick=(1, ""))
    said = []
    for code in ("old", "old", "new"):
        monkeypatch.setattr(campaign.tuning, "_code", lambda code=code: code)
        campaign.run_campaign(tmp_path, tmp_path / "c.zip", 60, True, said.append)
    assert len(said) == 2
    assert not (tmp_path / "c.zip.work").exists(), "a real campaign would go on from a rehearsal"


def test_a_step_that_overruns_is_killed_and_the_next_one_runs(tmp_path, monkeypatch):
    sleeper = """import subprocess, time
print(subprocess.Popen(["sleep", "99"], start_new_session=True).pid)
time.sleep(99)"""
    planned(monkeypatch, slow=(0.05, sleeper), bad=(1, "1/0"))
    said = []
    assert not campaign.run_campaign(tmp_path, tmp_path / "c.zip", 60, True, said.append)
    assert [line.split(" after")[0] for line in said] == ["slow: out of time", "bad: failed"]
    with zipfile.ZipFile(tmp_path / "c.zip") as bundle:
        assert b"ZeroDivisionError" in bundle.read("bad.log")
        child = int(bundle.read("slow.log"))
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == "zombie"


@pytest.fixture
def archive(project, tmp_path):
    """Writes an archive of made-up results, with other members as given."""
    on_gpu = {"threads": 0, "activations": "exact", "dtype": "bfloat16"}
    times = {"triton": 1, "humming": 3, "gemlite": 4, "dense-bfloat16": 5}
    cases = [
        case(name, ms * (1 + m / 100), fmt, m=m, bits=int(fmt[3]), **on_gpu)
        for name, ms in times.items()
        for fmt in ("int4g128", "int2g128")
        for m in (1, 16, 2048)
    ]
    results.save(measurement(*cases, machine=GPU), tmp_path / "made")
    summary = json.dumps({"name": "test-gpu", "rehearsal": False})
    sound = {"campaign.json": summary, MEMBER: (tmp_path / "made/results.json").read_bytes()}

    def write(changes=()):
        with zipfile.ZipFile("campaign.zip", "w") as bundle:
            for name, content in (sound | dict(changes)).items():
                bundle.writestr(name, content)
        return CliRunner().invoke(app, ["merge", "campaign.zip"])

    write.results = sound[MEMBER]
    return write


def test_merging_twice_is_merging_once_and_the_report_draws(archive, project):
    outside = {f"outputs/../{name}/results.json": archive.results for name in ("x", "../x")}
    assert archive(outside).exit_code == 0
    before = Path(MEMBER).read_bytes()
    assert archive().exit_code == 0
    assert Path(MEMBER).read_bytes() == before
    assert [path.parent.name for path in project.rglob("results.json")] == ["gpu_race"]
    assert CliRunner().invoke(app, ["report"]).exit_code == 0
    report = "".join(Path(MEMBER).with_name("report.html").read_text().split())
    for target in (
        "thebestquantizedpeer</td><td>1</td><td>3.00",
        "Humming</td><td>2</td><td>3.00",
        "bfloat16</td><td>0.9</td><td>5.00",
    ):
        assert target in report


def test_the_peers_conformance_is_merged(archive):
    page, other = (f"outputs/test-gpu/conformance/{name}" for name in ("report.html", "x.py"))
    assert archive({page: "a page", other: ""}).exit_code == 0
    assert (Path(page).read_text(), Path(other).exists()) == ("a page", False)


def test_a_later_campaign_replaces_only_its_own_steps(archive):
    for done in ({"race": "passed", "tuning": "failed"}, {"tuning": "passed"}):
        summary = {"name": "test-gpu", "rehearsal": False, "steps": done}
        assert archive({"campaign.json": json.dumps(summary)}).exit_code == 0
    merged = json.loads(Path("outputs/test-gpu/campaign.json").read_text())
    assert merged["steps"] == {"race": "passed", "tuning": "passed"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"campaign.json": "{"}, "no readable campaign.json"),
        ({"campaign.json": '{"name": "../x", "rehearsal": false}'}, "cannot name a folder"),
        ({"outputs/z/s/results.json": "{}"}, "campaign.zip: outputs/z/s/results.json is damaged"),
    ],
)
def test_a_bad_archive_is_named_and_changes_nothing(archive, changes, message):
    outcome = archive(changes)
    assert (outcome.exit_code, message in outcome.stderr) == (2, True), outcome.stderr
    assert not Path("outputs").exists()


def test_the_kernel_code_notebook_runs(project):
    pytest.importorskip("triton")
    done = papermill.execute_notebook(
        "notebooks/kernel_code.ipynb", None, {"formats": ["int4g128"]}
    )
    shown = str([cell.outputs for cell in done.cells if cell.cell_type == "code"])
    assert "instructions_per_weight" in shown
    assert "HMMA" in shown
