"""`qk.check`: it catches each planted fault, and passes each sound kernel."""

import re
from functools import partial

import faulty
import numpy as np
import pytest
import torch
from faulty import FAULTY, product, right
from typer.testing import CliRunner

import qkernels as qk
from qkernels.bench.conformance import hazards
from qkernels.lab import peers
from qkernels.runner.cli import app

PLANTED = [
    pytest.param(hazard, *case, id=case[0].__name__) for hazard in FAULTY for case in FAULTY[hazard]
]


def test_each_hazard_has_a_faulty_kernel():
    assert set(FAULTY) == set(hazards.cases(hazards.Room(1, 32, 1, False), 0))


@pytest.mark.parametrize(("hazard", "make", "name", "options"), PLANTED)
def test_a_fault_is_caught_by_its_hazard_and_reproduced_by_its_line(hazard, make, name, options):
    kernel = make()
    result = qk.check(kernel, name, **{"only": [hazard, "plain input"], "seconds": 600} | options)
    assert not result.passed
    assert result.results[hazard] == "FAILED", result
    assert (result.results.get("plain input") == "FAILED") == (hazard == "plain input"), result
    (line,) = (f.reproduce for f in result.failures if f.hazard == hazard)
    again = eval(line, {"qk": qk, "torch": torch, kernel.__name__: make(), "fn": make()})
    assert again.results[hazard] == "FAILED", line


def in_float64(x, w):
    return (x.double() @ w.dequantize().double().T).to(x.dtype)


def one_by_one(x, w):
    terms = x.float().numpy()[:, None] * w.dequantize().numpy()
    return torch.from_numpy(terms.cumsum(2, np.float32)[..., -1].copy()).to(x.dtype)


def backwards(x, w):
    return product(x.flip(1), w.dequantize().flip(1))


def split_in_seven(x, w):
    parts = (t.tensor_split(7, 1) for t in (x.float(), w.dequantize()))
    return sum(map(torch.nn.functional.linear, *parts)).to(x.dtype)


def in_the_half_type(x, w):
    return x @ w.dequantize().to(x.dtype).T


def rounded(group, x, w):
    groups = x.float().unflatten(1, (-1, group or x.shape[1]))
    step = groups.abs().amax(2, keepdim=True).clamp(min=1e-35) / 127
    return right(((groups / step).round() * step).flatten(1), w).to(x.dtype)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    ("kernel", "name", "options"),
    [
        (in_float64, "q4_0", {}),
        (one_by_one, "q8_0", {}),
        (backwards, "uint4g128", {"seed": 1}),
        (split_in_seven, "q4_k", {"seed": 2}),
        (in_the_half_type, "affine4g64", {}),
        (in_the_half_type, "q4_0", {"dtypes": "float16"}),
        (in_the_half_type, "mxfp4", {"dtypes": torch.bfloat16}),
        (partial(rounded, 32), "q4_0", {"activations": "int8"}),
        (partial(rounded, 0), "q6_k", {"activations": "int8"}),
        (faulty.gathered, "nvfp4", {}),
        (qk.gather_matmul, "q4_0", {}),
        (torch.nn.functional.linear, "q4_0", {"prepare": qk.QuantizedWeight.dequantize}),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_any_order_of_summation_passes(kernel, name, options):
    result = qk.check(kernel, name, **options, seconds=600)
    assert result.passed, result
    assert list(result.results.values()).count("passed") >= 12, result


@pytest.mark.parametrize("name", ["dot", "dot-exact"])
def test_our_kernels_pass(name, fmt):
    result = qk.check(name, fmt, seconds=600)
    assert result.passed, result


def test_tiny_activations_may_count_as_zero():
    assert qk.check(
        lambda x, w: right(x * (x.abs() > 1e-20), w), "q4_0", only="zero or tiny groups"
    )


def test_a_failure_is_shrunk_and_drawn():
    result = qk.check(faulty.drops_the_end_of_k, "q4_0", only="K past the last full tile")
    (failure,) = result.failures
    small = failure.smallest
    assert (small.trial.m, small.trial.n, small.trial.k) == (1, 1, 32)
    torch.testing.assert_close(
        small.fault.expected.float(), right(small.problem.x, small.problem.w)
    )
    (failure,) = qk.check(
        faulty.drops_the_last_rows, "q4_0", only=f"{hazards.PLAIN}: normal, M=3 N=37 K=32, float32"
    ).failures
    assert "15 of 111 outputs (tokens 0 to 2, columns 32 to 36)" in str(failure)
    drawn = failure.figure().axes[0].images[0].get_array()
    assert ((drawn > 1) == (np.arange(37) >= 32)).all()


def test_a_name_and_a_message_stay_text():
    def kernel(x, w):
        raise ValueError("<script>")

    result = qk.check(kernel, "q4_0", name="<i>")
    assert not result
    assert result.results["strided input"] == "not run"
    assert "&lt;script&gt;" in (html := result._repr_html_())
    assert not re.search("<script|<i>", html)


def test_declared_limits_are_kept_and_what_they_leave_out_is_said():
    seen = []

    @qk.declare(dtypes=[torch.float16], k_multiple=128, n_multiple=16, max_m=4, formats="Q4_0")
    def narrow(x, w):
        seen.append((x.dtype, len(x) <= 4, w.shape[0] % 16, w.shape[1] % 128, str(w.format)))
        return right(x, w)

    result = qk.check(narrow, "q4_0")
    assert result.passed
    assert set(seen) == {(torch.float16, True, 0, 0, "q4_0")}
    idle = {hazard for hazard, outcome in result.results.items() if outcome == "not run"}
    assert idle >= {hazards.BFLOAT16, hazards.HUGE, hazards.ROUTED, hazards.OUTSIDE}
    other = qk.check(narrow, "q8_0")
    assert not other.passed
    assert "takes only q4_0" in repr(other)


def test_an_undeclared_type_may_be_refused_and_a_declared_one_may_not():
    def floats_only(x, w):
        return x @ w.dequantize().T

    assert "float16 is not taken" in repr(
        result := qk.check(floats_only, "q4_0", only=hazards.PLAIN)
    )
    assert result.passed
    assert not qk.check(floats_only, "q4_0", dtypes=["float32", "float16"], only=hazards.PLAIN)


def test_trials_that_the_time_does_not_allow_are_not_run():
    result = qk.check(right, "q4_0", seconds=1e-9)
    assert result.results["random shapes"] == "not run"
    assert "more seconds=" in repr(result)


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (3, {}, "not int"),
        ("gglm", {}, "nearest are ggml"),
        ("none.py::f", {}, "no file none.py"),
        (right, {"k_multipel": 64}, "unknown limit 'k_multipel'"),
        (right, {"k_multiple": 0}, "positive"),
        (right, {"dtypes": torch.int8}, "not torch.int8"),
        (right, {"activations": "int4"}, "int4"),
        (right, {"only": "strides"}, "strided input"),
    ],
)
def test_refused_with_the_cause(fn, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        qk.check(fn, "q4_0", **options)


TRITON = """
import torch, triton, triton.language as tl

@triton.jit
def total(values):
    return values.sum(axis=1)

@triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 128})], key=["K"])
@triton.jit
def kernel(x, w, y, N, K, MASKED: tl.constexpr, BLOCK: tl.constexpr):
    rows, acc = tl.program_id(1) * 512 + tl.arange(0, 512), tl.zeros((512,), tl.float32)
    for k in range(0, K, BLOCK):
        ks = k + tl.arange(0, BLOCK)[None, :]
        values = tl.load(w + rows[:, None] * K + ks, (rows[:, None] < N) & (ks < K), 0)
        acc += total(values * tl.load(x + tl.program_id(0) * K + ks, ks < K, 0))
    tl.store(y + tl.program_id(0) * N + rows, acc, (rows < N) | (not MASKED))

def launch(masked, x, w, out):
    grid = (len(x), triton.cdiv(w.shape[0], 512))
    kernel[grid](x.contiguous(), w.dequantize(), out, *w.shape, masked)

@triton.jit
def assembled(x):
    tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tl.load(x)], tl.float32, True, 1)

def in_assembly(x, w):
    assembled[1,](x)

def sound(x, w, out):
    launch(True, x, w, out)

def unmasked(x, w, out):
    launch(False, x, w, out)
"""


def test_a_triton_kernel_is_checked_without_a_gpu_and_never_timed(tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    (file := tmp_path / "mine.py").write_text(TRITON)
    some = [hazards.PLAIN, hazards.ATOMICS, hazards.TUNING, hazards.BFLOAT16]
    launch = triton.runtime.JITFunction.run
    sound = qk.check(f"{file}::sound", "q4_0", device="cpu", only=some)
    assert "interpreter" in sound.summary
    assert [sound.results[hazard] for hazard in some] == ["passed", *["not run"] * 3]
    assert triton.runtime.JITFunction.run is launch
    for name, limits, why in [
        ("sound", {"dtypes": "bfloat16"}, "wrongly"),
        ("in_assembly", {}, "cannot"),
    ]:
        unknown = qk.check(f"{file}::{name}", "q4_0", device="cpu", **limits)
        assert (unknown.passed, set(unknown.results.values())) == (False, {"not run"})
        assert why in unknown.to_dataframe().note[1]
    run = CliRunner().invoke(
        app, ["check", f"{file}::unmasked", "q4_0", "--device=cpu", "--seconds=1"]
    )
    assert run.exit_code == 1
    assert re.search(f"FAILED +{hazards.OUTSIDE}", run.output)
    race = qk.compare(f"{file}::sound", "64x256", device="cpu", rivals=[], cache="hot", rounds=1)
    assert race.to_dataframe().status.tolist() == ["skipped"]


AUTOTUNED = """
import torch, triton, triton.language as tl

configs = [triton.Config({"BLOCK": 64, "FAULT": fault}) for fault in FAULTS]
unpruned = lambda configs, *_, **__: [c for c in configs if c.kwargs["FAULT"] != "pruned"]

@triton.autotune(configs, key=["K"], prune_configs_by={"early_config_prune": unpruned})
@triton.jit
def kernel(x, w, y, N, K, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    tl.static_assert(FAULT != "refused")
    rows, acc = tl.program_id(1) * 512 + tl.arange(0, 512), tl.zeros((512,), tl.float32)
    for k in range(0, K, BLOCK):
        ks = k + tl.arange(0, BLOCK)[None, :]
        values = tl.load(w + rows[:, None] * K + ks, (rows[:, None] < N) & (ks < K), 0)
        acc += tl.sum(values * tl.load(x + tl.program_id(0) * K + ks, ks < K, 0), 1)
    tl.store(y + tl.program_id(0) * N + rows, acc * (1 + (FAULT != "")), rows < N)

def mine(x, w):
    y = x.new_empty(len(x), w.shape[0])
    kernel[len(x), triton.cdiv(w.shape[0], 512)](x.contiguous(), w.dequantize(), y, *w.shape)
    return y
"""


@pytest.mark.parametrize(
    "faults", [("", "doubles"), ("", "", "doubles"), ("refused", "", "pruned")], ids="-".join
)
def test_every_config_that_an_autotuner_may_choose_is_checked(tmp_path, monkeypatch, faults):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    (file := tmp_path / "tuned.py").write_text(f"FAULTS = {faults}\n{AUTOTUNED}")
    options = {"device": "cpu", "dtypes": "float32", "only": hazards.PLAIN}
    result = qk.check(f"{file}::mine", "q4_0", **options)
    assert result.passed == ("doubles" not in faults), result
    assert ("FAULT: doubles" in repr(result)) == ("doubles" in faults)


def test_the_peers_report_survives_a_crash(tmp_path, monkeypatch):
    (file := tmp_path / "crash.py").write_text(
        "import os\ndef crashes(x, w):\n return x @ w.dequantize().T if len(x) else os._exit(1)"
    )
    monkeypatch.setattr(peers, "_subjects", lambda _: [(f"{file}::crashes", "q4_0", False)])
    monkeypatch.setattr(peers, "_HAZARDS", ["nothing to do", "strided input"])
    page = peers.publish("cpu", tmp_path).read_text()
    assert "fails on nothing to do." in page
    assert "crashed its process" in page
