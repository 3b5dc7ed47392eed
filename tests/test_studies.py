"""The published experiments and the batch sweep, from params to report, on tiny shapes."""

import re
from pathlib import Path

import pandas as pd
import pytest
from in_process import apart
from samples import case, measurement

from qkernels import plots, results
from qkernels.bench.exhibits.forms import INTERPRETING

ONCE = "name: box, device: cpu, threads: [1], rounds: 1"
EXPERTS = "cache: hot, batch_rounds: 1, experts: 4, topk: 2, cpu_fraction: 0.5, formats: [nvfp4]"
STUDIES = {  # settings, and the contenders that must be timed
    "fusion": ("caches: [hot], without: [unfused-compiled, fused-compiled]", "fused unfused"),
    "gemv_ladder": ("caches: [hot]", "naive-float32 optimised-float32 naive-int4 OURS"),
    "issue_reduction": ("cache: hot", "q5k-narrow q5k-wide q5k-narrow-2rows q5k-wide-2rows OURS"),
    "moe_map": (f"{EXPERTS}, m: [1, 3], routings: [skewed]", "gathered tiled grouped chosen"),
    "moe_models": (f"{EXPERTS}, m: [1, 8]", "dense-loop dense-grouped OURS"),
    "batch_sweep": ("cache: hot, batch_rounds: 1, m: [1, 20]", "OURS"),
}


@pytest.mark.parametrize("study", STUDIES)
@pytest.mark.parametrize("ours", ["dot", "triton"], ids=["vector", "interpreted"])
def test_a_study_runs_by_name_and_joins_the_index(project, request, command, study, ours):
    if ours == "triton":
        request.getfixturevalue("triton_ready")
        if not INTERPRETING:
            pytest.skip("a GPU is here")
    settings, expected = STUDIES[study]
    arguments = ["figures", "--study", study, "--shapes", "64x256", "--set", f"{ONCE}, {settings}"]
    run = (command if ours == "triton" else apart)(*arguments)
    assert run.exit_code == 0, run.output

    timed = results.load(Path("outputs"), study).query("status == 'timed'")
    assert set(expected.replace("OURS", ours).split()) <= set(timed.contender)
    interpreted = timed.query("ours").detail.str.endswith("interpreted")
    assert (interpreted == (ours == "triton")).all()
    report = Path(f"outputs/box/{study}/report.html").read_text()
    assert 'src="data:image/png' in report
    assert str(project.parent) not in report
    assert list(Path(f"outputs/box/{study}").glob("*.pdf"))
    finding = Path(f"outputs/box/{study}/finding.txt").read_text().strip()
    assert f'href="box/{study}/report.html"' in (index := Path("outputs/index.html").read_text())
    assert finding.split("'")[0] in index


def test_speedups_are_over_the_fastest_rival_of_the_same_race(tmp_path):
    field = [case("dot", 1), case("slow", 8), case("quick", 4), case("twin", 2, baseline="slow")]
    apart = measurement(case("dot", 1, m=2), shape="other"), measurement(case("quick", 9, m=2))
    results.save([measurement(*field), *apart], tmp_path / "box" / "study")
    table = results.load(tmp_path, "study")
    ours = results.against(table, ["slow", "quick"]).query("contender == 'dot'")
    assert ours[["m", "rival", "speedup", "verdict"]].to_numpy().tolist() == [
        [1, "quick", 4, "faster"]
    ]
    assert results.against(table)[["contender", "speedup"]].to_numpy().tolist() == [["twin", 4]]


@pytest.mark.parametrize(
    ("speedups", "expected"),
    [([4, 2, 0.5], 8), ([4, 1, 0.5], 4), ([4, 3, 2], None), ([0.9, 2, 0.5], 0), ([2, 0.5, 2], 2)],
)
def test_the_crossover_is_the_first_fall_below_dense(speedups, expected):
    points = pd.DataFrame({"m": [1, 4, 16], "speedup": speedups})
    assert plots.crossover(points[::-1]) == pytest.approx(expected)


def test_a_headline_takes_no_credit_where_a_peer_was_dropped(tmp_path):
    dropped = case("best", 1, m=2, status="wrong", rounds=0)
    field = [case("dot", 1), case("best", 2), case("dot", 1, m=2), case("slow", 9, m=2), dropped]
    results.save(measurement(*field), tmp_path / "box" / "study")
    first, last = plots.over_peers(results.load(tmp_path, "study"), ["dot"])
    assert first.startswith("At M=1, qkernels is 2.00x")
    assert "leaves out 1 " in last


def test_the_targets_run_only_on_request_and_are_printed(project, command):
    def figures(*more):
        return command("figures", "--profile", "quick", *more)

    shape = ["--shapes", "64x256", "--dry-run"]
    assert "fusion" in (listed := figures(*shape).stdout)
    assert "cpu_race" not in listed
    shapes = (
        "shapes: [64x256, 96x288, 4x64x256 top 2], formats: [q4_0], batch_formats: [q4_0, q4_k]"
    )
    settings = f"{ONCE}, {shapes}, batch_threads: [1], batch_rounds: 1, cache: hot, m: [1, 4, 256]"
    run = figures("--study", "cpu_race", "--set", f"{settings}, without: [ggml-repack]")
    assert run.exit_code == 0, run.output
    for case_ in ("M=1, 1 thread", "M=256, exact", "experts, prompt", "a call on", "import"):
        assert re.search(rf"{case_}.* (met|MISSED)$", run.stdout, flags=re.M), run.stdout


@pytest.mark.parametrize(
    ("options", "met", "verdict"),
    [
        ({}, "1 of 2", "MISSED"),
        ({"mean": True}, "", "met"),
        ({"at_most": True, "mean": True}, "", "MISSED"),
        ({"excused": pd.Series([True, False, True])}, "3 of 3", "met"),
        ({"excused": pd.Series([True, False, False])}, "2 of 3", "MISSED"),
    ],
)
def test_a_target_is_met_only_if_every_case_meets_it(options, met, verdict):
    row = plots.Target("x", 2, pd.Series([1, 9, None]), **options).row()
    assert (row["mean"], row["met in"], row["verdict"]) == ("3.00", met, verdict)
