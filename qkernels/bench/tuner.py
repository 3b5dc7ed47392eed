"""Finding the fastest config of the Triton kernels for a weight, and remembering it."""

import json
import math
import time
from collections.abc import Iterator
from concurrent.futures import wait
from dataclasses import dataclass
from functools import partial
from statistics import median

import torch
from filelock import FileLock

from qkernels.atomic import write_atomically
from qkernels.bench.check import Reference, Wrong
from qkernels.bench.compiling import compiling, problem_of, target_of
from qkernels.bench.machine import describe
from qkernels.bench.sharing import using
from qkernels.bench.stopwatch import Lane, interleave
from qkernels.bench.trial import Quarantine, examine, ragged
from qkernels.kernels.gpu import configs, tilings, tuning
from qkernels.kernels.gpu.configs import Config, Problem
from qkernels.ops import forget_plans
from qkernels.weight import QuantizedWeight

_ROUNDS = 3
_MARGIN, _EXPERIMENTAL_MARGIN = 1.02, 1.03
"""A config must beat the default by more than the noise."""
_COMPILING_SHARE = 0.7


@dataclass(frozen=True)
class Tuning:
    shape_class: str
    chosen: Config
    seconds: dict[Config, float]
    """A call's time on cold weights, for each config that was timed. The default is first."""
    rejected: dict[Config, str]


def _compiled(
    problem: Problem, experts: int, device: torch.device, deadline: float
) -> Iterator[tuple[Config, str]]:
    """The candidates that are ready in time, each with what is wrong with it, if anything is."""
    gpu = configs.gpu_of(device)
    default, *others = tilings.candidates(problem, gpu)
    if device.type != "cuda":
        yield from ((config, "") for config in (default, *others))
        return
    target = target_of(device)
    futures = {c: compiling(target, problem, c, experts) for c in (default, *others)}
    trials = [compiling(target, ragged(problem), c) for c in others if c.experimental]
    wait([*futures.values(), *trials], max(0, deadline - time.monotonic()))
    for future in [*futures.values(), *trials]:
        future.cancel()
    yield default, ""
    for config in others:
        if (future := futures[config]).cancelled() or not future.done():
            yield config, "out of time"
        elif error := future.exception():
            yield config, f"does not compile: {error}"
        else:
            yield config, future.result().fault(gpu)


def _remember(device: torch.device, shape_class: str, config: Config) -> None:
    path = tuning.table_path(device)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        table = tuning.read_table(device) | {shape_class: str(config)}
        write_atomically(path, json.dumps(table, indent=1, sort_keys=True).encode())


def tune(
    w: QuantizedWeight,
    m: int = 1,
    dtype: torch.dtype = torch.float16,
    *,
    seconds: float = 30,
    topk: int = 1,
    activations: str = "exact",
) -> Tuning:
    """Try configs for about `seconds`. Later calls like this one, in any process, use the best.

    Each is checked against float64 and timed cold. With a stack, a token has `topk` experts.
    An experimental config must first pass a trial in another process.
    """
    from qkernels.kernels.gpu.plans import plan_for

    if w.kernel != "triton":
        raise ValueError("only the Triton kernels have anything to tune; use w.to('cuda')")
    start, device = time.monotonic(), w.device
    problem, experts = problem_of(w.format, dtype, m, w.shape, topk, activations)
    ready = dict(_compiled(problem, experts, device, start + _COMPILING_SHARE * seconds))
    rejected = {config: reason for config, reason in ready.items() if reason}
    default, random = next(iter(ready)), torch.Generator().manual_seed(0)
    x, ids = torch.randn(m, problem.k, generator=random).to(device, dtype), None
    if len(w.shape) == 3:
        ids = torch.randint(experts, (m, topk), generator=random).to(device)
    reference = Reference.of(x, w, ids)
    # Of a stack, a call reads only some experts. Each copy has them in other memory.
    read = w.nbytes if ids is None else w.nbytes // experts * len(ids.unique())
    count = math.ceil(describe(str(device)).cold_bytes / max(read, 2**18)) if w.data.is_cuda else 1
    copies = [w.data, *(w.data.clone() for _ in range(min(count, 2**32 // w.nbytes + 1) - 1))]

    lanes: dict[Config, Lane] = {}
    with torch.cuda.device(w.data.get_device()), using(device, alone=True), Quarantine() as apart:
        for config in [config for config in ready if config not in rejected]:
            if lanes and time.monotonic() > start + seconds:
                rejected[config] = "out of time"
                continue
            if config.experimental and w.data.is_cuda:
                began, fault = (
                    time.monotonic(),
                    apart.fault(partial(examine, problem, config, device)),
                )
                seconds += time.monotonic() - began  # or no time would be left for the others
                if fault:
                    rejected[config] = fault
                    continue
            plan = plan_for(w.layout, problem, config, device, experts)
            try:
                reference.judge(y := plan(x, w.data, ids), problem.activations)
                if not torch.equal(y, plan(x, w.data, ids)):
                    raise Wrong("gives other bits each time")
            except Wrong as error:
                rejected[config] = f"wrong: {error}"
                continue
            lanes[config] = Lane([partial(plan, data=data, ids=ids) for data in copies], x)
            lanes[config].turn()
        interleave([lane.turn for lane in lanes.values()], _ROUNDS - 1)
    if not lanes:
        raise Wrong(f"no config is right; the default is {rejected[default]}")

    times = {config: median(lane.samples) for config, lane in lanes.items()}

    def handicapped(config: Config) -> float:
        margin = _EXPERIMENTAL_MARGIN if config.experimental else _MARGIN
        return times[config] * (1 if config == default else margin)

    chosen = min(times, key=handicapped)
    _remember(device, tuning.shape_class(problem), chosen)
    forget_plans()
    return Tuning(tuning.shape_class(problem), chosen, times, rejected)
