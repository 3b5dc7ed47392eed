"""Where an output is wrong."""

from collections.abc import Mapping

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from qkernels.plots.style import paper_style

_CELLS = 400
"""Along an axis. Beyond, each shows its worst output, so that a single one stays in sight."""


def error_maps(maps: Mapping[str, np.ndarray]) -> Figure:
    """A panel for each title and array [tokens, N] of errors over what is allowed."""
    with paper_style(9):
        figure = Figure((4.6 * len(maps) + 1, 2.2), layout="constrained")
        colours = colormaps["coolwarm"].with_extremes(over="black")
        for index, (title, excess) in enumerate(maps.items()):
            ax, (rows, columns) = figure.add_subplot(1, len(maps), index + 1), excess.shape
            cells = np.where(np.isfinite(excess), excess.clip(1e-2, 99), 1e3)
            for axis, size in enumerate(excess.shape):
                cells = np.maximum.reduceat(cells, range(0, size, -(-size // _CELLS)), axis)
            extent = (-0.5, columns - 0.5, rows - 0.5, -0.5)
            image = ax.imshow(
                cells,
                colours,
                LogNorm(1e-2, 1e2),
                aspect="auto",
                interpolation="nearest",
                extent=extent,
            )
            ax.set(title=title, xlabel="column of the output", ylabel="token or pair")
            ax.grid(False)
            for ticks in (ax.xaxis, ax.yaxis):
                ticks.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        label = "error over its bound\n(black: not finite)"
        figure.colorbar(image, ax=figure.axes, label=label, extend="max")
    return figure
