"""Models from checkpoints, against the programs that those are made for."""

import json

import pytest
import torch
import transformers
from files import edit_gguf
from safetensors.torch import load_file, save_file
from tiny_models import IDS, assert_same, logits, tiny

import qkernels as qk
from qkernels.bench.peers import llama
from qkernels.models import gguf_models
from qkernels.models.loading import Source
from qkernels.readers import UnknownArchitecture

ARCHITECTURES = ["llama", "llama3", "gpt2", "qwen2", "qwen3", "qwen3_moe"]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_llama_cpp_and_we_read_the_same_model_from_a_gguf(name, tmp_path, ggml):
    dense, file = tiny(name), tmp_path / "dense.gguf"
    gguf_models.write(dense, file)
    with llama.running(file, IDS.numel(), 1) as peer:
        theirs = peer.logits(IDS[0].tolist(), 5)
    torch.testing.assert_close(theirs, logits(dense)[0, 4:], atol=0.02, rtol=0)
    assert_same(qk.load_model(file), dense)

    model = qk.quantize_model(dense, {"*.0.*": "q4_1", "*": "q8_0"})
    gguf_models.write(model, file := tmp_path / "blocks.gguf")
    for loaded in (qk.load_model(file), qk.quantize_model(tiny(name, seed=1), qk.load(file))):
        assert qk.summary(loaded).formats == qk.summary(model).formats
        assert_same(loaded, model)


@pytest.mark.parametrize("name", ["gpt2", "mixtral", "qwen3_moe", "gpt_oss"])
def test_a_dense_checkpoint_loads_as_in_transformers(name, tmp_path):
    tiny(name).save_pretrained(tmp_path)
    assert_same(
        qk.load_model(tmp_path), transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    )


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_an_mlx_checkpoint_runs_as_in_mlx(name, tmp_path, mx):
    mlx_lm = pytest.importorskip("mlx_lm.utils")
    tiny(name).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {"rope_theta": config["rope_parameters"]["rope_theta"], "num_experts": 4}
    (tmp_path / "config.json").write_text(json.dumps(config))
    theirs, config = mlx_lm.quantize_model(*mlx_lm.load_model(tmp_path), 32, 4)
    mlx_lm.save_model(tmp_path / "mlx", theirs)
    mlx_lm.save_config(config, tmp_path / "mlx/config.json")
    model = qk.load_model(tmp_path / "mlx")
    assert set(qk.summary(model).formats.values()) == {"affine4g32:float32"}
    assert qk.summary(model).left.keys() <= {f"model.layers.{i}.mlp.gate" for i in (0, 1)}
    expected = torch.tensor(theirs(mx.array(IDS.numpy())).tolist())
    torch.testing.assert_close(logits(model), expected, atol=5e-3, rtol=0)


def test_experts_that_are_stored_one_by_one_are_stacked_without_requantizing(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    packed = {key: qk.quantize(v, "q4_1") for key, v in stored.items() if ".experts." in key}
    model = qk.quantize_model(tiny("mixtral", seed=1), stored | packed)
    assert len(qk.summary(model).formats) == 4
    values = stored | {key: w.dequantize() for key, w in packed.items()}
    save_file(values, tmp_path / "model.safetensors", {"format": "pt"})
    assert_same(model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    odd = {key: qk.quantize(stored[key], "q8_0") for key in [*packed][:1]}
    with pytest.raises(ValueError, match="q4_1 and q8_0, and a stack has one format"):
        qk.quantize_model(tiny("mixtral"), stored | packed | odd)


def test_a_head_that_differs_from_the_embedding_is_not_tied_to_it():
    source = tiny("llama", tie_word_embeddings=False)
    assert_same(qk.quantize_model(tiny("llama", seed=1), source.state_dict()), source)


def test_a_checkpoint_of_another_model_is_refused(tmp_path):
    gguf_models.write(tiny("llama3"), file := tmp_path / "model.gguf")
    with pytest.raises(ValueError, match="holds a llama model, and this is a gpt2"):
        qk.quantize_model(tiny("gpt2"), file)
    with pytest.raises(ValueError, match=r"no place for blk\.0\.attn_q\.bias"):
        qk.quantize_model(tiny("llama3", attention_bias=False), file)
    with pytest.raises(ValueError, match=r"is \[96, 64\] in the checkpoint, and \[32, 64\] in"):
        qk.quantize_model(tiny("llama3", intermediate_size=32), tiny("llama3").state_dict())


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "novel", "auto_map": {"AutoConfig": "a.B"}}, "does not know .*'novel'"),
        ({}, "does not know .*None"),
        ({"model_type": "gpt2", "quantization_config": {"transform_config": {"a": 1}}}, "rotates"),
        ({"model_type": "vit"}, "no causal language model"),
    ],
)
def test_an_unknown_architecture_is_named(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UnknownArchitecture, match=message):
        qk.load_model(tmp_path)


def test_another_gguf_architecture_gives_its_sizes_but_is_not_guessed_at(tmp_path):
    gguf_models.write(tiny("llama"), file := tmp_path / "model.gguf")
    edit_gguf(file, {}, architecture="gemma2")
    assert Source.find(file).config.intermediate_size == 96
    with pytest.raises(UnknownArchitecture, match="this one is gemma2"):
        qk.load_model(file)
