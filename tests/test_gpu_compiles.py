"""The Triton kernels' machine code, for GPUs that are not here. CI takes a sample."""

import os
import subprocess
import sys
from dataclasses import replace
from itertools import cycle, product
from pathlib import Path

import pytest
import torch
from numerics import DTYPES, EVERY, SAMPLE

import qkernels as qk
from qkernels import bench
from qkernels.bench.compiling import compiling, problem_of
from qkernels.kernels.gpu import configs
from qkernels.kernels.gpu.configs import GPUS, Config

pytest.importorskip("triton")

CALLS = {  # M and the shape
    "one token": (1, (8192, 8192)),
    "decode, K past a tile": (16, (1001, 8960)),
    "batch": (64, (4096, 4096)),
    "prefill": (512, (8192, 8192)),
    "long prefill": (8192, (8192, 8192)),
    "gathered": (1, (128, 768, 2048)),
    "grouped": (2048, (128, 768, 2048)),
    "backward": (64, (4096, 4096)),
}


def pytest_generate_tests(metafunc):
    """Each GPU, format, call and type comes up, in turns; with --all-formats, in every pair."""
    if "call" in metafunc.fixturenames:
        if metafunc.config.option.all_formats:
            pairs = [*product(EVERY, CALLS), *product(["int4g128"], [*CALLS] * 21)]
        else:
            pairs = list(zip(SAMPLE * 2, cycle(CALLS)))
        cases = [(*pair, *rest) for pair, *rest in zip(pairs, cycle(GPUS), cycle(DTYPES))]
        metafunc.parametrize(("name", "call", "gpu", "dtype"), cases, ids=str)


def test_compiles_to_sound_code(name, call, gpu, dtype):
    problem, experts = problem_of(qk.get_format(name), dtype, *CALLS[call], topk=8)
    config = configs.default(problem, GPUS[gpu])
    code = compiling(
        gpu, problem, configs.backward(problem) if call == "backward" else config, experts
    ).result()
    assert code.spilled_bytes == code.atomics == 0
    assert code.shared_bytes <= GPUS[gpu].shared_bytes
    assert code.tensor_core_steps or code.config.kernel == "dequantize"
    assert not code.overtakes_tensor_cores
    if code.config.kernel == "decode":  # a thread has 32 weights of a unit
        assert code.weight_load_bits == 32 * min(4, 1 << problem.format.bits.bit_length() - 1)


@pytest.mark.parametrize("m", [1, 16])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_4_bit_decode_loop_keeps_its_budget(m, dtype):
    code = bench.machine_code("int4g128", m, dtype)
    assert code.instructions_per_weight <= 3.3
    assert code.weight_load_bits == 128
    assert not [name for name in code.loop if name.startswith(("STS", "LDG."))], (
        "a wait in the loop"
    )


def test_hopper_prefills_on_its_own_tensor_cores():
    code = bench.machine_code("int4g128", 512, torch.bfloat16)
    assert any(name.startswith("HGMMA") for name in code.loop)
    assert not any(name.startswith("STS") for name in code.loop)


def test_the_gates_can_fail():
    too_wide = bench.machine_code(
        "q8_0", 2048, gpu="sm_80", config=Config("prefill", 512, 64, 64, 4, 1)
    )
    assert too_wide.spilled_bytes > 0
    thin = bench.machine_code("affine1g32", config=Config("decode", 8, 32, 128, 4, 2))
    assert thin.weight_load_bits == 32
    assert thin.instructions_per_weight > 3.3
    racing = "HGMMA.64x128x16.F32 R24, R96, gdesc[UR12] ; WARPGROUP.DEPBAR.LE gsb0, 0x3 ; BRA 0x10"
    assert replace(thin, assembly=racing).overtakes_tensor_cores


def test_the_quick_launch_passes_what_tritons_own_does():
    program = Path(__file__).with_name("recorded_launch.py")
    subprocess.run(
        [sys.executable, program], env=os.environ | {"TRITON_INTERPRET": "0"}, check=True
    )
