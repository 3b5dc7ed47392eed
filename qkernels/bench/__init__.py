"""Contenders, the check that they must pass, and the stopwatch."""

from qkernels.bench.cases import Entry, entries
from qkernels.bench.compiling import machine_code
from qkernels.bench.contender import Bound, Contender, Unsupported
from qkernels.bench.exhibits.forms import cpu_kernel
from qkernels.bench.supervisor import measure
from qkernels.bench.tuner import tune
from qkernels.bench.waits import waits
from qkernels.bench.workload import Workload

__all__ = [
    "Bound",
    "Contender",
    "Entry",
    "Unsupported",
    "Workload",
    "cpu_kernel",
    "entries",
    "machine_code",
    "measure",
    "tune",
    "waits",
]
