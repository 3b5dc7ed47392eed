"""Quantizers against gguf, ggml, bitsandbytes and their definitions. MLX has its own file."""

import re
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from numerics import DTYPES, assert_within_bound, multiply, packed

import qkernels as qk

SEARCHED = [name for name, fmt in qk.FORMATS.items() if fmt.quantizer == "search"]
ONE_OF_EACH = [
    *("q1_0", "int1g32", "tq2_0", "q4_0", "q4_1", "q8_0", "int3g64", "uint4g32", "affine4g64"),
    *("q2_k", "q4_k", "q6_k", "iq4_nl", "mxfp4", "nvfp4", "mxfp8", "nf4", "fp8g128"),
]


def awkward():
    dense = torch.randn(64, 512) * torch.logspace(-4, 2, 64)[:, None]
    dense[0] = 0
    dense[1] = torch.randint(-254, 255, (512,)) / 2  # ties
    dense[1, ::32] = 127
    dense[2] = torch.randint(-2, 3, (512,)) / 2  # equal peaks of both signs
    dense[3], dense[4] = dense[30].abs(), -3
    return dense


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "tq1_0", "tq2_0"])
def test_the_bytes_of_gguf(name):
    dense = awkward()
    expected = gguf.quantize(dense.numpy(), gguf.GGMLQuantizationType[name.upper()])
    np.testing.assert_array_equal(qk.quantize(dense, name).to_ggml(), expected)


@pytest.mark.parametrize("name", ["q1_0", "q2_0"])
def test_the_bytes_of_ggml(ggml, name):
    dense = torch.cat([awkward(), torch.randn(4096, 512)])  # enough to show the order of a sum
    expected = ggml.quantize_blocks(dense, qk.FORMATS[name])
    assert torch.equal(qk.quantize(dense, name).to_ggml(), expected)


DRAWS = {
    "normal": lambda x: x * 0.02,
    "uniform": lambda x: torch.rand_like(x) - 0.5,
    "heavy tails": lambda x: x**3,
    "positive": torch.abs,
    "far below zero": lambda x: x - 6,
    "far above zero": lambda x: x + 6,
    "constant groups": lambda x: x[:, ::32].repeat_interleave(32, 1),
    "sparse": lambda x: x * (torch.rand_like(x) < 0.1),
    "uneven groups": lambda x: x * torch.logspace(-2, 0, 16).repeat_interleave(16).repeat(4),
    "subnormal scales": lambda x: x * 1e-3,
}


@pytest.mark.parametrize("name", SEARCHED)
@pytest.mark.parametrize("draw", DRAWS)
def test_a_search_is_as_good_as_ggmls(ggml, name, draw):
    dense = DRAWS[draw](torch.randn(64, 1024))
    theirs = qk.from_ggml(ggml.quantize_blocks(dense, qk.FORMATS[name]), name)
    ours = qk.from_ggml(qk.quantize(dense, name).to_ggml(), name)
    assert (ours.dequantize() - dense).norm() <= 1.02 * (theirs.dequantize() - dense).norm()


def test_nf4_is_that_of_bitsandbytes():
    bnb = pytest.importorskip("bitsandbytes.functional")
    dense = torch.randn(64, 256)
    expected = bnb.dequantize_4bit(*bnb.quantize_4bit(dense, blocksize=64, quant_type="nf4"))
    assert torch.equal(qk.quantize(dense, "nf4").dequantize(), expected)


@pytest.mark.parametrize("name", [name for name in qk.FORMATS if name.startswith("int")])
def test_integer_formats_follow_their_definition(name):
    fmt, dense = qk.FORMATS[name], torch.randn(9, 256).numpy()
    groups = dense.reshape(9, -1, fmt.group)
    if fmt.bits == 1:
        expected = np.sign(groups) * np.abs(groups).mean(-1, keepdims=True).astype(np.float16)
    else:
        largest = 2 ** (fmt.bits - 1) - 1
        scale = (np.abs(groups).max(-1, keepdims=True) / largest).astype(np.float16)
        expected = np.rint(groups / scale) * scale
    np.testing.assert_array_equal(qk.quantize(dense, name).dequantize(), expected.reshape(9, 256))


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_zero_point_formats_follow_their_definition(bits):
    dense, top = awkward()[1:], 2**bits - 1
    groups = dense.view(63, -1, 32)
    low, high = groups.amin(-1, True).clamp(max=0), groups.amax(-1, True).clamp(min=0)
    scale = ((high - low) / top).half().float()
    zero = (-low / scale).round().clamp(max=top)
    expected = ((groups / scale).round() + zero).clamp(0, top).sub(zero) * scale
    assert torch.equal(qk.quantize(dense, f"uint{bits}g32").dequantize(), expected.view(63, -1))


def test_fp8_rounds_as_torch_does():
    dense = torch.randn(64, 128)
    scale = (dense.abs().amax(1, True) / 448).bfloat16().float()
    expected = (dense / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
    assert torch.equal(qk.quantize(dense, "fp8g128:bfloat16").dequantize(), expected)


def test_ties_round_to_even():
    dense = torch.tensor([[7, 0.5, 1.5, 2.5, -0.5, -1.5] + [0] * 26])
    assert qk.quantize(dense, "int4g32").dequantize()[0, :6].tolist() == [7, 0, 2, 2, 0, -2]


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_any_size_gives_near_values_or_a_refusal(name):
    for size in [0, 1e-42, 1e-37, 1e-30, 1e-7, 1, 1e3, 6e4, 1e6, 1e9, 1e30, 3e38]:
        dense = (torch.rand(2, 256) * 2 - 1) * size
        try:
            values = qk.quantize(dense, name).dequantize()
        except ValueError as error:
            refusal = str(error)
        else:
            refusal = None
            assert (values - dense).abs().max() <= (10 if size < 1 else 0.7) * size, size
        assert not refusal or (size > 1e3 and "too large" in refusal)


@pytest.mark.parametrize("name", ONE_OF_EACH)
@pytest.mark.parametrize("poison", [torch.nan, -torch.inf])
def test_weights_that_are_not_finite_are_refused(name, poison):
    dense = torch.randn(3, 512)
    dense[2, 300] = poison
    with pytest.raises(ValueError, match="NaN or infinite"):
        qk.quantize(dense, name, global_scale=name == "nvfp4")


def test_the_same_bytes_on_any_threads():
    dense, results = torch.randn(256, 1024), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(qk.quantize(dense, "q4_k").data)
    assert torch.equal(*results)


@pytest.fixture
def own_formats():
    before = set(qk.FORMATS)
    yield
    for name in set(qk.FORMATS) - before:
        del qk.FORMATS[name]


def test_the_table_format_in_the_docs(own_formats, kernel):
    page = (Path(__file__).parents[1] / "docs/formats.md").read_text()
    (example,) = (
        code for code in re.findall(r"```python\n(.*?)```", page, re.S) if "define_" in code
    )
    assert len(example.splitlines()) < 30
    exec(example, names := {})
    dense, fmt = torch.randn(64, 256), names["w"].format
    w = packed(qk.quantize(dense, fmt.name), kernel)
    assert (w.dequantize().cpu() - dense).norm() < 0.1 * dense.norm()
    for dtype in DTYPES:
        x = torch.randn(5, 256).to(dtype)
        assert_within_bound(multiply(x, w), x, w)


@pytest.mark.parametrize(
    "table", [[-0.3, 1], [1.5, 0.4, -0.4, -1.5], [0, *(2.0**-e for e in range(7))]]
)
def test_a_table_of_fewer_entries(own_formats, kernel, table):
    fmt = qk.define_format("short", table, group=16, scales=torch.bfloat16)
    dense = torch.tensor(table)[torch.randint(len(table), (64, 256))]
    w, x = packed(qk.quantize(dense, fmt), kernel), torch.randn(5, 256)
    assert (w.dequantize().cpu() - dense).norm() < 0.05 * dense.norm()
    assert_within_bound(multiply(x, w), x, w)
