"""How far `regressions` can be trusted on this machine: identical code, and a planted slowdown."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from qkernels.lab.regressing import regressions
from qkernels.results.changes import SLOWER
from qkernels.runner.params import project_root
from qkernels.runner.revisions import git

SLOWDOWN = 0.15
STUDY = "batch_sweep"
_SHAPE, _TOKENS = "2048x4096", [1, 16]
_PARAMS = f"""
device: cpu
shapes: {_SHAPE}
m: {_TOKENS}
kernels: kernel.py::planted
contenders: [dot]
"""
_IDENTITY = ["-c", "user.name=qkernels", "-c", "user.email=", "-c", "commit.gpgsign=false"]
_RACE = f"""
import sys, qkernels as qk
rivals = ["dot", "ggml", "ggml-repack"]
race = qk.compare("kernel.py::planted", "{_SHAPE}", m={_TOKENS}, rivals=rivals, device="cpu")
race.save(sys.argv[1])
"""
_KERNEL = """
from time import perf_counter
import qkernels as qk

@qk.declare(activations="int8")
def planted(x, w):
    start = perf_counter()
    y = qk.matmul(x, w, activations="int8")
    end = start + {factor} * (perf_counter() - start)
    while perf_counter() < end:
        pass
    return y
"""


def _plant(factor: float) -> None:
    Path("kernel.py").write_text(_KERNEL.format(factor=factor))


def _stored(name: str, factor: float) -> Path:
    _plant(factor)
    subprocess.run([sys.executable, "-c", _RACE, f"{name}.json"], check=True)
    return Path(f"{name}.json")


def trials(count: int, revisions: bool) -> Iterator[tuple[bool, float]]:
    """Whether identical code raised any alarm, and the share of the slower cases that did.

    Each stored result is from a process of its own.
    """
    notebook = project_root() / "notebooks" / f"{STUDY}.ipynb"
    with TemporaryDirectory() as folder, chdir(folder):
        for part in ("notebooks", "params"):
            Path(part).mkdir()
        shutil.copy(notebook, "notebooks")
        Path("params", f"{STUDY}.yaml").write_text(_PARAMS)
        _plant(1)
        for step in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "The kernel"]):
            git(Path(), *_IDENTITY, *step)
        before = None if revisions else _stored("0", 1)
        for trial in range(1, count + 1):
            if before:
                slow, again = _stored(f"slow{trial}", 1 + SLOWDOWN), _stored(str(trial), 1)
                same, slower, before = regressions(before, again), regressions(before, slow), again
            else:
                _plant(1)
                same = regressions("HEAD", study=STUDY)
                _plant(1 + SLOWDOWN)
                slower = regressions("HEAD", study=STUDY)
            planted = slower.cases.query("contender == 'planted'")
            yield not same.passed, float(planted.verdict.eq(SLOWER).mean())
