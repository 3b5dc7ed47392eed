"""Every kernel against float64. Tests are named after the hazard."""

import gguf
import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from numerics import (
    DTYPES,
    MODES,
    SAMPLE,
    assert_within_bound,
    kernels_for,
    multiply,
    nmse,
    packed,
    reference,
)

import qkernels as qk
from qkernels.bench.registry import CONTENDERS
from qkernels.formats.ggml import BLOCKS
from qkernels.kernels.gpu import configs
from qkernels.weight import CPU


@pytest.fixture(scope="module", params=["dot", "lut", "triton", "triton-prefill"])
def kernel(request):
    """The prefill kernel meets the same hazards, by taking over from the first token up."""
    if request.param.startswith("triton"):
        request.getfixturevalue("triton_ready")
    if request.param != "triton-prefill":
        yield request.param
        return
    from qkernels.kernels.gpu import dispatch

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "token_class", lambda m: configs.token_class(max(m, 32)))
        qk.ops.forget_plans()
        yield "triton"
    qk.ops.forget_plans()


def test_every_format_meets_its_bounds(kernel, fmt):
    w = packed(qk.random_weight((70, 3 * max(128, qk.get_format(fmt).block)), fmt), kernel)
    for dtype in DTYPES:
        x = torch.randn(7, w.shape[1]).to(dtype)
        for activations in MODES[: 1 if kernel == "triton" else 2]:
            assert_within_bound(multiply(x, w, activations), x, w, activations)


@pytest.mark.parametrize(
    "name",
    [
        "int1g128",
        "int2g128",
        "int3g128",
        "int4g128",
        "uint2g128",
        "affine1g128",
        "affine4g128",
        "q4_k",
    ],
)
def test_bell_shaped_weights_meet_the_int8_bound(kernel, name):
    """Most codes are then near zero, where a table's rounding errors weigh the most."""
    w = packed(qk.quantize(torch.randn(256, 256), name), kernel)
    x = torch.randn(16, 256)
    assert nmse(multiply(x, w, "int8"), reference(x, w), -1).max() <= 1e-4


@given(st.sampled_from(SAMPLE), st.integers(16, 130), st.integers(1, 11), st.integers(1, 40))
def test_any_shape(kernel, name, n, blocks, m):
    assume(kernel in kernels_for(qk.get_format(name)))
    k = blocks * qk.get_format(name).block
    w, x = packed(qk.random_weight((n, k), name), kernel), torch.randn(m, k)
    assert_within_bound(multiply(x, w), x, w)


@pytest.mark.parametrize(
    ("m", "n", "k"), [(33, 1, 704), (1, 17, 2880), (1, 1001, 32), (300, 33, 96)]
)
@pytest.mark.parametrize("name", ["q4_0", "nvfp4", "mxfp8", "uint4g32:permuted"])
def test_rows_and_k_past_the_last_full_tile(kernel, name, m, n, k):
    w, x = packed(qk.random_weight((n, k), name), kernel), torch.randn(m, k)
    assert_within_bound(multiply(x, w), x, w)


@pytest.mark.parametrize(
    "name",
    [
        "q4_0",
        "int2g32",
        "int4g128",
        "tq2_0",
        "q8_0",
        "q6_k",
        "uint4g128",
        "uint8g32",
        "nf4",
        "nvfp4",
        "mxfp8",
        "affine4g64",
        "affine8g128",
        "affine2g128",
    ],
)
@pytest.mark.parametrize("size", [30, 1e3, 1e12])
def test_outliers_over_dead_weights(kernel, name, size):
    if qk.get_format(name).offset and size > 1e3:
        pytest.skip("with an offset, a zero is the difference of two rounded numbers")
    dense, x = torch.randn(128, 512), torch.randn(6, 512)
    columns = torch.randperm(512)[:24]
    dense[:, columns] = 0
    x[3:] = x[3:].abs()
    x[1:, columns] *= size  # the first token has none, so tokens differ in their planes
    w = packed(qk.quantize(dense, name), kernel)
    assert_within_bound(multiply(x, w), x, w)


@pytest.mark.parametrize("name", ["int4g128", "uint4g128", "affine4g64", "q4_k", "nf4"])
def test_activations_far_from_zero_mean(kernel, name):
    w = packed(qk.quantize(torch.randn(64, 1024), name), kernel)
    for dtype in DTYPES:
        x = (torch.randn(4, 1024) + 5).to(dtype)
        assert_within_bound(multiply(x, w), x, w)


@pytest.mark.parametrize(
    "name",
    [
        "q4_0",
        "int4g128",
        "q8_0",
        "q5_k",
        "affine4g64",
        "uint4g128",
        "mxfp4",
        "nvfp4",
        "mxfp8",
        "nf4",
    ],
)
@pytest.mark.parametrize("activations", MODES)
@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.float16, 6e4), (torch.float32, 3e38), (torch.bfloat16, 3e38), (torch.float32, 1e-28)],
)
def test_no_overflow_or_underflow_inside(kernel, name, activations, dtype, size):
    w = packed(qk.quantize(torch.rand(64, 256) * 1e-3, name, global_scale=name == "nvfp4"), kernel)
    x = (torch.rand(4, 256) * size).to(dtype)
    assert_within_bound(multiply(x, w, activations), x, w, activations)


@pytest.mark.parametrize("activations", MODES)
@pytest.mark.parametrize("name", ["q4_0", "q2_k", "affine4g32", "nvfp4", "mxfp8", "iq4_nl"])
def test_zero_or_tiny_groups(kernel, name, activations):
    dense, x = torch.randn(128, 256), torch.randn(4, 256)
    dense[:, :32], x[:, 32:64], x[:, 64:96], x[:, 96:128], x[0] = 0, 0, 1e-30, 1e-44, 0
    w = packed(qk.quantize(dense, name), kernel)
    y = multiply(x, w, activations)
    assert not y[0].any()
    assert_within_bound(y[1:], x[1:], w, activations)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_extreme_scales(kernel):
    blocks = qk.random_weight((5, 64), "q4_0").to_ggml().numpy().reshape(5, 2, 18)
    scales = np.array([65504, -65504, 6e-8, 0, np.nan], np.float16)
    blocks[..., :2] = scales.view(np.uint8).reshape(5, 1, 2)
    w, x = packed(qk.from_ggml(blocks.reshape(5, 36), "q4_0"), kernel), torch.randn(1, 64)
    torch.testing.assert_close(
        multiply(x, w).double(), reference(x, w), rtol=1e-3, atol=0, equal_nan=True
    )


def assert_each_column_close(y, x, w):
    """Columns differ by many orders of magnitude, so each is held to its own size."""
    expected, room = reference(x, w), x.double().abs() @ w.dequantize().cpu().double().abs().T
    assert ((y.double() - expected).abs() <= 2e-4 * room + 1e-43).all()


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_every_scale_byte_decodes_as_in_gguf(kernel, name):
    size, at = BLOCKS[name].size, slice(4 if name == "nvfp4" else 1)
    blocks = np.full((256, size), 0x19, np.uint8)  # plus and minus a half, which any scale can take
    blocks[:, at] = np.arange(256)[:, None]
    w = packed(qk.from_ggml(blocks, name), kernel)
    np.testing.assert_array_equal(
        w.dequantize().cpu(), gguf.dequantize(blocks, BLOCKS[name].type_id)
    )
    for m in (1, 5):
        x = torch.randn(m, w.shape[1]) / 16
        assert_each_column_close(multiply(x, w), x, w)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_scales_at_the_ends_of_float32s_range(kernel, dtype):
    scales = torch.tensor([[1e-36], [-1e-20], [1], [1e20], [-1e35]], dtype=dtype).expand(5, 2)
    codes = torch.randint(-(2**31), 2**31, (5, 16), dtype=torch.int32)
    w, x = packed(qk.from_mlx(codes, scales, scales * -8), kernel), torch.randn(2, 128)
    assert_each_column_close(multiply(x, w), x, w)


def test_every_e4m3_weight_decodes_as_in_torch(kernel):
    codes = torch.tensor([b for b in range(256) if b & 127 != 127], dtype=torch.uint8)
    words, ones = codes[:, None].repeat(1, 32).view(torch.int32), torch.full((254, 1), 127).byte()
    w = packed(qk.from_mlx(words, ones, mode="mxfp8"), kernel)
    for dtype in DTYPES:
        y = multiply(torch.eye(32, dtype=dtype)[:1], w)
        assert torch.equal(y[0].float(), codes.view(torch.float8_e4m3fn).float())


def test_a_global_scale_applies_once(kernel):
    blocks, x = qk.random_weight((70, 192), "nvfp4").to_ggml(), torch.randn(3, 192)
    plain, scaled = (
        packed(qk.from_ggml(blocks, "nvfp4", global_scale=s), kernel) for s in (1, 2**-9)
    )
    torch.testing.assert_close(multiply(x, scaled) * 2**9, multiply(x, plain))


@pytest.mark.parametrize("top", [False, True])
def test_16_bit_saturation(kernel, fmt, top):
    """All codes at one end of the table, and x all equal."""
    rows = qk.random_weight((16, 512), fmt).rows(0, slice(0, 16))
    table = rows.format.table
    rows.codes.fill_(table.index(max(table) if top else min(table)))
    w = packed(qk.QuantizedWeight.from_rows(lambda *_: rows, (16, 512), rows.format, CPU), kernel)
    x = torch.tensor([[1.0], [-1.0]] * 3).expand(6, w.shape[1])
    for activations in MODES:
        assert nmse(multiply(x, w, activations), reference(x, w)) < 1e-5


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("activations", MODES)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("name", ["q2_k", "mxfp8"])
def test_a_row_that_is_not_finite_touches_no_other(kernel, name, activations, poison):
    w, x = packed(qk.random_weight((40, 512), name), kernel), torch.randn(6, 512)
    clean = multiply(x, w, activations)
    x[2, 300] = poison
    y, others = multiply(x, w, activations), [0, 1, 3, 4, 5]
    assert not y[2].isfinite().any()
    assert torch.equal(y[others], clean[others])


@pytest.mark.parametrize(
    "view",
    [
        lambda: torch.randn(64, 5).T,
        lambda: torch.randn(5, 130)[:, 1:129:2],
        lambda: torch.randn(321)[1:].view(5, 64),
        lambda: torch.randn(64).expand(2, 3, 64),
        lambda: torch.randn(64, 5).half().T,
        lambda: torch.randn(64),
    ],
)
@pytest.mark.parametrize("name", ["q4_0", "uint4g32:permuted"])
def test_strided_input(kernel, name, view):
    w, x = packed(qk.random_weight((20, 64), name), kernel), view()
    before, y = x.clone(), multiply(x, w)
    assert y.shape == (*x.shape[:-1], 20)
    assert torch.equal(y, multiply(x.clone(memory_format=torch.contiguous_format), w))
    assert torch.equal(x, before)


@pytest.mark.parametrize(("batch", "n"), [((0,), 8), ((2, 0), 8), ((3,), 0)])
@pytest.mark.parametrize("name", ["q4_0", "nvfp4:permuted"])
def test_nothing_to_do(kernel, name, batch, n):
    w = packed(qk.random_weight((n, 64), name), kernel)
    assert multiply(torch.randn(*batch, 64), w).shape == (*batch, n)


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("draw", ["normal", "heavy tails", "outliers"])
def test_the_dot_product_rounds_as_well_as_ggml(ggml, name, draw):
    w, x = qk.random_weight((128, 1024), name, kernel="dot"), torch.randn(8, 1024)
    if draw == "heavy tails":
        x = x**5
    if draw == "outliers":
        x[:, ::100] *= 300
    theirs, expected = CONTENDERS["ggml"].prepare(w)(x), reference(x, w)
    assert nmse(multiply(x, w, "int8"), expected) <= 1.5 * nmse(theirs, expected)


def test_naming_another_kernel_repacks_for_one_call():
    w, x = qk.random_weight((40, 128), "q4_0"), torch.randn(3, 128)
    y = qk.matmul(x, w, activations="int8", kernel="lut")
    assert torch.equal(y, qk.matmul(x, w.pack("lut"), activations="int8"))
    assert not torch.equal(y, qk.matmul(x, w, activations="int8"))
    assert w.kernel == "dot"


@pytest.mark.parametrize(
    ("x", "shape", "options", "message"),
    [
        (torch.ones(2, 32), (8, 64), {}, "K=64"),
        (torch.tensor(1.0), (8, 64), {}, "K=64"),
        (torch.ones(2, 64).double(), (8, 64), {}, "float64"),
        (np.ones((2, 64)), (8, 64), {}, "ndarray"),
        (torch.ones(2, 64, device="meta"), (8, 64), {}, "not on meta"),
        (torch.ones(2, 64), (2, 8, 64), {}, "stack"),
        (torch.ones(2, 64), (8, 64), {"activations": "int4"}, "int4"),
        (torch.ones(2, 64), (8, 64), {"kernel": "marlin"}, "unknown kernel"),
    ],
)
def test_refused_with_the_cause(x, shape, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        qk.matmul(x, qk.random_weight(shape, "q4_0"), **options)


@pytest.mark.parametrize("name", ["q4_0", "q4_k", "q5_1", "q8_0", "uint4g128"])
def test_exact_mode_keeps_its_bound_where_the_weights_cancel_an_offset_in_x(name, kernel):
    dense, offsets = torch.randn(256, 512), torch.tensor([1, 2, 3, 5, 8, 20, 100, -300])
    w = packed(qk.quantize(dense - dense.mean(1, keepdim=True), name), kernel)
    x = torch.randn(8, 512) + offsets[:, None]
    assert_within_bound(multiply(x, w), x, w)
