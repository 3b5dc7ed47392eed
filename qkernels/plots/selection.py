"""Which of the stored cases a figure shows."""

from collections.abc import Sequence

import pandas as pd

_BETTER_OF = {"ggml-repack": "ggml", "onnxruntime-lut": "onnxruntime"}


def select(table: pd.DataFrame, m: int | None, **choices: Sequence[str] | None) -> pd.DataFrame:
    """The timed cases to draw. Where a peer has two ways to do the same work, only the faster."""
    data = table[((table.m == m) | (m is None)) & (table.status == "timed")]
    data = data.assign(series=data.contender.replace(_BETTER_OF))
    for column, chosen in choices.items():
        if chosen is not None:
            data = data[
                data[column].isin(chosen) | (column == "contender") & data.series.isin(chosen)
            ]
    data = data.assign(weight=list(zip(data["shape"], data.origin, strict=True)))
    case = ["machine", "weight", "threads", "series", "format", "dtype", "m", "cache"]
    return data.sort_values("ms").drop_duplicates(case).sort_index()
