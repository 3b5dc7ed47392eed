"""The q5_k reference and its wide-load twin, each for one row and for two, as contenders."""

from functools import partial
from importlib import import_module

import torch
from torch import Tensor

from qkernels.bench.contender import Bound, Contender, Unsupported
from qkernels.bench.exhibits import forms, q5k_cpu
from qkernels.bench.peers.common import ggml_blocks
from qkernels.weight import QuantizedWeight


def _prepare(w: QuantizedWeight, rows: int, wide: bool) -> Bound:
    if w.format.key != "q5_k":
        raise Unsupported("is written for q5_k")
    form = import_module(f"{__name__}_gpu") if forms.uses_triton(w.device) else q5k_cpu
    blocks = ggml_blocks(w)
    multiply, loads = form.kernel(*w.shape, rows, wide, blocks)

    def call(x: Tensor, blocks: Tensor) -> Tensor:
        if len(x) != 1:
            raise Unsupported("takes one token")
        return multiply(x, blocks)

    detail = forms.detail(w.device, q5k_cpu.isa())
    return Bound(call, (blocks,), detail, own_threads=False, placed=True, loads=loads)


CONTENDERS = [
    Contender(
        f"q5k-{width}{suffix}",
        partial(_prepare, rows=rows, wide=width == "wide"),
        "int8",
        (torch.float32,),
        ours=True,
        baseline=f"q5k-narrow{suffix}" if width == "wide" else "",
        identical=True,
    )
    for rows, suffix in ((1, ""), (2, "-2rows"))
    for width in ("narrow", "wide")
]
