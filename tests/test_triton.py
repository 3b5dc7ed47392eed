"""What is particular to the Triton kernels: their tilings, and the tuner. On a GPU, if any."""

import json
from functools import partial

import pytest
import torch
from interpreter import programs_shuffled
from numerics import DTYPES, assert_within_bound, multiply, nmse, packed

import qkernels as qk
from qkernels import bench
from qkernels.bench.check import Reference
from qkernels.bench.compiling import problem_of
from qkernels.bench.stopwatch import Lane
from qkernels.kernels.gpu import configs, costs, tilings, tuning
from qkernels.ops import forget_plans

pytest.importorskip("triton")

import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources

from qkernels.kernels.gpu import dispatch
from qkernels.kernels.gpu.plans import Plan, plan_for

on_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def weight(triton_ready):
    return lambda shape, name="int4g128": packed(qk.random_weight(shape, name), "triton")


@pytest.fixture
def own_table(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "cache_folder", lambda: tmp_path)
    forget_plans()
    yield
    forget_plans()


@pytest.fixture
def always_split(monkeypatch):
    """Every tile but those of the first rows, however small the weight is."""
    monkeypatch.setattr(
        costs,
        "whole_blocks",
        lambda p, c, *_: -(-p.n // c.block_n) if c.splits == 1 else p.n // 129,
    )


@pytest.mark.parametrize("m", [2, 7, 30, 130])
def test_every_tiling_that_the_tuner_may_choose(weight, always_split, m):
    w, x = weight((136, 288), "q4_0"), torch.randn(m, 288).bfloat16()
    problem, _ = problem_of(w.format, x.dtype, m, w.shape)
    tried, unfit = tilings.candidates(problem, configs.gpu_of(w.device)), []
    tried = [config for config in tried if not config.experimental]
    fused = [config for config in tried if config.kernel != "dequantize"]
    tried += [
        config._replace(splits=parts) for config, parts in zip(fused, (2, 3, 4), strict=False)
    ]
    if not w.data.is_cuda:  # the interpreter has no pipeline, so stages change nothing
        tried = list(dict.fromkeys(config._replace(stages=3, resident=1) for config in tried))
    for config in tried:
        plan = plan_for(w.layout, problem, config, w.device)
        try:
            assert_within_bound(plan(x.to(w.device), w.data).cpu(), x, w)
        except OutOfResources:  # the tuner passes over those
            unfit.append(config)
    assert tried[0] not in unfit
    assert len(unfit) <= w.data.is_cuda * len(tried) // 2, unfit


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q6_k", "affine4g64:float32", "mxfp8"])
@pytest.mark.parametrize("m", [1, 40])
def test_weights_too_large_for_float16(triton_ready, name, m):
    w = packed(qk.quantize((torch.rand(64, 256) - 0.1) * 3e5, name), "triton")
    x = (torch.randn(m, 256) * 1e-3).half()
    assert nmse(multiply(x, w), x.double() @ w.dequantize().cpu().double().T) < 1e-6


@pytest.mark.parametrize(
    ("name", "size"),
    [("q4_0", 1), ("q4_0", 3e5), ("q6_k", 3e5), ("mxfp8", 1e7), ("nvfp4", 1e-3), ("nvfp4", 3e5)],
)
def test_dequantizing_first_keeps_float16s_range(triton_ready, name, size):
    dense = (torch.rand(64, 256) - 0.1) * size
    w = packed(qk.quantize(dense, name, global_scale=name == "nvfp4"), "triton")
    x = (torch.randn(40, 256) * 300 / max(size, 30)).half()
    problem, _ = problem_of(w.format, x.dtype, 40, w.shape)
    y = plan_for(w.layout, problem, tilings.DEQUANTIZE, w.device)(x.to(w.device), w.data)
    assert nmse(y.cpu(), x.double() @ w.dequantize().cpu().double().T) < 1e-6


@pytest.mark.parametrize("name", ["q4_0", "q4_k", "uint4g32:permuted", "nvfp4"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_gradient(weight, name, dtype):
    w = weight((70, 256), name)
    x = torch.randn(2, 9, 256).to(w.device, dtype).requires_grad_()
    grad = torch.randn(2, 9, 70).to(w.device, dtype)
    qk.matmul(x, w).backward(grad)
    assert nmse(x.grad, grad.double() @ w.dequantize().double()) <= max(
        1e-10, torch.finfo(dtype).eps ** 2
    )


def repeats(call):
    """Whether it gives the same bits in whatever order its programs run."""
    with programs_shuffled():
        first = call()
        return all(torch.equal(call(), first) for _ in range(100 if first.is_cuda else 2))


@pytest.mark.parametrize("m", [1, 40])
def test_the_same_bits_every_time(weight, always_split, m):
    w = weight((64, 2048))
    x, (problem, _) = (
        torch.randn(m, 2048).to(w.device),
        problem_of(w.format, torch.float, m, w.shape),
    )
    config = tilings.default(problem, configs.gpu_of(w.device))._replace(splits=4)
    assert repeats(partial(plan_for(w.layout, problem, config, w.device), x, w.data))
    assert repeats(partial(qk.matmul, x.half(), w))


@triton.jit
def _add_up(values, total):
    tl.atomic_add(total, tl.load(values + tl.program_id(0)))


def test_a_sum_by_atomics_would_not_pass_as_repeatable(weight):
    values = (torch.randn(4096 if torch.cuda.is_available() else 200) * 3).exp()
    values = values.to(weight((32, 128)).device)

    def summed():
        _add_up[len(values),](values, total := values.new_zeros(1))
        return total

    assert not repeats(summed)


@pytest.mark.parametrize("shape", [(256, 256), (4, 256, 256)])
def test_tuning_is_remembered_and_used(weight, own_table, monkeypatch, shape):
    """The clock is rigged for one config, and a faster one is broken."""
    w = weight(shape)
    problem, experts = problem_of(w.format, torch.half, 2, shape)
    tried = [c for c in tilings.candidates(problem, configs.gpu_of(w.device)) if not c.experimental]
    default, broken, best, *_ = tried
    monkeypatch.setattr(tilings, "candidates", lambda *_: tried[:4])
    real = Plan.__call__
    monkeypatch.setattr(
        Plan,
        "__call__",
        lambda plan, *a, **k: real(plan, *a, **k) * (1.1 if plan.config == broken else 1),
    )
    times = {broken: 1, best: 2}
    monkeypatch.setattr(
        Lane, "turn", lambda lane: lane.samples.append(times.get(lane.copies[0].func.config, 3))
    )

    assert dispatch.plan(w.layout, problem, w.device, experts, False).config == default
    done = bench.tune(w, 2, seconds=600)
    assert (done.chosen, next(iter(done.seconds))) == (best, default)
    assert done.rejected[broken].startswith("wrong")
    assert dispatch.plan(w.layout, problem, w.device, experts, False).config == best
    assert tuning.tuned(problem._replace(dtype=torch.bfloat16), w.device) is None
    assert tuning.tuned(problem._replace(format=qk.get_format("int4g64")), w.device) is None


@pytest.mark.parametrize(("gain", "kept"), [(1.025, False), (1.04, True)])
def test_an_experimental_config_must_win_by_3_percent(weight, own_table, monkeypatch, gain, kept):
    w = weight((256, 256), "int2g128")
    problem, _ = problem_of(w.format, torch.half, 1, w.shape)
    default, new = tried = tilings.candidates(problem, configs.gpu_of(w.device))[:2]
    monkeypatch.setattr(tilings, "candidates", lambda *_: tried)
    times = {default: gain, new: 1}
    monkeypatch.setattr(
        Lane, "turn", lambda lane: lane.samples.append(times[lane.copies[0].func.config])
    )
    assert (new.experimental, bench.tune(w, seconds=600).chosen == new) == (True, kept)
    # A call that allows rounding, and would not round, takes that choice too.
    assert (tuning.tuned(problem._replace(activations="int8"), w.device) == new) == kept


def test_tuning_keeps_to_its_time(weight, own_table):
    done = bench.tune(weight((256, 128)), seconds=0)
    assert list(done.seconds) == [done.chosen]
    assert set(done.rejected.values()) == {"out of time"}


@pytest.mark.parametrize("content", ["{", "[1]", "CLASS: decode 8x32x100, 3 warps, 3 stages"])
def test_a_damaged_table_leaves_the_defaults(weight, own_table, content):
    w, x = weight((64, 128)), torch.randn(1, 128).half()
    problem, _ = problem_of(w.format, x.dtype, 1, w.shape)
    (path := tuning.table_path(w.device)).parent.mkdir()
    path.write_text(
        json.dumps({tuning.shape_class(problem): content[7:]}) if ":" in content else content
    )
    assert tuning.tuned(problem, w.device) is None
    assert_within_bound(multiply(x, w), x, w)


@on_a_gpu
@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize("compiled", [False, True])
def test_no_synchronising_in_a_cuda_graph_or_compiled(weight, tokens, compiled):
    w, stack = weight((256, 256)), weight((4, 40, 256))
    x, experts = torch.zeros(tokens, 256).half().cuda(), torch.zeros(tokens, 2).long().cuda()

    def layer():
        return qk.gather_matmul(qk.matmul(x, w), stack, experts)

    call, graph = (
        torch.compile(layer, fullgraph=True) if compiled else layer,
        torch.cuda.CUDAGraph(),
    )
    call()
    with torch.cuda.graph(graph):
        y = call()
    x.normal_(), experts.random_(4), graph.replay()
    assert torch.equal(y, layer())


@on_a_gpu
@pytest.mark.parametrize("m", [1, 16, 64, 256, 1000, 2048])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["int4g128", "q4_k"])
def test_a_busy_gpu_gives_the_same_result(weight, name, m, dtype):
    """Races show only when programs share a multiprocessor, or x was only just written."""
    w, x = weight((4096, 4096), name), torch.randn(m, 4096).to("cuda", dtype)
    reference = Reference.of(x, w)
    reference.judge(first := qk.matmul(x, w), "exact")
    assert all(torch.equal(qk.matmul(x.clone(), w), first) for _ in range(20))


@on_a_gpu
def test_outputs_past_2_to_the_31(weight):
    w, x = weight((2**16, 32), "q4_0"), torch.randn(2**15 + 40, 32).half().cuda()
    problem, _ = problem_of(w.format, x.dtype, len(x), w.shape)
    for config in (tilings.tiled(problem, configs.gpu_of(w.device), 128, 128), tilings.DEQUANTIZE):
        y = plan_for(w.layout, problem, config, w.device)(x, w.data)
        assert_within_bound(y[-40:].cpu(), x[-40:].cpu(), w)


def test_the_bandwidth_probe_reads_every_word(weight):
    from qkernels.kernels.gpu.probes import read

    words = torch.randint(100, (3 * 4096,), dtype=torch.int32).to(weight((32, 128)).device)
    assert read(words).tolist() == words.view(3, -1).sum(1).tolist()
