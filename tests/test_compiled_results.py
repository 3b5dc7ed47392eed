"""The compiled kernels' results, from their PTX. CI takes a sample."""

from itertools import cycle
from unittest.mock import patch

import numpy as np
import ptx
import pytest
import torch
from numerics import EVERY, assert_within_bound, nmse

import qkernels as qk
from qkernels.bench.compiling import compilers, problem_of
from qkernels.kernels.gpu import costs, tilings
from qkernels.kernels.gpu.configs import GPUS, Config

pytest.importorskip("triton")

CALLS = {  # the GPU, M, N, the mode, and the config. Each program of "hopper" has several items.
    "decode": ("sm_90", 3, 70, "exact", Config("decode", 4, 32, 256, 4, 3, 2, prefetch=True)),
    "prefill": ("sm_90", 70, 140, "exact", Config("prefill", 64, 64, 64, 4, 4, 2)),
    "prefill before Hopper": ("sm_80", 20, 70, "exact", Config("prefill", 32, 64, 64, 4, 3)),
    "dequantize": ("sm_90", 20, 70, "exact", tilings.DEQUANTIZE),
    "hopper": ("sm_90", 70, 140, "exact", Config("hopper", 64, 128, 128, 4, 2)),
    "hopper, split": ("sm_90", 20, 800, "exact", Config("hopper", 64, 256, 64, 4, 3, 2)),
    "digits": ("sm_90", 1, 70, "exact", Config("decode", 1, 32, 512, 4, 3, digits=4)),
    "int8": ("sm_90", 17, 40, "int8-token", Config("int8", 128, 128, 128, 8, 3)),
    "hopper-int8": ("sm_90", 17, 40, "int8-token", Config("hopper-int8", 256, 128, 128, 4, 2)),
}


def pytest_generate_tests(metafunc):
    cases = [("q4_0", "hopper"), ("iq4_nl", "digits")]
    if metafunc.config.option.all_formats:
        names = [name for name in EVERY if "permuted" not in name]
        cases += [*zip(names * 2, cycle(CALLS)), *(("q4_k", call) for call in CALLS)]
    if "call" in metafunc.fixturenames:
        metafunc.parametrize(("name", "call"), list(dict.fromkeys(cases)))


def from_ptx(gpu, config, x, w, activations, spoil=("", ""), ids=None):
    """It runs in a process that compiles. The GPU has three multiprocessors."""
    from qkernels.kernels.gpu import offline
    from qkernels.kernels.gpu.launch import Launch
    from qkernels.kernels.gpu.plans import plan_for

    def launch(self, grid, tensors, *numbers):
        arguments, values, tma = (*tensors, *numbers, *self.constants), [], None
        kernel = self.kernel.warmup(*arguments, grid=(1,), **self.options)
        for value, kind in zip(arguments, kernel.src.signature.values(), strict=True):
            if hasattr(value, "block_shape"):
                values += [0, *value.shape, *value.strides]
                tma = value.base, value.block_shape[0]
            elif kind != "constexpr":
                values.append(value.data_ptr() if torch.is_tensor(value) else value)
        text = kernel.asm["ptx"].replace(*spoil)
        ptx.launch(text, kernel.metadata.shared, grid, values, tensors, tma)

    offline.compile_for(gpu)
    w, small = w.pack("triton"), GPUS[gpu]._replace(multiprocessors=3)
    problem, experts = problem_of(w.format, x.dtype, len(x), w.shape, 1, activations)
    with (
        patch.object(Launch, "__call__", launch),
        patch.object(costs, "whole_blocks", costs.full_waves),
        np.errstate(all="ignore"),
    ):
        return plan_for(w.layout, problem, config, w.device, experts, small)(x, w.data, ids)


def test_the_compiled_code_gives_the_right_result(name, call):
    (gpu, m, n, mode, config), fmt = CALLS[call], qk.get_format(name)
    w = qk.random_weight((n, 256 + fmt.block), fmt)
    x = torch.randn(m, w.shape[1]).to([torch.half, torch.bfloat16][len(name) % 2])
    if config.digits and not tilings._in_digits(problem_of(fmt, x.dtype, m, w.shape)[0], GPUS[gpu]):
        pytest.skip("its entries are not integers")
    y = compilers().submit(from_ptx, gpu, config, x, w, mode).result()
    assert_within_bound(y, x, w, mode)


def test_the_compiled_code_sorts_tokens_by_expert():
    w, x, ids = (
        qk.random_weight((3, 40, 96), "q4_0"),
        torch.randn(20, 96).half(),
        torch.randint(3, (20, 1)),
    )
    config = Config("prefill", 16, 64, 64, 4, 3)
    y = compilers().submit(from_ptx, "sm_90", config, x, w, "exact", ids=ids).result()
    expected = w.dequantize().double()[ids[:, 0]] @ x.double()[..., None]
    assert nmse(y[:, 0], expected[..., 0]) < 3e-7


def test_a_missing_wait_in_the_compiled_code_is_found():
    gpu, m, n, mode, config = CALLS["digits"]
    w, x = qk.random_weight((n, 288), "iq4_nl"), torch.randn(m, 288).half()
    spoil = ("cp.async.wait_group", "fence")
    y = compilers().submit(from_ptx, gpu, config, x, w, mode, spoil).result()
    with pytest.raises(AssertionError):
        assert_within_bound(y, x, w, mode)
