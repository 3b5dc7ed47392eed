"""The configs that only the tuner may choose: the Hopper kernel, integer decoding, prefetching."""

import os
import time
from functools import partial
from itertools import cycle

import numpy as np
import pytest
import torch
from numerics import SAMPLE, assert_within_bound, nmse, packed, reference

import qkernels as qk
from qkernels.bench.check import Wrong
from qkernels.bench.compiling import problem_of
from qkernels.bench.trial import Quarantine, examine
from qkernels.kernels.gpu import configs, costs, tilings
from qkernels.kernels.gpu.configs import GPUS

pytest.importorskip("triton")

import triton
import triton.language as tl

from qkernels.kernels.gpu import digits
from qkernels.kernels.gpu.plans import plan_for
from qkernels.kernels.gpu.specialise import tiling_of

pytestmark = pytest.mark.usefixtures("triton_ready")
H100, GPU = GPUS["sm_90"], torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if GPU else "cpu")
HALVES = [torch.float16, torch.bfloat16]
interpreted = pytest.mark.skipif(GPU, reason="needs Triton's interpreter")


def posed(w, x, activations="exact"):
    return problem_of(w.format, x.dtype, len(x), w.shape, activations=activations)[0]


def on_the_model(w, x, config, activations="exact", seed=0, spoil=lambda machine: None):
    """With three multiprocessors, so that a program has several items."""
    from gluon_model import on_a_model_of_hopper

    gpu = configs.INTERPRETER._replace(multiprocessors=3)
    with on_a_model_of_hopper(w.data, seed) as machine:
        spoil(machine)
        return plan_for(w.layout, posed(w, x, activations), config, w.device, gpu=gpu)(x, w.data)


def hopper_tiles(w, x, activations="exact"):
    return [c._replace(stages=2) for c in tilings.experimental(posed(w, x, activations), H100)]


@interpreted
def test_the_hopper_kernel_takes_every_format(slow_fmt):
    row = qk.get_format(
        slow_fmt.removesuffix(":permuted")
    )  # `matmul` permutes x, before any kernel
    w = qk.random_weight((70, row.block * (3 if row.block < 128 else 1)), row, kernel="triton")
    x = torch.randn(50, w.shape[1]).to(HALVES[len(slow_fmt) % 2])
    assert_within_bound(on_the_model(w, x, hopper_tiles(w, x)[0]), x, w)


@interpreted
@pytest.mark.parametrize(("tile", "splits"), [(0, 1), (1, 3), (2, 3), (3, 1), (3, 3)])
def test_the_hopper_kernels_schedule_and_barriers(tile, splits, monkeypatch):
    """There are whole tiles and split ones, an empty part, and ragged ends in M, N and K."""
    monkeypatch.setattr(costs, "whole_blocks", costs.full_waves)
    w, x = qk.random_weight((400, 224), "q4_0", kernel="triton"), torch.randn(140, 224).half()
    config = hopper_tiles(w, x, "int8-token")[tile]._replace(splits=splits)
    mode = "int8-token" if config.rounds_tokens else "exact"
    assert_within_bound(on_the_model(w, x, config, mode, seed=tile + splits), x, w, mode)


@interpreted
@pytest.mark.parametrize("name", ["nvfp4"])
def test_fused_int8_gives_the_bits_of_the_two_passes(name):
    w, x = qk.random_weight((40, 512), name, kernel="triton"), torch.randn(130, 512)
    (config,) = hopper_tiles(w, x, "int8-token")
    fused = on_the_model(w, x, config, "int8-token")
    assert torch.equal(fused, qk.matmul(x, w, activations="int8-token"))


@interpreted
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("fault", ["no wait for empty", "no wait for full", "no arrival"])
def test_the_model_shows_a_fault_of_the_barriers(fault):
    from gluon_model import Deadlock

    from qkernels.kernels.gpu import hopper

    def spoil(machine):
        def wait(barrier, parity):
            skipped = (machine.state(barrier).count == 2) == ("empty" in fault)
            machine.until() if skipped else machine.wait(barrier, parity)

        if fault == "no arrival":
            hopper.mbarrier.arrive = lambda barrier: None
        else:
            hopper.mbarrier.wait = wait

    w, x = qk.random_weight((32, 1024), "q4_0", kernel="triton"), torch.randn(64, 1024).half()
    with pytest.raises((AssertionError, triton.runtime.errors.InterpreterError)) as caught:
        assert_within_bound(on_the_model(w, x, hopper_tiles(w, x)[0], spoil=spoil), x, w)
    cause = caught.value.__cause__ or caught.value
    assert isinstance(cause, Deadlock if fault == "no arrival" else Deadlock | AssertionError)


def in_digits(w, x, activations="exact"):
    """The result of each such config."""
    problem = posed(w, x, activations)
    found = [c for c in tilings.experimental(problem, configs.gpu_of(DEVICE)) if c.digits]
    found = found if GPU else [c for c in found if c.warps == 4]
    return [plan_for(w.layout, problem, c, DEVICE)(x.to(DEVICE), w.data).cpu() for c in found]


def test_integer_decoding_takes_every_format_of_integers(slow_fmt):
    row = qk.get_format(slow_fmt.removesuffix(":permuted"))
    w = packed(qk.random_weight((60, 1024 + row.block), row), "triton")
    x = torch.randn(1, w.shape[1]).to(HALVES[len(slow_fmt) % 2])
    results = in_digits(w, x)
    assert bool(results) == (not row.minifloat and row.name != "nf4")
    for y in results:
        assert_within_bound(y, x, w)


@pytest.mark.parametrize(
    ("name", "m", "activations"),
    [
        ("int2g128", 2, "exact"),
        ("iq4_xs", 2, "exact"),
        ("q2_k", 1, "int8"),
        ("q2_k", 2, "int8"),
        ("uint2g64", 3, "int8-token"),
    ],
)
def test_integer_decoding_shares_its_columns_among_tokens_and_groups(name, m, activations):
    w, x = packed(qk.random_weight((60, 768), name), "triton"), torch.randn(m, 768).half()
    for y in in_digits(w, x, activations) or pytest.fail("no config"):
        assert_within_bound(y, x, w)  # even two digits are far better than the bound for rounding


@pytest.mark.parametrize("name", ["int2g128", "tq2_0", "uint2g64", "q8_0"])
@pytest.mark.parametrize(("dtype", "size"), [(torch.half, 1e4), (torch.bfloat16, 1e12)])
def test_integer_decoding_is_exact_beside_an_outlier_over_dead_weights(name, dtype, size):
    dense, x = torch.randn(64, 512), torch.randn(1, 512)
    dense[:, 5::128], x[:, 5::128] = 0, size
    w = packed(qk.quantize(dense, name), "triton")
    assert_within_bound(in_digits(w, x.to(dtype))[0], x.to(dtype), w)


@pytest.mark.parametrize("name", ["int2g128", "q2_k", "affine2g64:float32"])
@pytest.mark.parametrize("size", [3e38, 1e-28])
def test_integer_decoding_keeps_the_range_of_bfloat16(name, size):
    w = packed(qk.quantize(torch.rand(64, 256) * 1e-3, name), "triton")
    x = (torch.rand(1, 256) * size).bfloat16()
    assert_within_bound(in_digits(w, x)[0], x, w)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("poison", [torch.nan, -torch.inf])
def test_integer_decoding_keeps_a_nan_to_its_token(poison):
    w, x = packed(qk.random_weight((40, 256), "int2g128"), "triton"), torch.randn(2, 256).half()
    clean, x[0, 77] = in_digits(w, x)[0], poison
    y = in_digits(w, x)[0]
    assert (y[0].isfinite().any(), torch.equal(y[1], clean[1])) == (False, True)
    assert nmse(y[1], reference(x[1], w)) < 1e-6


@triton.jit
def _permute(words_ptr, out_ptr, T: tl.constexpr):
    at = tl.arange(0, 256)
    low, high = tl.load(words_ptr + at), tl.load(words_ptr + 256 + at)
    tl.store(out_ptr + at, digits.permute_bytes(low, high, tl.load(words_ptr + 512 + at), T))


def test_permute_bytes_is_ptxs_prmt():
    """On a GPU this is the instruction itself, and elsewhere its twin."""
    words = torch.randint(-(2**31), 2**31, (3, 256), dtype=torch.int32)
    words[2] &= 0x77777777
    problem, gpu = (
        problem_of(qk.get_format("q4_0"), torch.half, 1, (32, 32))[0],
        configs.gpu_of(DEVICE),
    )
    tiling = tiling_of(problem, tilings.default(problem, gpu), 1, gpu)
    _permute[1,](words.to(DEVICE), out := words.new_empty(256, device=DEVICE), tiling)
    source = words[:2].T.contiguous().numpy().view(np.uint8)
    choice = words[2].numpy()[:, None] >> 4 * np.arange(4) & 7
    expected = np.take_along_axis(source, choice, 1)
    np.testing.assert_array_equal(out.cpu().numpy().view(np.uint8).reshape(256, 4), expected)


@pytest.mark.parametrize("gpu", GPUS)
def test_no_default_is_experimental(gpu):
    for name, m, mode in zip(
        SAMPLE * 3, cycle([2**i for i in range(14)]), cycle(qk.ops.ACTIVATIONS)
    ):
        problem, _ = problem_of(qk.get_format(name), torch.bfloat16, m, (4096, 4096), 1, mode)
        assert not tilings.default(problem, GPUS[gpu]).experimental
        assert all(config.experimental for config in tilings.experimental(problem, GPUS[gpu]))


def test_a_trial_that_hangs_or_crashes_costs_only_its_process():
    with Quarantine() as apart:
        assert apart.fault(partial(time.sleep, 60), seconds=0.5) == "hung for 0.5 s"
        assert apart.fault(partial(os._exit, 1)) == "crashed its process"
        assert apart.fault(partial(int, "x")).startswith("raised ValueError")
        assert apart.fault(int) == ""


@pytest.mark.parametrize("fault", ["ragged", "unsteady"])
def test_a_trial_finds_a_wrong_edge_and_a_rare_change_of_bits(fault, monkeypatch):
    from qkernels.kernels.gpu import plans

    def faulty(layout, problem, *_):
        w, calls = qk.random_weight((problem.n, problem.k), problem.format), iter(range(999))
        dense = w.dequantize().to(DEVICE)

        def call(x, data):
            y = x @ dense.T
            y[:, -1] *= 1 - (fault == "ragged" and problem.n % 32 > 0)
            return y.nextafter(2 * y) if fault == "unsteady" and next(calls) == 150 else y

        return call

    monkeypatch.setattr(plans, "plan_for", faulty)
    problem, _ = problem_of(qk.get_format("q4_0"), torch.float32, 1, (256, 256))
    with pytest.raises(Wrong, match="other bits" if fault == "unsteady" else "NMSE|far off"):
        examine(problem, None, DEVICE)


@pytest.mark.skipif(not GPU, reason="needs a GPU")
@pytest.mark.parametrize(
    ("name", "dtype", "m", "activations"),
    [
        ("int4g128", torch.bfloat16, 256, "int8-token"),
        ("int4g128", torch.bfloat16, 2048, "exact"),
        ("q4_k", torch.half, 64, "exact"),
        ("nf4", torch.half, 512, "exact"),
        ("int2g128", torch.half, 1, "exact"),
        ("iq4_xs", torch.bfloat16, 1, "int8"),
        ("int4g128", torch.half, 16, "exact"),
    ],
    ids=str,
)
def test_each_passes_its_trial_on_a_gpu(name, dtype, m, activations):
    problem, _ = problem_of(qk.get_format(name), dtype, m, (4096, 4096), 1, activations)
    with Quarantine() as apart:
        found = tilings.experimental(problem, configs.gpu_of(DEVICE))
        faults = {str(c): apart.fault(partial(examine, problem, c, DEVICE)) for c in found}
    assert not any(faults.values()), faults


@pytest.mark.skipif(not GPU, reason="needs a GPU")
@pytest.mark.parametrize(("m", "activations"), [(1, "exact"), (200, "int8-token")])
def test_ragged_shapes_in_this_process_for_the_sanitizer(m, activations):
    w, x = packed(qk.random_weight((1001, 2080), "q4_0"), "triton"), torch.randn(m, 2080).half()
    problem, gpu = posed(w, x, activations), configs.gpu_of(DEVICE)
    usual = [tilings.default(problem, gpu), tilings.DEQUANTIZE, *tilings._int8(problem, gpu)[:1]]
    for config in [*usual, *tilings.experimental(problem, gpu)]:
        y = plan_for(w.layout, problem, config, DEVICE)(x.to(DEVICE), w.data)
        assert_within_bound(y.cpu(), x, w, activations)
