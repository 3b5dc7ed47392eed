"""`matmul` as a citizen of torch."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from numerics import DTYPES, MODES, nmse
from torch.fx.experimental.proxy_tensor import make_fx

import qkernels as qk


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activations", MODES)
def test_the_gradient_is_that_of_the_dense_product(dtype, activations):
    w = qk.random_weight((200, 8192), "q3_k")
    x, grad = torch.randn(2, 3, 8192).to(dtype).requires_grad_(), torch.randn(2, 3, 200).to(dtype)
    qk.matmul(x, w, activations=activations).backward(grad)
    expected = grad.double() @ w.dequantize().double()
    assert nmse(x.grad, expected) <= max(1e-12, torch.finfo(dtype).eps ** 2)


@pytest.mark.parametrize("name", ["nvfp4", "uint4g32:bfloat16:permuted"])
def test_the_op_and_its_gradient_know_a_formats_variants(name):
    w, x = qk.random_weight((40, 128), name), torch.randn(3, 128, requires_grad=True)
    y = qk.matmul(x, w)
    y.sum().backward()
    assert torch.equal(y, qk.matmul(x.detach(), w))
    assert nmse(x.grad, w.dequantize().double().sum(0).expand_as(x)) < 1e-12


def test_the_op_is_registered_soundly():
    w, x = qk.random_weight((40, 64), "q4_0"), torch.randn(3, 64, requires_grad=True)
    report = torch.library.opcheck(
        torch.ops.qkernels.matmul, (x, w.data, "q4_0", "dot", "dot", 40, True)
    )
    assert set(report.values()) == {"SUCCESS"}


def test_the_op_refuses_bytes_of_another_shape():
    w = qk.random_weight((40, 64), "q4_0")
    with pytest.raises(ValueError, match="not a 40x128 q4_0 weight"):
        torch.ops.qkernels.matmul(torch.ones(1, 128), w.data, "q4_0", "dot", "dot", 40, True)


def test_compiles_to_one_graph_for_any_weight_and_batch():
    def layer(x, w):
        return qk.matmul(x * 2, w, activations="int8").relu()

    compiled = torch.compile(layer, fullgraph=True)
    for name, m in [("q4_0", 3), ("q4_0", 5), ("q1_0", 5), ("uint4g32:bfloat16:permuted", 5)]:
        w, x = qk.random_weight((40, 128), name), torch.randn(m, 128, requires_grad=True)
        ours, eager = compiled(x, w), layer(x, w)
        assert torch.equal(ours, eager)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, eager)))


def test_a_trace_does_not_bake_in_its_example():
    w, x = qk.random_weight((40, 64), "q4_0"), torch.randn(3, 64)
    traced = make_fx(lambda x: qk.matmul(x, w))(torch.zeros(3, 64))
    assert torch.equal(traced(x), qk.matmul(x, w))


def test_vmap():
    w, x = qk.random_weight((40, 64), "q4_0"), torch.randn(3, 5, 64)
    mapped = torch.vmap(lambda row: qk.matmul(row, w), in_dims=1, out_dims=1)(x)
    assert torch.equal(mapped, qk.matmul(x, w))


def test_a_matmul_loads_nothing_of_the_lab():
    program = """
import sys, torch, qkernels as qk
qk.matmul(torch.ones(1, 32), qk.random_weight((1, 32), "q4_0"))
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "qkernels.ops" in loaded
    lab = {
        "IPython",
        "gguf",
        "huggingface_hub",
        "llama_cpp",
        "matplotlib",
        "pandas",
        "papermill",
        "pydantic",
        "triton",
    }
    assert not lab & set(loaded)


def test_a_huge_output_can_be_changed_in_place_under_autograd():
    w, x = qk.random_weight((2**15, 32), "q4_0"), torch.randn(256, 32, requires_grad=True)
    y = qk.matmul(x, w)
    y.mul_(2).sum().backward()
    assert nmse(y, 2 * x.double() @ w.dequantize().double().T) < 1e-8
    assert nmse(x.grad, 2 * w.dequantize().double().sum(0).expand_as(x)) < 1e-8


@pytest.mark.parametrize("name", ["q4_0", "int3g32"])
def test_a_graph_exported_by_release_0_6_gives_the_same_result(triton_ready, name):
    """The file has that release's arguments of the op, on a CPU's tensors, and the dense weight."""
    arguments, dense = torch.load(Path(__file__).with_name("stored") / "triton_ops_0.6.0.pt")[name]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.randn(2, 64, device=device, requires_grad=True)
    y = torch.ops.qkernels.matmul(x, arguments[0].to(device), *arguments[1:])
    y.sum().backward()
    torch.testing.assert_close(y.cpu(), x.cpu() @ dense.T)
    torch.testing.assert_close(x.grad[0].cpu(), dense.sum(0))
