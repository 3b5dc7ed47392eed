"""`qk.load` on GGUF files that the gguf package wrote."""

import struct

import gguf
import numpy as np
import pytest
import torch
from files import write_gguf
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

import qkernels as qk
from qkernels.readers import WeightFileError


def blocks(shape, name):
    return qk.random_weight(shape, name, seed=0).to_ggml().numpy(), Type[name.upper()]


TENSORS = {
    "up.weight": blocks((70, 512), "q4_k"),
    "experts.weight": blocks((3, 5, 64), "mxfp4"),
    "lattice.weight": (np.ones((2, 66), np.uint8), Type.IQ2_XXS),
    "norm.weight": (np.arange(5, dtype=np.float32), None),
    "head.weight": blocks((17, 96), "q5_0"),
}


def vocabulary(writer):
    writer.add_token_list(["a", "", "\N{SNOWMAN}"])
    writer.add_token_scores([0.0, 1.0, 2.0])
    writer.add_array("nested", [[1, 2], [3]])


def assert_holds_all(weights):
    assert list(weights) == list(TENSORS)
    for name, (array, kind) in TENSORS.items():
        expected = gguf.dequantize(array, kind) if kind else array
        assert weights.info(name).shape == expected.shape
        np.testing.assert_array_equal(weights.dequantize(name), expected)


@pytest.fixture
def path(tmp_path):
    write_gguf(tmp_path / "model.gguf", TENSORS, vocabulary)
    return tmp_path / "model.gguf"


def test_a_file_of_mixed_types(path):
    weights = qk.load(str(path))
    assert_holds_all(weights)
    assert_holds_all(qk.load(path.parent))
    assert (str(weights["up.weight"].format), weights["experts.weight"].shape) == (
        "q4_k",
        (3, 5, 64),
    )
    assert weights["norm.weight"].tolist() == [0, 1, 2, 3, 4]
    assert "lattice.weight" in weights
    with pytest.raises(WeightFileError, match=r"model\.gguf: lattice\.weight: its type is iq2_xxs"):
        weights["lattice.weight"]
    assert weights.get("up") is None
    with pytest.raises(KeyError, match=r"nearest are up\.weight"):
        weights["up"]


def test_types_that_the_gguf_package_lacks(tmp_path):
    w, path = qk.random_weight((4, 128), "q2_0"), tmp_path / "new"
    halves = torch.randn(3, 4).bfloat16()
    raw = {
        "two": (w.to_ggml().numpy().view(np.int8), None),
        "future": (np.ones((2, 8), np.int8), None),
    }
    write_gguf(path, raw | {"half": (halves.view(torch.uint8).numpy(), Type.BF16)})
    content = path.read_bytes().replace(
        struct.pack("<QQI", 36, 4, 24), struct.pack("<QQI", 128, 4, 42)
    )
    path.write_bytes(content.replace(struct.pack("<QQI", 8, 2, 24), struct.pack("<QQI", 8, 2, 999)))
    weights = qk.load(path)
    assert torch.equal(weights["two"].dequantize(), w.dequantize())
    assert torch.equal(weights["half"], halves)
    for read in (weights.__getitem__, weights.dequantize):
        with pytest.raises(WeightFileError, match="ggml type 999"):
            read("future")


def test_nvfp4_takes_its_scale_tensor(tmp_path):
    (array, kind), scales = blocks((2, 8, 64), "nvfp4"), np.array([0.25, 3], np.float32)
    tensors = {"e.weight": (array, kind), "e.scale": (scales, None), "plain.weight": (array, kind)}
    write_gguf(tmp_path / "m.gguf", tensors, lambda writer: writer.add_custom_alignment(256))
    weights, values = qk.load(tmp_path / "m.gguf"), gguf.dequantize(array, kind)
    assert list(weights) == ["e.weight", "plain.weight"]
    np.testing.assert_array_equal(weights["e.weight"].dequantize(), values * scales[:, None, None])
    np.testing.assert_array_equal(weights["plain.weight"].dequantize(), values)


def test_a_split_model_opens_from_any_part(tmp_path):
    write_gguf(
        tmp_path / "m.gguf", TENSORS, vocabulary, split_max_tensors=2, small_first_shard=True
    )
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 4
    for place in (*parts, tmp_path):
        assert_holds_all(qk.load(place))
    parts[2].write_bytes(parts[1].read_bytes())
    with pytest.raises(WeightFileError, match=f"{parts[2].name}: it holds part 2 of 4"):
        qk.load(parts[0])
    parts[2].rename(tmp_path / "alone.gguf")
    with pytest.raises(WeightFileError, match=f"{parts[2].name} is missing"):
        qk.load(parts[0])
    with pytest.raises(WeightFileError, match="part 2 of 4"):
        qk.load(tmp_path / "alone.gguf")
    with pytest.raises(WeightFileError, match=r"several GGUF models.*alone\.gguf"):
        qk.load(tmp_path)


def test_truncation_anywhere_is_named(path):
    content = path.read_bytes()
    for keep in [*range(600), len(content) // 2, len(content) - 32]:
        path.write_bytes(content[:keep])
        with pytest.raises(WeightFileError, match=r"model\.gguf: it is truncated"):
            qk.load(path)


@settings(max_examples=300)
@given(st.integers(4, 480), st.sampled_from([0, 1, 9, 0x40, 0x80, 0xFF]))
def test_a_damaged_header_opens_or_is_named(tmp_path_factory, at, byte):
    path = tmp_path_factory.getbasetemp() / "damaged.gguf"
    write_gguf(path, TENSORS, vocabulary)
    content = bytearray(path.read_bytes())
    content[at] = byte
    path.write_bytes(content)
    try:
        weights = qk.load(path)
        outcome = all(weights.dequantize(n).shape == weights.info(n).shape for n in weights)
    except WeightFileError as error:
        outcome = "damaged.gguf" in str(error)
    assert outcome


def test_a_big_endian_file_is_refused(tmp_path):
    write_gguf(tmp_path / "m.gguf", TENSORS, endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(WeightFileError, match="big-endian"):
        qk.load(tmp_path / "m.gguf")


def test_what_was_read_outlives_the_file_and_a_change_is_noticed(path):
    weights = qk.load(path)
    norm = weights["norm.weight"]
    path.write_bytes(bytes(100))
    assert norm.tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(WeightFileError, match="has changed"):
        weights["up.weight"]
