"""`gather_matmul` on every kernel, against float64."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numerics import DTYPES, MODES, nmse, packed

import qkernels as qk


def gather(x, w, experts, activations="exact"):
    return qk.gather_matmul(x.to(w.device), w, experts.to(w.device), activations=activations).cpu()


def reference(x, w, experts):
    x = x[:, None].expand(-1, experts.shape[1], -1) if x.ndim == 2 else x
    return torch.einsum("tek,tenk->ten", x.double(), w.dequantize().cpu().double()[experts])


def assert_right(y, x, w, experts, activations="exact"):
    expected = reference(x, w, experts)
    assert (y.shape, y.dtype) == (expected.shape, x.dtype)
    bound = max(1e-4 if activations == "int8" else 1e-8, torch.finfo(x.dtype).eps ** 2)
    assert nmse(y, expected, -1).max() <= 3 * bound
    assert nmse(y, expected) <= bound


@pytest.mark.parametrize("tokens", [1, 9, 70], ids=["gathered", "grouped", "grouped, large"])
def test_every_format(kernel, fmt, tokens):
    w = packed(qk.random_weight((3, 40, 3 * qk.get_format(fmt).block), fmt), kernel)
    dtype, experts = DTYPES[(len(fmt) + tokens) % 3], torch.randint(3, (tokens, 2))
    x = torch.randn(tokens, w.shape[2]).to(dtype)
    for activations in MODES[: 1 if kernel == "triton" else 2]:
        assert_right(gather(x, w, experts, activations), x, w, experts, activations)


@given(st.integers(1, 9), st.integers(1, 40), st.integers(1, 4), st.booleans(), st.floats(1, 8))
def test_any_routing(kernel, count, tokens, topk, own_inputs, skew):
    """With much skew, some experts have no tokens, and one has most."""
    w = packed(qk.random_weight((count, 33, 96), "q4_0"), kernel)
    experts = (torch.rand(tokens, topk) ** skew * count).long()
    x = torch.randn(tokens, *[topk] * own_inputs, 96)
    assert_right(gather(x, w, experts), x, w, experts)


def test_a_global_scale_for_each_expert(kernel):
    dense = torch.randn(3, 40, 64) * torch.tensor([1e-3, 1, 30])[:, None, None]
    w, experts = (
        packed(qk.quantize(dense, "nvfp4", global_scale=True), kernel),
        torch.randint(3, (40, 2)),
    )
    for dtype in DTYPES:
        for tokens in (1, 40):
            x = torch.randn(tokens, 64).to(dtype)
            assert_right(gather(x, w, experts[:tokens]), x, w, experts[:tokens])


def test_many_routed_rows(kernel):
    w, x = packed(qk.random_weight((5, 32, 32), "q4_0"), kernel), torch.randn(4125, 32)
    experts = torch.randint(5, (4125, 8))
    assert_right(gather(x, w, experts), x, w, experts)


@pytest.mark.parametrize(("tokens", "topk", "n"), [(0, 2, 8), (3, 0, 8), (3, 2, 0)])
def test_nothing_to_do(kernel, tokens, topk, n):
    w, experts = (
        packed(qk.random_weight((2, n, 32), "q4_0"), kernel),
        torch.zeros(tokens, topk).long(),
    )
    assert gather(torch.ones(tokens, 32), w, experts).shape == (tokens, topk, n)


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8, torch.int64])
@pytest.mark.parametrize("tokens", [2, 20])
def test_strided_input_and_any_index_type(kernel, dtype, tokens):
    w, x = (
        packed(qk.random_weight((5, 20, 64), "q4_0"), kernel),
        torch.randn(64, 3, tokens).permute(2, 1, 0),
    )
    for experts in (
        torch.randint(5, (3, tokens)).T,
        torch.randint(5, (tokens, 6))[:, ::2],
        torch.ones(1, 1).expand(tokens, 3),
    ):
        assert torch.equal(
            gather(x, w, experts.to(dtype)), gather(x.contiguous(), w, experts.long().contiguous())
        )


@pytest.mark.parametrize("bad", [-1, 4, 2**40, -(2**40)])
@pytest.mark.parametrize("tokens", [2, 12, 80])
@pytest.mark.parametrize("name", ["q4_0", "uint4g32:permuted"])
def test_an_expert_out_of_range(kernel, name, tokens, bad):
    w, x = packed(qk.random_weight((4, 40, 64), name), kernel), torch.randn(tokens, 64)
    experts = torch.randint(4, (tokens, 2))
    clean, experts[1, 0] = gather(x, w, experts), bad
    if kernel == "triton":
        clean[1, 0] = torch.nan
        torch.testing.assert_close(gather(x, w, experts), clean, rtol=0, atol=1e-6, equal_nan=True)
    else:
        with pytest.raises(ValueError, match=f"expert {bad} is out of range"):
            gather(x, w, experts)


@pytest.mark.parametrize("tokens", [1, 5])
def test_offsets_past_2_to_the_31(kernel, tokens):
    """On a CPU the zeros are never written, so they take no memory."""
    last = packed(qk.random_weight((1, 32, 2048), "q8_0"), kernel)
    count = 2**31 // last.nbytes + 2
    data = torch.from_numpy(np.zeros((count, last.nbytes), np.uint8)).to(last.device)
    data[-1] = last.data[0]
    w, x = qk.QuantizedWeight(data, last.layout, (count, 32, 2048)), torch.randn(tokens, 2048)
    y = gather(x, w, torch.full((tokens, 1), count - 1))
    assert_right(y, x, last, torch.zeros(tokens, 1).long())


@pytest.mark.parametrize("name", ["q4_k", "uint4g32:permuted", "nvfp4"])
@pytest.mark.parametrize("shape", [(1, 256), (20, 256), (20, 2, 256)])
def test_the_gradient(kernel, name, shape):
    w, experts = (
        packed(qk.random_weight((3, 40, 256), name), kernel),
        torch.randint(3, (shape[0], 2)),
    )
    x, grad = torch.randn(shape, requires_grad=True), torch.randn(shape[0], 2, 40)
    (ours,) = torch.autograd.grad(gather(x, w, experts), x, grad)
    (expected,) = torch.autograd.grad(reference(x, w, experts), x, grad.double())
    assert nmse(ours, expected.double()) < 1e-10


def test_under_torch_compile_and_vmap():
    w, x = qk.random_weight((4, 40, 64), "q4_0"), torch.randn(3, 5, 64, requires_grad=True)
    experts = torch.randint(4, (3, 5, 2))

    def layer(x, experts):
        return qk.gather_matmul(x, w, experts).relu()

    each = torch.stack([layer(*pair) for pair in zip(x, experts, strict=True)])
    compiled = torch.compile(layer, fullgraph=True)(x[0], experts[0])
    assert torch.equal(compiled, each[0])
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (compiled, each[0])))
    torch.testing.assert_close(torch.vmap(layer)(x, experts), each)
    torch.testing.assert_close(torch.vmap(layer, in_dims=(0, None))(x, experts[1])[1], each[1])
    arguments = (x[0].detach().requires_grad_(), w.data, "q4_0", "dot", "dot", 40, True, experts[0])
    assert set(torch.library.opcheck(torch.ops.qkernels.matmul, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("x", "shape", "experts", "message"),
    [
        (torch.ones(2, 32), (8, 32), torch.zeros(2, 1).long(), r"a stack \[E, N, K\]"),
        (torch.ones(2, 64), (2, 8, 32), torch.zeros(2, 1).long(), "K=32"),
        (torch.ones(3, 32), (2, 8, 32), torch.zeros(2, 1).long(), r"not \[2, 1\] and \[3, 32\]"),
        (torch.ones(2, 32), (2, 8, 32), torch.zeros(2).long(), r"\[T, topk\]"),
        (torch.ones(2, 32), (2, 8, 32), torch.zeros(2, 1), "integers, not torch.float32"),
        (torch.ones(2, 32), (2, 8, 32), [[0], [1]], "not list"),
        (torch.ones(2, 32), (2, 8, 32), torch.zeros(2, 1, device="meta").long(), "experts on meta"),
        (torch.ones(2, 32), (0, 8, 32), torch.zeros(2, 1).long(), "no experts"),
    ],
)
def test_refused_with_the_cause(x, shape, experts, message):
    with pytest.raises((ValueError, TypeError), match=message):
        qk.gather_matmul(x, qk.random_weight(shape, "q4_0"), experts)


@pytest.mark.parametrize("tokens", [1, 3, 600])
def test_the_same_bits_on_any_number_of_threads(tokens):
    """Threads share one expert's rows, or take whole experts. 600 tokens make several runs."""
    w, x = qk.random_weight((4, 300, 1024), "q4_0"), torch.randn(tokens, 1024)
    experts, found = torch.randint(4, (tokens, 3)), []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        found.append(gather(x, w, experts))
    assert all(torch.equal(y, found[0]) for y in found)


@pytest.mark.parametrize("mode", ["mxfp4", "nvfp4", "mxfp8", "affine"])
@pytest.mark.parametrize("tokens", [1, 12])
def test_as_mlxs_gather_qmm(kernel, mx, mode, tokens):
    x, experts = torch.randn(tokens, 128), torch.randint(4, (tokens, 2))
    arrays = mx.quantize(mx.array(torch.randn(4, 40, 128).numpy()), mode=mode)
    indices = mx.array(experts.int().numpy())
    theirs = mx.gather_qmm(
        mx.array(x[:, None, None].numpy()), *arrays, rhs_indices=indices, mode=mode
    )
    ours = gather(x, packed(qk.from_mlx(*arrays, mode=mode), kernel), experts)
    assert nmse(ours, torch.tensor(np.array(theirs)).squeeze(2).double()) < 1e-8
