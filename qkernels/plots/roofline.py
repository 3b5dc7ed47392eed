"""The rate of arithmetic against the arithmetic for each byte, under the machine's two limits."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from qkernels.plots.panels import in_panels, logarithmic
from qkernels.plots.style import ROOF, Style, look


def roofline(table: pd.DataFrame, **choices: Any) -> Figure:
    """The table's column `panel` names each row's panel."""
    style = Style(**choices)

    def draw(ax: Axes, cases: pd.DataFrame) -> None:
        work = cases.m * cases.topk * cases.n * cases.k
        cases = cases.assign(work=work / 1e6, intensity=work / cases.bytes)
        for (series, cache), points in cases.sort_values("m").groupby(["series", "cache"]):
            _, colour, marker = look(str(series))
            face, size = (colour, 0.6) if cache == "cold" else ("none", 1)
            x, size = points.intensity, size * style.font_size
            ax.plot(x, points.work / points.ms, color=colour, marker=marker, mfc=face, ms=size)
            ax.vlines(x, points.work / points.ms_high, points.work / points.ms_low, color=colour)
        peak = (cases.work / cases.ms / cases.arithmetic_share).max()
        x = np.geomspace(cases.intensity.min() / 2, cases.intensity.max() * 2, 200)
        ax.plot(x, np.minimum(x * cases.read_gb_per_s.max(), peak), **ROOF)
        ax.set(xlabel="multiply-adds for each byte", ylabel="multiply-adds a nanosecond")
        logarithmic(ax, "x", "y")

    hot = ". Hollow: hot" if (table.cache == "hot").any() else ""
    note = f"Dotted: the memory's bandwidth, and then the peak rate{hot}"
    return in_panels(table, draw, note, style, share=True)
