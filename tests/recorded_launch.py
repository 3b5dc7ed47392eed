"""Launches compiled kernels into a driver that only records. It cannot share a test's process."""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

import qkernels as qk
from qkernels.bench.compiling import problem_of
from qkernels.kernels.gpu import configs
from qkernels.kernels.gpu.launch import Plan

launches = []


def load(kernel):
    kernel.n_spills = 0
    kernel.function, kernel._run = "function", lambda *arguments: launches.append(arguments)


def plain(value):
    return (value.dtype, value.shape, value.data_ptr() % 16) if torch.is_tensor(value) else value


CompiledKernel._init_handles = load
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: "stream",
    )
)
for shape in [(64, 512), (4, 64, 512)]:
    w = qk.random_weight(shape, "q4_0", kernel="triton")
    problem, experts = problem_of(w.format, torch.half, 1, shape)
    gpu = configs.GPUS["sm_90"]
    plan = Plan(w.layout, problem, configs.default(problem, gpu), w.device, experts, gpu)
    # The first call has all that Triton would specialise on: one token, and aligned memory.
    for m, start in [(1, 0), (3, 1)]:
        x = torch.zeros(m * 512 + start).half()[start:].view(m, 512)
        ids = torch.zeros(m + start, 1).long()[start:] if experts > 1 else None
        y = plan(x, w.data, ids)
        programs, arguments = plan.arguments(
            x.clone(), y, w.data, m, ids if ids is None else ids[:, 0]
        )
        own = plan.kernel[programs,](*arguments, **plan.options)
        assert own is plan.compiled, "Triton would have chosen another specialisation"
        quick, slow = ([plain(v) for v in launch[:6] + launch[7:]] for launch in launches[-2:])
        assert slow == quick
assert len(launches) == 8
