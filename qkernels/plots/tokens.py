"""Time against the number of tokens: a panel for each format and shape."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from qkernels.plots.panels import in_panels, logarithmic
from qkernels.plots.selection import select
from qkernels.plots.style import LIMIT, Style, look


def time_by_tokens(table: pd.DataFrame, **choices: Any) -> Figure:
    """For one machine's rows. Each contender is shown in its faster type of activations."""
    style, data = Style(**choices), select(table, None)
    data = data.sort_values("ms").drop_duplicates(["weight", "format", "series", "m"]).sort_index()
    data = data.iloc[pd.factorize(data.format)[0].argsort(kind="stable")]

    def draw(ax: Axes, cases: pd.DataFrame) -> None:
        for series, points in cases.sort_values("m").groupby("series"):
            _, colour, marker = look(str(series))
            size = 0.45 * style.font_size
            ax.plot(points.m, 1e3 * points.ms, color=colour, marker=marker, ms=size)
            ax.vlines(points.m, 1e3 * points.ms_low, 1e3 * points.ms_high, color=colour)
        limit = cases[cases.ours].groupby("m").limit_ms.min()
        ax.plot(limit.index, 1e3 * limit, **LIMIT)
        ax.set(xlabel="tokens", ylabel="\N{MICRO SIGN}s")
        logarithmic(ax, "x", "y")

    panels = [f"{row.format}, {style.name(row.shape)}" for row in data.itertuples()]
    note, shapes = "Dotted: the hardware's limit for our kernel", data.weight.nunique()
    return in_panels(
        data.assign(panel=panels), draw, note, style, 4 if shapes < 2 else min(4, shapes)
    )
