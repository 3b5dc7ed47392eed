"""Speedup over a dense matmul against the number of tokens."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from qkernels.plots.panels import CONDITIONS, in_panels, logarithmic
from qkernels.plots.selection import lines
from qkernels.plots.style import LIMIT, Style, look


def crossover(points: pd.DataFrame) -> float | None:
    """The M at which one contender's speedup first falls below 1, interpolated on log scales.

    It is 0 if the speedup starts below 1, and None if it never gets there.
    """
    m, gain = np.log(points.sort_values("m")[["m", "speedup"]].to_numpy(float)).T
    if not (gain < 0).any():
        return None
    after = int((gain < 0).argmax())
    pair = [after, after - 1]
    return float(np.exp(np.interp(0, gain[pair], m[pair]))) if after else 0.0


def speedup_by_tokens(table: pd.DataFrame, **choices: Any) -> Figure:
    """For rows from `results.against`. Their column `panel` names each one's panel."""
    style = Style(**choices)

    def draw(ax: Axes, cases: pd.DataFrame) -> None:
        for line, points in lines(cases):
            colour, marker = line["color"], line["marker"]
            ax.plot(points.m, points.speedup, ms=0.5 * style.font_size, **line)
            known = points[np.isfinite(points.high)]
            ax.vlines(known.m, known.low, known.high, color=colour)
            if at := crossover(points):
                ax.plot(
                    at, 1, marker, mfc="white", mec=colour, mew=1.5, ms=style.font_size, zorder=5
                )
        ideal = (cases.rival_ms / cases.limit_ms).clip(lower=cases.speedup).groupby(cases.m).max()
        ax.plot(ideal.index, ideal, **LIMIT)
        ax.axhline(1, color="0.2", linewidth=0.8)
        ax.set(xlabel="tokens", ylabel=f"speedup over {look(cases.rival.iloc[0])[0]}")
        logarithmic(ax, "x", "y")

    note = "Dotted: a kernel at the hardware's limit. Hollow: where each falls behind dense"
    return in_panels(table, draw, note, style, columns=3, apart=(*CONDITIONS, "origin"))
