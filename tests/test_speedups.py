"""One rule for speedups: the same ratios in sentences, tables, CSV files and figures."""

import base64
import io
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from samples import MACHINE, case, measurement

from qkernels import plots, results
from qkernels.plots.style import LIMIT
from qkernels.results.table import table_of

OUTPUTS = Path(__file__).parents[1] / "outputs"


def on_gpu(name, ms, fmt="q4_0", **more):
    return case(name, ms, fmt, **{"threads": 0, "activations": "exact", "dtype": "float16"} | more)


def gpu_table(*cases):
    return table_of([measurement(*cases, machine=replace(MACHINE, kind="cuda", threads=0))], "gpu")


def said(table):
    return " ".join(plots.over_peers(table, ["dot", "triton"]))


def test_dense_and_the_quantized_peers_never_stand_in_for_each_other():
    ours, dense, peer = on_gpu("triton", 1), on_gpu("dense-float16", 2), on_gpu("humming", 3)
    assert re.search(
        "3.00x .* quantized .* 2.00x as fast as dense", said(gpu_table(ours, dense, peer))
    )
    assert "dense" not in said(gpu_table(ours, peer))
    alone = gpu_table(ours, dense)
    assert alone.speedup.isna().all()
    assert "2.00x as fast as dense (one case). No peer with quantized weights" in said(alone)


def test_a_peer_that_rounds_activations_and_wins_is_shown():
    rounding = on_gpu("ggml-cuda", 1, "q2_k", activations="int8", dtype="float32")
    table = gpu_table(on_gpu("triton", 2, "q2_k"), on_gpu("dense-float16", 6, "q2_k"), rounding)
    assert re.search("0.50x as fast as ggml-cuda, .*rounds it.*slower in 1: q2_k", said(table))
    assert "0.50x ggml-cuda" in plots.speedups(table).to_string()


def test_a_peer_above_our_bound_is_a_rival_and_is_marked():
    table = gpu_table(on_gpu("triton", 2), on_gpu("humming", 1, over_bound=True, nmse=3e-7))
    assert re.search("(?s)0.50x .* The error of humming is above our bound", said(table))
    assert plots.cases(table)[["nmse", "caveat"]].iloc[1].tolist() == [
        "3.0e-07",
        "error above our bound",
    ]


@pytest.mark.parametrize(
    ("study", "lead", "cases"),
    [
        ("gpu_race", "At M=16", "contender == 'triton' and m == 16"),
        ("cpu_race", "With more", "contender == 'dot' and m > 1 and experts == 0"),
    ],
)
def test_a_checked_in_headline_follows_from_its_csv(study, lead, cases):
    page = next(OUTPUTS.glob(f"*/{study}/report.html")).read_text()
    content = base64.b64decode(re.search('text/csv;base64,([^"]*)', page)[1])
    data = pd.read_csv(io.BytesIO(content)).query(f"{cases} and cache == 'cold'")
    shown = re.search(rf"{lead}, qkernels is ([\d.]+)x .*? and ([\d.]+)x as fast as dense", page)
    means = np.exp(np.log(data[["speedup", "dense_speedup"]]).mean())
    assert list(map(float, shown.groups())) == pytest.approx(means.tolist(), abs=0.006)


def series_of(ax):
    lines = [line for line in ax.lines if line.get_color() != LIMIT["color"]]
    return sorted([round(y) for y in line.get_ydata()] for line in lines)


@pytest.mark.parametrize(
    "unlike", [{"dtype": "bfloat16"}, {"detail": "decode, tuned"}, {"activations": "int8"}]
)
def test_unlike_conditions_never_share_a_line(unlike):
    others = [on_gpu("triton", ms, m=m, **unlike) for m, ms in ((2, 2), (8, 4))]
    table = gpu_table(on_gpu("triton", 1), on_gpu("triton", 3, m=4), *others)
    assert series_of(plots.time_by_tokens(table).axes[0]) == [[1000, 3000], [2000, 4000]]


def test_each_thread_count_has_its_own_panel():
    table = table_of([measurement(case("dot", 2), case("dot", 1, threads=2))], "box")
    axes = plots.by_shape(table.assign(panel="q4_0"), "ms").axes
    assert {ax.get_title(): series_of(ax) for ax in axes} == {
        "q4_0, 1 thread": [[2]],
        "q4_0, 2 threads": [[1]],
    }


@pytest.mark.parametrize("study", sorted({p.parent.name for p in OUTPUTS.glob("*/*/results.json")}))
def test_no_stored_case_beats_its_limit(study):
    timed = results.load(OUTPUTS, study).query("status == 'timed'")
    assert (timed.limit_ms <= timed.ms).all()
    assert (timed.query("cache == 'cold'").read_share <= 1 + 1e-9).all()
