"""torch's dense matmuls, in floats and in 8 bits, and its int4 kernels (tinygemm on a GPU)."""

import math
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from qkernels.bench.contender import Bound, Call, Contender, Unsupported
from qkernels.bench.peers.common import for_half_types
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


def _round_rows(rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """In int8 or float8, with a float32 scale [rows, 1]."""
    most, rows = 127 if dtype == torch.int8 else torch.finfo(dtype).max, rows.float()
    scales = (rows.abs().amax(1, keepdim=True) / most).clamp(min=torch.finfo(torch.float32).tiny)
    rows = rows / scales
    return (rows.round() if dtype == torch.int8 else rows).to(dtype), scales


def _int8_mm(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    m = len(x)
    if m <= 16:  # on a GPU, _int_mm refuses so few rows
        x = pad(x, (0, 0, 0, 32 - m))
    codes, x_scales = _round_rows(x, torch.int8)
    return (torch._int_mm(codes, weight.T) * x_scales * scales.T).to(x.dtype)[:m]


def _fp8_mm(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    codes, x_scales = _round_rows(x, weight.dtype)
    return torch._scaled_mm(
        codes, weight.T, x_scales, scales.T, out_dtype=x.dtype, use_fast_accum=True
    )


@cache
def _compiled(fn: Call) -> Call:
    """Only with max-autotune can the scales be fused into an int8 matmul."""
    config = torch._dynamo.config
    config.recompile_limit = config.accumulated_recompile_limit = 4096  # once for each shape
    return torch.compile(fn, fullgraph=True, dynamic=False, mode="max-autotune-no-cudagraphs")


def _eight_bits(w: QuantizedWeight, dtype: torch.dtype, codes: torch.dtype) -> Bound:
    """As torchao's dynamic quantization: a scale for each row of the weight, and for each token."""
    name, fn, step = (
        ("_int_mm", _int8_mm, 8) if codes == torch.int8 else ("_scaled_mm", _fp8_mm, 16)
    )
    if any(size % step for size in w.shape):
        raise Unsupported(f"torch.{name} needs N and K to be multiples of {step}")
    detail = f"{_detail(w.device)}, {name}"
    if w.device.type == "cuda":
        if codes.is_floating_point and torch.cuda.get_device_capability(w.device) < (8, 9):
            raise Unsupported("float8 needs compute capability 8.9")
        fn, detail = _compiled(fn), f"{detail}, compiled with max-autotune"
    return Bound(fn, _round_rows(w.dequantize(), codes), detail, own_threads=False)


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
    *(
        for_half_types(
            name, partial(_eight_bits, codes=codes), activations="int8-token", tunes=True
        )
        for name, codes in (("torch-int8", torch.int8), ("torch-fp8", torch.float8_e4m3fn))
    ),
]
