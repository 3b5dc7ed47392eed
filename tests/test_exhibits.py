"""The published experiments' kernels, in both forms, against float64."""

import pytest
import torch
from numerics import assert_within_bound, packed
from test_gather import assert_right

import qkernels as qk
from qkernels import bench
from qkernels.bench.cases import Settings
from qkernels.bench.exhibits import forms, ladder
from qkernels.bench.memory import peak_bytes
from qkernels.bench.race import race
from qkernels.bench.registry import CONTENDERS


@pytest.fixture(params=["dot", "triton"])
def weight(request, monkeypatch):
    """Makes weights for one form. Sizes here leave a tail in every loop."""
    if request.param == "triton":
        request.getfixturevalue("triton_ready")
    else:
        monkeypatch.setattr(forms, "INTERPRETING", False)
    return lambda shape, name: packed(qk.random_weight(shape, name), request.param)


def run(name, x, w, **experts):
    on_device = {key: value.to(w.device) for key, value in experts.items()}
    return CONTENDERS[name].prepare(w).clone()(x.to(w.device), **on_device).cpu()


@pytest.mark.parametrize("rung", ladder.RUNGS)
def test_the_ladders_rungs(weight, rung):
    w, x = weight((37, 640), "int4g128"), torch.randn(1, 640)
    assert_within_bound(run(rung, x, w), x, w)
    for triton in (False, True):
        assert f"def {rung.replace('-', '_')}(" in ladder.source(rung, triton)


@pytest.mark.parametrize("rows", ["", "-2rows"])
def test_the_q5_k_twins_agree_bit_for_bit(weight, rows):
    w, x = weight((45, 1280), "q5_k"), torch.randn(1, 1280)
    narrow, wide = (run(f"q5k-{width}{rows}", x, w) for width in ("narrow", "wide"))
    assert_within_bound(narrow, x, w, "int8")
    assert torch.equal(narrow.view(torch.int32), wide.view(torch.int32))


def test_the_twin_has_fewer_loads_in_its_compiled_code(weight):
    w = weight((8, 256), "q5_k")
    narrow, wide = (CONTENDERS[f"q5k-{width}"].prepare(w).loads for width in ("narrow", "wide"))
    if narrow is None:
        pytest.skip("loads are counted in x86 and in NVIDIA code")
    # A block has 44 words. A GPU thread reads 20 of them, and 10 of the activations.
    assert narrow[32] == (30 if w.data.is_cuda else 44)
    assert wide.get(32, 0) <= 2
    assert sum(wide.values()) < sum(narrow.values()) / 3


@pytest.mark.parametrize("name", ["unfused", "fused", "unfused-compiled", "fused-compiled"])
def test_both_sides_of_fusion(weight, name):
    w, x = weight((260, 192), "affine4g64:bfloat16"), torch.randn(1, 192).bfloat16()
    assert_within_bound(run(name, x, w), x, w)


def test_the_baseline_dequantizes_exactly_and_holds_the_whole_weight(weight):
    w, x = weight((512, 128), "affine4g64:bfloat16"), torch.eye(128).bfloat16()
    assert torch.equal(run("unfused", x, w), w.dequantize().cpu().bfloat16().T)
    before, after = (
        peak_bytes(CONTENDERS[name].prepare(w), x[:1].to(w.device)) for name in ("unfused", "fused")
    )
    assert before >= 2 * 512 * 128 > after >= 2 * 512


@pytest.mark.parametrize("name", ["gathered", "tiled", "grouped", "chosen"])
@pytest.mark.parametrize("own_inputs", [False, True])
def test_each_way_to_gather(weight, name, own_inputs):
    w, experts = weight((3, 40, 96), "mxfp4"), torch.randint(3, (5, 2))
    x = torch.randn(5, *[2] * own_inputs, 96)
    assert_right(run(name, x, w, experts=experts), x, w, experts, "int8")


def test_a_twin_that_is_one_bit_off_gets_no_time():
    def plain(x, w):
        return x @ w.dequantize().T

    def nudged(x, w):
        y = plain(x, w)
        y.view(torch.int32)[0, 3] += 1
        return y

    field = [
        bench.Contender.of(plain),
        bench.Contender.of(nudged, baseline="plain", identical=True),
        bench.Contender.of(nudged, baseline="plain"),
    ]
    settings = Settings("cpu", {1: (1,)}, 1, 1, "hot", 0)
    _, twin, lenient = race(bench.entries(field, ["q4_0"], [1]), bench.Workload(256, 32), settings)[
        0
    ]
    assert (twin.status, twin.mismatches, twin.samples) == ("wrong", 1, [])
    assert (lenient.status, lenient.mismatches) == ("timed", 1)
    assert 0 < lenient.difference < 1e-6
