"""Whole models: predicted and measured speed, error against size, and a token's time in parts."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from qkernels.bench.models.facts import DENSE, PLAN
from qkernels.plots.panels import logarithmic
from qkernels.plots.style import Style, look, paper_style, with_threads
from qkernels.results.models import PARTS, ModelRun

_PALETTE = sns.color_palette("colorblind")
_OURS, _PLAN, _PEER = look("dot")[1], _PALETTE[2], look("ggml")[1]
_OF_PARTS = dict(zip(PARTS, (_OURS, _PALETTE[2], _PALETTE[1], _PALETTE[7]), strict=True))


def _frame(
    runs: Sequence[ModelRun], lines: float, style: Style, key: list[Any], note: str
) -> Figure:
    """`lines` is the panels' height in lines of text."""
    font, figure = style.font_size, Figure(layout="constrained")
    figure.set_size_inches(style.width, (lines + 7) * 1.3 * font / 72)
    courses = (
        with_threads(f"A prompt of {r.facts.prompt} and then {r.facts.tokens} tokens", r.threads)
        for r in runs
    )
    parts = [*dict.fromkeys(courses), note, *dict.fromkeys(run.device for run in runs)]
    caption = textwrap.fill(". ".join(parts) + ".", int(style.width * 128 / font))
    figure.supxlabel(caption, fontsize=0.9 * font, color="0.25")
    figure.legend(handles=key, loc="outside upper center", ncols=len(key), frameon=False)
    return figure


def _speeds(ax: Axes, rows: pd.DataFrame, phase: str, tokens: int) -> None:
    def rate(column: str) -> pd.Series:
        return 1e3 * tokens / rows[column]

    y = np.arange(len(rows))
    colours = [_PLAN if name == PLAN else _OURS for name in rows.index]
    ax.barh(y, rate(f"predicted_{phase}_ms").fillna(0), 0.65, color=colours, alpha=0.45)
    ax.plot(rate(f"{phase}_ms"), y, "o", color="0.1", ms=4)
    ax.hlines(y, rate(f"{phase}_ms_high"), rate(f"{phase}_ms_low"), color="0.1", linewidth=1)
    ax.set_yticks(y, rows.index)
    ax.set(ylim=(len(rows) - 0.5, -0.5), xlim=(0, None))
    ax.set_xlabel(f"{'generation' if phase == 'token' else 'prompt'}, tokens/s")
    ax.grid(False, axis="y")


def _errors(ax: Axes, rows: pd.DataFrame) -> None:
    """Formats that lie close share a label, in the order of their errors."""
    rows = rows.drop(DENSE).sort_values("mean_kl", ascending=False)
    for name, row in rows.iterrows():
        colour, marker = (_PLAN, "*") if name == PLAN else (_OURS, "o")
        ax.vlines(row.megabytes, min(row.kl), max(row.kl), color=colour, alpha=0.35)
        ax.plot(row.megabytes, row.mean_kl, marker, color=colour, ms=11 if name == PLAN else 4)
    places = np.log(rows.drop(PLAN, errors="ignore")[["megabytes", "mean_kl"]].clip(lower=1e-12))
    while len(places):
        near = places.index[((places - places.iloc[0]).abs() < np.array([0.15, 0.35])).all(axis=1)]
        at = rows.megabytes[near].max(), rows.mean_kl[near].median()
        ax.annotate(", ".join(near), at, (5, 3), textcoords="offset points", size="small")
        places = places.drop(near)
    ax.set(xlabel="weights, MB", ylabel="KL from dense, nats a token")
    ax.margins(x=0.15)
    logarithmic(ax, "y")


def advice(runs: Sequence[ModelRun], **choices: Any) -> Figure:
    """A row for each model: generation, the prompt, and error against size if it was measured."""
    style, heights = Style(**choices), [max(10, len(run.rows)) + 6 for run in runs]
    with paper_style(style.font_size):
        key = [
            Patch(color=_OURS, alpha=0.45, label="predicted"),
            Line2D([], [], color="0.1", marker="o", ms=4, label="measured, with a 95% interval"),
            Line2D([], [], color=_PLAN, marker="*", ms=11, ls="", label="the advised plan"),
        ]
        note = "KL is on text that the plan was not chosen on, with the range of its windows"
        figure = _frame(runs, 1.15 * sum(heights), style, key, note)
        grid = figure.subplots(len(runs), 3, squeeze=False, height_ratios=heights)
        for (first, second, third), (facts, rows, *_) in zip(grid, runs, strict=True):
            _speeds(first, rows, "token", 1)
            _speeds(second, rows, "prompt", facts.prompt)
            first.set_title(style.name(facts.name), loc="left", weight="bold")
            if rows.mean_kl.notna().any():
                _errors(third, rows)
                third.set_title(f"budget: {facts.budget}", loc="left")
            else:
                third.barh(rows.index, rows.megabytes / 1e3, 0.65, color=_OURS, alpha=0.45)
                third.set(xlabel="weights, GB", ylim=(len(rows) - 0.5, -0.5))
    return figure


def token_budget(runs: Sequence[ModelRun], **choices: Any) -> Figure:
    """A panel for each model, with a bar for each way to run it."""
    style = Style(**choices)
    with paper_style(style.font_size):
        key: list[Any] = [Patch(color=colour, label=part) for part, colour in _OF_PARTS.items()]
        key += [Patch(color=_PEER, label="llama.cpp, whole")]
        key += [Line2D([], [], label="just reading the weights", color="k", linestyle=":")]
        figure = _frame(runs, 12 * len(runs), style, key, "Medians with 95% intervals")
        for ax, (facts, rows, *_) in zip(
            figure.subplots(len(runs), squeeze=False).flat if runs else [], runs, strict=True
        ):
            y, parts = np.arange(len(rows)), rows[list(PARTS)].fillna(0)
            for part, colour in _OF_PARTS.items():
                ax.barh(y, parts[part], 0.6, parts.cumsum(axis=1)[part] - parts[part], color=colour)
            ax.barh(y, rows.token_ms * rows.matmuls.isna(), 0.6, color=_PEER)
            ax.hlines(y, rows.token_ms_low, rows.token_ms_high, color="0.1")
            ax.vlines(rows.limit_ms, y - 0.45, y + 0.45, "k", ":", linewidth=1.5)
            for at, row in zip(y, rows.itertuples(), strict=True):
                text, end = f"{row.token_ms:.3g} ms", (row.token_ms_high, at)
                ax.annotate(text, end, (6, 0), textcoords="offset points", va="center")
            names = [f"qkernels {n}" if c == "qkernels" else n for n, c in rows.contender.items()]
            ax.set_yticks(y, map(style.name, names))
            ax.set(xlabel="ms a generated token", ylim=(len(rows) - 0.5, -0.5))
            ax.set_xlim(0, 1.1 * rows.token_ms_high.max())
            ax.set_title(style.name(facts.name), loc="left", weight="bold")
            ax.grid(False, axis="y")
    return figure
