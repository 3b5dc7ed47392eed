"""The package away from its checkout, and on machines unlike this one."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import in_process
import nbformat
import pytest
import torch
from torch._subclasses import FakeTensorMode

import qkernels as qk
from qkernels.bench import Unsupported, machine
from qkernels.bench.peers.ggml_library import check_build
from qkernels.runner import doctor

ROOT = Path(__file__).parents[1]


def python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_a_wheel_brings_the_notebooks_and_init_overwrites_nothing(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site := tmp_path / "site")
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"qkernels"}
    (edited := tmp_path / "my lab/params/fusion.yaml").parent.mkdir(parents=True)
    edited.write_text("seed: 3")
    code = "import qkernels.runner.__main__ as entry; print(entry.__file__); entry.main()"
    run = python(code, "init", "my lab", cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert run.stdout.startswith(str(site))
    assert f"kept your {Path('my lab/params/fusion.yaml')}" in run.stderr
    assert edited.read_text() == "seed: 3"
    for pattern in ("notebooks/*.ipynb", "params/**/*.yaml", "docs/*.md"):
        ours, theirs = (
            {p.relative_to(r) for p in r.glob(pattern)} for r in (ROOT, edited.parents[1])
        )
        assert ours == theirs


def test_the_base_install_has_the_kernels_and_the_doctor_and_no_triton():
    absent = ["triton", "transformers", "pandas", "typer", "pydantic", "loky", "psutil", "IPython"]
    code = f"""
import sys
sys.modules.update(dict.fromkeys({absent}))
import torch, qkernels as qk
from qkernels.runner.__main__ import main
layer = qk.quantize_model(torch.nn.Linear(64, 8), "q4_0")
print(layer(torch.ones(64)).shape)
for sys.argv[1:] in (["doctor"], ["figures"]):
    main()
"""
    run = python(code)
    assert re.search(
        r"(?s)Size\(\[8\]\).*instructions .*the lab +missing. Run: .*\[lab\]", run.stdout
    )
    assert run.returncode == 2
    assert re.fullmatch(r"error: this needs the lab's \w+. Run: .*pip install.*\n", run.stderr)


def test_the_doctor_says_how_to_get_each_missing_peer(command, monkeypatch):
    assert machine.describe("cpu").slug in command("doctor").stdout
    monkeypatch.setattr(doctor, "_version", lambda _: None)
    said = command("doctor").stdout
    for name in ("llama.cpp", "ONNX Runtime", "bitsandbytes", "GemLite", "Humming", "Marlin"):
        assert re.search(f"{name} +missing.*pip install", said)
    assert "--no-binary llama-cpp-python" in said


@pytest.mark.parametrize("name", ["your_kernel", "kernel_code"])
def test_without_triton_a_notebook_skips_its_triton_cells(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    notebook, names = nbformat.read(ROOT / f"notebooks/{name}.ipynb", 4), {}
    in_process.execute(notebook, {"shapes": ["64x64"], "tokens": [1], "cache": "hot"}, names=names)
    assert names["on_cpu"].passed if name == "your_kernel" else not names["codes"]


def test_a_mac_times_on_its_performance_cores(monkeypatch):
    facts = {"physicalcpu": 8, "cpusperl2": 4, "l2cachesize": 12 * 2**20}

    def sysctl(query, **_):
        return SimpleNamespace(stdout=b"%d\n" % facts[query[-1].removeprefix("hw.perflevel0.")])

    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr("loky.cpu_count", lambda **_: 10)
    monkeypatch.setattr("subprocess.run", sysctl)
    mac = machine.describe.__wrapped__("cpu")
    assert (mac.threads, mac.cache_bytes) == (8, 24 * 2**20)


def test_an_mps_tensor_gets_a_clear_error():
    w = qk.random_weight((8, 32), "q4_0")
    x = torch._subclasses.FakeTensor(
        FakeTensorMode(), torch.empty(8, 32, device="meta"), torch.device("mps:0")
    )
    for call in (lambda: qk.matmul(x, w), lambda: qk.quantize(x, "q4_0"), lambda: w.to("mps")):
        with pytest.raises(ValueError, match=r"not on mps.*\.cpu\(\)"):
            call()


def test_a_ggml_for_another_cpu_is_not_used():
    zen3 = {"avx2": True, "fma3": True, "avx512_f": False, "avx512_vnni": False}
    check_build(["avx2", "fma"], zen3)
    with pytest.raises(Unsupported, match="another CPU: it needs avx512;"):
        check_build(["avx2", "fma", "avx512"], zen3)
    with pytest.raises(Unsupported, match="another CPU: it lacks avx512;"):
        check_build(["avx2", "fma"], zen3 | {"avx512_f": True})


def test_without_a_gpu_its_race_is_a_skip_with_the_reason(project):
    run = "import papermill; papermill.execute_notebook('notebooks/gpu_race.ipynb', None)"
    hidden = {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    assert python(run, env=os.environ | hidden).returncode == 0
    (results,) = Path("outputs").glob("*/gpu_race/results.json")
    assert "does not run on cpu" in results.read_text()
