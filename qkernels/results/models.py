"""Stored measurements of whole models, with a row for each way that one ran."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from statistics import mean, median
from typing import Any, NamedTuple

import pandas as pd

from qkernels.bench.models.facts import ModelFacts
from qkernels.bench.supervisor import Measurement
from qkernels.results.statistics import median_interval
from qkernels.results.views import shown

PARTS = ("matmuls", "attention", "other ops", "Python")
_NUMBERS = [
    *(f"{phase}_ms{end}" for phase in ("token", "prompt") for end in ("", "_low", "_high")),
    *("predicted_token_ms", "predicted_prompt_ms", "megabytes", "limit_ms", "mean_kl"),
    *("perplexity", "estimated_kl", *PARTS),
]


class ModelRun(NamedTuple):
    facts: ModelFacts
    rows: pd.DataFrame
    """By variant. A peer's row has its name."""
    device: str
    threads: int
    read_gb_per_s: float
    disturbed: bool
    """Whether a busy machine spoilt any of its times."""


def _rows(done: Measurement, facts: ModelFacts) -> Iterator[dict[str, Any]]:
    rows: dict[str, dict[str, Any]] = {}
    for variant in facts.variants:
        rows[variant.name] = asdict(variant) | {
            "megabytes": variant.bytes / 1e6,
            "predicted_token_ms": variant.predicted_token and 1e3 * variant.predicted_token,
            "predicted_prompt_ms": variant.predicted_prompt and 1e3 * variant.predicted_prompt,
            "mean_kl": mean(variant.kl) if variant.kl else None,
            **{part: 1e3 * median(seconds) for part, seconds in variant.split.items()},
        }
    for case in (case for case in done.races[0] if case.samples and case.contender != "stand-in"):
        name = case.format if case.ours or case.contender.startswith("dense") else case.contender
        row, phase = rows.setdefault(name, {"name": name}), "token" if case.m == 1 else "prompt"
        middle, low, high = median_interval(case.samples)
        row |= {
            "contender": case.contender,
            f"{phase}_samples": case.samples,
            f"{phase}_ms": 1e3 * middle,
            f"{phase}_ms_low": 1e3 * max(low, min(case.samples)),
            f"{phase}_ms_high": 1e3 * min(high, max(case.samples)),
            "limit_ms": 1e3 * min(case.bytes / done.limits[0].read, middle),
        }
    for row in rows.values():
        if row.get("split"):
            row["Python"] = max(0, row["token_ms"] - sum(row[part] for part in row["split"]))
        yield dict.fromkeys([*_NUMBERS, "contender"]) | row


def model_runs(place: Path) -> list[ModelRun]:
    """One for each model in each format, of the run that this study's folder shows."""
    _, one = shown(place)
    records, runs = one.records if one else [], []
    busy = {r.job for r in records if any(case.disturbed for case in r.cases.values())}
    for record in records:
        if not (facts := record.measurement.model):
            continue
        done, limits = record.measurement, record.measurement.limits[0]
        rows = pd.DataFrame([*_rows(done, facts)] or {c: [] for c in ("name", *_NUMBERS)})
        rows = rows.astype(dict.fromkeys(_NUMBERS, float))
        conditions = (str(done.machine), limits.threads, limits.read / 1e9, record.job in busy)
        runs.append(ModelRun(facts, rows.set_index("name"), *conditions))
    return runs
