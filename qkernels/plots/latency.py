"""Latency against bits: a column for each shape, and a row for each machine and thread count."""

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from itertools import product

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from qkernels.plots.frame import over_bound, variant_entries
from qkernels.plots.selection import lines, select
from qkernels.plots.style import (
    LIMIT,
    legend_entry,
    look,
    ordered,
    paper_style,
    title,
    with_threads,
)

_COLUMNS = 6


def latency_by_bits(
    table: pd.DataFrame,
    m: int,
    *,
    machines: Sequence[str] | None = None,
    shapes: Sequence[str] | None = None,
    contenders: Sequence[str] | None = None,
    labels: Mapping[str, str] | None = None,
    width: float = 12,
    font_size: float = 9,
) -> Figure:
    """`width` is in inches. `labels` renames contenders, machines and shapes."""
    names = dict(labels or {})
    data = select(table, m, machine=machines, shape=shapes, contender=contenders)
    series = ordered(data.series)
    columns = max(1, min(_COLUMNS, data.weight.nunique(), int(9 * width / font_size)))
    rows = list(_rows(data, columns, machines, shapes))

    with paper_style(font_size):
        line, letters = font_size / 72 * 1.3, int(width * 72 / font_size / 0.56)
        caption = textwrap.fill(_caption(data, m, names), letters)
        handles = [legend_entry(s, names) for s in series]
        handles += variant_entries(data)
        handles.append(Line2D([], [], label="hardware limit", **LIMIT))
        across = max(1, min(len(handles), letters // 24))
        text_lines = caption.count("\n") + 3 + 1.3 * math.ceil(len(handles) / across)
        panel = min(max(0.85 * width / columns, 13 * line), 17 * line)
        figure = Figure((width, len(rows) * panel + text_lines * line), layout="constrained")
        figure.supxlabel(caption, fontsize=0.9 * font_size, color="0.25")
        if not rows:
            return figure
        figure.legend(handles=handles, loc="outside upper center", ncols=across, frameon=False)
        grid = figure.subplots(len(rows), columns, squeeze=False)
        for axes, (machine, unit, panels) in zip(grid, rows, strict=True):
            for ax, (shape, cases) in zip(axes, panels, strict=False):
                ax.set_title(title(names.get(shape, shape), letters // columns - 6))
                _panel(ax, cases, font_size)
            for ax in axes[len(panels) :]:
                ax.set_visible(False)
            name = textwrap.fill(names.get(machine, machine), 26)
            axes[0].set_ylabel(f"{name}\n{unit}")
    return figure


def _rows(
    data: pd.DataFrame, columns: int, machines: Sequence[str] | None, shapes: Sequence[str] | None
) -> Iterator[tuple[str, str, list[tuple[str, pd.DataFrame]]]]:
    """(machine, its axis's label, [(shape, its cases)]). Further shapes start new rows."""
    weights = list(dict.fromkeys(data.weight))
    if shapes:
        weights.sort(key=lambda weight: shapes.index(weight[0]))
    for first, machine in product(
        range(0, len(weights), columns), machines or data.machine.unique()
    ):
        for (cache, threads), cases in data[data.machine == machine].groupby(["cache", "threads"]):
            unit = with_threads("ms" + f", {cache}" * (data.cache.nunique() > 1), threads)
            page = weights[first : first + columns]
            if cases.weight.isin(page).any():
                yield machine, unit, [(w[0], cases[cases.weight.isin([w])]) for w in page]


def _panel(ax: Axes, data: pd.DataFrame, font_size: float) -> None:
    """A line joins each contender's first format of each width. Other formats are hollow."""
    widths = sorted(set(data.bits))
    data = data.assign(x=data.bits.map(widths.index))
    size = 0.55 * font_size
    for line, points in lines(data):
        colour, marker = line["color"], line["marker"]
        if points.series.iloc[0].startswith("dense"):  # it does not depend on the bits
            best = points.loc[points.ms.idxmin()]
            ax.axhline(best.ms, color=colour, linewidth=1.2)
            ax.axhspan(best.ms_low, best.ms_high, color=colour, alpha=0.2, linewidth=0)
            ax.plot(-0.28, best.ms, color=colour, marker=marker, markersize=0.8 * size)
            continue
        points = points.sort_index()
        first, others = points.drop_duplicates("x").sort_values("x"), points[points.duplicated("x")]
        ax.plot(first.x, first.ms, markersize=size, mew=0.5, **line)
        ax.plot(others.x, others.ms, marker, color=colour, markersize=size, mfc="none")
        ax.vlines(points.x, points.ms_low, points.ms_high, color=colour, linewidth=1)
    limit = data.groupby("x").limit_ms.min()
    ax.plot(limit.index, limit, **LIMIT)
    ax.set(xlabel="bits", ylabel="", xlim=(-0.4, len(widths) - 0.6))
    ax.set_ylim(0, 1.08 * data.ms_high.max() if len(data) else 1)
    ax.set_xticks(range(len(widths)), map(str, widths))
    ax.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    ax.grid(False, axis="x")


def _caption(data: pd.DataFrame, m: int, names: Mapping[str, str]) -> str:
    if data.empty:
        return f"Nothing that was timed at M={m} matches the figure's parameters."
    point = ["machine", "weight", "threads", "cache", "series", "variant", "bits"]
    hollow = data[data.duplicated(point) & ~data.series.str.startswith("dense")]
    solid = data.drop(hollow.index).query("not series.str.startswith('dense')").sort_values("bits")
    users = solid.groupby("series").format.agg(lambda formats: ", ".join(formats.unique()))
    exact = data[data.activations == "exact"]
    parts = [
        f"M={m}, weights N x K, {' and '.join(data.cache.unique())} cache",
        "Medians with 95% intervals",
        *(
            f"{' and '.join(names.get(s, look(s)[0]) for s in same.index)}: {formats}"
            for formats, same in users.groupby(users, sort=False)
        ),
        *(
            f"{label}: {', '.join(dict.fromkeys(values))}"
            for label, values in (
                ("Hollow", hollow.format),
                ("Error above our bound", over_bound(data, names)),
                ("Scalar fallback", data[data.scalar].format),
                (
                    "Activations not rounded to int8",
                    [names.get(s, look(s)[0]) for s in exact.series],
                ),
            )
            if len(values)
        ),
        "; ".join(data.device.unique()),
    ]
    return ". ".join(parts) + "."
