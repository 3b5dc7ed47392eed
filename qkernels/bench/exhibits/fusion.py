"""Dequantizing to bfloat16 and then multiplying, and the fused kernel; each eager and compiled."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from qkernels.bench.contender import Bound, Contender, Unsupported
from qkernels.bench.exhibits import forms
from qkernels.codegen.isa import host_isa
from qkernels.codegen.vector import F32, I8, I16, Value, constant, loop, vector
from qkernels.formats import get_format
from qkernels.kernels.choice import layout_for
from qkernels.kernels.cpu.rows import narrowed, widened
from qkernels.kernels.gpu import configs, tilings
from qkernels.ops import matmul
from qkernels.weight import QuantizedWeight

FORMAT = get_format("affine4g64:bfloat16")


def _dequantize_row(row: Value, n: Value, k: Value, *arrays: Value) -> None:
    """From MLX's own arrays. A group's 16 values are worked out once, and bytes are looked up."""
    dense, codes, scales, biases = arrays
    isa, groups = host_isa(), k // 64
    for group in loop(row * groups, (row + 1) * groups):
        scale, bias = (widened((array + group * 2).load(I16)) for array in (scales, biases))
        table = narrowed(constant(vector(F32, 16), range(16)).fma(scale, bias)).view(I8)
        low, high = table.pick(range(0, 32, 2)), table.pick(range(1, 32, 2))
        packed = (codes + group * 32).load(vector(I8, 32))
        index = (packed & 15).pick(_in_turns(32), packed >> 4)
        for at in range(0, 64, size := 4 * isa.lanes):
            part = index.pick(range(at, at + size))
            values = isa.lookup(low, part).pick(_in_turns(size), isa.lookup(high, part))
            (dense + group * 128 + 2 * at).store(values)


def _in_turns(count: int) -> list[int]:
    return [lane + second for lane in range(count) for second in (0, count)]


@cache
def _dequantizer(n: int, k: int, device: torch.device, triton: bool) -> Callable[..., Tensor]:
    if triton:
        from qkernels.kernels.gpu.plans import Dequantizing

        problem = configs.Problem(FORMAT, torch.bfloat16, 1, n, k)
        layout = layout_for(FORMAT, "triton", device.type)
        gpu = configs.gpu_of(device)
        return Dequantizing(layout, problem, tilings.DEQUANTIZE, device, 1, gpu).dequantize
    run = forms.compiled(_dequantize_row, 4, host_isa())

    def dequantize(*arrays: Tensor) -> Tensor:
        run(n, n, k, dense := torch.empty(n, k, dtype=torch.bfloat16), *arrays)
        return dense

    return dequantize


def _dequantized(held: list[Tensor], n: int, k: int) -> Tensor:
    """`held` is the Triton layout's bytes, or MLX's three arrays."""
    return _dequantizer(n, k, held[0].device, len(held) == 1)(*held)


_op = torch.library.custom_op("qkernels::exhibit_dequantize", _dequantized, mutates_args=())
_op.register_fake(lambda held, n, k: held[0].new_empty(n, k, dtype=torch.bfloat16))


def _prepare(w: QuantizedWeight, fused: bool, compile: bool) -> Bound:
    if w.format != FORMAT:
        raise Unsupported(f"is written for {FORMAT.key}")
    (n, k), triton = w.shape, forms.uses_triton(w.device)
    w, dequantize = w.pack("triton" if triton else "dot"), _op if compile else _dequantized

    def unfused(x: Tensor, *arrays: Tensor) -> Tensor:
        return linear(x, dequantize(list(arrays), n, k))

    call: Callable[..., Tensor] = matmul if fused else unfused
    held: tuple[Tensor | QuantizedWeight, ...] = (w,) if fused else (w.data,)
    if not fused and not triton:
        held = tuple(map(w.to_mlx().__getitem__, ("codes", "scales", "biases")))
    if compile:
        torch._dynamo.config.recompile_limit = 256  # it compiles once for each shape
        call = torch.compile(call, fullgraph=True, dynamic=False)
    return Bound(call, held, forms.detail(w.device, host_isa()), own_threads=False)


CONTENDERS = [
    Contender(
        name + suffix,
        partial(_prepare, fused=name == "fused", compile=bool(suffix)),
        dtypes=(torch.bfloat16,),
        ours=True,
        baseline=f"unfused{suffix}" if name == "fused" else "",
    )
    for suffix in ("", "-compiled")
    for name in ("unfused", "fused")
]
