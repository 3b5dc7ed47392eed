"""The check, the stopwatch and the peers. No test asserts how fast anything is."""

import ctypes
import os
import re
import stat
import time
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import loky
import pytest
import torch
from numerics import assert_within_bound
from torch._subclasses import FakeTensorMode

import qkernels as qk
from qkernels import bench
from qkernels.bench import machine
from qkernels.bench.cases import Settings
from qkernels.bench.check import Reference, Wrong
from qkernels.bench.contender import Series
from qkernels.bench.conversion import conversions
from qkernels.bench.peers import ggml as ggml_peer
from qkernels.bench.peers import ggml_cuda, ggml_library
from qkernels.bench.race import race
from qkernels.bench.registry import CONTENDERS
from qkernels.bench.stopwatch import interleave
from qkernels.bench.supervisor import submit
from qkernels.formats.ggml import BLOCKS

SMALL = bench.Workload(64, 256)


def dense(x, w):
    return x @ w.dequantize().T


def run(contenders, workload=SMALL, cache="hot"):
    settings = Settings("cpu", {1: (1,), 5: (1,)}, rounds=3, batch_rounds=2, cache=cache, seed=0)
    return race(bench.entries(contenders, ["q4_0"], [1, 5]), workload, settings, nullcontext)[0]


def swap_two_columns(y):
    return y[:, [1, 0, *range(2, y.shape[1])]]


@pytest.mark.parametrize(
    ("activations", "dtype"),
    [("int8", torch.float32), ("exact", torch.float32), ("exact", torch.bfloat16)],
)
@pytest.mark.parametrize(
    "spoil", [torch.zeros_like, lambda y: y * torch.nan, swap_two_columns, lambda y: y * 1.02]
)
def test_the_check_fails_wrong_results(activations, dtype, spoil):
    """So many columns that a swap hides in the pooled error."""
    w, x = qk.random_weight((100_000, 32), "q4_0"), torch.randn(2, 32).to(dtype)
    reference, y = Reference.of(x, w), qk.matmul(x, w, activations=activations)
    assert 0 < reference.judge(y, activations) < 1e-4
    with pytest.raises(Wrong):
        reference.judge(spoil(y), activations)


def test_rounded_activations_do_not_pass_as_exact():
    w, x = qk.random_weight((256, 256), "q4_0"), torch.randn(1, 256)
    with pytest.raises(Wrong, match="bound is 1e-08"):
        Reference.of(x, w).judge(qk.matmul(x, w, activations="int8"), "exact")


def test_only_right_contenders_get_a_time():
    def zeros(x, w):
        return dense(x, w) * 0

    def transposed(x, w):
        return dense(x, w).T

    def vandal(x, w):
        y = dense(x, w)
        x.zero_()
        return y

    def raising(x, w):
        raise KeyError("tile")

    field = [*map(bench.Contender.of, (dense, zeros, transposed, vandal, raising)), "dense-float16"]
    cases = run(field)
    assert [(c.status, len(c.samples)) for c in cases if c.m == 1] == [
        ("timed", 3),
        *[("wrong", 0)] * 3,
        ("failed", 0),
        ("skipped", 0),
    ]
    assert cases[4].reason == "KeyError: 'tile'"
    assert len(cases[6].samples) == 2
    assert cases[6].bytes == 64 * 256 // 32 * 18 + 5 * (256 + 64) * 4


@pytest.mark.parametrize(
    ("noise", "ours", "expected"),
    [
        (0, False, ("timed", False)),
        (1e-3, False, ("timed", True)),
        (1e-3, True, ("wrong", False)),
        (0.1, False, ("wrong", False)),
    ],
)
def test_our_bound_binds_only_us_and_a_gross_error_anyone(noise, ours, expected):
    def rough(x, w):
        return (y := dense(x, w)) * (1 + noise * torch.randn_like(y))

    first, _ = run([bench.Contender.of(rough, ours=ours)])
    assert (first.status, first.over_bound) == expected
    if first.over_bound:
        assert first.nmse == pytest.approx(noise**2, rel=0.5)
        assert "the bound is 1e-08" in first.reason


def test_a_cold_weight_is_not_read_again_until_the_caches_are_flushed():
    reads, y = [], {}

    def spy(x, w):
        reads.append(w.data.data_ptr())
        return y.get(len(x)) if len(x) in y else y.setdefault(len(x), qk.matmul(x, w))

    cases = run([bench.Contender.of(spy)], bench.Workload(4096, 4096), cache="cold")
    assert [case.status for case in cases] == ["timed"] * 2
    copies = len(set(reads))
    assert copies * 4096 * 4096 // 32 * 18 >= max(2**28, 4 * machine.describe("cpu").cache_bytes)
    timed = reads[1 : 1 + 3 * copies]
    assert all(len(set(timed[i : i + copies])) == copies for i in range(2 * copies))


def test_each_round_has_every_turn_in_a_changing_order():
    log = []
    interleave([lambda name=name: log.append(name) for name in "abcd"], rounds=8)
    rounds = ["".join(log[i : i + 4]) for i in range(0, len(log), 4)]
    assert [sorted(turns) for turns in rounds] == [list("abcd")] * 8
    assert len(set(rounds)) > 1


def test_a_crash_or_a_hang_costs_only_its_own_place():
    def crashing(x, w):
        return ctypes.string_at(0)

    def hanging(x, w):
        time.sleep(600)

    def right(x, w):
        return x @ w.dequantize().T

    field = bench.entries(map(bench.Contender.of, (crashing, right, hanging)), ["q4_0"], [1])
    measured = bench.measure(field, SMALL, threads=[1], rounds=2, cache="hot", timeout=5)
    assert [(case.status, case.reason) for case in measured.races[0]] == [
        ("failed", "crashed its process"),
        ("timed", ""),
        ("failed", "hung for 5 s"),
    ]


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("peer", ["ggml", "ggml-repack"])
def test_ggml_and_its_copies_compute_the_same_product(ggml, peer, name):
    w = qk.random_weight((128, 512), name)
    try:
        call = CONTENDERS[peer].prepare(w)
    except bench.Unsupported as reason:
        pytest.skip(str(reason))
    copy = call.clone()
    call.held[0].zero_()
    for x in (torch.randn(2, 512), torch.randn(67, 512)):
        assert_within_bound(copy(x), x, w, "int8")


def test_ggml_applies_a_global_scale(ggml):
    w, x = qk.quantize(torch.randn(128, 128), "nvfp4", global_scale=True), torch.randn(3, 128)
    assert_within_bound(CONTENDERS["ggml"].prepare(w)(x), x, w, "int8")


@pytest.mark.parametrize(
    ("peer", "name"),
    [
        *(("onnxruntime", name) for name in ("q4_0", "q8_0", "tq2_0", "uint4g32", "uint2g64")),
        ("onnxruntime-lut", "q2_0"),
        ("onnxruntime-exact", "uint4g256"),
    ],
)
def test_onnxruntime_holds_the_same_weight(peer, name):
    pytest.importorskip("onnxruntime")
    w, x = qk.random_weight((128, 3 * qk.get_format(name).block), name), torch.randn(3, 768)
    x, contender = x[:, : w.shape[1]].contiguous(), CONTENDERS[peer]
    assert_within_bound(contender.prepare(w).build(3)(x), x, w, contender.activations)


def test_onnxruntime_computes_every_copy_in_its_graph(monkeypatch, tmp_path):
    """Only one output is fetched, and the time is shared among all. Equal ones would be merged."""
    ort = pytest.importorskip("onnxruntime")
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    monkeypatch.setattr(ort, "SessionOptions", lambda: options)
    call = CONTENDERS["onnxruntime"].prepare(qk.random_weight((8, 32), "q4_0")).build(5)
    call(torch.ones(1, 32))
    (session,) = call._sessions.values()
    assert Path(session.end_profiling()).read_text().count("_kernel_time") == 5
    assert len({value.numpy().tobytes() for value in session.held.values()}) == 2 * 5


def test_a_series_time_is_shared_among_its_copies(monkeypatch):
    clock, built = [0.0], []

    def prepare(w):
        def call(x):
            clock[0] += built[-1]
            return dense(x, w)

        return Series(lambda count: built.append(count) or call, 2**26, 2**10, single_from=5)

    monkeypatch.setattr(
        time, "perf_counter", lambda: clock.__setitem__(0, clock[0] + 1e-9) or clock[0]
    )
    first, batch = run([bench.Contender("graph", prepare)], cache="cold")
    assert built[0] >= 4
    assert built[1:] == [1]
    assert first.samples + batch.samples == pytest.approx([1] * 5)


def test_conversions_are_measured_on_the_weights_own_values(ggml):
    found = conversions(bench.Workload(64, 288), ["q4_0", "q4_k", "nvfp4", "int8g32"])
    four, fp4, eight = found
    values = bench.Workload(64, 288).dense(0)
    error = (qk.quantize(values, "q4_0").dequantize() - values).norm() / values.norm()
    assert (four.bits_per_weight, four.error_over_ggml) == (4.5, 1)
    assert four.error == pytest.approx(error.item(), rel=1e-4)
    assert fp4.import_mb_per_s > 0
    assert (fp4.ggml_quantize_ns, eight.import_mb_per_s) == (None, None)


def test_bitsandbytes_holds_the_same_weight():
    pytest.importorskip("bitsandbytes")
    w, x = qk.random_weight((96, 256), "nf4"), torch.randn(3, 256)
    call = CONTENDERS["bitsandbytes"].prepare(w, dtype=x.dtype)
    copy = call.clone()
    for tensor in call.held:
        tensor.zero_()
    assert_within_bound(copy(x), x, w)


def test_the_graphs_for_ggmls_cuda_backend_are_right_on_its_cpu_one(ggml):
    w = qk.random_weight((128, 512), "q4_k")
    call = CONTENDERS["ggml-cuda"].prepare(w).build(3)
    for x in (torch.randn(2, 512), torch.randn(2, 512), torch.randn(9, 512)):
        assert_within_bound(call(x), x, w, "int8")
    graph = ctypes.c_void_p(call.graphs[2, id(None)][1])
    assert ggml.library().ggml_graph_n_nodes(graph) == 3 * ggml_cuda.REPEATS


def test_tinygemm_is_given_the_shapes_that_torch_asks_for(monkeypatch):
    """torch's fake tensors check them without a GPU."""
    w = qk.random_weight((64, 256), "int4g128", kernel="triton")
    with FakeTensorMode():
        w.data = torch.empty(1, dtype=torch.uint8, device="cuda")
        rows = SimpleNamespace(
            codes=torch.empty(64, 256, dtype=torch.uint8),
            line=lambda _: (torch.empty(64, 2), torch.empty(64, 2)),
        )
        monkeypatch.setattr(w, "canonical", lambda: rows)
        assert CONTENDERS["torch-int4"].prepare(w)(torch.empty(3, 256).bfloat16()).shape == (3, 64)


def test_ggml_is_built_for_this_cpu(ggml):
    assert not CONTENDERS["ggml"].prepare(qk.random_weight((8, 32), "q4_0")).scalar
    assert ggml_peer._is_scalar(qk.FORMATS["q4_0"], features=[])


def test_a_missing_peer_is_skipped_with_its_reason(monkeypatch):
    monkeypatch.setattr(ggml_library, "find_spec", lambda name: None)
    monkeypatch.setattr(ggml_peer, "library", ggml_library.library.__wrapped__)
    ours, peer, *_ = run(["dot", "ggml"])
    assert (ours.status, peer.status) == ("timed", "skipped")
    assert "qkernels doctor" in peer.reason


@pytest.mark.parametrize("name", ["q4_0", "int4g128", "q4_1", "uint4g64"])
def test_torch_int4_holds_the_same_weight(name):
    w, x = qk.random_weight((128, 512), name), torch.randn(3, 512).bfloat16()
    assert_within_bound(CONTENDERS["torch-int4"].prepare(w).clone()(x), x, w)


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch sees a GPU")
@pytest.mark.parametrize(
    ("cuda", "visible", "advice"),
    [
        (None, None, "without CUDA.*pip install"),
        ("13.0", "", "Unset it"),
        ("13.0", None, "driver 470.1"),
    ],
)
def test_a_gpu_that_torch_cannot_see_is_explained(tmp_path, monkeypatch, cuda, visible, advice):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho 'NVIDIA T4, 470.1'\n")
    tool.chmod(stat.S_IRWXU)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert re.search(f"NVIDIA T4.*{advice}", machine.unseen_gpu())


def test_a_crash_is_noticed_after_the_worker_was_idle():
    submit(int, idle_seconds=0.2).result()
    time.sleep(1)
    with pytest.raises(loky.BrokenProcessPool):
        submit(lambda: os._exit(1), idle_seconds=0.2).result(30)
