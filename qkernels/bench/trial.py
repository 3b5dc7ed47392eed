"""Trying a kernel that has never run on this GPU, in a process that it may hang or crash."""

from collections.abc import Callable
from concurrent.futures import TimeoutError
from contextlib import nullcontext
from functools import lru_cache
from typing import Self

import loky
import torch

from qkernels.bench.check import Reference, Wrong
from qkernels.create import random_weight
from qkernels.kernels.gpu.configs import Config, Problem
from qkernels.weight import QuantizedWeight

SECONDS = 90
REPEATS = 200


def ragged(problem: Problem) -> Problem:
    """Its like, with rows and columns past the last full tile of any config."""
    block = problem.format.block
    return problem._replace(n=1001, k=4096 + block * max(1, 96 // block))


@lru_cache(maxsize=2)
def _weight(problem: Problem, device: torch.device) -> QuantizedWeight:
    return random_weight((problem.n, problem.k), problem.format, kernel="triton").to(device)


def examine(problem: Problem, config: Config, device: torch.device, repeats: int = REPEATS) -> None:
    """Raises Wrong unless it agrees with float64, and gives the same bits on a busy GPU."""
    from qkernels.kernels.gpu.plans import plan_for

    on_gpu = device.type == "cuda"
    with torch.cuda.device(device) if on_gpu else nullcontext():
        beside = torch.cuda.stream(torch.cuda.Stream()) if on_gpu else nullcontext()
        busy = torch.ones(2048 * on_gpu, 2048, device=device)
        for case, m in ((ragged(problem), problem.m * 3 // 4 + 1), (problem, problem.m)):
            w = _weight(case, device)
            x = torch.randn(m, case.k, generator=torch.Generator().manual_seed(0))
            x, plan = x.to(device, case.dtype), plan_for(w.layout, case, config, device)
            Reference.of(x, w).judge(first := plan(x, w.data), case.activations)
            same = first.new_ones((), dtype=torch.bool)
            for _ in range(repeats):
                with beside:
                    busy.sin_()
                # A copy, so that x has only just been written when the kernel starts.
                same &= plan(x.clone(), w.data).eq(first).all()
            if not same:
                raise Wrong("gives other bits each time")


class Quarantine:
    """One process for such trials. A fault may spoil its use of the GPU, so it is replaced."""

    def __init__(self) -> None:
        self._process: loky.ProcessPoolExecutor | None = None

    def fault(self, task: Callable[[], object], seconds: float = SECONDS) -> str:
        """What went wrong, if anything did."""
        self._process = self._process or loky.ProcessPoolExecutor(1)
        try:
            self._process.submit(task).result(seconds)
            return ""
        except TimeoutError:
            fault = f"hung for {seconds:g} s"
        except loky.BrokenProcessPool:
            fault = "crashed its process"
        except Wrong as error:
            fault = f"wrong: {error}"
        except Exception as error:
            fault = f"raised {type(error).__name__}: {error}"
        self.close()
        return fault

    def close(self, *_: object) -> None:
        if self._process:
            self._process.shutdown(kill_workers=True)
        self._process = None

    def __enter__(self) -> Self:
        return self

    __exit__ = close
