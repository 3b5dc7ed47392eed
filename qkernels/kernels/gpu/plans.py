"""The launches that make up a product, for each kind of config. None waits for the device."""

import math
from collections.abc import Callable

import torch
import triton
from torch import Tensor

from qkernels.kernels.gpu import (
    configs,
    costs,
    digits,
    int8_token,
    prefill,
    program,
    routing,
    tilings,
)
from qkernels.kernels.gpu.configs import INT8_PADDING, Config, Gpu, Problem
from qkernels.kernels.gpu.decode import decode
from qkernels.kernels.gpu.launch import Launch
from qkernels.kernels.gpu.specialise import row_of, tiling_of
from qkernels.kernels.layout import Layout, Run

_SORTED = 2048
"""Pairs that a program of the sort takes at once."""
_SMALL = Config("helper", 0, 0, 0, warps=4, stages=1)


def _cdiv(size: int, step: int) -> int:
    return -(-size // step)


def _aligned(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


class Plan:
    """One config, specialised for one problem on one device. `plan_for` makes the right kind."""

    main: Launch
    """The kernel that the config describes. Each compiles when it is first called."""

    def __init__(
        self,
        layout: Layout,
        problem: Problem,
        config: Config,
        device: torch.device,
        experts: int,
        gpu: Gpu,
    ) -> None:
        self.problem, self.config, self.device = problem, config, device
        self.experts, self.gpu = experts, gpu
        self.row, self.tiling = row_of(layout), tiling_of(problem, config, experts, gpu)
        self.constants = (problem.n, problem.k, self.row, self.tiling)
        self.blocks = _cdiv(problem.n, config.block_n)
        self.add_splits = Launch(program.add_splits, _SMALL, gpu, problem.n, self.tiling)
        self.prepare()

    def prepare(self) -> None:
        raise NotImplementedError

    def bound(self, shape: tuple[int, ...]) -> Run:
        """For results of one shape, and aligned tensors. It settles the grid once."""
        raise NotImplementedError

    def run(self, shape: tuple[int, ...]) -> Run:
        if (m := math.prod(shape[:-1])) >= 2**31:
            raise ValueError(f"one call takes under 2^31 tokens, not {m}")
        call, index = self.bound(shape), self.device.index
        several = self.device.type == "cuda" and torch.cuda.device_count() > 1

        def run(x: Tensor, data: Tensor, *ids: Tensor) -> Tensor:
            if several and index != torch.cuda.current_device():  # where Triton launches
                with torch.cuda.device(index):
                    return run(x, data, *ids)
            x, data = x.contiguous(), data.contiguous()
            if (x.data_ptr() | data.data_ptr()) % 16:
                x, data = _aligned(x), _aligned(data)
            return call(x, data, *ids)

        return run

    def __call__(self, x: Tensor, data: Tensor, ids: Tensor | None = None) -> Tensor:
        width = self.problem.k if self.config.kernel == "backward" else self.problem.n
        if ids is None:
            return self.run((*x.shape[:-1], width))(x, data)
        return self.run((*ids.shape, width))(x, data, ids)

    def _summed(
        self, shape: tuple[int, ...], whole: int, launch: Callable[..., None]
    ) -> Callable[..., Tensor]:
        """Makes room for y and its parts, calls `launch(y, parts, ...)`, and adds the parts up."""
        m, width = math.prod(shape[:-1]), (self.blocks - whole) * self.config.block_n
        splits = self.config.splits
        size, grid = splits * m * width, (m * _cdiv(width, program.SUMS.value), 1)

        def unsplit(x: Tensor, *rest: Tensor) -> Tensor:
            y = x.new_empty(*shape)
            launch(y, y, x, *rest)
            return y

        def split(x: Tensor, *rest: Tensor) -> Tensor:
            y, parts = x.new_empty(*shape), x.new_empty(size, dtype=torch.float32)
            launch(y, parts, x, *rest)
            # Even with nothing to add it is compiled, for a CUDA graph of another M to find it.
            if size or self.add_splits.compiled is None:
                self.add_splits(grid, (parts, y), m, whole)
            return y

        return split if splits > 1 else unsplit


class Fused(Plan):
    """`decode`, `prefill` and `backward`, each with or without experts."""

    def prepare(self) -> None:
        kernel = {"decode": decode, "prefill": prefill.prefill, "backward": prefill.backward}
        self.main = Launch(kernel[self.config.kernel], self.config, self.gpu, *self.constants)
        self.sort = Launch(
            routing.sort_pairs, _SMALL._replace(warps=8), self.gpu, _SORTED, self.tiling
        )
        self.to_digits = Launch(digits.to_digits, _SMALL, self.gpu, *self.constants[1:])

    def bound(self, shape: tuple[int, ...]) -> Run:
        config, main, experts = self.config, self.main, self.experts
        m, k, route = math.prod(shape[:-1]), self.problem.k, self.problem.route
        tiles = {
            "plain": _cdiv(m, config.block_m),
            "gathered": m,
            "grouped": m // config.block_m + min(m, experts + 2),  # each may have a part tile
        }[route]
        whole, schedule, grid = 0, tuple[int, ...](), (tiles * self.blocks, config.splits)
        if config.kernel == "prefill":
            whole = costs.whole_blocks(self.problem, config, m, self.gpu)
            schedule = (tiles, whole)
            grid = (tiles * (whole + (self.blocks - whole) * config.splits), 1)
        elif config.kernel == "backward":
            grid = (tiles * _cdiv(k, config.block_k), 1)
        plain = (m, 1, 1, *schedule)

        def matmul(y: Tensor, parts: Tensor, x: Tensor, data: Tensor) -> None:
            main(grid, (x, y, parts, data, y, y), *plain)  # y stands in for what is not read

        def in_digits(y: Tensor, parts: Tensor, x: Tensor, data: Tensor) -> None:
            # A group's step and sum take eight bytes for two digits of at least 16 activations.
            written = x.new_empty(m * config.digits * k * 5 // 4, dtype=torch.int8)
            self.to_digits((_cdiv(k, digits.BLOCK.value), m), (x, written), m)
            matmul(y, parts, written, data)

        def gather(y: Tensor, parts: Tensor, x: Tensor, data: Tensor, ids: Tensor) -> None:
            pairs, starts = ids.contiguous(), y
            if route == "grouped":
                ids = pairs
                pairs, starts = (x.new_empty(n, dtype=torch.int32) for n in (m, experts + 1))
                self.sort((experts + 2, 1), (ids, pairs, starts), m, experts)
            share = m * x.shape[-1] // x.numel()
            main(grid, (x, y, parts, data, pairs, starts), m, experts, share, *schedule)

        launch = gather if route != "plain" else in_digits if config.digits else matmul
        return self._summed(shape, whole, launch)


class Dequantizing(Plan):
    """The whole weight, and then torch's dense matmul."""

    def prepare(self) -> None:
        self.main = Launch(prefill.dequantize, self.config, self.gpu, *self.constants)
        self.unshrink = Launch(prefill.unshrink, _SMALL, self.gpu, *self.constants)

    def dequantize(self, data: Tensor) -> Tensor:
        n, k = self.problem.n, self.problem.k
        dense = data.new_empty(n, k, dtype=self.problem.dtype)
        self.main((self.blocks * _cdiv(k, self.config.block_k), 1), (dense, data))
        return dense

    def bound(self, shape: tuple[int, ...]) -> Run:
        def matmul(x: Tensor, data: Tensor) -> Tensor:
            with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
                y = torch.nn.functional.linear(x, self.dequantize(data))
            if y.dtype is torch.float16:
                self.unshrink((self.gpu.multiprocessors, 1), (y, data), math.prod(shape[:-1]))
            return y

        return matmul


class Int8(Plan):
    """x and the weight rounded to int8, and then their product."""

    def prepare(self) -> None:
        (*_, n, k), gpu, config = self.problem[:5], self.gpu, tilings.ROUND_WEIGHTS
        self.padded, tiling = (
            _cdiv(k, INT8_PADDING) * INT8_PADDING,
            tiling_of(self.problem, config, 1, gpu),
        )
        rows = min(64, max(16, triton.next_power_of_2(k // 64)))
        self.round_tokens = Launch(int8_token.round_tokens, _SMALL, gpu, k, rows, tiling)
        self.find_peaks, self.round_weights = (
            Launch(int8_token.round_weights, config, gpu, n, k, peaks, self.row, tiling)
            for peaks in (True, False)
        )
        self.weight_grid = (_cdiv(n, config.block_n), int8_token.PARTS.value)
        self.main = Launch(int8_token.int8_matmul, self.config, gpu, n, self.padded, self.tiling)

    def _rounded(self, x: Tensor, data: Tensor, m: int) -> tuple[Tensor, Tensor, Tensor]:
        """x as int8, each token's step, and the peaks of the weight's rows."""
        tokens = x.new_empty(m, self.padded, dtype=torch.int8)
        steps = x.new_empty(m, dtype=torch.float32)
        peaks = x.new_empty(self.problem.n, self.weight_grid[1], dtype=torch.int32)
        self.round_tokens((m, 1), (x, tokens, steps))
        self.find_peaks(self.weight_grid, (data, peaks, tokens, steps))
        return tokens, steps, peaks

    def bound(self, shape: tuple[int, ...]) -> Run:
        m = math.prod(shape[:-1])
        grid = (_cdiv(m, self.config.block_m) * self.blocks, 1)

        def matmul(x: Tensor, data: Tensor) -> Tensor:
            tokens, steps, peaks = self._rounded(x, data, m)
            weights, y = tokens.new_empty(self.problem.n, self.padded), x.new_empty(shape)
            row_steps = steps.new_empty(self.problem.n)
            self.round_weights(self.weight_grid, (data, peaks, weights, row_steps))
            self.main(grid, (tokens, steps, weights, row_steps, y), m)
            return y

        return matmul


class Hopper(Int8):
    """The persistent kernel. It takes x as it is, or as `Int8` rounds it."""

    def prepare(self) -> None:
        from qkernels.kernels.gpu import hopper

        super().prepare()
        self.main = Launch(hopper.persistent, self.config, self.gpu, *self.constants)
        self.describe = hopper.descriptor

    def bound(self, shape: tuple[int, ...]) -> Run:
        config, m = self.config, math.prod(shape[:-1])
        whole = costs.whole_blocks(self.problem, config, m, self.gpu)
        items = _cdiv(m, config.block_m) * (whole + (self.blocks - whole) * config.splits)
        grid = (min(items, self.gpu.multiprocessors), 1)

        def matmul(y: Tensor, parts: Tensor, x: Tensor, data: Tensor) -> None:
            x, steps, peaks = self._rounded(x, data, m) if config.rounds_tokens else (x, y, y)
            tokens = self.describe(x.view(m, -1), config.block_m, config.block_k)
            self.main(grid, (y, parts, data, steps, peaks), tokens, m, items, whole)

        return self._summed(shape, whole, matmul)


_KINDS = {"dequantize": Dequantizing, "int8": Int8, "hopper": Hopper, "hopper-int8": Hopper}


def plan_for(
    layout: Layout,
    problem: Problem,
    config: Config,
    device: torch.device,
    experts: int = 1,
    gpu: Gpu | None = None,
) -> Plan:
    kind = _KINDS.get(config.kernel, Fused)
    return kind(layout, problem, config, device, experts, gpu or configs.gpu_of(device))
