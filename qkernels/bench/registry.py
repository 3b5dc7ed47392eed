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
from qkernels.kernels.gpu import configs, tilings, tuning
from qkernels.kernels.gpu.configs import Config, Gpu, Problem
from qkernels.kernels.layout import Run
from qkernels.ops import forget_plans, gather_matmul, matmul
from qkernels.weight import QuantizedWeight

Choice = Callable[[Problem, Gpu], Config]

_PEERS = (ggml, onnxruntime, pytorch, bitsandbytes, gemlite, humming, marlin, ggml_cuda)
_EXHIBITS = (fusion, ladder, q5k, gathers)
_GPUS = ("cuda", "cpu") if INTERPRETING else ("cuda",)


def _packed(w: QuantizedWeight, kernel: str) -> QuantizedWeight:
    try:
        configs.gpu_of(w.device)
        return w.pack(kernel)
    except ValueError as error:
        raise Unsupported(str(error)) from error


def _prepare(w: QuantizedWeight, kernel: str, activations: str) -> Bound:
    """The public `matmul`, so that its checks and its allocation are inside the time."""
    w, detail = _packed(w, kernel), f"{kernel}, {host_isa().name}, untuned"
    call = partial(gather_matmul if len(w.shape) == 3 else matmul, activations=activations)
    if kernel != "triton":
        return Bound(call, (w,), detail, own_threads=False, placed=True)
    forget_plans()  # another process may have tuned since
    return Bound(
        call, (w,), partial(_triton_detail, w, activations), own_threads=False, placed=True
    )


def _problem(x: Tensor, w: QuantizedWeight, activations: str) -> Problem:
    return problem_of(w.format, x.dtype, len(x), w.shape, activations=activations)[0]


def _triton_detail(w: QuantizedWeight, activations: str, x: Tensor) -> str:
    if len(w.shape) == 3:
        return "the library's own choice" + ", interpreted" * x.is_cpu
    problem = _problem(x, w, activations)
    tuned = tuning.tuned(problem, w.device)
    config = tuned or tilings.default(problem, configs.gpu_of(w.device))
    return f"{config}, {'tuned' if tuned else 'untuned'}{', interpreted' * x.is_cpu}"


def _chosen_by(w: QuantizedWeight, choose: Choice, activations: str) -> Bound:
    """Whatever the tuning table says."""
    from qkernels.kernels.gpu.plans import plan_for

    if w.format.permuted:
        raise Unsupported("takes weights with their columns in order")
    w, runs = _packed(w, "triton"), dict[tuple[int, torch.dtype], Run]()
    gpu = configs.gpu_of(w.device)

    def call(x: Tensor, w: QuantizedWeight) -> Tensor:
        if not len(x):
            return x.new_empty(0, w.shape[0])
        if (key := (len(x), x.dtype)) not in runs:
            problem = _problem(x, w, activations)
            plan = plan_for(w.layout, problem, choose(problem, gpu), w.device)
            runs[key] = plan.run((len(x), problem.n))
        return runs[key](x, w.data)

    def detail(x: Tensor) -> str:
        return f"{choose(_problem(x, w, activations), gpu)}, untuned{', interpreted' * x.is_cpu}"

    return Bound(call, (w,), detail, own_threads=False)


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


def _likeliest(problem: Problem, gpu: Gpu) -> Config:
    """Of the experimental configs. Where there is none, the default."""
    return [*tilings.experimental(problem, gpu), tilings.default(problem, gpu)][0]


def _with_configs(name: str, choose: Choice, activations: str = "exact") -> Contender:
    prepare = partial(_chosen_by, choose=choose, activations=activations)
    return Contender(name, prepare, activations, devices=_GPUS, ours=True)


PEERS = [contender for module in _PEERS for contender in module.CONTENDERS]
CONTENDERS = {
    contender.name: contender
    for contender in [
        _ours("dot", "dot", "int8"),
        _ours("lut", "lut", "int8"),
        _ours("dot-exact", "dot", "exact"),
        _ours("lut-exact", "lut", "exact"),
        _ours("triton", "triton", "exact"),
        _ours("triton-int8-token", "triton", "int8-token"),
        _with_configs("triton-untuned", tilings.default),
        _with_configs("triton-experimental", _likeliest),
        _with_configs("triton-experimental-int8-token", _likeliest, "int8-token"),
        *PEERS,
        gemlite.FULLY_TUNED,
        *(contender for module in _EXHIBITS for contender in module.CONTENDERS),
    ]
}


def ours_for(fmt: Format, device: torch.device, activations: str) -> Contender:
    """What `matmul` runs by default."""
    kernel = default_kernel(fmt, device)
    if kernel == "triton":
        return CONTENDERS[kernel + "-int8-token" * (activations == "int8-token")]
    return CONTENDERS[kernel + "-exact" * (activations == "exact")]


def get_contender(name: str | Contender) -> Contender:
    if isinstance(name, Contender):
        return name
    if name not in CONTENDERS:
        nearest = difflib.get_close_matches(name, CONTENDERS, cutoff=0)
        raise ValueError(f"unknown contender {name!r}; the nearest are {', '.join(nearest)}")
    return CONTENDERS[name]
