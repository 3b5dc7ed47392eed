"""A model's own tensors as the weights that are measured."""

from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from files import write_gguf
from safetensors.torch import save_file

import qkernels as qk
from qkernels.bench import Unsupported
from qkernels.bench.workload import workloads

Q4_0, Q5_0 = gguf.GGMLQuantizationType.Q4_0, gguf.GGMLQuantizationType.Q5_0
DENSE = torch.randn(8, 256, generator=torch.Generator().manual_seed(0)).bfloat16()


@pytest.fixture
def folder(tmp_path):
    tensors = {
        "a.up": DENSE,
        "b.up": -DENSE,
        "narrow": DENSE[:, :96].clone(),
        "norm": torch.ones(8),
    }
    save_file(tensors | {"positions": torch.arange(64).view(2, 32)}, tmp_path / "model.safetensors")
    kinds = {"four": Q4_0, "five": Q5_0}
    blocks = {name: (gguf.quantize(DENSE.float().numpy(), k), k) for name, k in kinds.items()}
    write_gguf(tmp_path / "model.gguf", {"half": (DENSE.half().numpy(), None)} | blocks)
    return tmp_path


def test_safetensors_give_one_tensor_of_each_shape(folder):
    up, narrow = workloads("model.safetensors", folder)
    assert (up.label, narrow.label) == ("8x256 a.up", "8x96 narrow")
    assert workloads(str(up), folder / "elsewhere") == [up]
    assert str(folder) not in up.origin()
    (other,) = workloads("model.safetensors::b.up", folder)
    expected = qk.quantize(-DENSE, "q8_0").dequantize()
    assert torch.equal(other.weight(qk.FORMATS["q8_0"], 0).dequantize(), expected)
    with pytest.raises(Unsupported, match="multiple of 128, not 96"):
        narrow.weight(qk.FORMATS["q1_0"], 0)


def test_gguf_blocks_are_measured_as_they_are(folder):
    half, four, five = workloads("model.gguf", folder)
    assert [w.own_formats for w in (half, four, five)] == [[], ["q4_0"], ["q5_0"]]
    blocks = gguf.quantize(DENSE.float().numpy(), Q4_0)
    np.testing.assert_array_equal(four.weight(qk.FORMATS["q4_0"], 0).to_ggml(), blocks)
    for workload in (half, four, five):
        values = workload.weight(qk.FORMATS["int8g32"], 0).dequantize()
        assert (values - DENSE).norm() < 0.1 * DENSE.float().norm()


def test_a_type_that_cannot_run_is_measured_by_its_values(tmp_path):
    kind, blocks = gguf.GGMLQuantizationType.IQ2_XXS, np.full((8, 66), 0x21, np.uint8)
    write_gguf(tmp_path / "m.gguf", {"lattice": (blocks, kind)})
    (workload,) = workloads("m.gguf", tmp_path)
    np.testing.assert_array_equal(workload.dense(0), gguf.dequantize(blocks, kind))


def test_a_quantized_checkpoint_is_measured_in_its_own_format():
    (workload,) = workloads("gptqmodel-v1::layer.weight", Path(__file__).with_name("checkpoints"))
    assert workload.label == "32x64 layer.weight"
    assert workload.own_formats == ["uint4g32:permuted"]
    assert workload.origin().startswith("gptqmodel-v1 ")


def test_a_truncated_file_is_named(folder):
    (folder / "model.gguf").write_bytes((folder / "model.gguf").read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.gguf: it is truncated"):
        workloads("model.gguf", folder)
