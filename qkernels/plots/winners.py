"""A map of the fastest contender over K and the number of tokens."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from qkernels.plots.panels import CONDITIONS, in_panels
from qkernels.plots.style import Style, look
from qkernels.results.speedups import over_fastest


def winners(table: pd.DataFrame, columns: int = 3, **choices: Any) -> Figure:
    """The table's column `panel` names each row's panel."""
    style = Style(**choices)

    def draw(ax: Axes, cases: pd.DataFrame) -> None:
        ks, ms = sorted(set(cases.k)), sorted(set(cases.m))
        for (k, m), cell in cases.groupby(["k", "m"]):
            best, *others = cell.sort_values("ms").itertuples()
            ratio = over_fastest(best, [row for row in others if row.race == best.race])
            lead, verdict = ratio.get("speedup", 1), ratio.get("verdict")
            x, y, alpha = ms.index(m), ks.index(k), 0.9 if verdict == "faster" else 0.3
            colour = look(str(best.series))[1]
            ax.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, fc=colour, ec="white", alpha=alpha))
            ax.text(x, y, f"{lead:.2f}", ha="center", va="center", fontsize=0.85 * style.font_size)
        ax.set_xticks(range(len(ms)), map(str, ms))
        ax.set_yticks(range(len(ks)), map(str, ks))
        ax.set(xlim=(-0.5, len(ms) - 0.5), ylim=(-0.5, len(ks) - 0.5), xlabel="tokens", ylabel="K")
        ax.grid(False)

    note = "The fastest, and its speedup over the next. Pale: inconclusive"
    return in_panels(table, draw, note, style, columns, apart=(*CONDITIONS, "n"))
