"""The GPU peers: their routing, rounding and refusals anywhere, and their results on a GPU."""

from importlib import metadata

import pytest
import torch

from qkernels import random_weight
from qkernels.bench import Unsupported
from qkernels.bench.peers import gemlite, humming, marlin, pytorch

PEERS = {c.name: c for module in (gemlite, humming, marlin, pytorch) for c in module.CONTENDERS}
PACKAGES = {
    "humming": "humming-kernels",
    "humming-w4a8": "humming-kernels",
    "gemlite": "gemlite",
    "marlin": "vllm",
    "machete": "vllm",
    "torch-int8": "torch",
    "torch-fp8": "torch",
}
NMSE = {"humming-w4a8": 2e-4, "torch-int8": 4e-4, "torch-fp8": 2e-3}
"""Of those that round x. The others may lose 1e-4 by rounding scales and sums to bfloat16."""
HALVES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
on_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")


def assert_close(name, y, x, expected):
    assert (y.shape, y.dtype) == (expected.shape, x.dtype)
    errors = (y - expected).square().sum(-1) / expected.square().sum(-1)
    assert errors.mean() < NMSE.get(name, 1e-4)


@pytest.mark.parametrize(
    ("tokens", "topk", "count", "block_m"),
    [(1, 1, 1, 8), (1, 4, 40, 8), (16, 1, 1, 16), (37, 2, 5, 24), (3, 1, 2, 256), (2100, 2, 3, 64)],
)
@pytest.mark.usefixtures("triton_ready")
def test_each_experts_pairs_fill_whole_blocks(tokens, topk, count, block_m):
    from qkernels.bench.peers.expert_blocks import expert_blocks

    experts = torch.rand(tokens, count).topk(topk).indices.to(DEVICE)
    ids, expected_pairs, expected_owners = experts.flatten().tolist(), [], []
    for expert in range(count):
        own = [pair for pair, chosen in enumerate(ids) if chosen == expert]
        own += [len(ids)] * (-len(own) % block_m)
        expected_pairs += own
        expected_owners += [expert] * (len(own) // block_m)
    pairs, owners, total = expert_blocks(experts, count, block_m)
    assert {pairs.dtype, owners.dtype, total.dtype} == {torch.int32}
    assert pairs[: total.item()].tolist() == expected_pairs
    assert owners[: total.item() // block_m].tolist() == expected_owners


@HALVES
@pytest.mark.parametrize("m", [3, 17])
@pytest.mark.parametrize("name", ["torch-int8", "torch-fp8"])
def test_eight_bit_matmuls_scale_each_token_by_itself(name, m, dtype):
    if name == "torch-fp8" and torch.__version__ < "2.12":
        pytest.skip("this torch has a scale for each row only on a GPU")
    w = random_weight((64, 256), "int4g128")
    x = (torch.randn(m, 256) * torch.logspace(-2, 2, m)[:, None]).to(dtype)
    x[1] = 0
    call = PEERS[name].prepared(w, dtype)
    y, expected = call.clone()(x), x.double() @ w.dequantize().double().T
    assert call.nbytes == 64 * (256 + 4)
    assert not y[1].any()
    assert_close(name, y[::2], x, expected[::2])


def test_int8_matmul_gets_the_rows_that_a_gpu_needs(monkeypatch):
    rows, int_mm = [], torch._int_mm
    monkeypatch.setattr(torch, "_int_mm", lambda a, b: rows.append(len(a)) or int_mm(a, b))
    call = PEERS["torch-int8"].prepared(random_weight((8, 32), "q4_0"), torch.half)
    assert [len(call(torch.ones(m, 32).half())) for m in (1, 16, 17)] == [1, 16, 17]
    assert rows == [32, 32, 17]


@pytest.mark.parametrize(
    ("name", "shape", "key", "reason"),
    [
        ("torch-int8", (12, 128), "q4_0", "multiples of 8"),
        ("torch-fp8", (24, 128), "q4_0", "multiples of 16"),
        ("humming", (2, 80, 128), "uint4g64", "multiple of 32"),
        ("humming-w4a8", (64, 128), "q4_1", "a whole zero point"),
        ("marlin", (128, 128), "int3g128", "integers of 4, 8 bits"),
        ("machete", (128, 128), "nf4", "integers of 4, 8 bits"),
    ],
)
def test_refusals_say_why(name, shape, key, reason):
    with pytest.raises(Unsupported, match=reason):
        PEERS[name].prepared(random_weight(shape, key), torch.half)


def test_gemlite_is_never_named_for_a_tuning_that_it_lacks(monkeypatch):
    monkeypatch.setattr(gemlite, "_MODES", {"fast"})
    with pytest.raises(Unsupported, match="one way for a whole process"):
        gemlite.FULLY_TUNED.prepared(random_weight((64, 128), "int4g128"), torch.half)


def prepared(name, w, dtype):
    """Only a missing library or a GPU that is too old or new may skip a test."""
    try:
        metadata.version(PACKAGES[name])
    except metadata.PackageNotFoundError:
        pytest.skip(f"needs {PACKAGES[name]}")
    gpu = torch.cuda.get_device_capability()
    if (name == "machete" and gpu != (9, 0)) or (name == "torch-fp8" and gpu < (8, 9)):
        pytest.skip("needs another GPU")
    return PEERS[name].prepared(w, dtype).clone()


def replayed(call, x, **experts):
    """The last of several calls in a CUDA graph, which is how a race times them."""
    call(x, **experts)
    graph, captured = torch.cuda.CUDAGraph(), torch.zeros_like(x)
    with torch.cuda.graph(graph):
        for _ in range(3):
            y = call(captured, **experts)
    captured.copy_(x)
    graph.replay()
    return y


@on_gpu
@pytest.mark.parametrize(
    ("key", "dtype"), [("int4g128", torch.bfloat16), ("uint4g64", torch.half)], ids=str
)
@pytest.mark.parametrize("name", PACKAGES)
def test_matrices_on_a_gpu(name, key, dtype):
    w = random_weight((512, 1024), key).to("cuda")
    call = prepared(name, w, dtype)
    for m in (1, 80):
        x = torch.randn(m, 1024, dtype=dtype, device="cuda")
        assert_close(name, replayed(call, x), x, x.double() @ w.dequantize().double().T)


@on_gpu
@pytest.mark.parametrize(
    ("key", "dtype"), [("int4g128", torch.bfloat16), ("uint4g64", torch.half)], ids=str
)
@pytest.mark.parametrize("name", ["humming", "humming-w4a8"])
def test_stacks_on_a_gpu(name, key, dtype):
    w = random_weight((6, 320, 512), key).to("cuda")
    call, dense = prepared(name, w, dtype), w.dequantize().double()
    for shape in ((1, 512), (70, 512), (70, 2, 512)):
        x = torch.randn(shape, dtype=dtype, device="cuda")
        experts = torch.rand(len(x), 6, device="cuda").topk(2).indices
        expected = (dense[experts] @ x.double().view(len(x), -1, 512, 1)).squeeze(-1)
        assert_close(name, replayed(call, x, experts=experts), x, expected)
