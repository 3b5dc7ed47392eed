"""Compiling the Triton kernels in other processes, for any GPU, whether or not it is here."""

from collections.abc import Iterable
from concurrent.futures import Future
from functools import cache

import loky
import torch

from qkernels.formats import Format, get_format
from qkernels.kernels.gpu import configs, tilings
from qkernels.kernels.gpu.code import MachineCode
from qkernels.kernels.gpu.configs import GPUS, Config, Problem
from qkernels.ops import check_activations


@cache
def compilers() -> loky.ProcessPoolExecutor:
    """A process that interprets Triton cannot compile it. Idle workers leave by themselves."""
    return loky.ProcessPoolExecutor(loky.cpu_count(), timeout=20, env={"TRITON_INTERPRET": "0"})


def _compile(gpu: str, problem: Problem, config: Config, experts: int) -> MachineCode:
    from qkernels.kernels.gpu import offline

    return offline.machine_code(gpu, problem, config, experts)


def compiling(gpu: str, problem: Problem, config: Config, experts: int = 1) -> Future[MachineCode]:
    """The result also lands in Triton's cache on disk, where a real launch finds it."""
    return compilers().submit(_compile, gpu, problem, config, experts)


def target_of(device: torch.device) -> str:
    gpu = torch.cuda.get_device_properties(device)
    return gpu.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"


def problem_of(
    fmt: Format,
    dtype: torch.dtype,
    m: int,
    shape: Iterable[int],
    topk: int = 1,
    activations: str = "exact",
) -> tuple[Problem, int]:
    """The problem that a call poses, and its number of experts."""
    *experts, n, k = shape
    fmt.check_k(k)
    check_activations(activations)
    if min(m, n, topk, *experts) < 1 or len(experts) > 1:
        raise ValueError(f"there is nothing to do for M={m} and the shape {[*experts, n, k]}")
    if experts:
        return configs.routed(fmt, dtype, n, k, m * topk, experts[0]), experts[0]
    return Problem(fmt, dtype, configs.token_class(m), n, k, "plain", activations), 1


def machine_code(
    format: str | Format,
    m: int = 1,
    dtype: torch.dtype = torch.float16,
    *,
    gpu: str = "sm_90",
    shape: tuple[int, ...] = (8192, 8192),
    topk: int = 1,
    activations: str = "exact",
    config: Config | None = None,
) -> MachineCode:
    """What `matmul` runs untuned on `gpu`, or with a shape [E, N, K], what `gather_matmul` does."""
    if gpu not in GPUS:
        raise ValueError(f"unknown GPU {gpu!r}; choose one of {', '.join(GPUS)}")
    problem, experts = problem_of(get_format(format), dtype, m, shape, topk, activations)
    chosen = config or tilings.default(problem, GPUS[gpu])
    return compiling(gpu, problem, chosen, experts).result()
