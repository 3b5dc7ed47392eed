"""Before a race on a GPU: compiling our kernels side by side, and tuning them."""

import time
from collections.abc import Sequence
from concurrent.futures import wait

import loky
import torch

from qkernels.bench.cases import Entry
from qkernels.bench.compiling import compiling, problem_of, target_of
from qkernels.bench.sharing import using
from qkernels.bench.tuner import tune
from qkernels.bench.workload import Workload
from qkernels.create import random_weight
from qkernels.kernels.gpu import configs, tilings


def prepare_triton(
    entries: Sequence[Entry], workload: Workload, device: torch.device, seconds: float
) -> None:
    """`seconds` of tuning are shared among the cases. Without any, the table stays as it is."""
    shape = workload.shape
    cases = {
        problem_of(e.format, e.dtype, m, shape, workload.topk, e.contender.activations)[0]: m
        for e in entries
        if e.contender.name in ("triton", "triton-int8-token")
        and device.type in e.contender.devices
        if workload.k % e.format.block == 0
        for m in e.m
    }
    try:
        gpu, experts = configs.gpu_of(device), workload.experts or 1
    except ValueError:  # the race skips our kernels on such a GPU, with this reason
        return
    if device.type == "cuda" and loky.cpu_count() > 1:
        with using(device, alone=False):
            wait([compiling(target_of(device), p, tilings.default(p, gpu), experts) for p in cases])
    deadline = time.monotonic() + seconds
    for done, (problem, m) in enumerate(cases.items() if seconds else ()):
        if (left := deadline - time.monotonic()) > 0 or not done:
            w = random_weight(shape, problem.format, seed=0, kernel="triton").to(device)
            share, mode = left / (len(cases) - done), problem.activations
            tune(w, m, problem.dtype, seconds=share, topk=workload.topk, activations=mode)
