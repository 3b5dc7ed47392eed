"""Compiling a kernel for a GPU that is not here, and reading its machine code.

This replaces Triton's driver, so it runs only in a process of its own: see `bench.machine_code`.
"""

import re
import subprocess
from collections import Counter
from dataclasses import replace
from tempfile import NamedTemporaryFile
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from qkernels.kernels.gpu.code import TENSOR_CORE, MachineCode, instructions
from qkernels.kernels.gpu.configs import GPUS, Config, Problem
from qkernels.kernels.gpu.launch import Launch
from qkernels.kernels.gpu.layout import STRIP, TritonLayout
from qkernels.kernels.gpu.plans import plan_for


def compile_for(gpu: str) -> None:
    target = (
        GPUTarget("hip", gpu, 64) if gpu.startswith("gfx") else GPUTarget("cuda", int(gpu[3:]), 32)
    )
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: gpu,  # Triton keeps a target for each device
            get_current_stream=lambda device: 0,
        )
    )


def _compiled(gpu: str, problem: Problem, config: Config, experts: int) -> list[tuple[Config, Any]]:
    """Each kernel that a call launches, the config's own first."""
    compile_for(gpu)
    layout, meta, kernels = TritonLayout(problem.format, STRIP), torch.device("meta"), {}
    plan = plan_for(layout, problem, config, meta, experts, GPUS[gpu])

    def compile(launch: Launch, grid: Any, tensors: Any, *numbers: Any) -> None:
        kernels[launch] = launch.compile(tensors, numbers, _usage)

    width = problem.n if config.kernel == "backward" else problem.k
    x = torch.empty(problem.m, width, dtype=problem.dtype, device=meta)
    ids = None if problem.route == "plain" else x.new_empty(problem.m, 1, dtype=torch.int64)
    with patch.object(Launch, "__call__", compile):
        plan(x, x.new_empty(1, dtype=torch.uint8), ids)
    return [(launch.config, kernels[launch]) for launch in dict.fromkeys([plan.main, *kernels])]


def _main_loop(lines: list[tuple[str, str, str | None]]) -> Counter[str]:
    """From (label, instruction, label jumped to). A kernel without such a loop counts whole."""
    labels = {label: index for index, (label, _, _) in enumerate(lines) if label}
    jumps = ((labels.get(to or "", index), index) for index, (_, _, to) in enumerate(lines))
    loops = [[name for _, name, _ in lines[start : end + 1]] for start, end in jumps if start < end]
    # A wait's retry lies after the kernel's end, and jumps back. That is no loop.
    with_steps = [
        loop for loop in loops if any(map(TENSOR_CORE.match, loop)) and "EXIT" not in loop
    ]
    innermost = sorted(with_steps, key=len)[:1] or [[name for _, name, _ in lines]]
    return Counter(filter(None, innermost[0]))


def dump(kernel: Any, what: str) -> str:
    with NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, what, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _usage(kernel: Any) -> tuple[int, int]:
    """Registers, and bytes of stack."""
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", dump(kernel, "-res-usage"))[0]
    return int(registers), int(stack)


def _nvidia(kernel: Any) -> tuple[int, int, str, Counter[str]]:
    text = dump(kernel, "-sass")
    lines = [
        (hex(at), name, rest.split()[-1] if name.startswith("BRA") else None)
        for at, name, rest in instructions(text)
    ]
    return *_usage(kernel), re.sub(r"\s*/\* 0x\w+ \*/", "", text), _main_loop(lines)


def _amd(kernel: Any) -> tuple[int, int, str, Counter[str]]:
    text = kernel.asm["amdgcn"]
    registers, scratch = (
        int(re.findall(rf"\.{name}:\s+(\d+)", text)[0])
        for name in ("vgpr_count", "private_segment_fixed_size")
    )
    found = re.findall(r"^(?:(\.LBB\w+):|\t([a-z]\w+)(?: (\.LBB\w+))?)", text, re.MULTILINE)
    return registers, scratch, text, _main_loop(found)


def _weight_load_bits(ttgir: str) -> int:
    """The first load of int32 [thread, word] is of the codes' widest plane."""
    layouts = dict(re.findall(r"(#\w+) = #ttg.blocked<\{sizePerThread = \[([\d, ]+)\]", ttgir))
    words = r"tensor<\d+x\d+x(?:!tt\.ptr<i32>|i32), (#\w+)>"
    loads = re.findall(rf"(?:tt\.load|copy_global_to_local|buffer_load).*?{words}", ttgir)
    return 32 * int(layouts.get(loads[0], "1").split(",")[-1]) if loads else 0


def _read(gpu: str, problem: Problem, config: Config, kernel: Any) -> MachineCode:
    is_amd = gpu.startswith("gfx")
    registers, spilled, assembly, loop = (_amd if is_amd else _nvidia)(kernel)
    threads = config.warps * (64 if is_amd or config.in_gluon else 32)  # it has two warpgroups
    return MachineCode(
        *(gpu, problem, config),
        registers,
        spilled,
        kernel.metadata.shared,
        len(re.findall(r"\b(?:ATOMG?|REDG?|\w+_atomic_\w+)\b", assembly)),
        dict(loop.most_common()),
        config.block_n * config.block_k / threads,
        _weight_load_bits(kernel.asm["ttgir"]),
        assembly,
    )


def machine_code(gpu: str, problem: Problem, config: Config, experts: int) -> MachineCode:
    main, *others = (_read(gpu, problem, *one) for one in _compiled(gpu, problem, config, experts))
    return replace(main, others=tuple(others))
