"""What the device can read and multiply at best, measured beside the kernels."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import cycle

import torch
from torch import Tensor

from qkernels.bench.stopwatch import wait_for
from qkernels.codegen.isa import host_isa
from qkernels.codegen.threads import LAUNCHER, available_threads
from qkernels.kernels.cpu.probes import CHAINS, PIECE, multiplier, reader
from qkernels.kernels.layout import allocate


@dataclass(frozen=True)
class Limits:
    """Each is the best of several probes: a weak probe would flatter every kernel."""

    threads: int
    read: float
    """Bytes a second."""
    int8: float
    """Multiply-adds a second."""
    real: float
    """Multiply-adds a second: float32 on a CPU, float16 on a GPU."""

    def best(self, other: "Limits") -> "Limits":
        pairs = ((self.read, other.read), (self.int8, other.int8), (self.real, other.real))
        return Limits(self.threads, *map(max, pairs))


_GPU_READS = 4
"""In one probe, so that launching and waiting hardly count."""

_Probes = dict[str, tuple[int, list[Callable[[], object]]]]
"""For each limit, an amount of work and some ways to do it."""


def _gpu_probes(data: Tensor) -> _Probes:
    from qkernels.kernels.gpu.probes import read

    source, target = data.chunk(2)
    words = data.view(torch.int32)
    readers: list[Callable[[], object]] = [
        data.view(torch.int64).sum,
        partial(target.copy_, source),
        partial(read, words),
    ]

    def repeated(way: Callable[[], object]) -> Callable[[], object]:
        return lambda: [way() for _ in range(_GPU_READS)]

    square = torch.randn(8192, 8192, dtype=torch.float16, device=data.device)
    halves, codes = partial(torch.mm, square, square), (square * 30).to(torch.int8)
    has_int8 = not torch.version.hip and torch.cuda.get_device_capability(data.device) >= (8, 0)
    return {
        "read": (_GPU_READS * data.nbytes, list(map(repeated, readers))),
        "int8": (8192**3, [halves, *[partial(torch._int_mm, codes, codes.T)] * has_int8]),
        "real": (8192**3, [halves]),
    }


def _cpu_probes(data: Tensor) -> _Probes:
    isa, pieces, workers = host_isa(), data.nbytes // PIECE, available_threads()
    totals = torch.empty(max(pieces, workers), dtype=torch.int32)

    def bound(main: Callable[..., int], count: int) -> Callable[[], object]:
        return lambda: main(data.data_ptr(), totals.data_ptr(), count, workers, LAUNCHER)

    readers = [bound(reader(isa, streams), pieces) for streams in (1, 4, 8)]
    lanes = workers * PIECE * CHAINS * isa.lanes
    return {
        "read": (data.nbytes, [data.view(torch.int64).sum, *readers]),
        "int8": (4 * lanes, [bound(multiplier(isa, True), workers)]),
        "real": (lanes, [bound(multiplier(isa, False), workers)]),
    }


class Prober:
    """Takes turns in a race, since on a shared machine the limits change from minute to minute."""

    def __init__(self, device: torch.device, cold_bytes: int) -> None:
        on_gpu = device.type == "cuda"  # there, so much that a launch does not count
        self._data = allocate((max(cold_bytes, 2**31 * on_gpu) // PIECE * PIECE,), device)
        self._data.view(torch.float32).fill_(0.5)
        self._probes = partial(_gpu_probes if on_gpu else _cpu_probes, self._data)
        self._rates: dict[int, dict[str, float]] = {}
        self.reads: list[float] = []
        """Bytes a second, in each call of the latest `turn`."""

    def turn(self, threads: int) -> Callable[[], None]:
        """A turn at torch's present number of threads. Each tries the next probe of each kind."""
        rates = self._rates.setdefault(threads, {})
        probes = {name: (work, cycle(ways)) for name, (work, ways) in self._probes().items()}

        def take() -> None:
            for name, (work, ways) in probes.items():
                wait_for(self._data)
                start = time.perf_counter()
                next(ways)()
                wait_for(self._data)
                rate = work / (time.perf_counter() - start)
                rates[name] = max(rates.get(name, 0), rate)
                self.reads += [rate] * (name == "read")

        for _ in range(0 if rates else 4):  # every probe runs, however few the rounds
            take()
        self.reads = []
        return take

    def limits(self) -> list[Limits]:
        return [Limits(threads, **rates) for threads, rates in self._rates.items()]
