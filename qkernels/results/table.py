"""Stored records as one tidy table, with a row for each case and all that follows from it."""

import warnings
from collections.abc import Collection, Iterable, Iterator
from dataclasses import asdict, fields
from pathlib import Path
from statistics import median
from typing import Any

import pandas as pd

from qkernels.bench.cases import Case
from qkernels.bench.conversion import Conversion
from qkernels.bench.supervisor import Measurement
from qkernels.results.statistics import median_interval, speedup
from qkernels.results.store import (
    RESULTS,
    Record,
    ResultsError,
    Unreadable,
    read,
    recorded,
    results_file,
)

MEMORY_SHARE = 0.6
"""A case is bound by memory if just reading its bytes would take this share of its time."""
OVERHEAD_SECONDS = 30e-6
"""Below this on a CPU, Python's part of a call is about as long as the kernel."""

_CASE = ["machine", "shape", "origin", "cache", "m", "threads", "contender", "format", "dtype"]
_SUBJECT = ["shape", "n", "k", "experts", "topk", "origin", "cache"]
_RATIO = ["speedup", "low", "high", "verdict"]
_NUMBERS = [
    *(
        "ms",
        "ms_low",
        "ms_high",
        "eager_ms",
        "gb_per_s",
        "read_gb_per_s",
        "read_share",
        "arithmetic_share",
    ),
    *("limit_ms", "speedup", "low", "high", "peak_bytes", "difference", "mismatches"),
    *(field.name for field in fields(Conversion) if field.name != "format"),
]
_DERIVED = [*_NUMBERS, "bound", "rival", "rival_format", "verdict"]


def rival_of(case: Case, race: list[Case]) -> Case | None:
    """The fastest peer on the same work: on the same blocks, or failing that on as many bits.

    A user's kernel has ours for rivals too, and is nobody's rival.
    """

    def work(c: Case) -> tuple[object, ...]:
        return c.m, c.threads, c.activations, c.dtype, c.bits

    others = (c for c in race if work(c) == work(case) and c.samples and not c.scalar)
    peers = [c for c in others if not c.guest and (case.guest or not c.ours)]
    same_blocks = [c for c in peers if c.format == case.format]
    return min(same_blocks or peers, key=lambda c: median(c.samples), default=None)


def _timing(case: Case, measurement: Measurement) -> dict[str, Any]:
    seconds, low, high = median_interval(case.samples)
    limits = {limits.threads: limits for limits in measurement.limits}[case.threads]
    reading = case.bytes / limits.read
    peak = limits.int8 if case.ours or case.activations == "int8" else limits.real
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
        "limit_ms": max(reading, arithmetic) * 1e3,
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
    for number, race in enumerate(done.races):
        for case in race:
            row = shared | dict.fromkeys(_DERIVED) | asdict(case) | {"rounds": len(case.samples)}
            row["race"] = f"{record.created} {done.shape} {done.cache} {number} {race[0].format}"
            row |= conversions.get(case.format, {})
            if case.samples:
                row |= _timing(case, done)
                if (case.ours or case.guest) and (rival := rival_of(case, race)):
                    ratio = speedup(case.samples, rival.samples)
                    row |= dict(zip(_RATIO, ratio, strict=True))
                    row["rival"], row["rival_format"] = rival.contender, rival.format
            yield row


def _all_rows(machine: str, records: list[Record]) -> list[dict[str, Any]]:
    ordered = sorted(records, key=lambda record: record.created)
    return [
        row | {"current": record.source == ordered[-1].source}
        for record in ordered
        for row in _rows(machine, record)
    ]


def _of_file(path: Path, machine: str = "") -> list[dict[str, Any]]:
    records = read(path)
    try:
        return _all_rows(machine or records[0].measurement.machine.slug, records) if records else []
    except (ArithmeticError, LookupError, ValueError) as error:
        raise Unreadable(
            f"{path} is damaged: its numbers do not fit together ({error!r})"
        ) from error


def _table(rows: list[dict[str, Any]]) -> pd.DataFrame:
    """Where a case was measured more than once, the row is from the machine's latest code, and then
    from the run with the most rounds, and then from the latest."""
    table = pd.DataFrame(rows).sort_values(["current", "rounds", "created"])
    table = table.drop_duplicates(_CASE, keep="last").sort_index().drop(columns="current")
    return table.astype(dict.fromkeys(_NUMBERS, float))


def load(outputs: Path, study: str) -> pd.DataFrame:
    """Every machine's results for a study. A damaged file is named in a warning and left out."""
    rows = []
    for path in sorted(outputs.glob(f"*/{study}/{RESULTS}")):
        try:
            rows += _of_file(path, path.parents[1].name)
        except ResultsError as error:
            warnings.warn(str(error).replace(str(outputs), outputs.name), stacklevel=2)
    if not rows:
        raise ResultsError(f"there are no results for {study} under {outputs}")
    return _table(rows)


def stored(path: Path) -> pd.DataFrame:
    """Of one results file, or of a folder's."""
    if not (rows := _of_file(results_file(path))):
        raise ResultsError(f"there are no results in {results_file(path)}")
    return _table(rows)


def table_of(measurements: Iterable[Measurement], machine: str) -> pd.DataFrame:
    return _table(_all_rows(machine, recorded(measurements)))


def against(table: pd.DataFrame, rivals: Collection[str] = ()) -> pd.DataFrame:
    """The timed rows, each with its speedup over the fastest of `rivals`, or over its baseline.

    A rival counts if it was timed in the same rounds, in the same format.
    """
    timed, rows = table[table.status == "timed"], []
    for _, heat in timed.groupby(["machine", "race", "m", "threads", "format"], sort=False):
        for _, row in heat.iterrows():
            others = heat[heat.contender.isin(rivals or [row.baseline]) & ~heat.scalar]
            if len(others):
                rival = others.loc[others.ms.idxmin()]
                ratio = dict(zip(_RATIO, speedup(row.samples, rival.samples), strict=True))
                rows.append({**row, **ratio, "rival": rival.contender, "rival_ms": rival.ms})
    return pd.DataFrame(rows) if rows else timed.iloc[:0].assign(rival_ms=0.0)
