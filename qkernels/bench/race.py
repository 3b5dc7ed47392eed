"""One race: prepare some entries, check each against float64, and time them side by side."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor

from qkernels.bench.cases import Case, Entry, Settings
from qkernels.bench.check import MIN_OUTPUTS, Reference, Wrong
from qkernels.bench.entrant import Entrant, Input
from qkernels.bench.limits import Limits, Prober
from qkernels.bench.machine import describe
from qkernels.bench.memory import peak_bytes
from qkernels.bench.sharing import using
from qkernels.bench.stopwatch import Lane, calmest_rounds, is_disturbed, short, taken, wait_for
from qkernels.bench.workload import Workload
from qkernels.formats import Format
from qkernels.weight import QuantizedWeight

Watch = Callable[[int], AbstractContextManager[object]]
"""Entered around every use of an entry's own code, with the entry's index."""


class _Course:
    """What the entries of a race share: weights, inputs and references, each made once."""

    def __init__(self, field: Sequence[Entry], workload: Workload, settings: Settings) -> None:
        self.field, self.workload, self.seed = field, workload, settings.seed
        self.device = torch.device(settings.device)
        self._weights: dict[Format, QuantizedWeight] = {}
        self._problems: dict[object, tuple[Tensor, Tensor | None, Reference]] = {}

    def _tokens(self, m: int) -> int:
        """Whole calls, with enough outputs between them to judge."""
        return m * math.ceil(MIN_OUTPUTS / (m * self.workload.n))

    def weight(self, fmt: Format) -> QuantizedWeight:
        if fmt not in self._weights:
            self._weights[fmt] = self.workload.weight(fmt, self.seed, self.device)
        return self._weights[fmt]

    def problem(self, fmt: Format, dtype: torch.dtype) -> tuple[Tensor, Tensor | None, Reference]:
        if (fmt, dtype) not in self._problems:
            sizes = (m for e in self.field if (e.format, e.dtype) == (fmt, dtype) for m in e.m)
            x, ids = self.workload.inputs(max(map(self._tokens, sizes)), self.seed)
            x, ids = x.to(self.device, dtype), None if ids is None else ids.to(self.device)
            self._problems[fmt, dtype] = x, ids, Reference.of(x, self.weight(fmt), ids)
        return self._problems[fmt, dtype]

    def inputs(self, entry: Entry, m: int) -> list[Input]:
        """All are checked, and the first is timed."""
        x, ids, _ = self.problem(entry.format, entry.dtype)
        parts = (slice(at, at + m) for at in range(0, self._tokens(m), m))
        experts = self.workload.experts
        return [Input.of(x[part], None if ids is None else ids[part], experts) for part in parts]

    def bytes(self, entrant: Entrant, given: Input) -> int:
        """The weight's (of a stack, the experts that are used), the input's and the output's."""
        x, held, rows = given.x, entrant.nbytes, len(given.x)
        if given.routings is not None:
            ids = given.routings[0]
            held, rows = held * len(ids.unique()) // self.workload.experts, ids.numel()
        return held + x.nbytes + rows * self.workload.n * x.itemsize


def _compare(results: dict[int, Tensor], heat: list[Entrant], facts: list[dict[str, Any]]) -> None:
    """Each result with its baseline's."""
    by_name = {
        (heat[i].entry.contender.name, heat[i].entry.format, y.dtype): y for i, y in results.items()
    }
    for i, y in results.items():
        entry = heat[i].entry
        if (other := by_name.get((entry.contender.baseline, entry.format, y.dtype))) is not None:
            bits = (t.float().view(torch.int32) for t in (y, other))
            facts[i]["mismatches"] = count = int(torch.ne(*bits).sum())
            facts[i]["difference"] = short(float((y.double() - other).abs().max()))
            if count and entry.contender.identical:
                heat[i].out = "wrong", f"{count} outputs differ from its baseline's"


def _heat(
    heat: list[Entrant],
    course: _Course,
    m: int,
    threads: int,
    settings: Settings,
    prober: Prober | None,
) -> list[Case]:
    """All entries at one M and one number of threads."""
    lanes: dict[int, tuple[Lane, Input]] = {}
    results, excesses, facts = {}, {}, [dict[str, Any]() for _ in heat]
    for i, entrant in enumerate(heat):
        if not entrant.out:
            entry, inputs = entrant.entry, course.inputs(entrant.entry, m)
            reference = course.problem(entry.format, entry.dtype)[2]
            with entrant.guarded():
                y = entrant.results(inputs, course.workload.n)
                nmse, excess = reference.error(y, entry.contender.activations)
                if excess and entry.contender.ours:  # the bound is our promise, and nobody else's
                    raise Wrong(excess)
                facts[i]["nmse"], excesses[i] = short(nmse), excess
                if settings.memory:
                    facts[i]["peak_bytes"] = peak_bytes(entrant.calls(inputs[0])[0], inputs[0].x)
                lanes[i] = entrant.lane(inputs[0]), inputs[0]
                if any(other.entry.contender.baseline for other in heat):
                    results[i] = y
    _compare(results, heat, facts)
    turns: list[Callable[[], None]] = [
        partial(heat[i].turn, lane) for i, (lane, _) in lanes.items()
    ]
    turns += [prober.turn(threads)] if prober else []
    rounds = settings.rounds if m == 1 else settings.batch_rounds
    kept = calmest_rounds(turns, rounds, [lane for lane, _ in lanes.values()])

    cases = []
    for i, entrant in enumerate(heat):
        if not entrant.out:
            (lane, given), detail = lanes[i], entrant.detail
            products = entrant.products(given)
            facts[i] |= {
                "bytes": course.bytes(entrant, given),
                "bandwidth": short(median(taken(prober.reads, kept))) if prober else 0,
                "detail": detail(given.x) if callable(detail) else detail,
                "samples": [short(sample / products) for sample in taken(lane.samples, kept)],
                "eager_samples": list(map(short, taken(lane.eager_samples, kept))),
                "disturbed": is_disturbed(lane, kept),
                "over_bound": bool(excesses[i]),
                "reason": excesses[i],
            }
        cases.append(replace(entrant.case(m, threads), **facts[i]))
        if entrant.out and entrant.out[0] == "wrong":  # another M may run another kernel
            entrant.out = None
    return cases


def race(
    field: Sequence[Entry],
    workload: Workload,
    settings: Settings,
    watch: Watch = nullcontext,
    failed: dict[int, str] | None = None,
) -> tuple[list[Case], list[Limits]]:
    """`failed` gives the reasons of entries that are known to crash or hang."""
    course, cold_bytes = _Course(field, workload, settings), describe(settings.device).cold_bytes
    device, rotation = course.device, cold_bytes if settings.cache == "cold" else 0
    entrants = [Entrant(entry, partial(watch, i)) for i, entry in enumerate(field)]
    with using(device, alone=False):
        for i, (entrant, entry) in enumerate(zip(entrants, field, strict=True)):
            if failed and i in failed:
                entrant.out = "failed", failed[i]
                continue
            with entrant.guarded():
                entry.contender.check_limits(entry.dtype, device, bool(workload.experts))
                entrant.prepare(course.weight(entry.format), rotation)
            if not entrant.out:
                course.problem(entry.format, entry.dtype)
            if not entrant.out and device.type == "cuda" and not entry.contender.tunes:
                with entrant.guarded():  # it compiles now, while others may too
                    for given in (course.inputs(entry, m)[0] for m in entry.m):
                        entrant.calls(given)[0](given.x.clone())
                        wait_for(given.x)  # or a hang would be blamed on the next

    with using(device, alone=True):
        cases, prober = [], Prober(device, cold_bytes) if settings.probe else None
        for m, threads in ((m, t) for m, counts in settings.threads.items() for t in counts):
            torch.set_num_threads(threads or torch.get_num_threads())
            heat = [entrant for entrant in entrants if m in entrant.entry.m]
            cases += _heat(heat, course, m, threads, settings, prober)
    return cases, prober.limits() if prober else []
