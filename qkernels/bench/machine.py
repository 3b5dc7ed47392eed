"""The conditions of a measurement: the device, and the versions. Never a host or a user."""

import math
import os
import platform
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path, PurePath

import loky
import psutil
import torch
from llvmlite import binding
from slugify import slugify

from qkernels.codegen.isa import host_isa

PACKAGES = (
    *("qkernels", "torch", "numpy", "llvmlite", "triton", "transformers", "llama-cpp-python"),
    *("onnxruntime", "bitsandbytes", "gemlite", "humming-kernels", "vllm"),
)


@dataclass(frozen=True)
class Machine:
    kind: str
    """"cpu" or "cuda" """
    name: str
    isa: str
    threads: int
    """The physical cores that this process may use, less a Mac's efficiency cores; 0 for a GPU."""
    cache_bytes: int
    """Of the last level, in all; 0 if the system does not say."""

    def __str__(self) -> str:
        return ", ".join([self.name, self.isa] + [f"{self.threads} threads"] * bool(self.threads))

    @property
    def slug(self) -> str:
        return slugify(f"{self.name} {self.isa} {self.threads}t" if self.threads else self.name)

    @property
    def cold_bytes(self) -> int:
        """What must be read between two uses of a weight for it to have left every cache."""
        return max(4 * self.cache_bytes, 2**28)


def _performance_level(name: str) -> int:
    """A fact about an Apple chip's performance cores. Elsewhere, 0."""
    if platform.system() != "Darwin":
        return 0
    query = ["/usr/sbin/sysctl", "-in", f"hw.perflevel0.{name}"]
    return int(subprocess.run(query, capture_output=True, check=False).stdout.strip() or 0)


def _cpu_cache_bytes() -> int:
    if sharing := _performance_level("cpusperl2"):
        return _performance_level("l2cachesize") * -(-_performance_level("physicalcpu") // sharing)
    caches = {
        tuple((index / name).read_text().strip() for name in ("level", "shared_cpu_list", "size"))
        for index in (
            size.parent for size in Path("/sys/devices/system/cpu").glob("cpu*/cache/*/size")
        )
    }
    last = max((level for level, _, _ in caches), default="")
    return sum(int(size.removesuffix("K")) * 1024 for level, _, size in caches if level == last)


@cache
def describe(device: str) -> Machine:
    if device == "cpu":
        # Virtual machines often give a whole family one name; LLVM knows the core's design.
        name = f"{torch.cpu.get_capabilities()['cpu_name']} ({binding.get_host_cpu_name()})"
        threads = loky.cpu_count(only_physical_cores=True)  # within affinity and cgroup quota
        threads = min(threads, _performance_level("physicalcpu") or threads)
        return Machine("cpu", name, host_isa().name, threads, _cpu_cache_bytes())
    gpu = torch.cuda.get_device_properties(device)
    return Machine("cuda", gpu.name, f"sm_{gpu.major}{gpu.minor}", 0, gpu.L2_cache_size)


def free_bytes(device: str) -> int:
    if device != "cpu":
        return torch.cuda.mem_get_info(device)[0]
    return int(min(psutil.virtual_memory().available, _granted_bytes()))


@cache
def _granted_bytes() -> float:
    """The least of Slurm's limit and those of this process's cgroups, if there are any."""
    limits = [int(os.environ.get("SLURM_MEM_PER_NODE") or 0) * 2**20 or math.inf]
    own = PurePath("/")
    with suppress(OSError):
        own /= Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip()
    for group in (own, *own.parents):
        with suppress(OSError, ValueError):  # no such group, or one whose limit is "max"
            limits.append(int(Path(f"/sys/fs/cgroup{group}", "memory.max").read_text()))
    return min(limits)


def check_fits(need: float, device: str, what: str) -> None:
    if need > (free := free_bytes(device)):
        raise ValueError(
            f"{what} needs about {need / 2**30:.3g} GiB of memory on {device}, "
            f"and {free / 2**30:.3g} GiB is free"
        )


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "system": platform.system()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def unseen_gpu() -> str | None:
    """If NVIDIA's driver lists a GPU that torch cannot use: what is wrong, and the fix."""
    if torch.cuda.is_available() or not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    listed = subprocess.run(query, capture_output=True, text=True, check=False)
    if listed.returncode or not listed.stdout.strip():
        return None
    name, _, driver = listed.stdout.splitlines()[0].rpartition(", ")
    release = torch.__version__.partition("+")[0]
    install = (
        f"In this environment, run: python -m pip install --force-reinstall torch=={release} "
        "--index-url https://download.pytorch.org/whl/cuXYZ, with cuXYZ a CUDA version no newer "
        "than the one that nvidia-smi shows (see pytorch.org/get-started)"
    )
    if torch.version.cuda is None:
        cause = f"torch {torch.__version__} was built without CUDA. {install}"
    elif "CUDA_VISIBLE_DEVICES" in os.environ:
        cause = f"CUDA_VISIBLE_DEVICES is {os.environ['CUDA_VISIBLE_DEVICES']!r}. Unset it"
    else:
        cause = f"driver {driver} may be too old for CUDA {torch.version.cuda}. Update it, or: "
        cause += install
    return f"This machine has a GPU ({name}) that torch cannot see: {cause}."
