"""Interleaved rounds of short turns, each contender rotating over its own copies of the weight."""

import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import cycle, islice

import torch
from torch import Tensor

from qkernels.bench.contender import Call
from qkernels.garbage import no_collection

TURN_SECONDS = 0.006
SETTLE_SECONDS = 0.02
"""For the idle threads of a pool to stop spinning, and so to stop taking cores from others."""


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

    def turn(self) -> None:
        if self.own_threads:
            time.sleep(SETTLE_SECONDS)
        seconds = self._eager(1)
        if not self.samples and seconds < TURN_SECONDS:
            self.calls = math.ceil(TURN_SECONDS / min(seconds, self._eager(3)))
        if self.calls > 1:  # the first call only woke the threads and fetched the code
            seconds = self._eager(self.calls)
        if self.on_device:
            self.eager_samples.append(seconds)
            seconds = self._on_device()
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


def interleave(turns: Sequence[Callable[[], None]], rounds: int) -> None:
    """Each turn once a round, in a new order each time, so that drift favours nobody."""
    order = random.Random(0)
    with no_collection():
        time.sleep(SETTLE_SECONDS)
        for _ in range(rounds):
            for turn in order.sample(turns, len(turns)):
                turn()
