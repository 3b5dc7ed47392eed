"""What is particular to the CPU: instruction sets, threads, memory and cached code."""

import multiprocessing
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest
import torch
from llvmlite import binding
from numerics import MODES, assert_within_bound, kernels_for, laid_out, reference

import qkernels as qk
from qkernels.codegen import jit
from qkernels.codegen.isa import ISAS, Isa, host_isa, supported
from qkernels.codegen.threads import LAUNCHER
from qkernels.codegen.vector import I8
from qkernels.kernels import cpu
from qkernels.kernels.choice import cpu_layout
from qkernels.kernels.cpu import probes
from qkernels.kernels.cpu.dot import DotLayout
from qkernels.kernels.cpu.lut import LutLayout
from qkernels.kernels.cpu.program import generate
from qkernels.kernels.layout import GAP_FROM, Product


class StandIn(Isa):
    """All of the AVX-512 code but its few instructions. A portable look-up compiles too slowly."""

    def lookup(self, table, indices):
        host, indices = host_isa(), indices.view(I8)
        size = 4 * host.lanes
        parts = [host.lookup(table, indices.pick(range(i, i + size))) for i in range(0, 64, size)]
        while len(parts) > 1:
            size *= 2
            parts = [a.pick(range(size), b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]


STAND_INS = [
    StandIn(f"like-{name}", 16, host_isa().features, ISAS[name].fused, 32)
    for name in ("avx512vnni", "avx512")
]
LUT_SAMPLE = ["q1_0", "q2_k", "q3_k", "uint4g128:permuted"]
SLOW_SAMPLE = ["q1_0", "q2_k", "q8_0", "nvfp4", "mxfp8"]


@pytest.mark.parametrize("isa", supported() + STAND_INS, ids=lambda isa: isa.name)
@pytest.mark.parametrize("kernel", ["dot", "lut"])
def test_every_instruction_set(isa, kernel, fmt, request):
    quick = not request.config.option.all_formats
    w = qk.random_weight((270, 768), fmt.removesuffix(":permuted"))
    if kernel not in kernels_for(w.format) or (quick and kernel == "lut" and fmt not in LUT_SAMPLE):
        pytest.skip("not a case for the table lookup")
    if quick and isa.name in ("generic", "like-avx512") and fmt not in SLOW_SAMPLE:
        pytest.skip("portable IR compiles slowly: `make test-all` runs this")
    layout = cpu_layout(w.format, kernel)(w.format, isa.strip)
    plan, data = cpu.launcher(layout, isa).plan, laid_out(w, layout)
    for m in (1, 2, 7, 18):
        for activations in MODES:
            x = torch.randn(m, 768)
            run = plan(Product(x.shape, x.dtype, 270, activations))
            assert_within_bound(run(x, data), x, w, activations)


@pytest.mark.parametrize(
    ("isa", "kind", "instruction"),
    [
        ("avx512vnni", DotLayout, r"vpdpbusd\s.*%zmm"),
        ("avx512vnni", LutLayout, r"vpshufb\s.*%zmm"),
        ("avx512", DotLayout, r"vpmaddubsw\s.*%zmm"),
        ("avxvnni", DotLayout, r"\{vex\}\s+vpdpbusd\s.*%ymm"),
        ("avx2", DotLayout, r"vpmaddubsw\s.*%ymm"),
    ],
)
def test_compiles_to_vector_code_for_other_cpus(isa, kind, instruction):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    isa = ISAS[isa]
    layout = kind(qk.FORMATS["q4_0"], isa.strip)
    module = generate(cpu.scheme_for(layout, isa, False)(layout, isa))
    machine = jit.target_machine(isa, "x86_64-linux-gnu")
    assembly = machine.emit_assembly(jit.optimised(str(module), machine))
    assert len(re.findall(instruction, assembly)) >= 32


@pytest.mark.parametrize("kernel", ["dot", "lut"])
@pytest.mark.parametrize("activations", MODES)
def test_the_same_bits_on_any_threads_from_any_thread(kernel, activations):
    """Two and three threads each prepare all these tokens, and seven share the work."""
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
def test_runs_in_a_forked_child_although_another_thread_was_compiling():
    torch.set_num_threads(2)
    w, x = qk.random_weight((1024, 1024), "q4_0"), torch.randn(2, 1024)
    expected = qk.matmul(x, w)

    def in_the_child():
        run = cpu.launcher(w.layout, host_isa()).plan(Product(x.shape, x.dtype, 1024, "exact"))
        sys.exit(run(x, w.data).tolist() != expected.tolist())

    jit._lock.acquire()
    threading.Timer(0.2, jit._lock.release).start()
    child = multiprocessing.get_context("fork").Process(target=in_the_child, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


WORKER = """
import multiprocessing, sys, torch

def work():
    import qkernels as qk
    from qkernels.codegen.threads import available_threads
    torch.set_num_threads(1)  # torch's own parallel operations hang after a fork
    w = qk.from_ggml(torch.tensor([0, 0x3C] + [0x99] * 16).byte().repeat(1024, 32), "q4_0")
    torch.set_num_threads(2)
    print(set(qk.matmul(torch.ones(1, 1024), w)[0].round().tolist()), available_threads())

if __name__ == "__main__":
    torch.set_num_threads(2)
    torch.ones(2**20).sum()  # starts the pool
    child = multiprocessing.get_context(sys.argv[1]).Process(target=work, daemon=True)
    child.start()
    child.join(60)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.parametrize(("method", "threads"), [("fork", 1), ("spawn", 2)])
def test_runs_in_a_worker_that_is_the_first_to_import_it(method, threads, tmp_path):
    (script := tmp_path / "worker.py").write_text(WORKER)
    output = subprocess.check_output([sys.executable, script, method], text=True)
    assert output == f"{{1024.0}} {threads}\n"


@pytest.mark.parametrize("kernel", ["dot", "lut"])
@pytest.mark.parametrize("strips", [-1, 0, 1])
def test_weights_on_either_side_of_the_size_with_gaps(kernel, strips):
    n = GAP_FROM // (1024 * 9 // 16) // 64 * 64 + 64 * strips
    blocks = qk.random_weight((n, 1024), "q4_0", kernel="triton").to_ggml()
    w, x = qk.from_ggml(blocks, "q4_0", kernel=kernel), torch.randn(2, 1024)
    assert (w.nbytes > blocks.nbytes) == (strips > 0)
    assert torch.equal(w.to_ggml(), blocks)
    assert_within_bound(qk.matmul(x, w), x, w)


@pytest.mark.parametrize(
    ("table", "kinds"),
    [
        ([-3, -1, 0, 100], "Dot Dot"),
        ([-900, -1, 2, 1000], "Words Words"),
        ([-1000, -999.96875, 1 / 32, 1000], "Words Words"),
        ([-1, -0.3, 0, 0.7], "Floats Words"),
    ],
)
def test_a_table_takes_the_narrowest_numbers_that_hold_it(table, kinds, monkeypatch):
    monkeypatch.setitem(qk.FORMATS, "own", None)
    del qk.FORMATS["own"]
    w = qk.random_weight((256, 1024), qk.define_format("own", table))
    chosen = (cpu.scheme_for(w.layout, host_isa(), mode == "exact").__name__ for mode in MODES)
    assert " ".join(chosen) == kinds
    for activations, x in product(MODES, [torch.randn(3, 1024), torch.ones(1, 1024)]):
        assert_within_bound(qk.matmul(x, w, activations=activations), x, w, activations)


def test_a_planned_call_is_checked_again_when_anything_differs():
    w, x = qk.random_weight((8, 64), "q4_0"), torch.randn(2, 64)
    qk.matmul(x, w)
    for other in (x.double(), x.to("meta"), x.view(4, 32)):
        with pytest.raises((TypeError, ValueError)):
            qk.matmul(other, w)
    assert qk.matmul(x.view(1, 2, 64), w).shape == (1, 2, 8)
    assert qk.matmul(x, qk.random_weight((9, 64), "q4_0")).shape == (2, 9)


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
            run = cpu.launcher(w.layout, host_isa()).plan(Product(x.shape, x.dtype, 20, "exact"))
            assert_within_bound(run(x, w.data), x, w)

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
