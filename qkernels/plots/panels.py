"""A figure as a grid of panels, and the plainest of them: a point for each shape and contender."""

import textwrap
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from qkernels.plots.frame import PLAIN, captioned
from qkernels.plots.selection import select
from qkernels.plots.style import ROOF, Style, look, ordered, paper_style, with_threads


def conditions_of(table: pd.DataFrame) -> list[str]:
    """For each row, like "cold, 2 threads"."""
    return list(map(with_threads, table.cache, table.threads))


def in_panels(
    table: pd.DataFrame,
    draw: Callable[[Axes, pd.DataFrame], None],
    note: str,
    style: Style,
    columns: int = 4,
    share: bool = False,
) -> Figure:
    """`draw` fills one for each value of the table's column `panel`, which is its title."""
    data, font = (
        select(table, None, shape=style.shapes, contender=style.contenders),
        style.font_size,
    )
    panels = list(data.groupby("panel", sort=False))
    columns = max(1, min(len(panels), columns, int(4 * style.width / font)))
    rows = max(1, -(-len(panels) // columns))
    height = (21 if rows > 1 else 27) * rows + 9
    with paper_style(font):
        figure = captioned(data, style.labels, (style.width, height * font / 72), note, font)
        for index, (name, cases) in enumerate(panels):
            first = figure.axes[0] if share and index else None
            draw(ax := figure.add_subplot(rows, columns, index + 1, sharey=first), cases)
            ax.set_title(
                textwrap.fill(style.name(str(name)), int(style.width * 110 / font / columns))
            )
            if index % columns:
                ax.set_ylabel("")
    return figure


def logarithmic(ax: Axes, *which: str) -> None:
    for name in which:
        ax.set(**{f"{name}scale": "log"})
        axis = getattr(ax, f"{name}axis")
        low, high = axis.get_data_interval()
        steps = (1,) if high > 300 * low else (1, 2, 5) if high > 3 * low else range(1, 10)
        axis.set(major_locator=LogLocator(subs=steps), major_formatter=PLAIN)
        axis.set_minor_formatter(NullFormatter())


def by_shape(table: pd.DataFrame, value: str, columns: int = 4, **choices: Any) -> Figure:
    """`value` is "us", "ms" or "gb_per_s". The table's column `panel` names each row's panel."""
    style = Style(**choices)

    def draw(ax: Axes, cases: pd.DataFrame) -> None:
        shapes, series = list(cases["shape"].unique()), ordered(cases.series)
        for number, name in enumerate(series):
            points, (_, colour, marker) = cases[cases.series == name], look(name)
            x = points["shape"].map(shapes.index) + 0.7 * ((number + 0.5) / len(series) - 0.5)
            y, *ends = (
                points.bytes / ms / 1e6
                if value == "gb_per_s"
                else ms * (1e3 if value == "us" else 1)
                for ms in (points.ms, points.ms_low, points.ms_high)
            )
            ax.plot(x, y, marker, color=colour, ms=0.55 * style.font_size)
            ax.vlines(x, ends[0], ends[1], color=colour)
        limits = cases[cases.ours & (cases.cache == "cold")].groupby("shape")
        limit = limits.read_gb_per_s.max() if value == "gb_per_s" else limits.limit_ms.min()
        for shape, height in (limit * (1e3 if value == "us" else 1)).items():
            at = shapes.index(shape)
            ax.plot([at - 0.45, at + 0.45], [height] * 2, **ROOF)
        ax.set_xticks(range(len(shapes)), map(style.name, shapes), rotation=25, ha="right")
        ax.set_xticks(np.arange(len(shapes) + 1) - 0.5, minor=True)
        ax.grid(False, axis="x")
        ax.grid(True, "minor", axis="x")
        ax.set_ylabel({"us": "\N{MICRO SIGN}s", "gb_per_s": "GB/s"}.get(value, value))
        if value == "gb_per_s":
            ax.set_ylim(bottom=0)
        else:
            logarithmic(ax, "y")

    return in_panels(table, draw, "Dotted: the hardware's limit", style, columns)
