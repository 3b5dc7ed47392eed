"""Compile the Triton kernel for a GPU that is not here, and read the machine code.

This runs as a program, since a process that interprets Triton cannot also compile it.
"""

import json
import re
import subprocess
import sys
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import qkernels as qk
from qkernels.kernels.gpu.kernel import matmul_kernel
from qkernels.kernels.gpu.launch import options, table_on, tokens_in_tile


def compile_for(arch, name, dtype, m):
    target = GPUTarget("cuda", arch, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: arch,  # Triton keeps a target for each device
            get_current_stream=lambda device: 0,
        )
    )
    w = qk.random_weight((32, 4096), name, kernel="triton")
    x = torch.empty(m, 4096, dtype=dtype)
    chosen = options(w.layout, dtype, tokens_in_tile(m))
    kernel = matmul_kernel.warmup(
        x, w.data, table_on(w.layout, x.device), x, m, 32, 4096, grid=(1,), **chosen
    )
    with NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {
        "case": f"{name} {dtype} M={m}",
        "shared": kernel.metadata.shared,
        "spills": len(re.findall(r"\b(?:STL|LDL)\b", text)),
        "tensor_core_steps": len(re.findall(r"\bHG?MMA\b", text)),
        "atomics": len(re.findall(r"\b(?:ATOMG?|REDG?)\b", text)),
    }


if __name__ == "__main__":
    arch, cases = json.loads(sys.argv[1])
    print(
        json.dumps([compile_for(arch, name, getattr(torch, dtype), m) for name, dtype, m in cases])
    )
