"""Launches compiled kernels into a driver that only records. It cannot share a test's process."""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

import qkernels as qk
from qkernels.bench.compiling import problem_of
from qkernels.kernels.gpu import configs, launch, tilings
from qkernels.kernels.gpu.plans import plan_for

launches = []


def load(kernel):
    kernel.n_regs = kernel.n_spills = 0
    kernel.function, kernel._run = "function", lambda *arguments: launches.append(arguments)


def plain(value):
    return value.data_ptr() if torch.is_tensor(value) else value


def both_ways(self, grid, tensors, *numbers):
    quickly(self, grid, tensors, *numbers)
    own = self.kernel[grid](*tensors, *numbers, *self.constants, **self.options)
    assert own is self.compiled, "Triton would have chosen another specialisation"
    # Between the kernel and its arguments stand what a profiler is told, and its two hooks.
    quick, slow = (list(map(plain, call[:6] + call[9:])) for call in launches[-2:])
    assert slow == quick
    kernels.add(self.kernel.__name__)


quickly, kernels, launch.Launch.__call__ = launch.Launch.__call__, set(), both_ways
CompiledKernel._init_handles = load
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: "stream",
    )
)
gpu = configs.GPUS["sm_90"]
for shape, tokens, kind in [
    ((64, 512), (1, 3), "default"),
    ((4, 64, 512), (1, 3), "default"),
    ((64, 512), (1, 2), "experimental"),
    ((256, 2048), (64, 33), "experimental"),
]:
    w, k = qk.random_weight(shape, "q8_0", kernel="triton"), shape[-1]
    problem, experts = problem_of(w.format, torch.half, max(tokens), shape)
    config = (
        tilings.default(problem, gpu)
        if kind == "default"
        else tilings.experimental(problem, gpu)[-1]
    )
    plan = plan_for(w.layout, problem, config, w.device, experts, gpu)
    # The first call has all that Triton would specialise on: one token or 64, and aligned memory.
    for start, m in enumerate(tokens):
        x = torch.zeros(m * k + start).half()[start:].view(m, k)
        plan(x, w.data, torch.zeros(m + start, 1).long()[start:] if experts > 1 else None)
assert kernels == {"decode", "to_digits", "persistent", "add_splits"}, kernels
