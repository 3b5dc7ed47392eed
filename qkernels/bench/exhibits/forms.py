"""Which form of an exhibit runs, and the frame of those for CPUs."""

import os
from collections.abc import Callable

import torch
from llvmlite import ir
from torch import Tensor

from qkernels.codegen.isa import Isa, host_isa
from qkernels.codegen.jit import compile_function, pointer
from qkernels.codegen.threads import LAUNCHER, available_threads, parallel
from qkernels.codegen.vector import I64, POINTER, function

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"


def uses_triton(device: torch.device) -> bool:
    return device.type == "cuda" or INTERPRETING


def detail(device: torch.device, isa: Isa) -> str:
    return isa.name if not uses_triton(device) else "Triton" + ", interpreted" * INTERPRETING


def looped(body: Callable[..., None], tensors: int) -> ir.Module:
    """`body(index, n, k, *pointers)` for each index below a count, on torch's threads."""
    module = ir.Module()
    with (
        function(module, "main", *[I64] * 5, *[POINTER] * tensors) as (go, threads, count, *rest),
        parallel(go, threads, count, *rest) as (index, *shared),
    ):
        body(index, *shared)
    return module


def compiled(body: Callable[..., None], tensors: int, isa: Isa) -> Callable[..., None]:
    """`run(count, n, k, *tensors)`. The code itself is the cache's key: it may have been edited."""
    module = looped(body, tensors)
    main = compile_function(lambda: module, str(module), isa, parameters=5 + tensors)

    def run(count: int, n: int, k: int, *held: Tensor) -> None:
        threads = available_threads() if count > 1 else 1
        main(LAUNCHER, threads, count, n, k, *map(pointer, held))

    return run


def cpu_kernel(body: Callable[..., None]) -> Callable[..., None]:
    """`body(index, n, k, *pointers)` becomes `run(count, n, k, *tensors)`, for this CPU."""
    return compiled(body, body.__code__.co_argcount - 3, host_isa())
