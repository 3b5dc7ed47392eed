"""`qk.compare`, and users' kernels in the studies. No test asserts how fast anything is."""

from pathlib import Path

import nbformat
import pytest
import torch
from faulty import gathered, right, swaps_two_codes
from typer.testing import CliRunner

import qkernels as qk
from qkernels import plots, results
from qkernels.runner.cli import app
from qkernels.runner.execute import execute
from qkernels.runner.jobs import plan
from qkernels.runner.params import ParamsError
from qkernels.runner.study import Study

QUICK = {"device": "cpu", "cache": "hot", "rounds": 2}


def statuses(race):
    return dict(race.to_dataframe().groupby("contender").status.agg(set))


def test_functions_race_ours_and_the_peers_that_do_the_same_work(project):
    threads, unpicklable = torch.get_num_threads(), (n for n in [1])
    field = [lambda x, w: unpicklable and right(x, w), lambda x, w: right(x, w), swaps_two_codes]
    race = qk.compare(field, [(64, 256), "32 x 128"], ["Q4_0", "q8_0"], [1, 3], threads=1, **QUICK)
    found, table = statuses(race), race.to_dataframe()
    assert [found[name] for name in ("lambda", "lambda 2", "dot-exact", "dense-float32")] == [
        {"timed"}
    ] * 4
    assert found["swaps_two_codes"] == {"wrong"}
    assert not {"dot", "ggml"} & set(found)
    mine = table.query("contender == 'lambda'")
    assert len(mine) == 8
    assert not mine.rival.str.contains("lambda").any()
    assert not table.query("ours").rival.str.contains("lambda").any()
    assert torch.get_num_threads() == threads
    assert "swaps_two_codes: wrong" in repr(race)
    assert "data:image/png" in race._repr_html_()

    assert race.save().parts[-2:] == ("compare", "results.json")
    assert results.load(Path("outputs"), "compare").samples.tolist() == table.samples.tolist()


def test_int8_experts_and_a_packing_of_ones_own():
    @qk.declare(prepare=lambda w: {"dense": w.dequantize().T}, max_m=1, k_multiple=64)
    def packed(x, held, out):
        torch.mm(x, held["dense"], out=out)

    race = qk.compare(
        {"<b>": packed, "dot": right}, ["16x64", "16x96"], m=[1, 2], activations="int8", **QUICK
    )
    table = race.to_dataframe()
    assert table.query("contender == '<b>'").status.tolist() == ["timed", *["skipped"] * 3]
    assert table.query("contender == '<b>'").bytes.iloc[0] == 4 * (16 * 64 + 16 + 64)
    assert {"dot", "dot 2", "ggml"} <= set(table.contender)
    assert "<b><b>" not in race._repr_html_()
    found = statuses(
        qk.compare(
            {"routed": gathered, "right": right}, "4x32x64 top 2", rivals="dot-exact", **QUICK
        )
    )
    assert found == {"routed": {"timed"}, "right": {"skipped"}, "dot-exact": {"timed"}}


def test_cold_copies_of_a_packing_keep_its_strides():
    seen = set()

    def spy(x, dense):
        seen.add((dense.data_ptr(), dense.stride()))
        return x @ dense

    spy = qk.declare(prepare=lambda w: w.dequantize().T)(spy)
    qk.compare(spy, (4096, 4096), rivals=[], device="cpu", rounds=6)
    assert len(seen) >= 4
    assert {strides for _, strides in seen} == {(1, 4096)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": "big"}, "neither a shape"),
        ({"formats": "q4"}, "unknown format"),
        ({"m": 0}, "m: "),
        ({"activations": "int4"}, "int4"),
        ({"dtype": "float64"}, "float64"),
        ({"shapes": (2**20, 2**20)}, "GiB"),
    ],
)
def test_refused_with_the_cause(options, message):
    with pytest.raises(ValueError, match=message):
        qk.compare(right, **{"shapes": "32x32"} | options, **QUICK)


KERNELS = """
from helper import dense
def mine(x, w):
    return (x.float() @ dense(w).T).to(x.dtype)
"""


@pytest.fixture
def kernels(project):
    (folder := project / "my kernels").mkdir()
    (folder / "helper.py").write_text("def dense(w):\n    return w.dequantize()\n")
    (folder / "k.py").write_text(KERNELS)
    return folder


def test_a_files_function_joins_a_studys_figures(project, kernels):
    with Path("params/bit_scaling.yaml").open("a") as file:
        file.write("kernels: my kernels/k.py::mine\n")
    settings = "contenders: dot, formats: q4_0, m: 1, threads: 1, rounds: 1, cache: hot, name: box"
    run = CliRunner().invoke(
        app,
        ["figures", "--study=bit_scaling", "--device=cpu", "--shapes=64x256", "--set", settings],
    )
    assert run.exit_code == 0, run.output
    table = results.load(Path("outputs"), "bit_scaling")
    assert (plots.guests(table), set(table.status)) == (["mine"], {"timed"})
    assert "my kernels" not in Path("outputs/box/bit_scaling/results.json").read_text()
    report = nbformat.read("outputs/box/bit_scaling/jobs/report.ipynb", 4)
    captions = [
        o.metadata["image/png"]["alt"]
        for c in report.cells
        for o in c.get("outputs", [])
        if "image/png" in o.get("data", {})
    ]
    assert "not rounded to int8: mine" in " ".join(captions[0].split())


def test_a_job_is_new_when_the_kernel_or_its_helper_is_edited(project, kernels):
    def job():
        overrides = {"device": "cpu", "contenders": "dot, my kernels/k.py::mine"}
        return plan(Study.load(project, "batch_sweep", "quick", overrides))[0].parameters["job"]

    keys = [job(), job()]
    for name in ("k.py", "helper.py"):
        with (kernels / name).open("a") as file:
            file.write("# edited\n")
        keys.append(job())
    assert (keys[0] == keys[1], len(set(keys))) == (True, 3)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("my kernels/k.py", "file.py::function"),
        ("my kernels/k.py::other", "no function 'other'"),
        ("my kernels/bad.py::f", "does not load: SyntaxError"),
        ("my kernels/k.py::dot", "built-in"),
        ("my kernels/k.py::mine, my kernels/./k.py::mine", "same name"),
    ],
)
def test_a_kernel_that_cannot_be_had_is_refused_before_any_job(project, kernels, spec, message):
    (kernels / "bad.py").write_text("def")
    with pytest.raises(ParamsError, match=f"kernels: .*{message}"):
        plan(Study.load(project, "batch_sweep", "quick", {"device": "cpu", "kernels": spec}))


def test_the_tutorial_finds_its_fault_and_mends_it(project, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    notebook = nbformat.read("notebooks/your_kernel.ipynb", 4)
    notebook.cells += [nbformat.v4.new_code_cell("print(first.failures[0].hazard, mended.passed)")]
    done = execute(notebook, {"shapes": ["64x256"], "cache": "hot"}, project / "done.ipynb")
    assert done.cells[-1].outputs[0].text == "rows past the last full tile True\n"


def test_activations_reach_every_function_that_declares_none(tmp_path):
    source = "import qkernels as qk\ndef plain(x, w): return qk.matmul(x, w, activations='int8')\n"
    source += "said = qk.declare(activations='exact')(lambda x, w: qk.matmul(x, w))"
    (file := tmp_path / "mine.py").write_text(source)
    given = [f"{file}::plain", f"{file}::said"]
    race = qk.compare(given, "64x256", activations="int8", rivals=[], cache="hot", rounds=1)
    found = race.to_dataframe()[["activations", "status"]].to_numpy().tolist()
    assert found == [["int8", "timed"], ["exact", "timed"]]
