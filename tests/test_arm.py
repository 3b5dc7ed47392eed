"""The Arm code, run under qemu-user. On an Arm machine, `test_cpu.py` runs it natively."""

import re
import shutil
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from llvmlite import binding
from numerics import MODES, assert_within_bound, kernels_for, laid_out

import qkernels as qk
from qkernels.codegen import jit
from qkernels.codegen.isa import ISAS
from qkernels.codegen.vector import I32, I64, POINTER, VOID, call, constant, function
from qkernels.kernels import cpu
from qkernels.kernels.choice import cpu_layout
from qkernels.kernels.cpu.call import pack
from qkernels.kernels.cpu.program import generate

TRIPLE, LIBRARIES = "aarch64-linux-gnu", Path("/usr/aarch64-linux-gnu")
BASE, SIZE = 2**33, 2**20
CORES = {"dotprod": "neoverse-n1", "neon": "cortex-a72"}  # Graviton 2, Raspberry Pi 4
SAMPLES = {
    ("neon", "dot"): ["q2_k", "q6_k", "q8_0", "nvfp4"],
    ("neon", "lut"): ["q3_k"],
    ("dotprod", "lut"): ["q1_0", "q2_k", "uint4g128:permuted"],
}

binding.initialize_all_targets()
binding.initialize_all_asmprinters()


def compiled(scheme):
    """A program that maps its standard input at BASE, and runs the call that stands there."""
    module = generate(scheme)
    with function(module, "_start"):
        read_write, shared_fixed, stdin = (constant(I32, n) for n in (3, 0x11, 0))
        place = (constant(I64, BASE), constant(I64, SIZE))
        block = call("mmap", POINTER, *place, read_write, shared_fixed, stdin, constant(I64, 0))
        call("_exit", VOID, call("main", I64, block).to(I32))
    machine = jit.target_machine(scheme.isa, TRIPLE)
    return machine, jit.optimised(str(module), machine)


def linked(scheme, path):
    machine, module = compiled(scheme)
    path.with_suffix(".o").write_bytes(machine.emit_object(module))
    libc = [LIBRARIES / "lib/libc.so.6", "--dynamic-linker=/lib/ld-linux-aarch64.so.1"]
    search = f"-rpath-link={LIBRARIES}/lib"
    subprocess.run([f"{TRIPLE}-ld", "-o", path, path.with_suffix(".o"), *libc, search], check=True)
    return path


def emulated(program, core, data, n, exact, x):
    memory = np.memmap(program.with_suffix(".bin"), np.uint8, "w+", shape=SIZE)
    at_x, at_w, at_y, (m, k) = 128, SIZE // 4, SIZE * 3 // 4, x.shape
    sizes = (m, 1, 1, x.itemsize, n, k, 14 * exact, 0)
    block = np.frombuffer(pack(BASE + at_x, BASE + at_w, BASE + at_y, 0, *sizes), np.uint8)
    for at, part in ((0, block), (at_x, x.view(torch.uint8).numpy()), (at_w, data.numpy())):
        memory[at : at + part.size] = part.ravel()
    with Path(memory.filename).open("r+b") as file:
        subprocess.run(
            ["qemu-aarch64", "-cpu", core, "-L", LIBRARIES, program], stdin=file, check=True
        )
    return torch.tensor(memory[at_y:][: m * n * x.itemsize]).view(x.dtype).view(m, n)


@pytest.mark.skipif(
    not (shutil.which("qemu-aarch64") and shutil.which(f"{TRIPLE}-ld") and LIBRARIES.exists()),
    reason="needs Debian's qemu-user, binutils-aarch64-linux-gnu and libc6-arm64-cross",
)
@pytest.mark.parametrize("name", CORES)
@pytest.mark.parametrize("kernel", ["dot", "lut"])
def test_results_under_emulation(name, kernel, fmt, tmp_path, request):
    w, isa = qk.random_weight((270, 768), fmt.removesuffix(":permuted")), ISAS[name]
    wanted = request.config.option.all_formats or fmt in SAMPLES.get((name, kernel), [fmt])
    if kernel not in kernels_for(w.format) or not wanted:
        pytest.skip("not a case, or one for `make test-all`")
    layout = cpu_layout(w.format, kernel)(w.format, isa.strip)
    data, kinds = laid_out(w, layout), [cpu.scheme_for(layout, isa, m == "exact") for m in MODES]
    programs = {kind: linked(kind(layout, isa), tmp_path / kind.__name__) for kind in set(kinds)}
    for activations, kind in zip(MODES, kinds, strict=True):
        run = partial(emulated, programs[kind], CORES[name], data, 270, activations == "exact")
        x, half = torch.randn(26, 768), torch.randn(6, 768).bfloat16()
        assert_within_bound(torch.cat([*map(run, x.split([1, 7, 18]))]), x, w, activations)
        assert_within_bound(run(half), half, w, activations)


@pytest.mark.parametrize(
    ("name", "kernel", "instruction"),
    [
        ("q8_0", "dot", r"sdot\s+v\d+\.4s, v\d+\.16b, v\d+\.4b\[\d\]"),
        ("mxfp4", "dot", r"tbl\s+v\d+\.16b"),
        ("q1_0", "lut", r"tbl\s+v\d+\.16b"),
    ],
)
def test_it_uses_the_dot_product_and_table_instructions(name, kernel, instruction):
    fmt, isa = qk.get_format(name), ISAS["dotprod"]
    layout = cpu_layout(fmt, kernel)(fmt, isa.strip)
    machine, module = compiled(cpu.scheme_for(layout, isa, False)(layout, isa))
    assert len(re.findall(instruction, machine.emit_assembly(module))) >= 64
