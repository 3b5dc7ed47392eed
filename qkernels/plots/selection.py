"""Which of the stored cases a figure shows, and which of them may share a line."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from qkernels.plots.style import LINESTYLES, look

_BETTER_OF = {"ggml-repack": "ggml", "onnxruntime-lut": "onnxruntime"}


def _variants(data: pd.DataFrame) -> pd.Series:
    """The conditions in which one contender's cases differ, like "float16, tuned"."""
    tuned = data.detail.str.contains(", tuned").map({True: "tuned", False: "untuned"})
    found = pd.Series("", data.index, object)
    for values in (data.dtype, tuned, data.activations):
        varies = values.groupby([data.machine, data.series]).transform("nunique") > 1
        found = found.mask(varies, found + ", " + values.astype(str))
    return found.str.removeprefix(", ")


def select(table: pd.DataFrame, m: int | None, **choices: Sequence[str] | None) -> pd.DataFrame:
    """The timed, undisturbed cases. Where a peer has two ways to do the same work, the faster."""
    data = table[((table.m == m) | (m is None)) & (table.status == "timed") & ~table.disturbed]
    data = data.sort_index().reset_index(drop=True)
    data = data.assign(series=data.contender.replace(_BETTER_OF))
    for column, chosen in choices.items():
        if chosen is not None:
            data = data[
                data[column].isin(chosen) | (column == "contender") & data.series.isin(chosen)
            ]
    data = data.assign(weight=list(zip(data["shape"], data.origin, strict=True)))
    case = ["machine", "weight", "threads", "series", "format", "dtype", "m", "cache"]
    data = data.sort_values("ms").drop_duplicates(case).sort_index()
    variants = _variants(data) if len(data) else data.series
    order = sorted(set(variants) - {""})
    return data.assign(variant=variants, pattern=[order.index(v) if v else 0 for v in variants])


def line_style(colour: str, marker: str, pattern: int) -> dict[str, Any]:
    """The first variant is solid. The others are broken, and their markers partly filled."""
    fill = ("full", "left", "bottom", "right", "top")[pattern % 5]
    style = LINESTYLES[pattern % len(LINESTYLES)]
    return {"color": colour, "marker": marker, "linestyle": style, "fillstyle": fill}


def lines(cases: pd.DataFrame) -> Iterator[tuple[dict[str, Any], pd.DataFrame]]:
    """One contender's cases under like conditions, by tokens, with the look of their line."""
    for (series, pattern), points in cases.sort_values("m").groupby(["series", "pattern"]):
        yield line_style(*look(str(series))[1:], pattern), points
