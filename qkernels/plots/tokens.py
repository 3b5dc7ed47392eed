"""Time against the number of tokens: a panel for each format and shape."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from qkernels.plots.panels import CONDITIONS, in_panels, logarithmic
from qkernels.plots.selection import lines, select
from qkernels.plots.style import LIMIT, Style


def time_by_tokens(table: pd.DataFrame, **choices: Any) -> Figure:
    style, data = Style(**choices), select(table, None)
    data = data.iloc[pd.factorize(data.format)[0].argsort(kind="stable")].reset_index(drop=True)

    def draw(ax: Axes, cases: pd.DataFrame) -> None:
        for line, points in lines(cases):
            ax.plot(points.m, 1e3 * points.ms, ms=0.45 * style.font_size, **line)
            ax.vlines(points.m, 1e3 * points.ms_low, 1e3 * points.ms_high, color=line["color"])
        limit = cases.groupby("m").limit_ms.min()
        ax.plot(limit.index, 1e3 * limit, **LIMIT)
        ax.set(xlabel="tokens", ylabel="\N{MICRO SIGN}s")
        logarithmic(ax, "x", "y")

    panels = [f"{row.format}, {style.name(row.shape)}" for row in data.itertuples()]
    columns = 4 if (shapes := data.weight.nunique()) < 2 else min(4, shapes)
    note, apart = "Dotted: the hardware's limit", (*CONDITIONS, "origin")
    return in_panels(data.assign(panel=panels), draw, note, style, columns, apart=apart)
