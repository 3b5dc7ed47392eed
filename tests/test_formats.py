"""What the bits mean, against the gguf package and ggml itself."""

import copy
import ctypes
import pickle

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numerics import EVERY, kernels_for

import qkernels as qk
from qkernels.codegen.bitmap import BitMap
from qkernels.codegen.copy import copy_with_torch
from qkernels.formats.ggml import BLOCKS, weights_in_block
from qkernels.kernels import layout

NOT_IN_GGUF = {"q1_0", "q2_0"}


def noise_blocks(name, rows=37, blocks=3):
    """Every bit is random, so scales include negative, subnormal, infinite and NaN ones."""
    return np.random.default_rng(0).integers(
        256, size=(rows, blocks * BLOCKS[name].size), dtype="u1"
    )


@pytest.mark.parametrize("name", BLOCKS)
def test_block_facts_are_those_of_ggml(ggml, name):
    lib, block = ggml.library(), BLOCKS[name]
    lib.ggml_type_name.restype = ctypes.c_char_p
    assert lib.ggml_type_name(block.type_id).decode().lower() == name
    assert lib.ggml_blck_size(block.type_id) == weights_in_block(qk.FORMATS[name])
    assert lib.ggml_type_size(block.type_id) == block.size


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow")
@pytest.mark.parametrize("name", sorted(set(BLOCKS) - NOT_IN_GGUF))
def test_import_decodes_as_gguf_does(name):
    blocks = noise_blocks(name)
    expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType[name.upper()])
    np.testing.assert_array_equal(qk.from_ggml(blocks, name).dequantize(), expected)


@pytest.mark.parametrize("name", sorted(NOT_IN_GGUF))
def test_import_decodes_as_ggml_does(ggml, name):
    blocks = noise_blocks(name)
    values = qk.from_ggml(blocks, name).dequantize()
    expected = np.empty(values.shape, np.float32)
    pointers = (ctypes.c_void_p(array.ctypes.data) for array in (blocks, expected))
    getattr(ggml.library(), f"dequantize_row_{name}")(*pointers, ctypes.c_int64(expected.size))
    np.testing.assert_array_equal(values, expected)


@pytest.mark.parametrize("name", BLOCKS)
def test_export_gives_back_the_same_bytes(name):
    blocks = noise_blocks(name)
    w = qk.from_ggml(blocks, name)
    if name in ("tq1_0", "nvfp4"):  # which can spell a value in two ways; ggml writes ours
        blocks = w.to_ggml()
        np.testing.assert_array_equal(qk.from_ggml(blocks, name).dequantize(), w.dequantize())
    np.testing.assert_array_equal(qk.from_ggml(blocks, name).to_ggml(), blocks)


def test_export_never_drops_a_global_scale():
    blocks = qk.random_weight((2, 8, 64), "nvfp4").to_ggml()
    w = qk.from_ggml(blocks, "nvfp4", global_scale=[0.5, 3])
    with pytest.raises(ValueError, match="global scale"):
        w.to_ggml()
    plain = qk.from_ggml(w.to_ggml(unscaled=True), "nvfp4").dequantize()
    assert w.global_scale.tolist() == [0.5, 3]
    assert torch.equal(w.dequantize(), plain * w.global_scale[:, None, None])


@pytest.mark.parametrize("name", ["q1_0", "q3_k", "q5_k", "nvfp4", "uint3g32:permuted"])
def test_the_conversions_that_a_gpu_uses_agree(name, monkeypatch):
    w = qk.random_weight((70, 512), name, kernel="triton")
    values, blocks = w.dequantize(), w.to_ggml() if name in BLOCKS else None
    monkeypatch.setattr(BitMap, "__call__", BitMap.with_torch)
    monkeypatch.setattr(layout, "copy", copy_with_torch)
    assert torch.equal(w.dequantize(), values)
    assert blocks is None or torch.equal(w.to_ggml(), blocks)


@given(st.sampled_from(EVERY), st.integers(1, 150), st.integers(1, 5), st.integers(0, 99))
def test_every_layout_holds_the_same_values(name, n, blocks, seed):
    w = qk.random_weight((n, blocks * qk.get_format(name).block), name, seed=seed)
    values = w.dequantize()
    for kernel in kernels_for(w.format):
        w = w.pack(kernel)
        assert torch.equal(w.dequantize(), values)


@pytest.mark.parametrize("name", sorted(set(BLOCKS) - {"tq1_0"}))
def test_a_weight_holds_little_more_than_its_file(name):
    w = qk.random_weight((128, 512), name)
    assert w.to_ggml().nbytes <= w.nbytes <= 1.06 * w.to_ggml().nbytes


def test_stacks_and_weights_of_many_bands():
    dense = torch.randn(2, 200, 8192)
    w = qk.quantize(dense, "Q4_0")
    assert (w.shape, str(w.format)) == (dense.shape, "q4_0")
    blocks = gguf.quantize(dense.numpy(), gguf.GGMLQuantizationType.Q4_0)
    np.testing.assert_array_equal(w.to_ggml(), blocks)
    assert torch.equal(qk.from_ggml(blocks, "q4_0").dequantize(), w.dequantize())


@pytest.mark.parametrize(
    "disguise",
    [
        lambda t: t.T.contiguous().T,
        lambda t: t.repeat_interleave(2, 1)[:, ::2],
        lambda t: t.clone().requires_grad_(),
        lambda t: t.double(),
        lambda t: t.bfloat16(),
        lambda t: t.numpy()[::-1].copy()[::-1],
        lambda t: np.broadcast_to(t.numpy().astype(">f4"), t.shape),
        lambda t: t.tolist(),
    ],
)
def test_any_form_of_the_same_numbers_quantizes_alike(disguise):
    dense = torch.randn(5, 64).bfloat16().float()
    before = dense.clone()
    expected = qk.quantize(dense, "q4_0").dequantize()
    assert torch.equal(qk.quantize(disguise(dense), "q4_0").dequantize(), expected)
    assert torch.equal(dense, before)


def test_import_leaves_its_blocks_alone():
    blocks = torch.from_numpy(noise_blocks("q8_0", rows=1, blocks=1))
    before = blocks.clone()
    qk.from_ggml(blocks, "q8_0")
    assert torch.equal(blocks, before)


@pytest.mark.parametrize("name", ["q2_k", "nvfp4", "uint4g32:bfloat16:permuted"])
def test_copies_hold_the_same_values_in_other_memory(name):
    w = qk.random_weight((200, 8192), name)
    for other in (w.clone(), copy.deepcopy(w), pickle.loads(pickle.dumps(w))):
        assert other.data.data_ptr() != w.data.data_ptr()
        assert torch.equal(other.dequantize(), w.dequantize())
    assert w.to("cpu") is w


def test_random_weights_are_seeded_and_ternary_ones_are_ternary():
    first, second, other = (
        qk.random_weight((8, 256), "tq2_0", seed=s).dequantize() for s in (1, 1, 2)
    )
    assert torch.equal(first, second)
    assert not torch.equal(first, other)
    assert (first / first.amax(1, keepdim=True)).unique().tolist() == [-1, 0, 1]


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: qk.quantize(torch.ones(2, 32), "q4_O"), "unknown format 'q4_O'.*q4_0"),
        (lambda: qk.quantize(torch.ones(2, 48), "q4_0"), "multiple of 32, not 48"),
        (lambda: qk.quantize(torch.ones(32), "q4_0"), r"\[N, K\]"),
        (lambda: qk.quantize(torch.ones(2, 32), "q4_0:bfloat16"), "no variant 'bfloat16'"),
        (lambda: qk.quantize(torch.ones(2, 32), "q4_0:permuted"), "only from checkpoints"),
        (lambda: qk.quantize(torch.ones(2, 32), "q4_0", global_scale=True), "True for nvfp4"),
        (lambda: qk.from_ggml(np.zeros((2, 18), "u1"), "q4_0", global_scale=2), "no global"),
        (lambda: qk.random_weight((2, 32), "nvfp4").to_ggml(), "multiple of 64, not 32"),
        (lambda: qk.random_weight((2, 64), "nf4").pack("lut"), "evenly spaced"),
        (lambda: qk.define_format("q4_0", range(16)), "already names"),
        (lambda: qk.define_format("a b", range(16)), "cannot name"),
        (lambda: qk.define_format("odd", range(15)), "2, 4, 8 or 16"),
        (lambda: qk.define_format("odd", range(16), group=48), "group is one of"),
        (lambda: qk.quantize(torch.full((2, 32), torch.nan), "q4_0"), "NaN or infinite"),
        (lambda: qk.quantize(torch.full((2, 32), -torch.inf), "int1g32"), "NaN or infinite"),
        (lambda: qk.quantize(torch.full((2, 32), 1e9), "int4g32"), "too large"),
        (lambda: qk.quantize(torch.ones(2, 32) * 1j, "q4_0"), "complex"),
        (lambda: qk.from_ggml(np.zeros((2, 19), "u1"), "q4_0"), "19 bytes"),
        (lambda: qk.from_ggml(np.zeros((2, 18), "f4"), "q4_0"), "uint8"),
        (lambda: qk.from_ggml(np.zeros((2, 18), "u1"), "int4g32"), "not a ggml type"),
        (lambda: qk.random_weight((-1, 32), "q4_0"), r"\[N, K\]"),
        (lambda: qk.random_weight((2, 32), "q8_0").pack("lut"), "1 to 4 bits"),
        (lambda: qk.random_weight((2, 32), "q8_0").pack("fast"), "unknown kernel"),
        (lambda: qk.random_weight((2, 32), "q8_0").to("meta"), "cpu and cuda"),
    ],
)
def test_refused_with_the_cause(attempt, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attempt()
