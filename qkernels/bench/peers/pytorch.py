"""torch's dense matmuls, and its int4 kernels (tinygemm on a GPU). Neither rounds activations."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from qkernels.bench.contender import Bound, Call, Contender, Unsupported
from qkernels.ops import DTYPES
from qkernels.weight import QuantizedWeight


def _detail(device: torch.device) -> str:
    target = torch.backends.cpu.get_cpu_capability().lower() if device.type == "cpu" else "CUDA"
    return f"torch {torch.__version__}, {target}"


def _dense(w: QuantizedWeight, dtype: torch.dtype, fn: Call = linear, waits: bool = False) -> Bound:
    held = (w.dequantize().to(dtype),)
    return Bound(fn, held, _detail(w.device), own_threads=False, waits=waits)


def _by_expert(x: Tensor, experts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The pairs' experts in order, which pairs those are, and their inputs."""
    ordered, pairs = experts.flatten().sort()
    rows = x.flatten(0, -2)
    return ordered, pairs, rows[pairs // (len(pairs) // len(rows))]


def expert_by_expert(x: Tensor, stack: Tensor, experts: Tensor) -> Tensor:
    if not experts.numel():
        return x.new_empty(*experts.shape, stack.shape[1])
    ordered, pairs, rows = _by_expert(x, experts)
    used, counts = ordered.unique_consecutive(return_counts=True)
    parts = zip(used.tolist(), rows.split(counts.tolist()), strict=True)
    y = torch.cat([linear(part, stack[expert]) for expert, part in parts])
    return torch.empty_like(y).index_copy_(0, pairs, y).view(*experts.shape, -1)


def _grouped(x: Tensor, stack: Tensor, experts: Tensor) -> Tensor:
    if not experts.numel():
        return expert_by_expert(x, stack, experts)
    ordered, pairs, rows = _by_expert(x, experts)
    every = torch.arange(len(stack), device=x.device)
    ends = torch.searchsorted(ordered, every, right=True, out_int32=True)
    y = torch.nn.functional.grouped_mm(rows, stack.transpose(1, 2), offs=ends)
    return y.new_empty(y.shape).index_copy_(0, pairs, y).view(*experts.shape, -1)


def _for_stacks(name: str, fn: Call, waits: bool) -> Contender:
    def prepare(w: QuantizedWeight, dtype: torch.dtype = torch.float32) -> Bound:
        return _dense(w, dtype, fn, waits)

    return Contender(name, prepare, typed=True, stacks=True, matrices=False)


def _int4(w: QuantizedWeight) -> Bound:
    """The same codes. Scales and offsets are rounded to bfloat16, its one vectorised type."""
    fmt, n = w.format, w.shape[0]
    even = isinstance(fmt.table, range) and fmt.bits == 4
    if not even or len(fmt.scale) > 1 or fmt.group < 32 or fmt.permuted:
        raise Unsupported("torch's int4 kernel holds evenly spaced 4-bit values with one scale")
    if n % 16:
        raise Unsupported("torch's int4 kernel needs N to be a multiple of 16")
    rows, k, on_cpu = w.canonical(), w.shape[1], w.device.type == "cpu"
    scales_and_zeros = torch.stack(rows.line(8), dim=-1).transpose(0, 1).bfloat16().contiguous()
    if on_cpu:
        packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(rows.codes.int(), 1)
    else:
        pairs = rows.codes[:, 0::2] << 4 | rows.codes[:, 1::2]
        packed = torch.ops.aten._convert_weight_to_int4pack(pairs, math.gcd(k // 16, 8))
    multiply = torch._weight_int4pack_mm_for_cpu if on_cpu else torch._weight_int4pack_mm

    def call(x: Tensor, packed: Tensor, scales_and_zeros: Tensor) -> Tensor:
        return multiply(x, packed, fmt.group, scales_and_zeros)

    return Bound(call, (packed, scales_and_zeros), _detail(w.device), own_threads=False)


CONTENDERS = [
    _for_stacks("dense-loop", expert_by_expert, waits=True),
    _for_stacks("dense-grouped", _grouped, waits=False),
    Contender("torch-int4", _int4, dtypes=(torch.bfloat16,)),
    *(
        Contender(
            str(dtype).replace("torch.", "dense-"), partial(_dense, dtype=dtype), dtypes=(dtype,)
        )
        for dtype in DTYPES
    ),
]
