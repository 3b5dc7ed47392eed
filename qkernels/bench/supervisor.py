"""Races run in a worker process, so that a contender that crashes or hangs costs only its place."""

import faulthandler
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from time import time
from typing import Any, TypeVar

import loky
import torch

from qkernels.bench.cases import Case, Entry, Settings
from qkernels.bench.conversion import Conversion, conversions
from qkernels.bench.limits import Limits
from qkernels.bench.machine import Machine, check_fits, describe, versions
from qkernels.bench.models.facts import ModelFacts
from qkernels.bench.preparing import prepare_triton
from qkernels.bench.race import Watch, race
from qkernels.bench.sharing import alone_on
from qkernels.bench.stopwatch import torch_threads
from qkernels.bench.waits import Wait
from qkernels.bench.workload import Workload

T = TypeVar("T")
MOST_IN_A_RACE = 10
"""Entries of one bit width, each with its own cold copies, that the memory estimate allows for."""
WEIGHT_BYTES = 17
"""For each weight in a race: three dense copies, and those entries' packed ones."""


@dataclass(frozen=True)
class Measurement:
    """All that was measured for one weight on one device."""

    machine: Machine
    versions: dict[str, str]
    shape: str
    n: int
    k: int
    origin: str
    cache: str
    seed: int
    limits: list[Limits]
    races: list[list[Case]]
    """Only cases of one race were timed side by side."""
    conversions: tuple[Conversion, ...] = ()
    experts: int = 0
    topk: int = 1
    waits: tuple[Wait, ...] = ()
    model: ModelFacts | None = None
    """If a whole model was timed. Then `n` times `k` are the weights that a token multiplies by."""


def check_memory(workload: Workload, device: str, m: int, weight_bytes: float) -> None:
    """Refuse a weight whose largest race might not fit."""
    held = weight_bytes * math.prod(workload.shape) + MOST_IN_A_RACE * describe(device).cold_bytes
    activations = 48 * m * workload.topk * (workload.n + workload.k)
    check_fits(held + activations, device, f"{workload.label} at M={m}")


@contextmanager
def _watched(note: Path, parent: int, timeout: float, index: int) -> Iterator[None]:
    """In the worker: leave a note of who is running, and die if it takes too long."""
    if os.getppid() != parent:  # the run was killed, and nobody wants this result
        os._exit(1)
    note.write_text(f"{index} {time()}")
    faulthandler.dump_traceback_later(timeout, exit=True)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
        note.write_text("")


def _work(
    field: list[Entry], workload: Workload, settings: Settings, watch: Watch, failed: dict[int, str]
) -> tuple[list[Case], list[Limits]]:
    if settings.device != "cpu":
        torch.cuda.set_device(torch.device(settings.device).index or 0)
    torch.set_num_threads(describe("cpu").threads)
    done = race(field, workload, settings, watch, failed)
    torch.cuda.empty_cache()
    return done


def _worker(idle_seconds: float = 10) -> Any:
    """malloc keeps the cold copies' memory for the next race, which loky would take for a leak."""
    patience = {"LOKY_MAX_MEMORY_LEAK_SIZE": "2e9"}
    return loky.get_reusable_executor(max_workers=1, timeout=idle_seconds, env=patience)


def submit(task: Callable[[], T], idle_seconds: float = 10) -> Future[T]:
    """To the worker. loky watches one that replaces an idle one only from the next task on."""
    worker = _worker(idle_seconds)
    future: Future[T] = worker.submit(task)
    worker.submit(int)
    return future


def _here(
    field: list[Entry], workload: Workload, settings: Settings
) -> tuple[list[Case], list[Limits]]:
    on_gpu = settings.device != "cpu"
    with torch_threads(), torch.cuda.device(settings.device) if on_gpu else nullcontext():
        return race(field, workload, settings)


def _supervised(
    field: list[Entry], workload: Workload, settings: Settings, timeout: float
) -> tuple[list[Case], list[Limits]]:
    failed: dict[int, str] = {}
    with TemporaryDirectory() as folder:
        note = Path(folder, "running")
        watch = partial(_watched, note, os.getpid(), timeout)
        while True:
            note.write_text("")
            try:
                return submit(partial(_work, field, workload, settings, watch, failed)).result()
            except loky.BrokenProcessPool:
                if not note.read_text():
                    raise
                index, since = note.read_text().split()
                hung = time() - float(since) >= timeout
                failed[int(index)] = f"hung for {timeout:g} s" if hung else "crashed its process"
            except KeyboardInterrupt:
                _worker().shutdown(kill_workers=True)
                raise


def measure(
    entries: Sequence[Entry],
    workload: Workload,
    *,
    device: str = "cpu",
    threads: Sequence[int | str] = (1, "all"),
    batch_threads: Sequence[int | str] = ("all",),
    rounds: int = 12,
    batch_rounds: int = 6,
    cache: str = "cold",
    seed: int = 0,
    timeout: float = 300,
    survey: Sequence[str] = (),
    tune_seconds: float = 0,
    memory: bool = False,
    weight_bytes: float = WEIGHT_BYTES,
    isolated: bool = True,
) -> Measurement:
    """Check and time the entries. Those of one bit width race each other.

    `threads` and `rounds` are for M=1, and the `batch_` ones for any larger M. `timeout` is the
    most seconds that one step of one contender may take.

    `survey` names formats whose error and conversion times are measured too. Then each format is a
    race of its own, for the copies of so many would not fit in memory together.

    With `tune_seconds`, the Triton kernels are tuned for these cases first. With `memory`, each
    call's peak is measured. `weight_bytes` is for refusing a race that would not fit. Unless
    `isolated`, races run in this process: nothing is pickled, and nothing survives a crash.
    """
    machine = describe(device)

    def heat(entry: Entry) -> tuple[int, str]:
        return entry.format.bits, entry.format.key if survey else ""

    chosen = sorted(dict.fromkeys(e for e in entries if e.m), key=heat)
    if not chosen:
        raise ValueError(f"none of the chosen contenders and formats races on {device}")
    sizes = sorted({m for entry in chosen for m in entry.m})
    check_memory(workload, device, sizes[-1], weight_bytes)
    prepare_triton(chosen, workload, torch.device(device), tune_seconds)

    def counts(asked: Sequence[int | str]) -> tuple[int, ...]:
        return tuple(
            sorted({min(machine.threads, int(machine.threads if t == "all" else t)) for t in asked})
        )

    per_m = {m: counts(threads if m == 1 else batch_threads) for m in sizes}
    settings = Settings(device, per_m, rounds, batch_rounds, cache, seed, memory=memory)
    races, best = [], dict[int, Limits]()
    probed = set()
    with alone_on(device):
        for (bits, _), field in groupby(chosen, key=heat):
            own = replace(settings, probe=bits not in probed)
            run = partial(_supervised, timeout=timeout) if isolated else _here
            cases, limits = run(list(field), workload, own)
            probed.add(bits)
            races.append(cases)
            best |= {new.threads: new.best(best.get(new.threads, new)) for new in limits}
        found = (list(best.values()), races, conversions(workload, survey, seed) if survey else ())
    weight = (workload.label, workload.n, workload.k, workload.origin())
    return Measurement(
        machine, versions(), *weight, cache, seed, *found, workload.experts, workload.topk
    )
