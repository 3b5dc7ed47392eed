"""The stored record, and the table that figures and findings are made from."""

from qkernels.results.models import model_runs
from qkernels.results.statistics import geometric_mean, speedup
from qkernels.results.store import folder, save
from qkernels.results.table import against, load

__all__ = ["against", "folder", "geometric_mean", "load", "model_runs", "save", "speedup"]
