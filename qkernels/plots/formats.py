"""Formats side by side: time against error, and each format's time in every library."""

from collections.abc import Mapping, Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from qkernels.plots.frame import PLAIN, captioned
from qkernels.plots.selection import lines, select
from qkernels.plots.style import (
    LIMIT,
    paper_style,
    title,
)

_COLUMNS = 4


def frontier(cases: pd.DataFrame) -> pd.DataFrame:
    """The cases that no other beats in both time and error, fastest first."""
    by_time = cases.sort_values(["ms", "error"])
    return by_time[by_time.error < by_time.error.cummin().shift(fill_value=float("inf"))]


def _points(
    table: pd.DataFrame, m: int, shapes: Sequence[str] | None, contenders: Sequence[str] | None
) -> pd.DataFrame:
    """The cases on the fewest threads that were timed, and cold if any were."""
    data = select(table, m, shape=shapes, contender=contenders).dropna(subset="error")
    data = data[data.threads == data.threads.min()]
    return data[data.cache == min(data.cache, default="")]


def _marks(ax: Axes, cases: pd.DataFrame, y: str, font_size: float) -> None:
    for scalar, group in cases.groupby("scalar"):
        for line, points in lines(group):
            line |= {"linestyle": ""} | ({"fillstyle": "none"} if scalar else {})
            ax.hlines(points[y], points.ms_low, points.ms_high, color=line["color"], linewidth=0.8)
            ax.plot(points.ms, points[y], ms=0.45 * font_size, **line)
    ax.set(xscale="log", xlabel="ms")
    ax.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter=PLAIN)
    ax.xaxis.set_minor_formatter(NullFormatter())


def time_against_error(
    table: pd.DataFrame,
    m: int = 1,
    *,
    shapes: Sequence[str] | None = None,
    contenders: Sequence[str] | None = None,
    labels: Mapping[str, str] | None = None,
    width: float = 12,
    font_size: float = 9,
) -> Figure:
    """For one machine's rows: a panel for each weight, with the frontier's formats named."""
    names, data = dict(labels or {}), _points(table, m, shapes, contenders)
    weights = list(data.groupby("weight", sort=False))
    columns = max(1, min(_COLUMNS, len(weights), int(3 * width / font_size)))
    rows = max(1, -(-len(weights) // columns))
    note = "The line joins the cases that none beats in both time and error"
    with paper_style(font_size):
        figure = captioned(data, names, (width, (36 * rows + 12) * font_size / 72), note, font_size)
        for index, ((shape, _), cases) in enumerate(weights):
            ax = figure.add_subplot(rows, columns, index + 1, yscale="log")
            cases = cases.assign(error=100 * cases.error.clip(lower=1e-5))
            _marks(ax, cases, "error", font_size)
            best = frontier(cases)
            ax.plot(best.ms, best.error, color="0.6", linewidth=0.8, drawstyle="steps-post")
            last = float("inf")
            for case in best.itertuples():
                if case.error < 0.8 * last:  # closer names would overlap
                    small = 0.8 * font_size
                    ax.text(0.95 * case.ms, case.error, case.format, ha="right", size=small)
                    last = case.error
            ax.set_xlim(left=0.45 * cases.ms.min())
            ax.yaxis.set(major_formatter=PLAIN, minor_formatter=NullFormatter())
            ax.set_title(title(names.get(shape, shape), int(width * 110 / font_size / columns)))
            ax.set_ylabel("RMS error of the weights, %" if index % columns == 0 else "")
    return figure


def time_by_format(
    table: pd.DataFrame,
    m: int = 1,
    *,
    shapes: Sequence[str] | None = None,
    contenders: Sequence[str] | None = None,
    labels: Mapping[str, str] | None = None,
    width: float = 12,
    font_size: float = 9,
) -> Figure:
    """For one machine's rows: a line for each format, in order of error, and a column a weight."""
    names, data = dict(labels or {}), _points(table, m, shapes, contenders)
    weights = list(dict.fromkeys(data.weight))[: 2 * _COLUMNS]
    data = data[data.weight.isin(weights)]
    relative = data.drop_duplicates(["weight", "format"]).groupby("format")
    formats = relative[["error", "bits_per_weight"]].median().sort_values("error")
    data = data.assign(line=data.format.map(formats.index.get_loc))
    height = (1.25 * len(formats) + 18) * font_size / 72
    note = "Error is the median over the weights. Grey ticks: the hardware's limit"
    with paper_style(font_size):
        figure = captioned(data, names, (width, height), note, font_size)
        if data.empty:
            return figure
        ratios = [0.6, *[1] * len(weights)]
        first, *axes = figure.subplots(1, len(ratios), sharey=True, width_ratios=ratios)
        first.barh(range(len(formats)), 100 * formats.error, color="0.7", log=True)
        ticks = [f"{f.Index}, {f.bits_per_weight:.2f} bits" for f in formats.itertuples()]
        first.set_yticks(range(len(formats)), ticks)
        first.set(xlabel="RMS error, %", ylim=(len(formats), -1))
        first.xaxis.set(major_formatter=PLAIN, minor_formatter=NullFormatter())
        for ax, (shape, origin) in zip(axes, weights, strict=True):
            cases = data[(data["shape"] == shape) & (data.origin == origin)]
            _marks(ax, cases, "line", font_size)
            limit = cases.groupby("line").limit_ms.min()
            ax.plot(limit, limit.index, "|", color=LIMIT["color"])
            ax.set_title(title(names.get(shape, shape), int(width * 90 / font_size / len(ratios))))
    return figure
