"""The table of tuned configs: a file for each kind of GPU. Only the tuner changes it."""

import hashlib
import json
import math
import re
from functools import cache
from pathlib import Path

import torch

from qkernels.codegen.jit import cache_folder
from qkernels.kernels.gpu.configs import Config, Problem, gpu_of
from qkernels.kernels.gpu.tilings import candidates, default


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
    dtype, rounding = (
        str(p.dtype).removeprefix("torch."),
        f" {p.activations}" * (p.activations != "exact"),
    )
    return f"{p.format.key} {dtype} {p.route} M{p.m} N{n} K{k}{rounding}"


def read_table(device: torch.device) -> dict[str, str]:
    """A file that is missing or damaged leaves the defaults."""
    try:
        return dict(json.loads(table_path(device).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def tuned(problem: Problem, device: torch.device) -> Config | None:
    """The file can only pick among the candidates, so it cannot make a kernel go wrong.

    Where x may be rounded but by default is not, a choice for exact activations serves too.
    """
    gpu, table = gpu_of(device), read_table(device)
    if shape_class(problem) not in table and not default(problem, gpu).rounds_tokens:
        problem = problem._replace(activations="exact")
    choice = table.get(shape_class(problem))
    return next((config for config in candidates(problem, gpu) if str(config) == choice), None)
