"""All the trials of one kernel within a budget of time, and the smallest input for each failure."""

import math
import time
from collections.abc import Collection, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count

import torch

from qkernels.bench.conformance import hazards
from qkernels.bench.conformance.attempt import MISSHAPEN, RAISED, Attempt, Fault
from qkernels.bench.conformance.autotuning import config_number
from qkernels.bench.conformance.draws import DRAWS, Problem, Source
from qkernels.bench.conformance.hazards import (
    BFLOAT16,
    CHANGED,
    OUTSIDE,
    PLAIN,
    WATCHED,
    Room,
    Trial,
    type_name,
)
from qkernels.bench.contender import Contender, Unsupported
from qkernels.bench.interpreting import Launches, interpreting
from qkernels.bench.machine import free_bytes
from qkernels.formats import Format
from qkernels.ops import DTYPES

_PREFERRED = (torch.float32, torch.float16, torch.bfloat16)
_SHRINKING = 0.25
"""Of the budget, added for finding smaller inputs."""


@dataclass(frozen=True)
class Found:
    trial: Trial
    problem: Problem
    fault: Fault


@dataclass
class Outcome:
    """Of one hazard."""

    passes: int = 0
    first: Found | None = None
    smallest: Found | None = None
    skipped: dict[str, None] = field(default_factory=dict)
    """Why trials did not run, each reason once."""


@dataclass
class Examination:
    contender: Contender
    format: Format
    device: torch.device
    gathered: bool
    seed: int
    seconds: float
    large: bool
    launches: Launches = field(default_factory=Launches)

    def __post_init__(self) -> None:
        k_step = math.lcm(self.format.block, self.contender.k_multiple)
        self.room = Room(self.contender.n_multiple, k_step, self.contender.max_m, self.gathered)
        self.outcomes = {hazard: Outcome() for hazard in hazards.cases(self.room, self.seed)}
        self._costs: list[tuple[Trial, float]] = []
        self._autotuned = False
        self._deadline = time.monotonic() + self.seconds

    def run(self, only: Collection[str] | Trial = ()) -> dict[str, Outcome]:
        """`only` is one trial, which is not shrunk, or some hazards, which follow the plain one."""
        with interpreting() if self.device.type == "cpu" else nullcontext(Launches()) as launches:
            self.launches = launches
            if isinstance(only, Trial):
                self._take(only)
                return self._only({only.hazard})
            dtypes = self._dtypes()
            wanted = {*only} or {*self.outcomes}
            watched = wanted & {*WATCHED}
            for trial in hazards.trials(self.room, dtypes, self.seed) if dtypes else ():
                if (trial.hazard in wanted or watched) and not self.outcomes[trial.hazard].first:
                    self._take(trial)
            self._deadline = max(self._deadline, time.monotonic()) + _SHRINKING * self.seconds
            for outcome in self._only(wanted).values():
                outcome.smallest = outcome.first and self._shrunk(outcome.first)
        for hazard, outcome in self.outcomes.items():
            if not outcome.passes and not outcome.first and not outcome.skipped:
                outcome.skipped[self._why_idle(hazard, dtypes)] = None
        return self._only(wanted)

    def _only(self, wanted: set[str]) -> dict[str, Outcome]:
        return {name: o for name, o in self.outcomes.items() if name in wanted or o.first}

    def _why_idle(self, hazard: str, dtypes: list[torch.dtype]) -> str:
        if not dtypes:
            reasons = (
                why for outcome in (PLAIN, BFLOAT16) for why in self.outcomes[outcome].skipped
            )
            return next(reasons, "the kernel does not run on a plain input")
        if hazard == OUTSIDE and not self.contender.out:
            return "the kernel has no parameter `out`"
        return "the kernel does not take bfloat16" if hazard == BFLOAT16 else "no trial ran"

    def _dtypes(self) -> list[torch.dtype]:
        """Those that it runs in. A kernel that declares none may refuse all but one."""
        taken, refused = [], []
        for dtype in sorted(self.contender.dtypes, key=_PREFERRED.index):
            trial = self.room.plain(dtype)
            found = self._tried(trial)
            if found and found[0].fault.kind in (RAISED, MISSHAPEN):
                refused.append(found[0])
            elif found is not None:
                taken.append(dtype)
                self._record(trial, found)
        for one in refused:
            if taken and self.contender.dtypes is DTYPES:
                why = f"{type_name(one.trial.dtype)} is not taken: {one.fault.reason}"
                self.outcomes[one.trial.hazard].skipped[why] = None
            elif taken or one is refused[0]:
                self._record(one.trial, [one])
        return taken

    def _take(self, trial: Trial) -> None:
        if (found := self._tried(trial)) is not None:
            self._record(trial, found)

    def _tried(self, trial: Trial) -> list[Found] | None:
        try:
            return self._faults(trial)
        except Unsupported as reason:
            self.outcomes[trial.hazard].skipped[str(reason)] = None
            return None

    def _record(self, trial: Trial, found: list[Found]) -> None:
        watched = [CHANGED, *[OUTSIDE] * self.contender.out]
        for hazard in (trial.hazard, *watched):
            outcome = self.outcomes[hazard]
            own = [
                f
                for f in found
                if (f.fault.kind if f.fault.kind in watched else trial.hazard) == hazard
            ]
            outcome.first = outcome.first or next(iter(own), None)
            outcome.passes += not own and not any(f.fault.kind == RAISED for f in found)

    def _check_shows(self, trial: Trial) -> None:
        """Raises if the trial could say nothing here."""
        hazard, launches = trial.hazard, self.launches
        for barred, why in [
            (
                launches.interpreted and trial.dtype is torch.bfloat16,
                "Triton's interpreter computes bfloat16 wrongly",
            ),
            (
                launches.interpreted and hazard == hazards.ATOMICS,
                "Triton's interpreter runs one program at a time",
            ),
            (
                launches.interpreted and self._autotuned and hazard == hazards.TUNING,
                "Triton cannot autotune without a GPU",
            ),
            (
                hazard == hazards.OUTLIERS and self.contender.activations != "exact",
                "the int8 bound is for normal data",
            ),
            (hazard == hazards.ROUTED and not self.gathered, "for gathered kernels"),
            (hazard == hazards.HUGE and not self.large, "too large by default: pass large=True"),
        ]:
            if barred:
                raise Unsupported(why)

    def _check_affordable(self, trial: Trial, calls: int = 1) -> None:
        """A call costs something fixed, something for each output and something for each weight."""
        if trial.hazard == hazards.HUGE:
            need = (
                trial.n * trial.k * self.format.bits // 2
                + 3 * trial.m * trial.n * trial.dtype.itemsize // 2
            )
            if need > free_bytes(str(self.device)):
                raise Unsupported(f"needs about {need / 2**30:.0f} GiB of free memory")
            return

        def bound(known: Trial, seconds: float) -> float:
            outputs = trial.m * trial.n / (known.m * known.n)
            return seconds * max(1, outputs, outputs * trial.k / known.k)

        estimate = calls * min((bound(*cost) for cost in self._costs), default=0)
        if len(self._costs) > 1 and 3 * estimate > self._deadline - time.monotonic():
            raise Unsupported(f"too slow for {self.seconds:g} s: pass more seconds=")

    def _attempt(self, problem: Problem, trial: Trial) -> Attempt:
        """With each autotuned config, up to the first that fails. Its time is that of them all."""
        attempt = partial(Attempt, self.contender, problem, trial.dtype, self.device)
        if trial.hazard == hazards.TUNING and self.device.type != "cpu":
            return attempt()
        done, seconds = [], 0.0
        for index in count():
            with config_number(index) as forced:
                last = attempt()
            self._autotuned |= forced.count > 1
            seconds += last.seconds
            if not forced.unfit:
                done.append(last)
                named = f", with the config {'; '.join(forced.configs)}" * (forced.count > 1)
                last.faults = [replace(f, reason=f.reason + named) for f in last.faults]
            if (done and done[-1].faults) or index + 1 >= forced.count:
                break
        chosen = done[-1] if done else last
        chosen.seconds = seconds
        return chosen

    def _faults(self, trial: Trial) -> list[Found]:
        self._check_shows(trial)
        self._check_affordable(trial)
        sizes = (trial.m, trial.n, trial.k, self.gathered, self.seed, self.contender.formats)
        problem = DRAWS[trial.draw](Source(self.format, *sizes))
        self._check_affordable(trial, problem.calls + 35 * bool(problem.probe))

        if problem.probe and self._attempt(problem.probe, trial).faults:
            raise Unsupported(f"the kernel does not take {problem.w.format}")
        if problem.before:
            self._attempt(problem.before, trial)
        done = self._attempt(problem, trial)
        self._check_shows(trial)  # only now may it be known that the kernel is interpreted
        if trial.m and done.seconds:
            self._costs.append((trial, done.seconds))
        if problem.optional and done.faults and done.faults[0].kind in (RAISED, MISSHAPEN):
            raise Unsupported(f"{trial.draw} is not taken: {done.faults[0].reason}")
        return [Found(trial, problem, fault) for fault in done.faults]

    def _smaller(self, trial: Trial, size: str) -> Iterator[Trial]:
        """Smallest first: few steps, powers of two, and one step past each."""
        step = {"m": 1, "n": self.room.n_step, "k": self.room.k_step}[size]
        counts = {2**power + more for power in range(16) for more in (0, 1)}
        sizes = (count * step for count in sorted(counts))
        return (replace(trial, **{size: s}) for s in sizes if s < getattr(trial, size))

    def _shrunk(self, found: Found) -> Found:
        for size in "" if found.problem.corner else "mnk":
            for trial in self._smaller(found.trial, size):
                with suppress(Unsupported):
                    if same := [f for f in self._faults(trial) if f.fault.kind == found.fault.kind]:
                        found = same[0]
                        break
        return found
