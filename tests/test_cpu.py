"""What is particular to the CPU: instruction sets, threads, memory and cached code."""

import multiprocessing
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from llvmlite import binding
from numerics import MODES, assert_within_bound, kernels_for, reference

import qkernels as qk
from qkernels.codegen import jit
from qkernels.codegen.isa import ISAS, Isa, host_isa, supported
from qkernels.codegen.threads import LAUNCHER
from qkernels.kernels import cpu
from qkernels.kernels.choice import cpu_layout
from qkernels.kernels.cpu import probes
from qkernels.kernels.cpu.dot import DotLayout
from qkernels.kernels.cpu.lut import LutLayout
from qkernels.kernels.cpu.program import generate

# All of the AVX-512 code but its few instructions, which these state in portable IR.
STAND_INS = [Isa("like-avx512vnni", 16, fused=True), Isa("like-avx512", 16)]
LUT_SAMPLE = ["q1_0", "q2_k", "q3_k", "uint4g128:permuted"]
SLOW_SAMPLE = ["q1_0", "q2_k", "q8_0", "nvfp4", "mxfp8"]


def laid_out(w, layout):
    data = torch.empty(1, layout.nbytes(*w.shape), dtype=torch.uint8)
    band = slice(0, w.shape[0])
    layout.pack(w.rows(0, band), data[0], band)
    return data


@pytest.mark.parametrize("isa", supported() + STAND_INS, ids=lambda isa: isa.name)
@pytest.mark.parametrize("kernel", ["dot", "lut"])
def test_every_instruction_set(isa, kernel, fmt, request):
    quick = not request.config.option.all_formats
    w = qk.random_weight((150, 768), fmt.removesuffix(":permuted"))
    if kernel not in kernels_for(w.format) or (quick and kernel == "lut" and fmt not in LUT_SAMPLE):
        pytest.skip("not a case for the table lookup")
    if quick and not isa.features and isa.name != "like-avx512vnni" and fmt not in SLOW_SAMPLE:
        pytest.skip("portable IR compiles slowly: `make test-all` runs this")
    layout = cpu_layout(w.format, kernel)(w.format, isa.strip)
    run, data = cpu.launcher(layout, isa).matmul, laid_out(w, layout)
    for m in (2, 3, 9):
        for activations in MODES:
            x = torch.randn(m, 768)
            assert_within_bound(run(x, data, 150, activations == "exact"), x, w, activations)


@pytest.mark.parametrize(
    ("isa", "triple", "kind", "instruction"),
    [
        ("avx512vnni", "x86_64-linux-gnu", DotLayout, r"vpdpbusd\s.*%zmm"),
        ("avx512vnni", "x86_64-linux-gnu", LutLayout, r"vpshufb\s.*%zmm"),
        ("avx512", "x86_64-linux-gnu", DotLayout, r"vpmaddubsw\s.*%zmm"),
        ("avxvnni", "x86_64-linux-gnu", DotLayout, r"\{vex\}\s+vpdpbusd\s.*%ymm"),
        ("avx2", "x86_64-linux-gnu", DotLayout, r"vpmaddubsw\s.*%ymm"),
        ("generic", "aarch64-linux-gnu", DotLayout, r"mla\s+v\d+\.8h"),
        ("generic", "aarch64-linux-gnu", LutLayout, r"tbl\s+v\d+\.16b"),
    ],
)
def test_compiles_to_vector_code_for_other_cpus(isa, triple, kind, instruction):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    isa = ISAS[isa]
    module = generate(cpu.scheme_for(kind(qk.FORMATS["q4_0"], isa.strip), isa))
    machine = jit.target_machine(isa, triple)
    assembly = machine.emit_assembly(jit.optimised(str(module), machine))
    assert len(re.findall(instruction, assembly)) >= 32


@pytest.mark.parametrize("kernel", ["dot", "lut"])
@pytest.mark.parametrize("activations", MODES)
def test_the_same_bits_on_any_threads_from_any_thread(kernel, activations):
    w, x = qk.random_weight((1001, 1024), "q4_0", kernel=kernel), torch.randn(37, 1024)
    torch.set_num_threads(1)
    expected = qk.matmul(x, w, activations=activations)
    for threads in (2, 3, 7):
        torch.set_num_threads(threads)
        with ThreadPoolExecutor(4) as pool:
            results = pool.map(lambda _: qk.matmul(x, w, activations=activations), range(32))
            assert all(torch.equal(y, expected) for y in results)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_runs_in_a_forked_child():
    torch.set_num_threads(2)
    w, x = qk.random_weight((1024, 1024), "q4_0"), torch.randn(2, 1024)
    expected = qk.matmul(x, w)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(qk.matmul(x, w).tolist() != expected.tolist()), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize("kernel", ["dot", "lut"])
@pytest.mark.parametrize("n", [1, 17, 1001])
def test_nothing_is_written_outside_the_output(kernel, n, monkeypatch):
    w, x = qk.random_weight((n, 96), "q4_0", kernel=kernel), torch.randn(5, 96)
    memory = torch.full((5 * n + 256,), 7.0)
    monkeypatch.setattr(x, "new_empty", lambda *shape: memory[128:-128].view(shape))
    assert_within_bound(qk.matmul(x, w), x, w)
    assert memory[:128].eq(7).all()
    assert memory[-128:].eq(7).all()
    assert memory[128:-128].ne(7).all()


@pytest.mark.parametrize("name", ["q4_0", "nvfp4"])
def test_offsets_past_2_to_the_31(name):
    """The zeros are never written, so they take no memory."""
    n, k, last = 2**19 + 2**10, 8192, qk.random_weight((64, 8192), name)
    data = torch.from_numpy(np.zeros((1, last.layout.nbytes(n, k)), np.uint8))
    assert data.nbytes > 2**31
    last.layout.pack(last.rows(0, slice(0, 64)), data[0], slice(n - 64, n))
    x = torch.randn(1, k)
    y = qk.matmul(x, qk.QuantizedWeight(data, last.layout, (n, k)))
    torch.testing.assert_close(y[:, -64:].double(), reference(x, last), rtol=0, atol=1e-3)
    assert not y[:, :-64].any()


def test_the_cache_tells_formats_apart_and_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("QKERNELS_CACHE", str(tmp_path))
    weights, x = [qk.random_weight((20, 128), f"int4g{g}") for g in (32, 128)], torch.randn(1, 128)

    def load_and_check():
        for w in weights:
            assert_within_bound(
                cpu.launcher(w.layout, host_isa()).matmul(x, w.data, 20, True), x, w
            )

    load_and_check()
    files = {file: file.read_bytes() for file in tmp_path.iterdir()}
    assert len(files) == 2
    with monkeypatch.context() as patch:
        patch.setattr(jit, "optimised", None)
        load_and_check()
    for file, content in files.items():
        file.write_bytes(content[:-100])
    load_and_check()
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == files
    monkeypatch.setenv("QKERNELS_CACHE", str(next(iter(files)) / "not a folder"))
    load_and_check()


@pytest.mark.parametrize("streams", [1, 4, 8])
def test_the_bandwidth_probe_reads_every_byte(streams):
    data = torch.randint(100, (3, probes.PIECE // 4), dtype=torch.int32)
    totals = torch.zeros(3, dtype=torch.int32)
    probes.reader(host_isa(), streams)(data.data_ptr(), totals.data_ptr(), 3, 1, LAUNCHER)
    assert totals.tolist() == data.sum(1).tolist()


def test_bfloat16_results_round_as_torch_does():
    w, x = qk.random_weight((1001, 256), "q4_0"), torch.randn(40, 256).bfloat16()
    x[1, 0], x[2] = torch.nan, x[2] * 1e38
    ours, wide = (qk.matmul(t, w, activations="int8") for t in (x, x.float()))
    torch.testing.assert_close(ours, wide.bfloat16(), rtol=0, atol=0, equal_nan=True)
