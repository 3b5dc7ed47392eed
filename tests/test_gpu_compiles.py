"""The Triton kernels' machine code, for GPUs that are not here. CI takes a sample."""

import os
import re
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
from qkernels.kernels.gpu import costs, tilings
from qkernels.kernels.gpu.code import instructions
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
    every = metafunc.config.option.all_formats
    if "heavy" in metafunc.fixturenames:
        metafunc.parametrize("heavy", EVERY if every else ["q2_k", "int3g128"])
    if "call" in metafunc.fixturenames:
        if every:
            pairs = [*product(EVERY, CALLS), *product(["int4g128"], [*CALLS] * 21)]
        else:
            pairs = list(zip(SAMPLE + SAMPLE[:7], cycle(CALLS)))
        cases = [(*pair, *rest) for pair, *rest in zip(pairs, cycle(GPUS), cycle(DTYPES))]
        metafunc.parametrize(("name", "call", "gpu", "dtype"), cases, ids=str)


def assert_sound(code):
    assert code.fault(GPUS[code.gpu]) == ""
    for one in (code, *code.others):
        assert one.atomics == 0
        assert GPUS[code.gpu].amd or one.registers <= one.config.registers
    if code.gpu == "sm_90":  # whose multiprocessor has 228 KiB, and keeps one for each program
        assert (code.shared_bytes + 1024) * code.config.resident <= 228 * 1024


def test_compiles_to_sound_code(name, call, gpu, dtype):
    problem, experts = problem_of(qk.get_format(name), dtype, *CALLS[call], topk=8)
    config = tilings.default(problem, GPUS[gpu])
    code = compiling(
        gpu, problem, tilings.backward(problem) if call == "backward" else config, experts
    ).result()
    assert_sound(code)
    assert code.tensor_core_steps or code.config.kernel == "dequantize"
    if code.config.kernel == "decode" and not GPUS[gpu].amd:  # a thread has 32 weights of a unit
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


def on_an_h100(name, m, dtype=torch.bfloat16, activations="exact", shape=(8192, 8192)):
    problem, _ = problem_of(qk.get_format(name), dtype, m, shape, activations=activations)
    return problem, tilings.experimental(problem, GPUS["sm_90"])


def count(code, prefix):
    return sum(times for name, times in code.loop.items() if name.startswith(prefix))


def test_two_prefill_programs_fit_a_multiprocessor(heavy):
    problem, _ = on_an_h100(heavy, 256, DTYPES[2 - len(heavy) % 2])
    config = tilings.tiled(problem, GPUS["sm_90"], 128, 128)._replace(splits=2)
    assert_sound(code := compiling("sm_90", problem, config).result())
    assert code.registers <= 128
    assert code.instructions_per_weight == pytest.approx(
        costs.unpacking_instructions(problem), 0.35
    )


def test_3_bits_unpack_nearly_as_cheaply_as_4():
    three, four = (bench.machine_code(name) for name in ("int3g128", "int4g128"))
    assert three.instructions_per_weight <= four.instructions_per_weight + 0.5


def assert_a_sound_hopper_kernel(code):
    assert_sound(code)
    steps = [line for line in instructions(code.assembly) if "GMMA" in line[1]]
    assert all(re.match(r"R\d+, R\d+, gdesc", operands) for *_, operands in steps)
    assert count(code, ("STS", "LDG", "LDL", "STL")) == 0
    # Short of registers, the assembler would wait after every step.
    assert count(code, "WARPGROUP.DEPBAR") == (3 if code.config.rounds_tokens else 1)
    assert code.tensor_core_steps == (16 if code.config.rounds_tokens else 8)
    # Each warp waits for its own steps, so all must meet before one thread frees the buffer.
    names = " ".join(
        name for _, name, _ in instructions(code.assembly) if "BAR" in name or "SYNCS.A" in name
    )
    assert len(re.findall(r"WARPGROUP.DEPBAR\S* (?:BAR.SYNC\S* )+SYNCS.ARRIVE", names)) == 2
    assert "UTMALDG" in code.assembly
    assert code.config.stages >= 2


def test_the_hopper_kernel_compiles_to_sound_code(heavy):
    shape = (8192, 8192) if len(heavy) % 2 else (1001, 8192 + qk.get_format(heavy).block)
    problem, found = on_an_h100(heavy, 256, DTYPES[1 + len(heavy) % 2], shape=shape)
    assert_a_sound_hopper_kernel(compiling("sm_90", problem, found[0]).result())


@pytest.mark.parametrize(("activations", "budget"), [("exact", 3), ("int8-token", 5.7)])
def test_the_hopper_kernel_leaves_the_tensor_cores_time(activations, budget):
    """They are busy for as long as 8 instructions a weight take to issue, or in int8 as 12."""
    problem, found = on_an_h100("int4g128", 2048, activations=activations)
    assert_a_sound_hopper_kernel(code := compiling("sm_90", problem, found[0]).result())
    assert code.config.rounds_tokens == (activations != "exact")
    assert code.instructions_per_weight <= budget


@pytest.mark.parametrize(("name", "budget"), [("int2g128", 1.1), ("iq4_xs", 3)])
def test_integer_decoding_keeps_its_budget(name, budget):
    problem, found = on_an_h100(name, 1)
    config = next(config for config in found if config.digits)
    assert_sound(code := compiling("sm_90", problem, config).result())
    assert count(code, "IMMA") == code.tensor_core_steps == code.weights / 16
    assert count(code, ("STS", "LDG.")) == 0
    assert code.instructions_per_weight <= budget
    assert code.assembly.index("UBLKPF") < code.assembly.index("ACQBULK"), "it prefetches too late"


@pytest.mark.parametrize("gpu", ["sm_90", "sm_86"])
def test_int8_tokens_meet_on_integer_tensor_cores(gpu):
    code = bench.machine_code("q4_0", 2048, torch.bfloat16, gpu=gpu, activations="int8-token")
    assert_sound(code)
    assert count(code, ("IGMMA", "IMMA")) == code.tensor_core_steps > 0


def test_the_gates_can_fail():
    too_wide = bench.machine_code(
        "q8_0", 2048, gpu="sm_80", config=Config("prefill", 512, 64, 64, 4, 1)
    )
    assert too_wide.spilled_bytes > 0
    thin = bench.machine_code("affine1g32", config=Config("decode", 8, 32, 128, 4, 2))
    assert thin.weight_load_bits == 32
    assert thin.instructions_per_weight > 3.3
    mma = "HGMMA.64x128x16.F32 R24, R96, gdesc[UR12], R24, gsb0"
    wait = "WARPGROUP.DEPBAR.LE gsb0, 0x0"
    for lines, racing in [
        ([mma, "LOP3.LUT R100, R96, 0xf, RZ", wait, "LOP3.LUT R97, R4, 0xf, RZ", "BRA 0x0"], False),
        ([mma, "LOP3.LUT R99, R4, 0xf, RZ", wait], True),
        ([mma, "@P0 LDS.128 R84, [R2]", wait], True),
        ([mma, "SHFL.IDX PT, R97, R3, R4, 0x1f", wait], True),
        ([mma, "WARPGROUP.DEPBAR.LE gsb0, 0x3", "BRA 0x0"], True),
    ]:
        assembly = "".join(f"/*{16 * i:04x}*/ {line} ;\n" for i, line in enumerate(lines))
        assert replace(thin, assembly=assembly).overtakes_tensor_cores == racing, lines


def test_the_quick_launch_passes_what_tritons_own_does():
    program = Path(__file__).with_name("recorded_launch.py")
    subprocess.run(
        [sys.executable, program], env=os.environ | {"TRITON_INTERPRET": "0"}, check=True
    )
