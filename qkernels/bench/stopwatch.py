"""Interleaved rounds of short turns, each contender rotating over its own copies of the weight."""

import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from qkernels.bench.contender import Call
from qkernels.garbage import no_collection

TURN_SECONDS = 0.006
SETTLE_SECONDS = 0.02
"""For the idle threads of a pool to stop spinning, and so to stop taking cores from others."""
_THREADS = Path("/proc/self/task")
_WAITING = 0.25
"""Of a turn. If a thread waited for a core this long, the turn was disturbed."""
_OUTLIER = 4
"""So was a turn that took this many times as long as its contender's fastest."""
_WORKER_NS = 10**6
"""A thread that has run for less, like a timeout's, does none of the work. It waits behind those
that do whenever they fill the cores."""


def short(number: float) -> float:
    """As many digits as are worth storing."""
    return float(f"{number:.5g}")


@contextmanager
def torch_threads(count: int = 0) -> Iterator[None]:
    """So many, unless that is 0; and afterwards as many as before."""
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def wait_for(x: Tensor) -> None:
    if x.is_cuda:
        torch.cuda.synchronize(x.device)


def _waited() -> dict[Path, int]:
    """Nanoseconds that each thread has been ready to run without a core. Only Linux says."""
    found = {}
    for file in _THREADS.glob("*/schedstat"):
        with suppress(OSError):  # the thread has ended
            ran, waited, _ = map(int, file.read_bytes().split())
            if ran > _WORKER_NS:
                found[file] = waited
    return found


@contextmanager
def watching(waits: list[float]) -> Iterator[None]:
    """Adds the largest share of the time for which a thread of this process waited for a core."""
    before, start = _waited(), time.monotonic_ns()
    yield
    elapsed = max(1, time.monotonic_ns() - start)
    longest = max((now - before.get(thread, now) for thread, now in _waited().items()), default=0)
    waits.append(longest / elapsed)


class Lane:
    """One contender's turns on one input. Each turn gives a sample, in seconds a call.

    The contender has been called on this input before, so nothing is left to compile.
    """

    def __init__(
        self, copies: Sequence[Call], x: Tensor, graph: bool = True, own_threads: bool = True
    ) -> None:
        """Without `graph`, a GPU's calls are timed on the host."""
        self.on_device = graph and x.is_cuda
        self.x, self.copies, self.rotation = x, copies, cycle(copies)
        self.own_threads = not x.is_cuda and own_threads
        self.calls = 1
        self.samples: list[float] = []
        self.eager_samples: list[float] = []
        """On a GPU, where `samples` is device time: the time with Python's launches."""
        self.waits: list[float] = []

    def turn(self) -> None:
        if self.own_threads:
            time.sleep(SETTLE_SECONDS)
        with watching(self.waits):
            seconds = self._eager(1)
            # The first turn chooses the number of calls, and a later one if that was disturbed.
            if seconds * self.calls < TURN_SECONDS / (4 if self.samples else 1):
                self.calls = math.ceil(TURN_SECONDS / min(seconds, self._eager(3)))
            if self.calls > 1:  # the first call only woke the threads and fetched the code
                seconds = self._eager(self.calls)
        if self.on_device:
            self.eager_samples.append(seconds)
            seconds, self.waits[-1] = self._on_device(), 0  # the host's delays are not in it
        self.samples.append(seconds)
        if self.own_threads:
            time.sleep(SETTLE_SECONDS)

    def _eager(self, calls: int) -> float:
        batch, x = list(islice(self.rotation, calls)), self.x
        wait_for(x)
        start = time.perf_counter()
        for call in batch:
            call(x)
        wait_for(x)
        return (time.perf_counter() - start) / calls

    @cached_property
    def _graph(self) -> tuple[torch.cuda.CUDAGraph, int]:
        """Whole rotations, so that a replay is as cold as the calls that it stands for."""
        graph, rotations = torch.cuda.CUDAGraph(), math.ceil(self.calls / len(self.copies))
        with torch.cuda.graph(graph):
            for call in [*self.copies] * rotations:
                call(self.x)
        return graph, rotations * len(self.copies)

    def _on_device(self) -> float:
        graph, calls = self._graph
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # keeps the device busy while the timed replay is queued
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end) / 1e3 / calls)


def interleave(turns: Sequence[Callable[[], None]], rounds: int, seed: int = 0) -> None:
    """Each turn once a round, in a new order each time, so that drift favours nobody."""
    order = random.Random(seed)
    with no_collection():
        time.sleep(SETTLE_SECONDS)
        for _ in range(rounds):
            for turn in order.sample(turns, len(turns)):
                turn()


class Timer(Protocol):
    """Each has an item for each round."""

    samples: list[float]
    waits: list[float]


def _disturbed(timer: Timer) -> list[bool]:
    most = _OUTLIER * min(timer.samples, default=0)
    turns = zip(timer.samples, timer.waits, strict=True)
    return [wait > _WAITING or seconds > most for seconds, wait in turns]


def calmest_rounds(
    turns: Sequence[Callable[[], None]], rounds: int, timers: Sequence[Timer]
) -> list[int]:
    """Interleaves the turns, and runs a disturbed round again. The result is the rounds to keep.

    It gives up after as many rounds again, or four.
    """
    interleave(turns, done := rounds)
    while True:
        marks = [_disturbed(timer) for timer in timers if len(timer.samples) == done]
        counts = [sum(mark[at] for mark in marks) for at in range(done)]
        kept = sorted(sorted(range(done), key=counts.__getitem__)[:rounds])
        if not any(counts[at] for at in kept) or done == rounds + max(rounds, 4):
            return kept
        interleave(turns, 1, done := done + 1)


def taken(samples: list[float], rounds: list[int]) -> list[float]:
    return samples and [samples[at] for at in rounds]


def is_disturbed(timer: Timer, rounds: list[int]) -> bool:
    """Whether so many of these rounds were that the median may be one of them."""
    marks = _disturbed(timer)
    return bool(marks) and 2 * sum(marks[at] for at in rounds) >= len(rounds)
