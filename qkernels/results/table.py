"""Stored records as one tidy table, with a row for each case and all that follows from it."""

import warnings
from collections.abc import Collection, Iterable, Iterator
from dataclasses import asdict, fields, replace
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any

import pandas as pd

from qkernels.bench.cases import Case
from qkernels.bench.conversion import Conversion
from qkernels.bench.limits import Limits
from qkernels.bench.supervisor import Measurement
from qkernels.privacy import without_folders
from qkernels.results.records import Record
from qkernels.results.speedups import COLUMNS, PREFIXES, over_fastest, speedups_of
from qkernels.results.statistics import median_interval
from qkernels.results.store import (
    RESULTS,
    ResultsError,
    Unreadable,
    read_all,
    recorded,
    results_file,
)
from qkernels.results.views import view_of

MEMORY_SHARE = 0.6
"""A case is bound by memory if just reading its bytes would take this share of its time."""
OVERHEAD_SECONDS = 30e-6
"""Below this on a CPU, Python's part of a call is about as long as the kernel."""

_CASE = ["machine", "shape", "origin", "cache", "m", "threads", "contender", "format", "dtype"]
_SUBJECT = ["shape", "n", "k", "experts", "topk", "origin", "cache"]
_NUMBERS = [
    *("ms", "ms_low", "ms_high", "eager_ms", "limit_ms", "gb_per_s", "read_gb_per_s"),
    *("read_share", "arithmetic_share", "peak_bytes", "difference", "mismatches"),
    *(prefix + name for prefix in PREFIXES for name in ("rival_ms", "speedup", "low", "high")),
    *(field.name for field in fields(Conversion) if field.name != "format"),
]
_DERIVED = [*_NUMBERS, "bound", *(prefix + name for prefix in PREFIXES for name in COLUMNS)]


def _limits(done: Measurement) -> dict[int, Limits]:
    """By threads. If a kernel read cold weights faster than the probes did, its rate counts."""
    found = {limits.threads: limits for limits in done.limits}
    for case in (case for race in done.races for case in race if done.cache == "cold"):
        if case.samples and not case.guest:
            rate = max(found[case.threads].read, case.bytes / median(case.samples))
            found[case.threads] = replace(found[case.threads], read=rate)
    return found


def _timing(case: Case, measurement: Measurement, limits: Limits) -> dict[str, Any]:
    seconds, low, high = median_interval(case.samples)
    reading = case.bytes / limits.read
    integers = case.activations != "exact" or (case.ours and case.threads)  # ours on a CPU always
    peak = limits.int8 if integers else limits.real
    arithmetic = case.m * measurement.topk * measurement.n * measurement.k / peak
    if measurement.model:  # its time is not all in matmuls
        bound = ""
    elif reading >= MEMORY_SHARE * seconds and measurement.cache == "cold":
        bound = "memory"
    else:
        bound = "overhead" if case.threads and seconds < OVERHEAD_SECONDS else "arithmetic"
    return {
        "ms": seconds * 1e3,
        "ms_low": max(low, min(case.samples)) * 1e3,
        "ms_high": min(high, max(case.samples)) * 1e3,
        "eager_ms": median(case.eager_samples) * 1e3 if case.eager_samples else None,
        "gb_per_s": case.bytes / seconds / 1e9,
        "read_gb_per_s": limits.read / 1e9,
        "read_share": reading / seconds,
        "arithmetic_share": arithmetic / seconds,
        # Hot weights come from a cache, and a table lookup need not multiply.
        "limit_ms": min(seconds, max(reading * (measurement.cache == "cold"), arithmetic)) * 1e3,
        "bound": bound,
    }


def _rows(machine: str, record: Record) -> Iterator[dict[str, Any]]:
    done = record.measurement
    shared = {name: getattr(done, name) for name in _SUBJECT} | {
        "machine": machine,
        "device": str(done.machine),
        "versions": ", ".join(f"{name} {version}" for name, version in done.versions.items()),
        "created": record.created,
        "source": record.source,
        "waits": list(map(asdict, done.waits)),
    }
    conversions = {conversion.format: asdict(conversion) for conversion in done.conversions}
    limits = _limits(done)
    for number, race in enumerate(done.races):
        raced = {case.format for case in race if case.ours or case.guest}
        for case in race:
            row = shared | dict.fromkeys(_DERIVED) | asdict(case) | {"rounds": len(case.samples)}
            row["race"] = f"{record.created} {done.shape} {done.cache} {number} {race[0].format}"
            row["own_race"] = not raced or case.format in raced
            row["reason"], row["detail"] = map(without_folders, (case.reason, case.detail))
            row |= conversions.get(case.format, {})
            if case.samples:
                row |= _timing(case, done, limits[case.threads])
                row |= speedups_of(case, race) if case.ours or case.guest else {}
            yield row


def _checked_rows(path: Path, machine: str, records: Iterable[Record]) -> list[dict[str, Any]]:
    try:
        ordered = sorted(records, key=lambda record: record.created)
        return [row for r in ordered for row in _rows(machine or r.measurement.machine.slug, r)]
    except (ArithmeticError, LookupError, ValueError) as error:
        raise Unreadable(
            f"{path} is damaged: its numbers do not fit together ({error!r})"
        ) from error


def _table(rows: list[dict[str, Any]]) -> pd.DataFrame:
    """Of a case that was measured more than once, the latest row is kept.

    A peer that only stood in for another format never displaces its row beside our same format.
    """
    table = pd.DataFrame(rows).sort_values(["own_race", "created"], kind="stable")
    table = table.drop_duplicates(_CASE, keep="last").sort_index().drop(columns="own_race")
    return table.astype(dict.fromkeys(_NUMBERS, float))


def load(outputs: str | Path, study: str, *, main: bool = False) -> pd.DataFrame:
    """Every machine's results for a study: the latest of each case, or only its `main` run's.

    A notebook's `p.outputs_path` gives that notebook's run, and the other machines' main runs.
    A damaged file is named in a warning and left out.
    """
    rows, view = [], view_of(outputs)
    outputs = Path(outputs)
    for path in sorted(outputs.glob(f"*/{study}/{RESULTS}")):
        machine = path.parents[1].name
        try:
            results = read_all(path)
            records = results.records
            if view or main:
                one = (
                    view.choose(results, study)
                    if view and view.machine == machine
                    else results.main
                )
                records = one.records if one else []
            rows += _checked_rows(path, machine, records)
        except ResultsError as error:
            warnings.warn(str(error).replace(str(outputs), outputs.name), stacklevel=2)
    if not rows:
        raise ResultsError(f"there are no results for {study} under {outputs}")
    return _table(rows)


def stored(path: Path, records: Iterable[Record] | None = None) -> pd.DataFrame:
    """Of one results file, or of a folder's; or of some `records` that were read from it."""
    file = results_file(path)
    rows = _checked_rows(file, "", read_all(file).records if records is None else records)
    if not rows:
        raise ResultsError(f"there are no results in {file}")
    return _table(rows)


def table_of(measurements: Iterable[Measurement], machine: str) -> pd.DataFrame:
    return _table([row for record in recorded(measurements) for row in _rows(machine, record)])


def against(table: pd.DataFrame, rivals: Collection[str] = ()) -> pd.DataFrame:
    """The rows that have a speedup over the fastest of `rivals`, or else over their baseline.

    A rival counts if it was timed in the same rounds, in the same format.
    """
    rows = []
    for _, group in table.groupby(["machine", "race", "m", "threads", "format"], sort=False):
        cases = [SimpleNamespace(**row) for row in group.to_dict("records")]
        for case in (case for case in cases if case.samples):
            named = [other for other in cases if other.contender in (rivals or [case.baseline])]
            if "speedup" in (found := over_fastest(case, named)):
                rows.append(vars(case) | {"left_out": None} | found)
    return pd.DataFrame(rows) if rows else table.iloc[:0]
