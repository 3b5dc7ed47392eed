"""Every study on every machine, in one figure."""

import textwrap

import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from qkernels.plots.panels import logarithmic
from qkernels.plots.style import paper_style
from qkernels.results import geometric_mean

_OURS = ("dot", "lut", "triton", "qkernels")
_PANELS = (
    ("m == 1", "speedup", "One token:\nspeedup over the best quantized peer"),
    ("m > 1", "speedup", "More tokens:\nspeedup over the best quantized peer"),
    ("m == 1", "dense_speedup", "One token:\nspeedup over dense"),
    ("m > 1", "dense_speedup", "More tokens:\nspeedup over dense"),
    ("m == 1", "gb_per_s", "One token:\nGB/s of weights"),
)
_CAPTION = (
    "qkernels with cold weights: the geometric mean of a study's cases, and their range. "
    "Machines may have run other shapes.\n"
    "A peer counts here if it takes the same activations and rounds them alike. "
    "On a GPU llama.cpp does not, and each study's report has it."
)


def across_machines(table: pd.DataFrame) -> Figure | None:
    """The table has a column `study`. Without any of our cases there is no figure."""
    real = ~table.detail.str.endswith("interpreted") & (table.status == "timed") & ~table.disturbed
    data = table[table.contender.isin(_OURS) & real & (table.cache == "cold")]
    if data.empty:
        return None
    studies, machines = sorted(set(data.study)), sorted(set(data.machine))
    colours = sns.color_palette("colorblind", len(machines))
    looks = [{"color": c, "marker": "os^Dv<>"[i % 7]} for i, c in enumerate(colours)]
    height = 1.3 + 0.2 * len(machines) / 3 + len(studies) * (0.12 + 0.1 * len(machines))
    with paper_style(9):
        figure = Figure((14, height + 0.2), layout="constrained")
        for ax, (which, value, label) in zip(
            figure.subplots(1, len(_PANELS), sharey=True), _PANELS, strict=True
        ):
            cases = data.query(which).dropna(subset=value)
            for (study, machine), values in cases.groupby(["study", "machine"])[value]:
                number = machines.index(machine)
                y = studies.index(study) + 0.8 * ((number + 0.5) / len(machines) - 0.5)
                ax.hlines(y, values.min(), values.max(), color=colours[number], linewidth=1)
                ax.plot(geometric_mean(values), y, ms=5, **looks[number])
            if value.endswith("speedup"):
                ax.axvline(1, color="0.2", linewidth=0.8)
            if len(cases):
                logarithmic(ax, "x")
            ax.set(xlabel=label, ylim=(len(studies) - 0.5, -0.5))
            ax.set_yticks(range(len(studies)), studies)
        handles = [Line2D([], [], **look) for look in looks]
        labels = [textwrap.fill(machine, 45) for machine in machines]
        figure.legend(handles, labels, loc="outside upper center", ncols=3, frameon=False)
        figure.supxlabel(_CAPTION, fontsize=8, color="0.25")
    return figure
