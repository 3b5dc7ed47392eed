"""Time against the number of tokens: a panel for each format and shape."""

from collections.abc import Mapping, Sequence

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from qkernels.plots.frame import PLAIN, captioned
from qkernels.plots.selection import select
from qkernels.plots.style import LIMIT, look, paper_style, title


def time_by_tokens(
    table: pd.DataFrame,
    *,
    shapes: Sequence[str] | None = None,
    contenders: Sequence[str] | None = None,
    labels: Mapping[str, str] | None = None,
    width: float = 12,
    font_size: float = 9,
) -> Figure:
    """For one machine's rows. Each contender is shown in its faster type of activations."""
    names = dict(labels or {})
    data = select(table, None, shape=shapes, contender=contenders)
    data = data.sort_values("ms").drop_duplicates(["weight", "format", "series", "m"]).sort_index()
    formats, weights = list(data.format.unique()), list(dict.fromkeys(data.weight))
    panels = list(data.groupby([data.format.map(formats.index), data.weight.map(weights.index)]))
    columns = max(1, min(len(weights), 4, int(4 * width / font_size)))
    rows = max(1, -(-len(panels) // columns))
    note = "Dotted: the hardware's limit for our kernel"
    with paper_style(font_size):
        figure = captioned(data, names, (width, (19 * rows + 10) * font_size / 72), note, font_size)
        for index, (_, cases) in enumerate(panels):
            ax = figure.add_subplot(rows, columns, index + 1, xscale="log", yscale="log")
            for series, points in cases.sort_values("m").groupby("series"):
                _, colour, marker = look(series)
                ax.plot(points.m, 1e3 * points.ms, color=colour, marker=marker, ms=0.45 * font_size)
                ax.vlines(points.m, 1e3 * points.ms_low, 1e3 * points.ms_high, color=colour)
            limit = cases[cases.ours].groupby("m").limit_ms.min()
            ax.plot(limit.index, 1e3 * limit, **LIMIT)
            shape = names.get(cases["shape"].iloc[0], cases["shape"].iloc[0])
            ax.set_title(
                title(f"{cases.format.iloc[0]}, {shape}", int(width * 110 / font_size / columns))
            )
            ax.set(xlabel="tokens", ylabel="\N{MICRO SIGN}s" if index % columns == 0 else "")
            for axis in (ax.xaxis, ax.yaxis):
                axis.set(major_formatter=PLAIN, minor_formatter=NullFormatter())
    return figure
