"""Results in; figures, tables and sentences out. Nothing here measures."""

from qkernels.plots.formats import frontier, time_against_error, time_by_format
from qkernels.plots.latency import latency_by_bits
from qkernels.plots.style import save
from qkernels.plots.summaries import (
    cases,
    conditions,
    conversions,
    findings,
    not_timed,
    show,
    speedups,
)
from qkernels.plots.tokens import time_by_tokens

__all__ = [
    "cases",
    "conditions",
    "conversions",
    "findings",
    "frontier",
    "latency_by_bits",
    "not_timed",
    "save",
    "show",
    "speedups",
    "time_against_error",
    "time_by_format",
    "time_by_tokens",
]
