"""`check`, and its result as text, as a table and as pictures."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from html import escape
from typing import TYPE_CHECKING, Any

import torch

from qkernels.bench.conformance.examination import Examination, Found, Outcome
from qkernels.bench.conformance.hazards import Trial
from qkernels.bench.contender import Unsupported
from qkernels.bench.guests import Kernel, contender_of
from qkernels.formats import Format, get_format

if TYPE_CHECKING:  # a check that passes in a test loads neither
    from matplotlib.figure import Figure
    from pandas import DataFrame

SECONDS = 18
PASSED, FAILED, NOT_RUN = "passed", "FAILED", "not run"


@dataclass(frozen=True)
class Failure:
    hazard: str
    first: Found
    smallest: Found
    """Each has a `trial`, its `problem` (x, w, experts) and the `fault` (y, expected)."""
    reproduce: str
    """A line of Python."""

    def __str__(self) -> str:
        return f"{self.smallest.trial.input}: {self.smallest.fault.reason}"

    def figure(self) -> "Figure | None":
        """Where the output is wrong, if there was one."""
        from qkernels.plots.errors import error_maps

        both = {found.trial.input: found.fault.excess for found in (self.first, self.smallest)}
        maps = {title: excess.numpy() for title, excess in both.items() if excess is not None}
        return error_maps(maps) if maps else None


@dataclass(frozen=True, repr=False)
class Conformance:
    subject: str
    rows: list[tuple[str, str, int, str]]
    """(hazard, result, trials that passed, note)"""
    failures: list[Failure]

    @property
    def passed(self) -> bool:
        """Something ran, and nothing failed."""
        return not self.failures and PASSED in self.results.values()

    @property
    def results(self) -> dict[str, str]:
        """For each hazard: "passed", "FAILED" or "not run"."""
        return {hazard: result for hazard, result, *_ in self.rows}

    def __bool__(self) -> bool:
        return self.passed

    @property
    def summary(self) -> str:
        results = list(self.results.values())
        counts = (f"{results.count(r)} {r}" for r in (FAILED, PASSED, NOT_RUN) if r in results)
        return f"{self.subject}: {', '.join(counts)}"

    def to_dataframe(self) -> "DataFrame":
        from pandas import DataFrame

        return DataFrame(self.rows, columns=["hazard", "result", "trials passed", "note"])

    def __repr__(self) -> str:
        lines = [
            f"  {result:8} {hazard:31} {note}".rstrip() for hazard, result, _, note in self.rows
        ]
        return "\n".join([self.summary, *lines, *(f.reproduce for f in self.failures)])

    def _repr_html_(self) -> str:
        from qkernels import plots

        parts = [f"<p><b>{escape(self.summary)}</b></p>", plots.show(self.to_dataframe()).data]
        inputs = [failure.smallest.trial.input for failure in self.failures]
        for failure in (self.failures[inputs.index(one)] for one in dict.fromkeys(inputs)):
            figure = failure.figure()
            parts += [
                f"<p><b>{escape(failure.hazard)}</b>: {escape(str(failure))}</p>",
                f"<pre>{escape(failure.reproduce)}</pre>",
                plots.inline(figure, "Where the output is wrong") if figure else "",
            ]
        return "".join(parts)


def _row(hazard: str, outcome: Outcome, failure: Failure | None) -> tuple[str, str, int, str]:
    if failure:
        return hazard, FAILED, outcome.passes, str(failure)
    skipped = "; ".join(outcome.skipped)
    if outcome.passes:
        return hazard, PASSED, outcome.passes, skipped and f"not all ran: {skipped}"
    return hazard, NOT_RUN, 0, skipped


def _source(value: object) -> str:
    """As one would type it."""
    if isinstance(value, partial):
        return "fn"
    if callable(value) or hasattr(value, "prepare"):
        name = getattr(value, "__name__", "")
        return name if name.isidentifier() else "fn"
    return repr(value)


def _chosen(only: str | Iterable[str], known: Iterable[str]) -> list[str] | Trial:
    names, hazards = [only] if isinstance(only, str) else list(only), list(known)
    trial = Trial.parse(only) if isinstance(only, str) else None
    for name in [trial.hazard] if trial else names:
        if name not in hazards:
            nearest = difflib.get_close_matches(name, hazards, cutoff=0)
            raise ValueError(f"unknown hazard or trial {name!r}; the nearest are {nearest}")
    return trial or names


def check(
    fn: Kernel,
    format: str | Format,
    *,
    device: str | None = None,
    only: str | Iterable[str] = (),
    seed: int = 0,
    seconds: float = SECONDS,
    large: bool = False,
    **limits: Any,
) -> Conformance:
    """Run `fn(x, w)` through known hazards and random shapes, against float64.

    `limits` are those of `declare`. `only` names hazards, or one trial. Trials that would not fit
    in `seconds` are left out, and so are inputs of several GB unless `large`.
    """
    contender, fmt = contender_of(fn, **limits), get_format(format)
    if not seconds > 0:
        raise ValueError(f"seconds must be positive, not {seconds}")
    on_gpu = torch.cuda.is_available() and "cuda" in contender.devices
    place = torch.device(device or ("cuda" if on_gpu else "cpu"))
    gathered = limits.get("gathered", not contender.matrices)
    examination = Examination(contender, fmt, place, gathered, seed, seconds, large)
    chosen = _chosen(only, examination.outcomes)
    try:
        contender.check_format(fmt)
        declared = place.type in contender.devices
        outcomes = examination.run(chosen) if declared or contender.interpretable else {}
        if not declared and not examination.launches.interpreted:
            raise Unsupported(f"does not run on {place.type}")
    except Unsupported as reason:
        outcomes = {hazard: Outcome(skipped={str(reason): None}) for hazard in examination.outcomes}

    given = limits | {"device": device, "seed": seed, "large": large}
    more = "".join(
        f", {name}={_source(value)}" for name, value in given.items() if value or name in limits
    )
    failures = {}
    for hazard, outcome in outcomes.items():
        if outcome.first:
            smallest = outcome.smallest or outcome.first
            line = f"qk.check({_source(fn)}, {fmt.key!r}{more}, only={str(smallest.trial)!r})"
            failures[hazard] = Failure(hazard, outcome.first, smallest, line)
    where = "in Triton's interpreter" if examination.launches.interpreted else f"on {place}"
    subject = f"{contender.name}, {fmt.key}, {contender.activations} activations, {where}"
    rows = [_row(hazard, outcome, failures.get(hazard)) for hazard, outcome in outcomes.items()]
    return Conformance(subject, rows, list(failures.values()))
