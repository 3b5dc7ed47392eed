import os
import shutil
import tempfile
from functools import partial
from pathlib import Path

# Idle threads would otherwise spin, on the core that the other test process needs.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported

from in_process import invoke, never_disturbed
from interpreter import mend_interpreter
from numerics import EVERY, SAMPLE

from qkernels.bench import Unsupported
from qkernels.bench.peers import ggml_library as ggml_peer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all-formats", action="store_true", help="every format, not a sample")


def pytest_generate_tests(metafunc):
    """`fmt` is one format for each way of decoding, or with --all-formats every one."""
    if "fmt" in metafunc.fixturenames:
        metafunc.parametrize("fmt", EVERY if metafunc.config.option.all_formats else SAMPLE)
    if "slow_fmt" in metafunc.fixturenames:  # for tests that take a second or more
        every = metafunc.config.option.all_formats
        metafunc.parametrize("slow_fmt", EVERY if every else SAMPLE[::2])


@pytest.fixture(autouse=True)
def _seeded_and_threads_restored():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def _calm(request, monkeypatch):
    if not request.module.__name__.endswith("disturbance"):
        never_disturbed(monkeypatch)


@pytest.fixture(scope="session")
def triton_ready():
    pytest.importorskip("triton")
    if not torch.cuda.is_available():
        mend_interpreter()


@pytest.fixture(scope="session", params=["dot", "lut", "triton"])
def kernel(request):
    if request.param == "triton":
        request.getfixturevalue("triton_ready")
    return request.param


@pytest.fixture
def ggml():
    try:
        ggml_peer.library()
    except Unsupported as reason:
        pytest.skip(str(reason))
    return ggml_peer


@pytest.fixture
def mx():
    return pytest.importorskip("mlx.core")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A checkout's notebooks and params, with no results, as the working directory."""
    root = tmp_path / "a {project}"
    for part in ("notebooks", "params"):
        shutil.copytree(Path(__file__).parents[1] / part, root / part)
    monkeypatch.chdir(root)
    return root


@pytest.fixture(scope="session", autouse=True)
def _own_cpu_lock(tmp_path_factory):
    """Runs wait for each other through a file in the temporary folder. Tests need not."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", folder := str(tmp_path_factory.mktemp("tmp")))
        patch.setattr(tempfile, "tempdir", folder)
        yield


@pytest.fixture
def command(monkeypatch):
    """`qkernels`, with its notebooks and races in this process: a kernel takes seconds to start."""
    return partial(invoke, monkeypatch)
