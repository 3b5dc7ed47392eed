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
from qkernels.results.store import Record, read, results_file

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
            "limit_ms": 1e3 * case.bytes / done.limits[0].read,
        }
    for row in rows.values():
        if row.get("split"):
            row["Python"] = max(0, row["token_ms"] - sum(row[part] for part in row["split"]))
        yield dict.fromkeys([*_NUMBERS, "contender"]) | row


def model_runs(place: Path) -> list[ModelRun]:
    """One for each model with each budget and text, or in each format. As with cases, the latest
    code's comes first, and then the fullest."""
    records = sorted(read(results_file(place)), key=lambda record: record.created)

    def worth(record: Record) -> tuple[object, ...]:
        cases = record.measurement.races[0]
        return record.source == records[-1].source, sum(len(case.samples) for case in cases)

    best: dict[tuple[str, ...], tuple[Record, ModelFacts]] = {}
    for record in records:
        if facts := record.measurement.model:
            key = facts.name, facts.text, facts.budget or record.measurement.races[0][-1].format
            if key not in best or worth(record) >= worth(best[key][0]):
                best[key] = record, facts
    runs = []
    for record, facts in best.values():
        done, limits = record.measurement, record.measurement.limits[0]
        rows = pd.DataFrame([*_rows(done, facts)] or {c: [] for c in ("name", *_NUMBERS)})
        rows = rows.astype(dict.fromkeys(_NUMBERS, float))
        conditions = (str(done.machine), limits.threads, limits.read / 1e9)
        runs.append(ModelRun(facts, rows.set_index("name"), *conditions))
    return runs
