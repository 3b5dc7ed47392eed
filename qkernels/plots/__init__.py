"""Results in; figures, tables and sentences out. Nothing here measures."""

from qkernels.plots.formats import frontier, time_against_error, time_by_format
from qkernels.plots.goals import Target, speedup_by_share, targets
from qkernels.plots.latency import latency_by_bits
from qkernels.plots.machines import across_machines
from qkernels.plots.models import advice, token_budget
from qkernels.plots.panels import by_shape, conditions_of
from qkernels.plots.plans import plans
from qkernels.plots.roofline import roofline
from qkernels.plots.style import inline, save, with_threads
from qkernels.plots.summaries import (
    cases,
    caveats,
    conditions,
    conversions,
    findings,
    guests,
    headline,
    left_out,
    not_timed,
    over_peers,
    particulars,
    show,
    span,
    speedups,
    standing,
)
from qkernels.plots.sweep import crossover, speedup_by_tokens
from qkernels.plots.tokens import time_by_tokens
from qkernels.plots.winners import winners

__all__ = [
    "Target",
    "across_machines",
    "advice",
    "by_shape",
    "cases",
    "caveats",
    "conditions",
    "conditions_of",
    "conversions",
    "crossover",
    "findings",
    "frontier",
    "guests",
    "headline",
    "inline",
    "latency_by_bits",
    "left_out",
    "not_timed",
    "over_peers",
    "particulars",
    "plans",
    "roofline",
    "save",
    "show",
    "span",
    "speedup_by_share",
    "speedup_by_tokens",
    "speedups",
    "standing",
    "targets",
    "time_against_error",
    "time_by_format",
    "time_by_tokens",
    "token_budget",
    "winners",
    "with_threads",
]
