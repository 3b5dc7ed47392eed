"""A figure as a grid of panels, and the plainest of them: a point for each shape and contender."""

import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from qkernels.plots.frame import PLAIN, captioned
from qkernels.plots.selection import lines, select
from qkernels.plots.style import ROOF, Style, ordered, paper_style, with_threads

CONDITIONS = ("machine", "cache", "threads")


def conditions_of(table: pd.DataFrame) -> list[str]:
    """For each row, like "cold, 2 threads"."""
    return list(map(with_threads, table.cache, table.threads))


def _titles(data: pd.DataFrame, style: Style, apart: Sequence[str]) -> pd.Series:
    """Each row's panel. Rows that differ in one of the columns `apart` get panels of their own."""
    titles = data.panel.map(lambda name: style.name(str(name)))
    for column in apart:
        # One shape's cases would lie on each other. Those of different shapes have other places.
        among = [titles] if column in (*CONDITIONS, "n") else [titles, data["shape"], data.series]
        varies = (
            data[column].groupby(among).transform("nunique").groupby(titles).transform("max") > 1
        )
        text = {"threads": partial(with_threads, ""), "m": ", M={}".format, "n": ", N={}".format}
        titles = titles.mask(varies, titles + data[column].map(text.get(column, ", {}".format)))
    return titles


def in_panels(
    table: pd.DataFrame,
    draw: Callable[[Axes, pd.DataFrame], None],
    note: str,
    style: Style,
    columns: int = 4,
    share: bool = False,
    apart: Sequence[str] = CONDITIONS,
) -> Figure:
    """`draw` fills one for each value of the table's column `panel`, which is its title."""
    data, font = (
        select(table, None, shape=style.shapes, contender=style.contenders),
        style.font_size,
    )
    panels = list(data.groupby(_titles(data, style, apart), sort=False)) if len(data) else []
    columns = max(1, min(len(panels), columns, int(4 * style.width / font)))
    rows = max(1, -(-len(panels) // columns))
    height = (21 if rows > 1 else 27) * rows + 9
    with paper_style(font):
        figure = captioned(data, style.labels, (style.width, height * font / 72), note, font)
        for index, (name, cases) in enumerate(panels):
            first = figure.axes[0] if share and index else None
            draw(ax := figure.add_subplot(rows, columns, index + 1, sharey=first), cases)
            ax.set_title(textwrap.fill(str(name), int(style.width * 110 / font / columns)))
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
        drawn = sorted(lines(cases), key=lambda line: series.index(line[1].series.iloc[0]))
        for number, (line, points) in enumerate(drawn):
            x = points["shape"].map(shapes.index) + 0.7 * ((number + 0.5) / len(drawn) - 0.5)
            y, *ends = (
                points.bytes / ms / 1e6
                if value == "gb_per_s"
                else ms * (1e3 if value == "us" else 1)
                for ms in (points.ms, points.ms_low, points.ms_high)
            )
            line["linestyle"] = ""
            ax.plot(x, y, **line, ms=0.55 * style.font_size)
            ax.vlines(x, ends[0], ends[1], color=line["color"])
        cold = cases[cases.cache == "cold"]
        rates = cold[["read_gb_per_s", "gb_per_s"]].max(axis=1).groupby(cold["shape"]).max()
        limit = rates if value == "gb_per_s" else cold.groupby("shape").limit_ms.min()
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

    apart = (*CONDITIONS, "origin", "format", "m")
    return in_panels(table, draw, "Dotted: the hardware's limit", style, columns, apart=apart)
