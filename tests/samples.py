"""Made-up measurements with round numbers, for the code that stores and shows them."""

from qkernels.bench.cases import Case
from qkernels.bench.limits import Limits
from qkernels.bench.machine import Machine
from qkernels.bench.supervisor import Measurement

MACHINE = Machine("cpu", "Test CPU", "avx2", 2, 2**20)


def case(contender, ms, fmt="q4_0", rounds=6, **changes):
    fields = {"activations": "int8", "bits": 4, "dtype": "float32", "m": 1, "threads": 1}
    fields |= {"bytes": 8_000_000, "samples": [ms / 1e3] * rounds} | changes
    return Case(contender, contender in ("dot", "lut", "triton"), format=fmt, **fields)


def measurement(*cases, shape="4096x4096", machine=MACHINE):
    limits = [Limits(threads, read=1e10, int8=1e11, real=2e10) for threads in (0, 1, 2)]
    return Measurement(machine, {}, shape, 4096, 4096, "random", "cold", 0, limits, [list(cases)])
