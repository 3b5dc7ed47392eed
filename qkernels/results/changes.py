"""The difference between two results: their conditions, and a verdict on each case."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from qkernels.results.statistics import critical_value, median_interval, trimmed_mean
from qkernels.results.store import ResultsError

FASTER, SLOWER, SAME, INCONCLUSIVE, BROKEN = "faster", "slower", "same", "inconclusive", "broken"
THRESHOLD = 0.05
DRIFT = "the machine drifted"
_FALSE_ALARMS = 0.05
"""For a whole comparison. Its cases share it."""
_BETWEEN_RUNS = 0.015
"""How much a run's median varies beyond what its own samples show, after the rivals' drift."""
_ALIKE = 1.3
_GREAT_DRIFT = 1.5
"""Past this the machine was in another state, and no rival can say what that did to a case."""
_MEMORY_SHARE = 0.3
"""From this share of the read bandwidth, a case may follow the memory's drift."""
_FEWEST = 6
"""Rounds, for a verdict."""
_CASE = ["contender", "shape", "origin", "format", "dtype", "cache", "m", "threads"]
_HEAT = ["race_old", "race_new", "m", "threads"]


def conditions(old: pd.DataFrame, new: pd.DataFrame) -> list[str]:
    """Those that differ, each like "torch: 2.11, now 2.13"."""

    def facts(table: pd.DataFrame) -> dict[str, str]:
        columns = {"device": "device", "threads": "threads", "cache": "cache", "weights": "origin"}
        pairs = {(name, str(value)) for name, column in columns.items() for value in table[column]}
        pairs |= {
            tuple(part.split(" ", 1))
            for v in table.versions.unique()
            for part in v.split(", ")
            if part
        }
        return {
            name: " and ".join(sorted(v for n, v in pairs if n == name))
            for name in (*columns, *sorted(dict(pairs)))
        }

    before, after = facts(old), facts(new)
    found = [
        f"{name}: {before.get(name, 'none')}, now {after.get(name, 'none')}"
        for name in before | after
        if before.get(name) != after.get(name)
    ]
    rates = pd.concat([t.groupby("threads").read_gb_per_s.median() for t in (old, new)], axis=1)
    for threads, (was, now) in rates.dropna().iterrows():
        if abs(math.log(now / was)) > 0.1:
            what = "read bandwidth" + f" on {threads} threads" * bool(threads)
            found.append(f"{what}: {was:.0f} GB/s, now {now:.0f}")
    return found


def _apart(old: np.ndarray, new: np.ndarray, alpha: float) -> np.ndarray:
    """(change, low, high) between two runs' logarithms, by Yuen's trimmed means."""
    (before, first, m), (after, second, n) = map(trimmed_mean, (old, new))
    if min(len(old), len(new)) < _FEWEST:
        return np.array([after - before, -math.inf, math.inf])
    freedom = (first + second) ** 2 / (first**2 / m + second**2 / n) if first + second else m + n
    within = critical_value(alpha, freedom) * math.sqrt(first + second)
    reach = math.hypot(within, critical_value(alpha) * _BETWEEN_RUNS)
    return after - before + np.array([0, -reach, reach])


def _unpaired(case: Any, heat: pd.DataFrame, alpha: float) -> tuple[np.ndarray, str]:
    """The machine drifts between runs. A rival whose code is the same tells by how much.

    If it reads about as fast, it drifts alike. If not, it may be bound by something else. Then the
    interval spans the change as measured, net of the rival's, and net of the memory's.
    The text says what drift was taken out.
    """
    views = [_apart(np.log(case.samples_old), np.log(case.samples_new), alpha)]
    if case.read_share_old > _MEMORY_SHARE and case.bandwidth_old and case.bandwidth_new:
        views.append(views[0] + math.log(case.bandwidth_new / case.bandwidth_old))
    same_code = (heat.versions_old == heat.versions_new).where(
        heat.peer, heat.source_old == heat.source_new
    )
    calm = ~heat.disturbed_old.astype(bool) & ~heat.disturbed_new.astype(bool)
    rivals, note = heat[same_code & calm & ~heat.guest & (heat.contender != case.contender)], ""
    if len(rivals):
        unlike = np.log(rivals.gb_per_s_old / case.gb_per_s_old).abs()
        rival = rivals.loc[unlike.idxmin()]
        old, new = (np.log(np.divide(case[s], rival[s])) for s in ("samples_old", "samples_new"))
        drift = rival.ms_new / rival.ms_old
        trusted = unlike.min() <= math.log(_ALIKE) and abs(math.log(drift)) < math.log(_GREAT_DRIFT)
        views = [_apart(old, new, alpha), *([] if trusted else views)]
        if abs(math.log(drift)) > math.log(1 + THRESHOLD):
            note = f"{DRIFT}: the unchanged {rival.contender} moved by {drift - 1:+.0%}"
    changes, lows, highs = np.transpose(views)
    return np.array([changes[0], lows.min(), highs.max()]), note


def _verdict(ratio: float, low: float, high: float, threshold: float) -> str:
    if low > 1 and ratio > 1 + threshold:
        return SLOWER
    if high < 1 and ratio < 1 / (1 + threshold):
        return FASTER
    near = 1 / (1 + threshold) <= ratio <= 1 + threshold
    return (
        SAME
        if near and low > 1 / (1 + 2 * threshold) and high < 1 + 2 * threshold
        else INCONCLUSIVE
    )


def _judged(both: pd.DataFrame, threshold: float, paired: bool) -> Iterator[dict[str, Any]]:
    timed = both[(both.status_old == "timed") & (both.status_new == "timed")]
    alpha = _FALSE_ALARMS / max(1, (~timed.peer).sum())
    heats = dict(list(timed.groupby(_HEAT)))
    for index, case in both.iterrows():
        row = case[[*_CASE, "peer"]].to_dict() | {"old_ms": case.ms_old, "new_ms": case.ms_new}
        if index not in timed.index:
            broken = case.status_new in ("wrong", "failed")
            side = "old" if case.status_new == "timed" else "new"
            note = f"{side}: {case[f'status_{side}']}: {case[f'reason_{side}']}".removesuffix(": ")
            yield row | {"verdict": BROKEN if broken else INCONCLUSIVE, "note": note}
            continue
        note = ""
        if paired:
            ratios = median_interval(np.divide(case.samples_new, case.samples_old).tolist(), alpha)
        else:
            logs, note = _unpaired(case, heats[tuple(case[_HEAT])], alpha)
            ratios = tuple(np.exp(logs))
        verdict = _verdict(*ratios, threshold)
        if case.disturbed_old or case.disturbed_new:
            verdict, note = INCONCLUSIVE, "a busy machine disturbed it"
        if case.over_bound_new and not case.over_bound_old:
            verdict, note = BROKEN, f"new: {case.reason_new}"
        found = dict(zip(("ratio", "low", "high"), ratios, strict=True))
        yield row | found | {"verdict": verdict, "note": note}


def between(
    old: pd.DataFrame, new: pd.DataFrame, threshold: float, paired: bool = False
) -> pd.DataFrame:
    """A row for each case. `paired` cases shared rounds.

    `ratio` is the new time over the old, net of the machine's drift.
    """
    key = _CASE + ["machine"] * (max(old.machine.nunique(), new.machine.nunique()) > 1)
    both = old.merge(new, "outer", key, suffixes=("_old", "_new"))
    both = both.fillna(
        {f"{c}_{s}": v for c, v in (("status", "absent"), ("reason", "")) for s in ("old", "new")}
    )
    both = both[
        ~(both.status_old.isin(["skipped", "absent"]) & both.status_new.isin(["skipped", "absent"]))
    ]
    if not ((both.status_old != "absent") & (both.status_new != "absent")).any():
        differing = "".join(f"; {line}" for line in conditions(old, new))
        raise ResultsError(f"the two have no case in common{differing}")
    ours, guest = (both[f"{c}_old"].eq(True) | both[f"{c}_new"].eq(True) for c in ("ours", "guest"))
    both = both.copy().assign(ours=ours, guest=guest, peer=~ours & ~guest)
    columns = [*_CASE, "peer", "old_ms", "new_ms", "ratio", "low", "high", "verdict", "note"]
    return pd.DataFrame(_judged(both, threshold, paired), columns=columns)
