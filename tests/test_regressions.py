"""`qk.regressions`, on made-up samples, and on real revisions that differ a hundredfold."""

import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from samples import MACHINE, case, measurement
from typer.testing import CliRunner

import qkernels as qk
from qkernels import results
from qkernels.results.statistics import critical_value
from qkernels.results.table import table_of
from qkernels.runner.cli import app


def noisy(rng, contender, ms, noise=0.02, rounds=12, **more):
    samples = list(ms / 1e3 * rng.lognormal(0, noise, rounds))
    return case(contender, ms, samples=samples, **{"bandwidth": 1e10} | more)


def run(rng, ours=1, peer=2, **more):
    return measurement(noisy(rng, "dot", ours, **more), noisy(rng, "ggml", peer, **more))


def verdict(old, new):
    found = qk.regressions(table_of([old], "box"), table_of([new], "box"))
    return found.cases.set_index("contender").verdict["dot"], found.passed


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ({}, ("same", True)),
        ({"ours": 1.15}, ("slower", False)),
        ({"ours": 0.8}, ("faster", True)),
        ({"ours": 1.02}, ("same", True)),
        ({"ours": 1.15, "noise": 0.5}, ("inconclusive", True)),
        ({"ours": 3, "rounds": 3}, ("inconclusive", True)),
        ({"ours": 1.3, "peer": 2.6}, ("inconclusive", True)),  # the machine was slower
        ({"peer": 4}, ("inconclusive", True)),
        ({"ours": 1.3, "bandwidth": 7e9}, ("inconclusive", True)),  # or its memory was
        ({"ours": 2, "peer": 2.4}, ("slower", False)),
    ],
)
def test_a_verdict_on_two_runs(new, expected):
    rng = np.random.default_rng(0)
    assert verdict(run(rng), run(rng, **new)) == expected


def test_a_rival_of_the_same_speed_takes_the_drift_out():
    rng = np.random.default_rng(0)
    before = run(rng, 1, 1.1)
    assert verdict(before, run(rng, 1.3, 1.43)) == ("same", True)
    assert verdict(before, run(rng, 0.92, 0.88)) == ("slower", False)


def test_the_times_own_change_is_shown_beside_the_drift():
    rng = np.random.default_rng(0)
    old, new = (table_of([run(rng, *ms, noise=1e-9)], "box") for ms in [(11, 11), (2, 0.4)])
    found = qk.regressions(old, new)
    (line,) = (line for line in repr(found).splitlines() if line.split()[0] == "dot")
    assert re.search(r"11000.0 +2000.0 +-82% +\+400% .* inconclusive .*drifted.*ggml.* -96%", line)
    assert found.passed


@pytest.mark.parametrize(
    ("change", "expected"),
    [({"disturbed": True}, ("inconclusive", True)), ({"over_bound": True}, ("broken", False))],
)
def test_a_marked_case_is_not_judged_by_its_time(change, expected):
    rng = np.random.default_rng(0)
    assert verdict(run(rng), run(rng, 3, **change)) == expected


@pytest.mark.parametrize(
    ("alpha", "freedom", "tabulated"),
    [(0.05, 5, 2.571), (0.01, 10, 3.169), (0.001, 6, 5.959), (0.05, 1e9, 1.96)],
)
def test_critical_values_are_those_of_the_tables(alpha, freedom, tabulated):
    assert critical_value(alpha, freedom) == pytest.approx(tabulated, rel=0.02)


def test_many_noisy_cases_share_one_chance_of_a_false_alarm():
    rng = np.random.default_rng(0)

    def table():
        return table_of(
            [measurement(*(noisy(rng, "dot", 1, 0.1, m=m) for m in range(1, 31)))], "box"
        )

    assert sum(not qk.regressions(table(), table()).passed for _ in range(20)) <= 1


def test_the_command_says_conditions_first_and_its_status_suits_ci(tmp_path):
    rng = np.random.default_rng(0)
    other = replace(run(rng), machine=replace(MACHINE, name="Other"), versions={"torch": "9"})
    files = {
        "old": run(rng),
        "slow.json": run(rng, 1.5),
        "other": other,
        "wrong": measurement(case("dot", 1, rounds=0, status="wrong", reason="NMSE is 1")),
        "apart": run(rng, threads=2),
    }
    for name, done in files.items():
        results.save(done, tmp_path / name)
    (tmp_path / "damaged.json").write_text("{")

    def diff(name):
        done = CliRunner().invoke(app, ["diff", str(tmp_path / "old"), str(tmp_path / name)])
        return done.exit_code, done.output

    status, text = diff("other")
    assert (status, text.splitlines()[:2]) == (
        0,
        [
            "Differs: device: Test CPU, avx2, 2 threads, now Other, avx2, 2 threads",
            "Differs: torch: none, now 9",
        ],
    )
    for name, expected, words in [
        ("old/results.json", 0, "1 same"),
        ("slow.json", 1, "1 slower"),
        ("wrong", 1, "new: wrong: NMSE is 1"),
        ("apart", 2, "no case in common; threads: 1, now 2"),
        ("missing", 2, "no results"),
        ("damaged.json", 2, "damaged"),
    ]:
        status, text = diff(name)
        assert (status, words in text) == (expected, True), text


def git(*arguments):
    subprocess.run(["git", "-c", "user.name=a", "-c", "user.email=", *arguments], check=True)


def test_each_revision_runs_its_own_kernels_in_the_same_rounds(project, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    shutil.copytree(Path(qk.__file__).parent, "qkernels", ignore=shutil.ignore_patterns("*.pyc"))
    Path("mine.py").write_text(
        "from helper import wait\ndef mine(x, w):\n    wait()\n    return x @ w.dequantize().T\n"
    )
    Path("helper.py").write_text("import time\ndef wait():\n    time.sleep(0.02)\n")
    git("init", "--quiet")
    git("add", ".")
    git("commit", "--quiet", "--no-gpg-sign", "-m", "old")
    Path("helper.py").write_text("def wait():\n    pass\n")
    ops, start = Path("qkernels/ops.py"), "    facts = _facts(x, w, activations)\n"
    ops.write_text(ops.read_text().replace(start, f"{start}    __import__('time').sleep(0.005)\n"))
    params = {
        "device": "cpu",
        "shapes": "64x256",
        "m": 1,
        "threads": 1,
        "cache": "hot",
        "rounds": 10,
    }
    params |= {"contenders": ["dot", "ggml"], "kernels": "mine.py::mine"}
    found = qk.regressions("HEAD", study="batch_sweep", params=params)
    assert dict(found.cases[["contender", "verdict"]].to_numpy()) == {
        "dot": "slower",
        "mine": "faster",
    }
    assert not Path("outputs").exists()
    with pytest.raises(ValueError, match=r"git: .*nowhere"):
        qk.regressions("nowhere", study="batch_sweep", params=params)


@pytest.mark.parametrize("left", [[], [case("lut", 0, rounds=0, status="skipped")]])
def test_a_kernel_that_is_no_longer_timed_does_not_pass(tmp_path, left):
    results.save(measurement(case("dot", 1), case("lut", 1)), tmp_path / "old")
    results.save(measurement(case("dot", 1), *left), tmp_path / "new")
    found = qk.regressions(tmp_path / "old", tmp_path / "new")
    assert not found.passed
    assert "lut is no longer timed" in repr(found)
    assert qk.regressions(tmp_path / "new", tmp_path / "old").passed
