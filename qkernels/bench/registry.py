"""Every contender that a params file can name."""

import difflib
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from qkernels.bench.compiling import problem_of
from qkernels.bench.contender import Bound, Contender, Unsupported
from qkernels.bench.exhibits import fusion, gathers, ladder, q5k
from qkernels.bench.exhibits.forms import INTERPRETING
from qkernels.bench.peers import (
    bitsandbytes,
    gemlite,
    ggml,
    ggml_cuda,
    humming,
    marlin,
    onnxruntime,
    pytorch,
)
from qkernels.codegen.isa import host_isa
from qkernels.formats import Format
from qkernels.kernels.choice import default_kernel
from qkernels.kernels.gpu import configs, tuning
from qkernels.kernels.gpu.configs import Config, Problem
from qkernels.ops import gather_matmul, matmul
from qkernels.weight import QuantizedWeight

_PEERS = (ggml, onnxruntime, pytorch, bitsandbytes, gemlite, humming, marlin, ggml_cuda)
_EXHIBITS = (fusion, ladder, q5k, gathers)
_GPUS = ("cuda", "cpu") if INTERPRETING else ("cuda",)


def _prepare(w: QuantizedWeight, kernel: str, activations: str) -> Bound:
    """The public `matmul`, so that its checks and its allocation are inside the time."""
    try:
        w = w.pack(kernel)
    except ValueError as error:
        raise Unsupported(str(error)) from error
    detail = _triton_detail(w) if kernel == "triton" else f"{kernel}, {host_isa().name}, untuned"
    call = partial(gather_matmul if len(w.shape) == 3 else matmul, activations=activations)
    return Bound(call, (w,), detail, own_threads=False, placed=True)


def _problem(x: Tensor, w: QuantizedWeight) -> tuple[Problem, Config]:
    problem, _ = problem_of(w.format, x.dtype, len(x), w.shape)
    return problem, configs.default(problem, configs.gpu_of(w.device))


def _triton_detail(w: QuantizedWeight, tunable: bool = True) -> Callable[[Tensor], str]:
    from qkernels.kernels.gpu import launch

    launch.forget_plans()  # another process may have tuned since

    def detail(x: Tensor) -> str:
        if len(w.shape) == 3:
            return "the library's own choice" + ", interpreted" * x.is_cpu
        problem, default = _problem(x, w)
        config = tuning.tuned(problem, w.device) if tunable else None
        return (
            f"{config or default}, {'tuned' if config else 'untuned'}{', interpreted' * x.is_cpu}"
        )

    return detail


def _untuned(w: QuantizedWeight) -> Bound:
    """The default configs, whatever the tuning table says."""
    from qkernels.kernels.gpu.launch import Plan

    w, plans = w.pack("triton"), dict[tuple[int, torch.dtype], Plan]()

    def call(x: Tensor, w: QuantizedWeight) -> Tensor:
        if (key := (len(x), x.dtype)) not in plans:
            plans[key] = Plan(w.layout, *_problem(x, w), w.device)
        return plans[key](x, w.data)

    return Bound(call, (w,), _triton_detail(w, tunable=False), own_threads=False)


def _ours(name: str, kernel: str, activations: str) -> Contender:
    prepare = partial(_prepare, kernel=kernel, activations=activations)
    return Contender(
        name,
        prepare,
        activations,
        devices=_GPUS if kernel == "triton" else ("cpu",),
        ours=True,
        stacks=True,
    )


PEERS = [contender for module in _PEERS for contender in module.CONTENDERS]
CONTENDERS = {
    contender.name: contender
    for contender in [
        _ours("dot", "dot", "int8"),
        _ours("lut", "lut", "int8"),
        _ours("dot-exact", "dot", "exact"),
        _ours("lut-exact", "lut", "exact"),
        _ours("triton", "triton", "exact"),
        Contender("triton-untuned", _untuned, devices=_GPUS, ours=True),
        *PEERS,
        *(contender for module in _EXHIBITS for contender in module.CONTENDERS),
    ]
}


def ours_for(fmt: Format, device: torch.device, activations: str) -> Contender:
    """What `matmul` runs by default."""
    kernel = default_kernel(fmt, device)
    return CONTENDERS[kernel + "-exact" * (activations == "exact" and kernel != "triton")]


def get_contender(name: str | Contender) -> Contender:
    if isinstance(name, Contender):
        return name
    if name not in CONTENDERS:
        nearest = difflib.get_close_matches(name, CONTENDERS, cutoff=0)
        raise ValueError(f"unknown contender {name!r}; the nearest are {', '.join(nearest)}")
    return CONTENDERS[name]
