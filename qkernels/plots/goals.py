"""Targets, and whether the cases meet them."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from IPython.display import HTML
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from qkernels.atomic import write_atomically
from qkernels.plots.panels import in_panels
from qkernels.plots.style import ROOF, Style, look
from qkernels.plots.summaries import show
from qkernels.results import geometric_mean
from qkernels.results.store import TARGETS


@dataclass(frozen=True)
class Target:
    what: str
    goal: float
    values: pd.Series
    """One for each case."""
    at_most: bool = False
    mean: bool = False
    """Whether the geometric mean is held to the goal, and not each case."""
    excused: pd.Series | None = None
    """Cases that meet it in another way. With this, a case without a value counts too."""

    def row(self) -> dict[str, str] | None:
        values = self.values.dropna() if self.excused is None else self.values
        if values.empty:
            return None
        mean = geometric_mean(values.dropna()) if values.notna().any() else float("nan")
        judged = pd.Series([mean]) if self.mean else values
        met = judged <= self.goal if self.at_most else judged >= self.goal
        met = met if self.excused is None else met | self.excused
        return {
            "case": self.what,
            "target": f"{'at most ' * self.at_most}{self.goal:g}{' as a mean' * self.mean}",
            "mean": f"{mean:.2f}",
            "worst": f"{values.max() if self.at_most else values.min():.2f}",
            "met in": "" if self.mean else f"{met.sum()} of {len(met)}",
            "verdict": "met" if met.all() else "MISSED",
        }


def targets(
    rows: Iterable[Target | tuple[str, float, pd.Series]],
    place: Path | None = None,
    at_most: bool = False,
) -> HTML:
    """One without cases is left out. In a study's folder, the command finds the table to print."""
    chosen = (row if isinstance(row, Target) else Target(*row, at_most) for row in rows)
    table = pd.DataFrame(filter(None, map(Target.row, chosen)))
    if place:
        write_atomically(place / TARGETS, f"{table.to_string(index=False)}\n".encode())
    return show(table)


def speedup_by_share(table: pd.DataFrame, **choices: Any) -> Figure:
    """Each case's speedup against its share of read bandwidth, in the panel of its `panel`."""

    def draw(ax: Axes, cases: pd.DataFrame) -> None:
        for series, points in cases.groupby("series"):
            _, colour, marker = look(str(series))
            shares = 100 * points.read_share
            ax.vlines(shares, points.low, points.high, color=colour, alpha=0.3, linewidth=0.8)
            ax.plot(shares, points.speedup, marker, color=colour, ms=4, alpha=0.8)
        ax.axhline(1, color="0.2", linewidth=0.8)
        ax.axhline(2, **ROOF)
        ax.axvline(90, **ROOF)
        ax.set(xlabel="% of read bandwidth", ylabel="speedup over the best quantized peer")
        ax.set(xlim=(0, None), ylim=(0, 1.1 * max([2, *table.speedup.dropna()])))

    note = "A point is one format on one shape. Dotted: the targets"
    return in_panels(table, draw, note, Style(**choices), columns=2, share=True)
