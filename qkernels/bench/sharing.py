"""Several processes on one device. On a GPU they prepare side by side, and each times alone."""

import hashlib
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import gettempdir
from typing import IO

import torch
from filelock import FileLock, Timeout

from qkernels.codegen.jit import cache_folder

CPU_HELD = "QKERNELS_CPU_HELD"
"""Set for a notebook's kernel whose runner holds the CPU on its behalf."""
_thread = threading.local()


def holds_cpu() -> bool:
    return getattr(_thread, "holds", False) or CPU_HELD in os.environ


@contextmanager
def alone_on(device: str) -> Iterator[None]:
    """Waits for this user's other runs to leave the CPU. A GPU's races take turns by `using`."""
    if device != "cpu" or holds_cpu():
        yield
        return
    user = hashlib.sha256(bytes(Path.home())).hexdigest()[:12]
    lock = FileLock(Path(gettempdir(), f"qkernels-{user}.lock"))
    try:
        lock.acquire(timeout=2)
    except Timeout:
        print("Waiting for another qkernels run to leave the CPU.", file=sys.stderr, flush=True)
        lock.acquire()
    try:
        _thread.holds = True
        yield
    finally:
        _thread.holds = False
        lock.release()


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
