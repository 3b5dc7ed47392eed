"""Compiling one kernel within its registers, and launching it with little Python."""

from collections.abc import Callable, Sequence
from typing import Any

import triton
from torch import Tensor

from qkernels.kernels.gpu.configs import Config, Gpu
from qkernels.kernels.gpu.program import DEPENDENT_LAUNCH

Usage = Callable[[Any], tuple[int, int]]
"""A compiled kernel -> a thread's registers, and what it spills."""
_RUNTIME = triton.knobs.runtime
_address = Tensor.data_ptr


class Launch:
    """A kernel whose arguments are tensors, then numbers that may vary, and then `constants`.

    Nothing that Triton specialises on may vary, so it is asked for the kernel only once. Tensors
    start on 16 bytes, unless the kernel says otherwise.
    """

    def __init__(self, kernel: Any, config: Config, gpu: Gpu, *constants: Any) -> None:
        self.kernel, self.config, self.constants = kernel, config, constants
        self.options: dict[str, Any] = {
            "num_warps": config.warps,
            "num_stages": config.stages,
            "enable_fp_fusion": True,
        }
        if gpu.generation >= DEPENDENT_LAUNCH:
            self.options["launch_pdl"] = True
        if config.in_gluon:
            self.options["maxnreg"] = config.registers
        self.compiled: Any = None

    def compile(self, tensors: Sequence[Tensor], numbers: Sequence[Any], usage: Usage) -> Any:
        """The first build that neither spills nor keeps the config's other programs out.

        NVIDIA's assembler is first left to itself. It may take too many registers, or spill a word
        to reach a round number, so next it is told the limit. Last, it may have them all.
        """
        arguments = (*tensors, *numbers, *self.constants)
        kernel = self.kernel.warmup(*arguments, grid=(1,), **self.options)
        if kernel.metadata.target.backend != "cuda" or self.config.in_gluon:
            return kernel
        most = self.config.registers
        for limit in (most, self.config._replace(resident=1).registers):
            registers, spilled = usage(kernel)
            if registers <= most and not spilled:
                break
            kernel = self.kernel.warmup(*arguments, grid=(1,), maxnreg=limit, **self.options)
        return kernel

    def __call__(self, grid: tuple[int, int], tensors: Sequence[Tensor], *numbers: Any) -> None:
        kernel = self.compiled
        if kernel is None:
            if _RUNTIME.interpret:
                self.kernel[grid](*tensors, *numbers, *self.constants)
                return
            kernel = self._load(tensors, numbers)
        hook = _RUNTIME.launch_enter_hook
        if getattr(hook, "calls", hook):  # a profiler is listening
            kernel[*grid, 1](*tensors, *numbers, *self.constants)
            return
        # Given a tensor, Triton would ask the driver about its address on every call.
        stream, addresses = self._stream(self._device), map(_address, tensors)
        self._run(*grid, 1, stream, *self._fixed, *addresses, *numbers, *self.constants)

    def _load(self, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> Any:
        driver, kernel = triton.runtime.driver.active, self.compile(tensors, numbers, _usage)
        self._run, self._stream = kernel.run, driver.get_current_stream
        self._device = driver.get_current_device()
        self._fixed = (kernel.function, kernel.packed_metadata, None, None, None)
        self.compiled = kernel
        return kernel


def _usage(kernel: Any) -> tuple[int, int]:
    kernel[1, 1, 1]  # loads it, and launches nothing
    return kernel.n_regs, kernel.n_spills
