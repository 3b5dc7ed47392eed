"""`regressions`: two stored results, or a study at two git revisions."""

from collections.abc import Mapping
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from qkernels import plots
from qkernels.lab.comparing import Comparison
from qkernels.results import changes
from qkernels.results.changes import BROKEN, DRIFT, SLOWER, THRESHOLD
from qkernels.results.table import stored
from qkernels.runner.revisions import race_revisions

Results: TypeAlias = str | Path | Comparison | pd.DataFrame


@dataclass(frozen=True, repr=False)
class Regressions:
    conditions: list[str]
    """Those that differ."""
    cases: pd.DataFrame

    @property
    def passed(self) -> bool:
        """Whether no kernel of ours or of a user is slower, broken or gone. Peers do not count."""
        worse = self.cases.verdict.isin([SLOWER, BROKEN]) & ~self.cases.peer
        return not worse.any() and not self.gone

    @property
    def gone(self) -> list[str]:
        """Kernels that were timed before, and now in no case."""
        counts = self.cases[~self.cases.peer].groupby("contender")[["old_ms", "new_ms"]].count()
        return list(counts.query("old_ms > 0 and new_ms == 0").index)

    def __bool__(self) -> bool:
        return self.passed

    def to_dataframe(self) -> pd.DataFrame:
        return self.cases.copy()

    def _lead(self) -> list[str]:
        counts = self.cases[~self.cases.peer].verdict.value_counts()
        summary = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
        differing = [f"Differs: {line}" for line in self.conditions]
        gone = [f"{name} is no longer timed in any case." for name in self.gone]
        drifted = self.cases[~self.cases.peer].note.str.startswith(DRIFT).sum()
        drift = f"In {drifted} cases {DRIFT}: a rival's time changed though its code did not."
        return [
            *differing,
            *gone,
            *[drift] * bool(drifted),
            f"Cases, without peers: {summary or 'none'}.",
        ]

    def _shown(self) -> pd.DataFrame:
        cases = self.cases.sort_values(
            ["peer", "ratio"], ascending=[True, False], na_position="first"
        )

        def text(values: pd.Series, pattern: str) -> list[str]:
            return ["" if pd.isna(value) else pattern.format(value) for value in values]

        ends = zip(text(cases.low - 1, "{:+.0%} to "), text(cases.high - 1, "{:+.0%}"), strict=True)
        return cases[["contender", "shape", "format", "dtype", "cache", "m", "threads"]].assign(
            **{
                f"{side} \N{MICRO SIGN}s": text(1e3 * cases[f"{side}_ms"], "{:.1f}")
                for side in ("old", "new")
            },
            time=text(cases.new_ms / cases.old_ms - 1, "{:+.0%}"),
            **{"net of drift": text(cases.ratio - 1, "{:+.0%}")},
            interval=[low + high for low, high in ends],
            verdict=cases.verdict,
            note=cases.note,
        )

    def __repr__(self) -> str:
        return "\n".join([*self._lead(), self._shown().to_string(index=False)])

    def _repr_html_(self) -> str:
        lead = (f"<p><b>{escape(line)}</b></p>" for line in self._lead())
        return "".join([*lead, plots.show(self._shown()).data])


def _table(results: Results) -> pd.DataFrame:
    if isinstance(results, Comparison):
        return results.to_dataframe()
    return results if isinstance(results, pd.DataFrame) else stored(Path(results))


def regressions(
    old: Results,
    new: Results | None = None,
    *,
    study: str = "",
    profile: str = "default",
    params: Mapping[str, Any] | None = None,
    threshold: float = THRESHOLD,
) -> Regressions:
    """How each case's time changed. A change below `threshold` is no change.

    `old` and `new` are results: files, their folders, or what `compare` gave. With a `study` they
    are git revisions, whose kernels then run it in the same rounds; `new` is by default the working
    tree, and `params` override the study's.
    """
    if not 0 < threshold < 1:
        raise ValueError(f"threshold is a fraction of the time, like 0.05; not {threshold}")
    if study:
        tables = race_revisions(
            str(old), None if new is None else str(new), study, profile, params or {}
        )
        return Regressions([], changes.between(*tables, threshold, paired=True))
    if new is None:
        raise ValueError("give two results, or name a study to run at git revisions")
    before, after = _table(old), _table(new)
    return Regressions(changes.conditions(before, after), changes.between(before, after, threshold))
