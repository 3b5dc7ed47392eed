"""What this machine has, and how to get what it lacks. This needs only the base install."""

import json
import platform
import shlex
import shutil
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import torch

from qkernels.codegen.isa import host_isa, supported
from qkernels.codegen.threads import LAUNCHER

_PEERS = {  # the package of each, and its extra
    "llama.cpp": ("llama-cpp-python", "peers"),
    "ONNX Runtime": ("onnxruntime", "onnx"),
}
_GPU_PEERS = {"bitsandbytes": "bitsandbytes", "GemLite": "gemlite", "Humming": "humming-kernels"}
_PIP = f"{shlex.quote(sys.executable)} -m pip install"


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _requirements(extra: str) -> list[str]:
    lines = (line.partition(";") for line in metadata.requires("qkernels") or ())
    return [name.strip() for name, _, marker in lines if f"extra == '{extra}'" in marker]


def how_to_get(extra: str) -> str:
    """By where qkernels came from. It is not on PyPI, where its name may be a stranger's."""
    origin = json.loads(metadata.distribution("qkernels").read_text("direct_url.json") or "{}")
    url = urlsplit(origin.get("url", ""))
    if "dir_info" in origin and Path(folder := url2pathname(url.path)).is_dir():
        editable = "--editable " * origin["dir_info"].get("editable", False)
        return f"{_PIP} {editable}{shlex.quote(f'{folder}[{extra}]')}"
    return f"{_PIP} {shlex.join(_requirements(extra))}"


def _hardware(lab: bool) -> Iterator[tuple[str, str]]:
    best, cpu = host_isa(), torch.cpu.get_capabilities()["cpu_name"]
    yield "system", f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    yield "qkernels", f"{_version('qkernels')}, torch {torch.__version__}"
    pool = f"torch has {torch.get_num_threads()} threads"
    yield "CPU", f"{cpu}; {pool if LAUNCHER else 'torch has no OpenMP, so kernels use one thread'}"
    yield "instructions", f"{best.name}, of {', '.join(isa.name for isa in supported())}"
    gpus, unseen = map(torch.cuda.get_device_properties, range(torch.cuda.device_count())), None
    for number, gpu in enumerate(gpus):
        old = "; too old for our kernels, which need sm_80" * (gpu.major < 8)
        size = f"{gpu.total_memory >> 30} GiB"
        yield f"cuda:{number}", f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {size}{old}"
    if lab:
        from qkernels.bench.machine import describe, free_bytes, unseen_gpu

        here, unseen = describe("cpu"), unseen_gpu()
        room = f"{here.cache_bytes >> 20} MiB of cache and {free_bytes('cpu') >> 30} GiB free"
        yield "timing", f"on {here.threads} cores, with {room}; results go to outputs/{here.slug}"
    if not torch.cuda.is_available():
        apple = ". Apple's is not used: keep tensors on the CPU" * torch.backends.mps.is_available()
        yield "GPU", unseen or f"none{apple}"


def _ggml(lab: bool) -> str | None:
    """What is wrong with the installed build."""
    if not lab:
        return None
    from qkernels.bench.contender import Unsupported
    from qkernels.bench.peers.ggml_library import library

    try:
        library()
    except Unsupported as reason:
        return str(reason).partition(";")[0]
    return None


def _software(lab: bool) -> Iterator[tuple[str, str]]:
    yield "the lab", "installed" if lab else f"missing. Run: {how_to_get('lab')}"
    if triton := _version("triton"):
        yield "Triton", triton
    elif sys.platform == "linux":
        yield "Triton", f"missing, so Triton kernels are skipped. Run: {how_to_get('triton')}"
    else:
        yield "Triton", "not made for this system, so Triton kernels are skipped"
    for name, (package, extra) in _PEERS.items():
        found = _version(package)
        fault = "missing" if not found else _ggml(lab) if extra == "peers" else None
        build = f"{_PIP} --force-reinstall --no-deps --no-cache-dir" if found else _PIP
        way = f"{build} --no-binary {package} {package}" if extra == "peers" else how_to_get(extra)
        needs = "With a C++ compiler, on this CPU, run" if extra == "peers" else "Run"
        yield name, f"{fault}. {needs}: {way}" if fault else f"{package} {found}"
    gpu = "" if torch.cuda.is_available() else "; it needs a GPU"
    for name, package in _GPU_PEERS.items():
        yield name, _version(package) or f"missing{gpu}. Run: {_PIP} {package}"
    for name in ("Marlin", "Machete"):
        yield name, _version("vllm") or f"missing{gpu}. It comes with vLLM. Run: {_PIP} vllm"
    yield "Slurm", "found" if shutil.which("sbatch") else "no sbatch here; only clusters need it"


def findings(lab: bool) -> str:
    return "\n".join(f"{name:14}{said}" for name, said in [*_hardware(lab), *_software(lab)])
