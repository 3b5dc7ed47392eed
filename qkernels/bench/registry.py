"""Every contender that a params file can name."""

import difflib
from functools import partial

from qkernels.bench.contender import Bound, Contender, Unsupported
from qkernels.bench.peers import ggml, onnxruntime, pytorch
from qkernels.codegen.isa import host_isa
from qkernels.ops import matmul
from qkernels.weight import QuantizedWeight


def _prepare(w: QuantizedWeight, kernel: str, activations: str) -> Bound:
    """The public `matmul`, so that its checks and its allocation are inside the time."""
    try:
        w = w.pack(kernel)
    except ValueError as error:
        raise Unsupported(str(error)) from error
    target = host_isa().name if w.device.type == "cpu" else "Triton"
    return Bound(
        lambda x, w: matmul(x, w, activations=activations),
        (w,),
        f"{kernel}, {target}, untuned",
        own_threads=False,
    )


def _ours(name: str, kernel: str, activations: str, device: str) -> Contender:
    prepare = partial(_prepare, kernel=kernel, activations=activations)
    return Contender(name, prepare, activations, devices=(device,), ours=True)


CONTENDERS = {
    contender.name: contender
    for contender in [
        _ours("dot", "dot", "int8", "cpu"),
        _ours("lut", "lut", "int8", "cpu"),
        _ours("dot-exact", "dot", "exact", "cpu"),
        _ours("triton", "triton", "exact", "cuda"),
        *ggml.CONTENDERS,
        *onnxruntime.CONTENDERS,
        *pytorch.CONTENDERS,
    ]
}


def get_contender(name: str | Contender) -> Contender:
    if isinstance(name, Contender):
        return name
    if name not in CONTENDERS:
        nearest = difflib.get_close_matches(name, CONTENDERS, cutoff=0)
        raise ValueError(f"unknown contender {name!r}; the nearest are {', '.join(nearest)}")
    return CONTENDERS[name]
