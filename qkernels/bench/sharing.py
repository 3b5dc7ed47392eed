"""Several processes on one GPU: they prepare side by side, and each times alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import IO

import torch

from qkernels.codegen.jit import cache_folder


@cache
def _lock(device: torch.device) -> tuple[IO[str], list[int]]:
    """A GPU's file, and the ways in which this process holds it."""
    path = cache_folder() / f"gpu-{torch.cuda.get_device_properties(device).uuid}.lock"
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("a"), []


@contextmanager
def using(device: torch.device, alone: bool) -> Iterator[None]:
    """Waits until no other process has the GPU alone, or if `alone`, until none has it at all."""
    if device.type != "cuda":
        yield
        return
    import fcntl  # as with Triton, not on Windows

    file, held = _lock(device)
    held.append(fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
    try:
        fcntl.flock(file, held[-1])
        yield
    finally:
        held.pop()
        try:
            torch.cuda.synchronize(device)
            torch.cuda.empty_cache()  # for the others, while this one waits
        finally:
            fcntl.flock(file, held[-1] if held else fcntl.LOCK_UN)
