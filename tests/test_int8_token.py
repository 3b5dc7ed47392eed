"""`activations="int8-token"`, on a GPU if there is one."""

from pydoc_data.topics import topics

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numerics import DTYPES, assert_within_bound, multiply, nmse, packed, reference
from test_docs import need_models

import qkernels as qk
from qkernels.bench.compiling import problem_of
from qkernels.kernels.gpu import tilings
from qkernels.kernels.gpu.configs import GPUS, INTERPRETER
from qkernels.kernels.gpu.tilings import default
from qkernels.ops import forget_plans

MODE = "int8-token"


@pytest.fixture(scope="module")
def weight(triton_ready):
    """A GPU would find products as small as these quicker exact."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            tilings,
            "default",
            lambda p, gpu: [*tilings._int8(p, gpu), default(p, gpu)][0],
        )
        forget_plans()
        yield lambda w: packed(w, "triton")
    forget_plans()


def twin(x, dense):
    """The method in plain torch. As in the kernels, both sides are first rounded to bfloat16."""
    matrix = torch.ones(1, 1)
    for _ in range(6):
        matrix = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), matrix)
    matrix *= torch.tensor([(-1) ** (row & row >> 3).bit_count() for row in range(64)])[:, None]

    def rounded(t):
        t = (t.bfloat16().float().unflatten(-1, (-1, 64)) @ matrix / 8).flatten(-2)
        step = t.abs().amax(-1, keepdim=True) / 127
        return (t / step).round() * step

    return rounded(x) @ rounded(dense).T


def test_every_format_meets_the_bound(weight, slow_fmt):
    w = weight(qk.random_weight((40, 3 * max(32, qk.get_format(slow_fmt).block)), slow_fmt))
    x = torch.randn(20, w.shape[1]).to(DTYPES[len(slow_fmt) % 3])
    y = multiply(x, w, MODE)
    assert_within_bound(y, x, w, MODE)
    assert nmse(y, reference(x, w)) > 2e-5, "nothing was rounded"


def test_it_rounds_as_its_twin_does(weight):
    """Scales that are powers of two leave the weights whole in bfloat16."""
    w, x = weight(qk.random_weight((64, 256), "mxfp4")), torch.randn(24, 256)
    expected = twin(x, w.dequantize().cpu()).double()
    assert nmse(multiply(x, w, MODE), expected) < 5e-6 < nmse(reference(x, w), expected) / 15


def test_a_real_model_stays_close_to_the_exact_mode(monkeypatch):
    """Through the twin, since the interpreter would take half an hour."""
    transformers = pytest.importorskip("transformers")
    need_models(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    qk.quantize_model(model, "q4_0", activations=MODE)
    ids = transformers.AutoTokenizer.from_pretrained(name)(topics["execmodel"][:1500]).input_ids

    def log_probabilities(rounding):
        def as_on_a_gpu(x, w, activations):
            return twin(x, w.dequantize()) if rounding and activations == MODE else qk.matmul(x, w)

        monkeypatch.setattr("qkernels.models.layers.matmul", as_on_a_gpu)
        with torch.no_grad():
            return model(torch.tensor([ids[:256]])).logits.log_softmax(-1)

    exact, rounded = log_probabilities(False), log_probabilities(True)
    assert 1e-4 < (exact.exp() * (exact - rounded)).sum(-1).mean() <= 0.005


@settings(max_examples=4)
@given(st.integers(17, 140), st.integers(16, 200), st.integers(1, 20))
def test_any_shape(weight, m, n, blocks):
    w, x = weight(qk.random_weight((n, 32 * blocks), "q4_0")), torch.randn(m, 32 * blocks).half()
    assert_within_bound(multiply(x, w, MODE), x, w, MODE)


def test_long_rows_meet_the_bound(weight):
    w, x = weight(qk.quantize(torch.randn(32, 4096 + 32), "q4_0")), torch.randn(17, 4096 + 32)
    assert_within_bound(multiply(x, w, MODE), x, w, MODE)


@pytest.mark.parametrize("hazard", ["outlier columns", "a common offset"])
def test_the_rotation_spreads_what_would_take_the_range(weight, hazard):
    dense, x = torch.randn(64, 512), torch.randn(24, 512)
    if hazard == "outlier columns":  # unrotated, this errs by 9e-4
        x[:, 7::128] *= 25
    else:  # and this would fill one column of 64, were it not for the signs
        dense, x = dense + 2 * torch.randn(64, 1), x + 3
    w = weight(qk.quantize(dense, "q4_0"))
    assert nmse(multiply(x, w, MODE), reference(x, w)) < 1.5e-4


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.half, 6e4), (torch.float32, 3.4e38), (torch.bfloat16, 3e38), (torch.float32, 1e-28)],
)
def test_no_overflow_or_underflow_inside(weight, dtype, size):
    w, x = weight(qk.quantize(torch.randn(32, 128) * 1e-3, "q4_0")), torch.rand(17, 128)
    x[:, 0] = 1
    x = (x * size).to(dtype)
    assert_within_bound(multiply(x, w, MODE), x, w, MODE)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_token_or_a_row_that_is_zero_or_not_finite_touches_no_other(weight):
    dense, x = torch.randn(32, 128), torch.randn(20, 128)
    dense[3] = 0
    w = weight(qk.quantize(dense, "q4_0"))
    clean = multiply(x, w, MODE)
    x[0], x[1, 100], x[2, 5], x[3, 64] = 0, torch.nan, torch.inf, -torch.nan
    y = multiply(x, w, MODE)
    assert (y[0].any(), y[1:4].isfinite().any(), y[4:, 3].any()) == (False, False, False)
    assert torch.equal(y[4:], clean[4:])


def test_the_mode_reaches_the_kernel_through_torch(weight):
    w = weight(qk.random_weight((32, 128), "q4_0"))
    x = torch.randn(2, 17, 128).to(w.device)

    def call(x):
        return qk.matmul(x, w, activations=MODE)

    y = call(x)
    assert not torch.equal(y, qk.matmul(x, w, activations="int8"))
    for way in (torch.compile(call, backend="aot_eager", fullgraph=True), torch.vmap(call)):
        assert torch.equal(way(x), y)
    with_gradient = call(x.requires_grad_())
    with_gradient.sum().backward()
    assert torch.equal(with_gradient, y)
    torch.testing.assert_close(x.grad[0, 0], w.dequantize().sum(0))


def test_a_cpu_serves_it_with_int8():
    w, stack = qk.random_weight((40, 128), "q4_0"), qk.random_weight((3, 40, 128), "q4_0")
    x, ids = torch.randn(20, 128), torch.randint(3, (20, 2))
    for call in (
        lambda mode: qk.matmul(x, w, activations=mode),
        lambda mode: qk.gather_matmul(x, stack, ids, activations=mode),
    ):
        assert torch.equal(call(MODE), call("int8"))
        assert not torch.equal(call(MODE), call("exact"))


@pytest.mark.parametrize(
    ("m", "k", "mode", "rounds"),
    [
        (2048, 8192, MODE, True),
        (64, 8192, MODE, False),
        (2048, 8192, "int8", False),
        (2048, 8192, "exact", False),
        (2048, 2**17 + 128, MODE, False),  # where 127 * 127 * K would overflow
    ],
)
def test_a_gpu_rounds_only_if_asked_and_where_that_is_quicker(m, k, mode, rounds):
    problem, _ = problem_of(qk.get_format("q4_0"), torch.bfloat16, m, (4096, k), 1, mode)
    assert default(problem, GPUS["sm_90"]).rounds_tokens == rounds
    assert any(c.rounds_tokens for c in tilings.candidates(problem, INTERPRETER)) <= (mode == MODE)


def test_a_users_kernel_may_declare_it():
    def rounded(t, levels):
        step = t.abs().amax(-1, keepdim=True).clamp(min=1e-30) / levels
        return (t / step).round() * step

    def checked(levels, activations):
        @qk.declare(activations=activations, dtypes="float32")
        def mine(x, w):
            return rounded(x, levels) @ rounded(w.dequantize(), levels).T

        return qk.check(mine, "q4_0", only=["random shapes"], device="cpu").failures

    assert not checked(127, MODE)
    assert checked(127, "exact")
    assert checked(31, MODE)
