"""Choosing a kernel for a call, and launching it with little Python and no synchronisation."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor

from qkernels.formats import Format
from qkernels.kernels.gpu import configs, prefill, program, routing, tuning
from qkernels.kernels.gpu.configs import Config, Gpu, Problem, routed, token_class
from qkernels.kernels.gpu.decode import decode
from qkernels.kernels.gpu.specialise import row_of, tiling_of
from qkernels.kernels.layout import Kernels, Layout, Product, Run

KERNELS = {
    "decode": decode,
    "prefill": prefill.prefill,
    "backward": prefill.backward,
    "dequantize": prefill.dequantize,
}


_SORTED = 2048
"""Pairs that a program of the sort takes at once."""


@cache  # and so never freed: a CUDA graph may point to it
def _table(fmt: Format, device: torch.device) -> Tensor:
    return torch.tensor(fmt.table, dtype=torch.float32, device=device)


class Plan:
    """One kernel, specialised for one problem on one device."""

    def __init__(
        self,
        layout: Layout,
        problem: Problem,
        config: Config,
        device: torch.device,
        experts: int = 1,
        gpu: Gpu | None = None,
    ) -> None:
        gpu = gpu or configs.gpu_of(device)
        self.problem, self.config, self.experts = problem, config, experts
        self.kernel = KERNELS[config.kernel]
        self.options = {
            "num_warps": config.warps,
            "num_stages": config.stages,
            "enable_fp_fusion": True,
        }
        self.early = {"launch_pdl": True} if gpu.generation >= program.EARLY else {}
        self.options |= self.early
        tiling = tiling_of(problem, config, experts, gpu)
        self.constants = (problem.n, problem.k, row_of(layout), tiling)
        self.table = _table(layout.format, device)
        across = (
            (problem.k, config.block_k)
            if config.kernel == "backward"
            else (problem.n, config.block_n)
        )
        self.columns = math.ceil(across[0] / across[1])
        self.compiled: Any = None
        self.helpers: dict[Any, Any] = {}

    def arguments(
        self, x: Tensor, y: Tensor, data: Tensor, m: int, ids: Tensor | None
    ) -> tuple[int, tuple[Any, ...]]:
        """The number of programs, and the kernel's arguments. `ids` is each pair's expert.

        If grouped, the arguments have room for the sorted pairs instead.
        """
        config, pairs, starts, share = self.config, ids, None, 1
        if config.kernel == "dequantize":
            tiles = -(-self.problem.k // config.block_k)
        elif ids is None:
            tiles = -(-m // config.block_m)
        else:
            tiles, share = m, m * x.shape[-1] // x.numel()
            if self.problem.route == "grouped":
                pairs, starts = (x.new_empty(n, dtype=torch.int32) for n in (m, self.experts + 1))
                tiles = m // config.block_m + min(m, self.experts + 2)  # each may have a part tile
        rest = (self.table, pairs, starts, m, self.experts, share, *self.constants)
        return tiles * self.columns, (x, y, data, *rest)

    def compile(self, arguments: tuple[Any, ...], spills: Callable[[Any], bool]) -> Any:
        """NVIDIA's assembler may spill a word to reach a round number of registers. Then it is
        told that it can have them all, which is not the default since fewer programs then fit."""
        kernel = self.kernel.warmup(*arguments, grid=(1,), **self.options)
        if kernel.metadata.target.backend == "cuda" and spills(kernel):
            most = min(255, 2**16 // (32 * self.config.warps))
            kernel = self.kernel.warmup(*arguments, grid=(1,), maxnreg=most, **self.options)
        return kernel

    def _launch(self, x: Tensor, y: Tensor, data: Tensor, m: int, ids: Tensor | None) -> None:
        programs, arguments = self.arguments(x, y, data, m, ids)
        if self.problem.route == "grouped":
            sort = (ids, *arguments[4:6], m, self.experts, _SORTED)
            self._help(routing.sort_pairs, self.experts + 2, *sort, warps=8)
        if self.compiled is None:
            # Nothing that Triton specialises on can change, so its look-up is needed only once.
            interpreted = triton.knobs.runtime.interpret
            self.compiled = self.kernel if interpreted else self.compile(arguments, _spills)
        self.compiled[programs, self.config.splits, 1](*arguments)

    def _help(self, kernel: Any, programs: int, *arguments: Any, warps: int = 4) -> None:
        """Launches one of the small kernels that go before or after."""
        arguments = (*arguments, self.constants[-1])
        if not (ready := self.helpers.get(kernel.fn)):
            ready = kernel
            if not triton.knobs.runtime.interpret:
                ready = kernel.warmup(*arguments, grid=(1,), num_warps=warps, **self.early)
            self.helpers[kernel.fn] = ready
        ready[programs, 1, 1](*arguments)

    def dequantize(self, data: Tensor) -> Tensor:
        dense = data.new_empty(self.problem.n, self.problem.k, dtype=self.problem.dtype)
        self._launch(dense, dense, _aligned(data), 1, None)
        return dense

    def __call__(self, x: Tensor, data: Tensor, ids: Tensor | None = None) -> Tensor:
        index = x.get_device()
        if index >= 0 and index != torch.cuda.current_device():  # where Triton launches
            with torch.cuda.device(index):
                return self(x, data, ids)
        x, (*_, n, k, _) = _aligned(x), self.problem
        if self.config.kernel == "dequantize":
            with torch.autocast(x.device.type, enabled=False):
                return torch.nn.functional.linear(x, self.dequantize(data))
        width = k if self.config.kernel == "backward" else n
        y = x.new_empty(*(x.shape[:-1] if ids is None else ids.shape), width)
        m = y.numel() // width
        if m >= 2**31:
            raise ValueError(f"one call takes under 2^31 tokens, not {m}")
        splits, ids = self.config.splits, None if ids is None else ids.contiguous().view(-1)
        parts = y if splits == 1 else x.new_empty(splits * m * n, dtype=torch.float32)
        self._launch(x, parts, _aligned(data), m, ids)
        if splits > 1:
            self._help(program.add_splits, -(-m * n // program.SUMS), parts, y, m, n, program.SUMS)
        return y


def _spills(kernel: Any) -> bool:
    kernel[1, 1, 1]  # loads it, and launches nothing
    return bool(kernel.n_spills)


def _aligned(tensor: Tensor) -> Tensor:
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


@cache
def plan(
    layout: Layout, problem: Problem, device: torch.device, experts: int, backward: bool
) -> Plan:
    if device.type != "cuda" and not triton.knobs.runtime.interpret:
        raise ValueError("the triton kernel needs a GPU, or TRITON_INTERPRET=1 on a CPU")
    if backward:
        return Plan(layout, problem, configs.backward(problem), device, experts)
    config = tuning.tuned(problem, device) or configs.default(problem, configs.gpu_of(device))
    return Plan(layout, problem, config, device, experts)


@cache
def _plain(
    layout: Layout, dtype: torch.dtype, m: int, n: int, k: int, device: torch.device
) -> Plan:
    """As `plan`, with a key that is quick to hash."""
    return plan(layout, Problem(layout.format, dtype, m, n, k), device, 1, False)


def forget_plans() -> None:
    """So that the next calls read the tuning table again."""
    plan.cache_clear()
    _plain.cache_clear()


def launcher(layout: Layout) -> Kernels:
    """Activations are never rounded: on tensor cores the exact result is the fast one too."""

    def planned(product: Product) -> Run:
        """Each call looks its plan up, for tuning may have changed it."""
        dtype, n, k, m = product.dtype, product.n, product.x[-1], math.prod(product.y[:-1])

        def matmul(x: Tensor, data: Tensor) -> Tensor:
            return _plain(layout, dtype, token_class(m), n, k, x.device)(x, data)

        def gather(x: Tensor, data: Tensor, ids: Tensor) -> Tensor:
            problem = routed(layout.format, dtype, n, k, m, len(data), product.route)
            return plan(layout, problem, x.device, len(data), False)(x, data, ids)

        return matmul if product.experts is None else gather

    def backward(grad: Tensor, data: Tensor, k: int, ids: Tensor | None) -> Tensor:
        n = grad.shape[-1]
        problem = Problem(layout.format, grad.dtype, token_class(grad.numel() // n), n, k)
        if ids is not None:
            problem = routed(layout.format, grad.dtype, n, k, ids.numel(), len(data))
        return plan(layout, problem, grad.device, len(data), True)(grad, data, ids)

    return Kernels(planned, backward)
