"""The table of tuned configs: a file for each kind of GPU. Only the tuner changes it."""

import hashlib
import json
import math
import re
from functools import cache
from pathlib import Path

import torch

from qkernels.codegen.jit import cache_folder
from qkernels.kernels.gpu.configs import Config, Problem, candidates, gpu_of


@cache
def _code() -> str:
    """A choice holds only for the kernels and the compiler that were timed."""
    import triton

    sources = (path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(b"".join(sources) + triton.__version__.encode()).hexdigest()[:12]


def table_path(device: torch.device) -> Path:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"
    return cache_folder() / "tuning" / f"{re.sub(r'[^a-z0-9]+', '-', name.lower())}-{_code()}.json"


def shape_class(p: Problem) -> str:
    """N and K count to the nearest quarter of a doubling."""
    n, k = (round(2 ** (round(4 * math.log2(size)) / 4)) for size in (p.n, p.k))
    return f"{p.format.key} {str(p.dtype).removeprefix('torch.')} {p.route} M{p.m} N{n} K{k}"


def read_table(device: torch.device) -> dict[str, str]:
    """A file that is missing or damaged leaves the defaults."""
    try:
        return dict(json.loads(table_path(device).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def tuned(problem: Problem, device: torch.device) -> Config | None:
    """The file can only pick among the candidates, so it cannot make a kernel go wrong."""
    choice = read_table(device).get(shape_class(problem))
    return next(
        (config for config in candidates(problem, gpu_of(device)) if str(config) == choice),
        None,
    )
