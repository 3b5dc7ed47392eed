"""One race: prepare some entries, check each against float64, and time them side by side."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Literal

import torch
from torch import Tensor

from qkernels.bench.check import MIN_OUTPUTS, Reference, Wrong
from qkernels.bench.contender import Bound, Call, Contender, Series, Unsupported
from qkernels.bench.limits import Limits, Prober
from qkernels.bench.machine import describe
from qkernels.bench.registry import get_contender
from qkernels.bench.stopwatch import Lane, interleave, short
from qkernels.bench.workload import Workload
from qkernels.formats import Format, get_format
from qkernels.weight import QuantizedWeight

Status = Literal["timed", "skipped", "wrong", "failed"]
Watch = Callable[[int], AbstractContextManager[object]]
"""Entered around every use of an entry's own code, with the entry's index."""


@dataclass(frozen=True)
class Entry:
    contender: Contender
    format: Format
    dtype: torch.dtype
    m: tuple[int, ...]


def entries(
    contenders: Iterable[str | Contender],
    formats: Iterable[str],
    m: Iterable[int],
    dtype: str = "float32",
) -> list[Entry]:
    """Each contender on each format, at each M, with activations of `dtype`."""
    chosen, sizes = list(map(get_contender, contenders)), tuple(m)
    return [Entry(c, get_format(f), getattr(torch, dtype), sizes) for f in formats for c in chosen]


@dataclass(frozen=True)
class Settings:
    device: str
    threads: dict[int, tuple[int, ...]]
    """For each M, the thread counts to time it on. On a GPU, 0."""
    rounds: int
    batch_rounds: int
    cache: str
    seed: int
    probe: bool = True
    """Whether the machine's limits are measured in this race."""


@dataclass(frozen=True)
class Case:
    """One entry at one M on one number of threads."""

    contender: str
    ours: bool
    activations: str
    format: str
    bits: int
    dtype: str
    m: int
    threads: int
    status: Status = "timed"
    reason: str = ""
    detail: str = ""
    scalar: bool = False
    bytes: int = 0
    """The weight's, the input's and the output's, once each."""
    prepare_seconds: float = 0.0
    nmse: float = 0.0
    samples: list[float] = field(default_factory=list)
    """Seconds a call, one for each round. Equal positions in a race are from the same round."""
    eager_samples: list[float] = field(default_factory=list)


@dataclass
class _Runner:
    """An entry during its race."""

    entry: Entry
    watch: Callable[[], AbstractContextManager[object]]
    copies: list[Call] = field(default_factory=list)
    facts: dict[str, object] = field(default_factory=dict)
    nbytes: int = 0
    products: int = 0
    """In one call, if it is a `Series`."""
    detail: str | Callable[[Tensor], str] = ""
    out: tuple[Status, str] | None = None

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Whatever goes wrong in here costs this entry its place, and nothing else."""
        try:
            with self.watch():
                yield
        except Unsupported as error:
            self.out = "skipped", str(error)
        except Wrong as error:
            self.out = "wrong", str(error)
        except Exception as error:
            self.out = "failed", f"{type(error).__name__}: {error}"

    def prepare(self, w: QuantizedWeight, rotation_bytes: int) -> None:
        contender, start = self.entry.contender, time.perf_counter()
        prepare = partial(
            contender.prepare, **({"dtype": self.entry.dtype} if contender.typed else {})
        )
        call = prepare(w)
        self.facts["prepare_seconds"] = short(time.perf_counter() - start)
        self.detail = call.detail if isinstance(call, Bound | Series) else ""
        self.facts["scalar"] = isinstance(call, Bound) and call.scalar
        self.nbytes = call.nbytes if isinstance(call, Bound | Series) else w.nbytes
        # A tiny weight counts as a page, which is about what Python's objects around it take.
        count = max(1, math.ceil(rotation_bytes / max(self.nbytes, 4096)))
        if isinstance(call, Series):
            if count > call.most:
                raise Unsupported("one graph cannot hold enough copies of a weight of this size")
            self.copies, self.products = [call.build(count)], count * call.repeats
        else:
            copy = call.clone if isinstance(call, Bound) else lambda: prepare(w.clone())
            self.copies = [copy() for _ in range(count)]

    def check(self, inputs: Sequence[Tensor], reference: Reference) -> float:
        results = []
        for x in inputs:
            y = self.copies[-1](given := x.clone())
            expected = (len(x), reference.y.shape[1])
            if y.shape != expected or y.dtype != x.dtype:
                raise Wrong(f"gave {y.dtype} {list(y.shape)} for {x.dtype} {list(expected)}")
            if not torch.equal(given, x):
                raise Wrong("changed its input")
            results.append(y.clone())
        return reference.judge(torch.cat(results), self.entry.contender.activations)

    def turn(self, lane: Lane) -> None:
        if not self.out:
            with self.guarded():
                lane.turn()

    def case(self, m: int, threads: int) -> Case:
        contender, fmt, dtype = self.entry.contender, self.entry.format, self.entry.dtype
        names = (contender.name, contender.ours, contender.activations, fmt.key, fmt.bits)
        status = self.out or ("timed", "")
        case = Case(*names, str(dtype).removeprefix("torch."), m, threads, *status)
        return replace(case, **self.facts)  # type: ignore[arg-type]


def race(
    field: Sequence[Entry],
    workload: Workload,
    settings: Settings,
    watch: Watch = nullcontext,
    failed: dict[int, str] | None = None,
) -> tuple[list[Case], list[Limits]]:
    """`failed` gives the reasons of entries that are known to crash or hang."""
    device, (n, k) = torch.device(settings.device), (workload.n, workload.k)
    cold_bytes = describe(settings.device).cold_bytes

    def tokens(m: int) -> int:
        """Whole calls, with enough outputs between them to judge."""
        return m * math.ceil(MIN_OUTPUTS / (m * n))

    @cache
    def weight(fmt: Format) -> QuantizedWeight:
        return workload.weight(fmt, settings.seed).to(device)

    @cache
    def problem(fmt: Format, dtype: torch.dtype) -> tuple[Tensor, Reference]:
        most = max(tokens(m) for e in field if (e.format, e.dtype) == (fmt, dtype) for m in e.m)
        x = torch.randn(most, k, generator=torch.Generator().manual_seed(settings.seed))
        return (x := x.to(device, dtype)), Reference.of(x, weight(fmt))

    runners = [_Runner(entry, partial(watch, i)) for i, entry in enumerate(field)]
    for i, runner in enumerate(runners):
        if failed and i in failed:
            runner.out = "failed", failed[i]
            continue
        with runner.guarded():
            runner.entry.contender.check_limits(runner.entry.dtype, device)
            runner.prepare(
                weight(runner.entry.format), cold_bytes if settings.cache == "cold" else 0
            )
        if not runner.out:
            problem(runner.entry.format, runner.entry.dtype)

    cases, prober = [], Prober(device, cold_bytes) if settings.probe else None
    for m, threads in ((m, t) for m, counts in settings.threads.items() for t in counts):
        torch.set_num_threads(threads or torch.get_num_threads())
        heat = [runner for runner in runners if m in runner.entry.m]
        lanes: dict[int, tuple[Lane, float]] = {}
        for i, runner in enumerate(heat):
            if not runner.out:
                x, reference = problem(runner.entry.format, runner.entry.dtype)
                with runner.guarded():
                    nmse = runner.check(x[: tokens(m)].split(m), reference)
                    lanes[i] = Lane(runner.copies, x[:m], graph=not runner.products), nmse
        turns: list[Callable[[], None]] = [
            partial(heat[i].turn, lane) for i, (lane, _) in lanes.items()
        ]
        turns += [prober.turn(threads)] if prober else []
        interleave(turns, settings.rounds if m == 1 else settings.batch_rounds)
        for i, runner in enumerate(heat):
            case = runner.case(m, threads)
            if not runner.out:
                lane, nmse = lanes[i]
                case = replace(
                    case,
                    bytes=runner.nbytes + m * (k + n) * runner.entry.dtype.itemsize,
                    nmse=short(nmse),
                    detail=runner.detail(lane.x) if callable(runner.detail) else runner.detail,
                    samples=[short(sample / (runner.products or 1)) for sample in lane.samples],
                    eager_samples=list(map(short, lane.eager_samples)),
                )
            cases.append(case)
    return cases, prober.limits() if prober else []
