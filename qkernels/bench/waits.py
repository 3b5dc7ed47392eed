"""What a user waits for before the first result: the import, and each format's first call."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median
from tempfile import TemporaryDirectory

from qkernels.bench.sharing import alone_on

_PROGRAM = """
import json, sys, time, torch
start = time.perf_counter()
import qkernels as qk
importing = time.perf_counter() - start
w, x = qk.random_weight((64, 256), sys.argv[1]), torch.ones(1, 256)
start = time.perf_counter()
qk.matmul(x, w)
print(json.dumps([importing, time.perf_counter() - start]))
"""


@dataclass(frozen=True)
class Wait:
    what: str
    """"import", once torch is loaded; "first", with an empty cache; or "later", with a full one."""
    of: str
    seconds: float


@alone_on("cpu")
def waits(formats: Iterable[str]) -> tuple[Wait, ...]:
    """Each format has two new processes, so that none finds another's code."""
    found, imports = [], []
    for name in formats:
        with TemporaryDirectory() as cache:
            for what in ("first", "later"):
                command = [sys.executable, "-c", _PROGRAM, name]
                output = subprocess.check_output(
                    command, env=os.environ | {"QKERNELS_CACHE": cache}
                )
                importing, calling = json.loads(output)
                imports.append(importing)
                found.append(Wait(what, name, calling))
    return (Wait("import", "qkernels", median(imports)), *found)
