"""torch's dense matmul, and its int4 kernel for CPUs. Neither rounds activations."""

from functools import partial

import torch
from torch import Tensor

from qkernels.bench.contender import Bound, Contender, Unsupported
from qkernels.ops import DTYPES
from qkernels.weight import QuantizedWeight, bands


def _detail(device: torch.device) -> str:
    target = torch.backends.cpu.get_cpu_capability().lower() if device.type == "cpu" else "cuBLAS"
    return f"torch {torch.__version__}, {target}"


def _dense(w: QuantizedWeight, dtype: torch.dtype) -> Bound:
    return Bound(
        torch.nn.functional.linear,
        (w.dequantize().to(dtype),),
        _detail(w.device),
        own_threads=False,
    )


def _int4(w: QuantizedWeight) -> Bound:
    """The same codes. Scales and offsets are rounded to bfloat16, its one vectorised type."""
    fmt, n = w.format, w.shape[0]
    even = isinstance(fmt.table, range) and fmt.bits == 4
    if not even or len(fmt.scale) > 1 or fmt.group < 32 or fmt.permuted:
        raise Unsupported("torch's int4 kernel holds evenly spaced 4-bit values with one scale")
    if n % 16:
        raise Unsupported("torch's int4 kernel needs N to be a multiple of 16")
    parts = [w.rows(*band) for band in bands(w.shape)]
    codes = torch.cat([part.codes for part in parts]).int()
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1)
    pairs = torch.cat([torch.stack(part.line(8), dim=-1) for part in parts])
    scales_and_zeros = pairs.transpose(0, 1).bfloat16().contiguous()

    def call(x: Tensor, packed: Tensor, scales_and_zeros: Tensor) -> Tensor:
        return torch._weight_int4pack_mm_for_cpu(x, packed, fmt.group, scales_and_zeros)

    return Bound(call, (packed, scales_and_zeros), _detail(w.device), own_threads=False)


CONTENDERS = [
    Contender("torch-int4", _int4, dtypes=(torch.bfloat16,), devices=("cpu",)),
    *(
        Contender(
            str(dtype).replace("torch.", "dense-"), partial(_dense, dtype=dtype), dtypes=(dtype,)
        )
        for dtype in DTYPES
    ),
]
