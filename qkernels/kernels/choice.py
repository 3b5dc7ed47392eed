"""Which kernels there are, which layout each reads, and which is the default."""

from functools import cache

import torch

from qkernels.codegen.isa import host_isa
from qkernels.formats import Format
from qkernels.formats.row import E4M3
from qkernels.kernels import cpu
from qkernels.kernels.cpu.dot import DotLayout
from qkernels.kernels.cpu.floats import ByteLayout
from qkernels.kernels.cpu.lut import MAX_BITS, LutLayout
from qkernels.kernels.gpu.layout import STRIP, TritonLayout
from qkernels.kernels.layout import Kernels, Layout


def check_device(device: torch.device) -> None:
    if device.type not in ("cpu", "cuda"):
        raise ValueError(
            f"qkernels runs on cpu and cuda devices, not on {device}; move the tensor with .cpu()"
        )


def default_kernel(fmt: Format, device: torch.device) -> str:
    """The fastest at M=1."""
    check_device(device)
    if device.type == "cuda":
        return "triton"
    return "lut" if fmt.bits == 1 and isinstance(fmt.table, range) else "dot"


@cache
def layout_for(fmt: Format, kernel: str, device_type: str) -> Layout:
    if kernel == "triton":
        return TritonLayout(fmt, STRIP)
    if kernel not in ("dot", "lut"):
        raise ValueError(f"unknown kernel {kernel!r}; choose dot, lut or triton")
    if device_type != "cpu":
        raise ValueError(f"the {kernel} kernel runs on a CPU; on {device_type}, use triton")
    return cpu_layout(fmt, kernel)(fmt, host_isa().strip)


def cpu_layout(fmt: Format, kernel: str) -> type[Layout]:
    if kernel == "dot":
        return ByteLayout if fmt.minifloat == E4M3 else DotLayout
    if fmt.bits > MAX_BITS:
        raise ValueError(f"the lut kernel takes 1 to {MAX_BITS} bits, and {fmt} has {fmt.bits}")
    if not isinstance(fmt.table, range):
        raise ValueError(f"the lut kernel takes evenly spaced values, and those of {fmt} are not")
    return LutLayout


@cache
def launcher(layout: Layout) -> Kernels:
    if layout.kernel == "triton":
        from qkernels.kernels.gpu import dispatch  # only this path needs Triton

        return dispatch.launcher(layout)
    return cpu.launcher(layout, host_isa())
