"""A figure's legend and caption, from the cases that it shows."""

import textwrap
from collections.abc import Mapping

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter

from qkernels.plots.selection import line_style
from qkernels.plots.style import legend_entry, look, ordered, with_threads

PLAIN = FuncFormatter(lambda value, _: f"{value:g}")


def variant_entries(data: pd.DataFrame) -> list[Line2D]:
    variants = data[data.variant != ""].drop_duplicates("variant").sort_values("pattern")
    return [
        Line2D([], [], label=row.variant, markersize=5, **line_style("0.4", "o", row.pattern))
        for row in variants.itertuples()
    ]


def over_bound(data: pd.DataFrame, names: Mapping[str, str]) -> list[str]:
    return [names.get(s, look(s)[0]) for s in data[data.over_bound].series.unique()]


def captioned(
    data: pd.DataFrame, names: Mapping[str, str], size: tuple[float, float], note: str, font: float
) -> Figure:
    letters = int(size[0] * 72 / font / 0.56)
    figure = Figure(size, layout="constrained")
    if data.empty:
        figure.supxlabel("Nothing that was timed matches the figure's parameters.")
        return figure
    exact = [names.get(s, look(s)[0]) for s in data[data.activations == "exact"].series.unique()]
    sizes = sorted(set(data.m))
    tokens = ", ".join(map(str, sizes)) if len(sizes) < 6 else f"{sizes[0]} to {sizes[-1]}"
    parts = [
        with_threads(f"M={tokens}", data.threads.iloc[0] * (data.threads.nunique() == 1)),
        f"Weights N x K, {' and '.join(data.cache.unique())} cache; medians with 95% intervals",
        note,
        *(
            [f"Activations not rounded to int8: {', '.join(exact)}"]
            if exact and len(exact) < data.series.nunique()
            else []
        ),
        *(["Hollow: a scalar fallback"] if data.scalar.any() else []),
        *(
            [f"Error above our bound: {', '.join(over)}"]
            if (over := over_bound(data, names))
            else []
        ),
        "; ".join(data.device.unique()),
    ]
    caption = textwrap.fill(". ".join(filter(None, parts)) + ".", letters)
    figure.supxlabel(caption, fontsize=0.9 * font, color="0.25")
    handles = [legend_entry(s, names, linestyle="") for s in ordered(data.series)]
    handles += variant_entries(data)
    across = max(1, min(len(handles), letters // 26))
    figure.legend(handles=handles, loc="outside upper center", ncols=across, frameon=False)
    return figure
