"""The rate of arithmetic against the arithmetic for each byte, under the machine's two limits."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from qkernels.plots.panels import in_panels, logarithmic
from qkernels.plots.selection import lines
from qkernels.plots.style import ROOF, Style


def roofline(table: pd.DataFrame, **choices: Any) -> Figure:
    """The table's column `panel` names each row's panel."""
    style = Style(**choices)

    def draw(ax: Axes, cases: pd.DataFrame) -> None:
        work = cases.m * cases.topk * cases.n * cases.k
        cases = cases.assign(work=work / 1e6, intensity=work / cases.bytes)
        for cache, group in cases.groupby("cache"):
            for line, points in lines(group):
                line |= {} if cache == "cold" else {"fillstyle": "none"}
                x, size = points.intensity, (0.6 if cache == "cold" else 1) * style.font_size
                ax.plot(x, points.work / points.ms, ms=size, **line)
                ends = (points.work / ms for ms in (points.ms_high, points.ms_low))
                ax.vlines(x, *ends, color=line["color"])
        peak = (cases.work / cases.ms / cases.arithmetic_share.clip(upper=1)).max()
        x = np.geomspace(cases.intensity.min() / 2, cases.intensity.max() * 2, 200)
        read = cases.query("cache == 'cold'")[["read_gb_per_s", "gb_per_s"]].max(axis=None)
        ax.plot(x, np.fmin(x * read, peak), **ROOF)
        ax.set(xlabel="multiply-adds for each byte", ylabel="multiply-adds a nanosecond")
        logarithmic(ax, "x", "y")

    hot = (
        ". Hollow: hot, from a cache, which that bandwidth does not bind"
        if (table.cache == "hot").any()
        else ""
    )
    note = f"Dotted: the memory's bandwidth, and then the peak rate{hot}"
    return in_panels(table, draw, note, style, share=True, apart=("machine", "threads", "origin"))
