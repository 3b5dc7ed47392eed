"""The stored record, and the table that figures and findings are made from."""

from qkernels.results.models import model_runs
from qkernels.results.statistics import geometric_mean, speedup
from qkernels.results.table import against, load
from qkernels.results.views import folder, save

__all__ = ["against", "folder", "geometric_mean", "load", "model_runs", "save", "speedup"]
