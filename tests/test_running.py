"""Jobs that are killed, shared out and resumed."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import in_process
import psutil
import pytest
import toy_study
from local_slurm import until
from samples import MACHINE, case, measurement
from toy_study import logged
from tqdm import tqdm

from qkernels import results
from qkernels.bench.machine import Machine, describe
from qkernels.results import store
from qkernels.results.records import Record
from qkernels.runner import jobs, running
from qkernels.runner.study import Study

PLACE = Path("outputs/box/toy")
FIGURES = ["figures", "--study", "toy", "--device", "cpu", "--no-report"]


def forked(*arguments):
    def main():
        tqdm.set_lock(threading.RLock())  # forks share its own, and one may be killed holding it
        sys.exit(in_process.invoke(pytest.MonkeyPatch(), *FIGURES, *arguments).exit_code)

    (process := multiprocessing.get_context("fork").Process(target=main)).start()
    return process


def real(*arguments):
    command = [sys.executable, "-m", "qkernels.runner", *FIGURES, *arguments]
    return subprocess.Popen(command, stderr=subprocess.DEVNULL)


def stored():
    records = store.read(PLACE / store.RESULTS)
    return {
        r.measurement.shape: round(1e3 * r.measurement.races[0][0].samples[0]) - 1 for r in records
    }


@pytest.mark.filterwarnings("ignore:.*fork")
def test_fifty_kills_at_random_moments_lose_nothing_that_was_finished(project, request):
    """With --all-formats, the runs are the command itself, with its Jupyter kernels."""
    whole = request.config.option.all_formats
    start, shapes = (
        (real, toy_study.write(project, 2)) if whole else (forked, toy_study.write(project, 12))
    )
    rng, began, seed = random.Random(0), time.monotonic(), 0
    first = start()
    first.wait() if whole else first.join()
    length, lost_races = time.monotonic() - began, 0
    for _ in range(50):
        seed += set(stored().values()) == {seed}  # once all is done, there is new work
        before = {(shape, of) for event, shape, of, _ in logged() if event == "saved"}
        lines, run = len(logged()), start("--set", f"seed: {seed}")
        time.sleep(rng.uniform(0, length))
        everyone = psutil.Process(run.pid).children(recursive=True)
        os.kill(run.pid, signal.SIGKILL)
        for process in everyone:
            subprocess.run(["kill", "-9", str(process.pid)], capture_output=True)
        run.wait() if whole else run.join()
        assert not before & {(shape, of) for _, shape, of, _ in logged()[lines:]}, "measured again"
        lost_races += any(PLACE.glob("jobs/*.pending"))
        if rng.random() < 0.5:  # otherwise the next run finds things as this one left them
            store.gather(PLACE)
            found = stored()
            assert all(found[s] >= int(of) for event, s, of, _ in logged() if event == "saved")
    assert lost_races >= 5, "the kills should land within jobs"
    last = start("--set", f"seed: {seed}")
    last.wait() if whole else last.join()
    assert stored() == dict.fromkeys(shapes, seed)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_runs_at_once_share_equal_jobs_and_never_overlap(project):
    shapes = toy_study.write(project, 8)
    Path("hold 1x32").touch()
    runs = [forked(), forked(), forked("--set", "seed: 1, name: other")]
    until(logged)
    time.sleep(0.5)
    Path("hold 1x32").unlink()
    for run in runs:
        run.join()
    assert [run.exitcode for run in runs] == [0, 0, 0]
    assert [event for event, *_ in logged()] == ["start", "saved"] * 16
    assert stored() == dict.fromkeys(shapes, 0)
    assert set(results.load(Path("outputs"), "toy").query("machine == 'other'").ms) == {2}


def test_each_gpu_has_a_worker_and_the_cpu_waits_for_them(project, monkeypatch):
    toy_study.write(project, 6)
    kinds = {"cuda:0": "Big", "cuda:1": "Small", "cuda:2": "Big"}
    machines = {device: Machine("cuda", name, "sm_90", 0, 1) for device, name in kinds.items()}
    monkeypatch.setattr("torch.cuda.device_count", lambda: 3)
    monkeypatch.setattr("qkernels.runner.params.describe", lambda d: machines.get(d) or describe(d))
    monkeypatch.setattr("qkernels.runner.params.check_memory", lambda *_: None)
    monkeypatch.setattr(jobs.tuning, "read_table", lambda _: {})
    ran, together = [], threading.Barrier(3, timeout=30)

    def execute(notebook, given, path):
        if given["device"] in kinds and given["device"] not in {device for device, _ in ran}:
            together.wait()
        ran.append((given["device"], given["shapes"][0]))
        done = measurement(case("dot", 1), shape=given["shapes"][0])
        results.save(done, path.parents[1], given["job"])

    monkeypatch.setattr(jobs, "execute", execute)
    planned = jobs.plan(Study.load(project, "toy", "default", {"name": ""}))
    assert running.run(planned, print) == []
    assert len({(kinds.get(device), shape) for device, shape in ran}) == len(ran) == 18
    assert [device for device, _ in ran[12:]] == ["cpu"] * 6


def test_a_job_is_not_reused_for_other_code_versions_hardware_or_weights(project, monkeypatch):
    from safetensors.torch import save_file
    from torch import ones

    toy_study.write(project, 1)
    (project / "model").mkdir()
    save_file({"w": ones(4, 32)}, "model/model.safetensors")

    def key():
        (job,) = jobs.plan(
            Study.load(project, "toy", "default", {"shapes": "model", "device": "cpu"})
        )
        return job.file

    keys = [key()]
    assert key() == keys[0]
    save_file({"w": 2 * ones(4, 32)}, "model/model.safetensors")
    keys.append(key())
    for name, value in [
        ("qkernels.runner.jobs.source_hash", lambda: "edited"),
        ("qkernels.runner.jobs.versions", lambda: {"torch": "9"}),
        ("qkernels.runner.params.describe", lambda _: MACHINE),
    ]:
        monkeypatch.setattr(name, value)
        keys.append(key())
    assert len(set(keys)) == 5


def test_forcing_measures_again_and_a_damaged_job_does_too(project, command):
    toy_study.write(project, 2)
    assert command(*FIGURES).exit_code == command(*FIGURES).exit_code == 0
    assert len(logged()) == 4
    next(PLACE.glob("jobs/2x32*.json")).write_text("{")
    assert command(*FIGURES).exit_code == 0
    assert [shape for _, shape, *_ in logged()[4:]] == ["2x32"] * 2
    assert command(*FIGURES, "--force").exit_code == 0
    assert len(logged()) == 10
    assert len(store.read(PLACE / store.RESULTS)) == 2


@pytest.mark.parametrize("content", ["{", '{"schema": 2}'])
def test_an_unreadable_file_costs_only_its_own_study(project, command, content):
    toy_study.write(project, 1)
    damaged = project / "outputs" / describe("cpu").slug / "fusion" / store.RESULTS
    store.write_atomically(damaged, content.encode())
    run = command("figures", "--study", "toy,fusion", "--device", "cpu", "--set", "name: ''")
    assert run.exit_code == 1
    assert f"fusion did not run: {damaged}" in run.stderr
    assert (damaged.parent.with_name("toy") / "report.html").exists()
    assert damaged.read_text() == content


def test_merging_takes_each_record_past_only_its_own_subject(tmp_path, monkeypatch):
    calls, covers = [], Record.covers
    monkeypatch.setattr(Record, "covers", lambda a, b: calls.append(1) or covers(a, b))
    many = [replace(measurement(case("dot", 1)), shape=str(n)) for n in range(500)]
    results.save(many, tmp_path)
    results.save(many, tmp_path)
    assert len(calls) <= 1000
    assert len(store.read(tmp_path / store.RESULTS)) == 500
