"""A loaded model is right, or refused by name. llama.cpp and transformers say what is right."""

import json
import shutil
import struct
import tracemalloc

import gguf
import pytest
import torch
import transformers
from files import edit_gguf, write_gguf
from safetensors.torch import load_file, save_file
from tiny_models import IDS, assert_same, logits, tiny

import qkernels as qk
from qkernels.bench.peers import llama
from qkernels.models import configs, gguf_models
from qkernels.readers import UnknownArchitecture, WeightFileError

YARN = {"*.rope.scaling.type": "yarn", "*.rope.scaling.factor": 4.0}
YARN |= {"*.rope.scaling.original_context_length": 64}


@pytest.fixture
def file(tmp_path):
    gguf_models.write(tiny("llama"), path := tmp_path / "model.gguf")
    return path


def assert_as_in_llama_cpp(model, file):
    with llama.running(file, IDS.numel(), 1) as peer:
        theirs = peer.logits(IDS[0].tolist(), 5)
    torch.testing.assert_close(logits(model)[0, 4:], theirs, atol=0.02, rtol=0)


def assert_refused(path, message, model):
    """By both roads, and the model that was given stays as it was."""
    before = logits(model)
    for load in (qk.load_model, lambda path: qk.quantize_model(model, path)):
        with pytest.raises(UnknownArchitecture, match=message):
            load(path)
    assert torch.equal(logits(model), before)


@pytest.mark.parametrize(
    ("name", "keys", "changes"),
    [
        ("llama", {"*.rope.scale_linear": 4.0}, True),
        ("llama", {"*.rope.scaling.factor": 4.0}, True),
        ("llama3", {"*.rope.scaling.factor": 4.0, "*.rope.scale_linear": 2.0}, True),
        ("llama", {"*.rope.scaling.factor": 4.0, "*.rope.scaling.type": "none"}, False),
        ("llama", {"*.rope.scaling.attn_factor": 1.5}, True),
        ("llama", YARN, True),
        ("qwen2", YARN | {"*.rope.scaling.attn_factor": 0.7}, True),
        ("qwen3", {"*.rope.scaling.type": "linear", "*.rope.scaling.factor": 2.0}, True),
        ("llama", {"*.rope.dimension_count": 32, "general.name": "x", "*.expert_count": 0}, False),
    ],
)
def test_rotary_scaling_is_read_and_written_as_llama_cpp_does(name, keys, changes, tmp_path, ggml):
    gguf_models.write(plain := tiny(name), file := tmp_path / "model.gguf")
    edit_gguf(file, keys)
    assert_as_in_llama_cpp(model := qk.load_model(file), file)
    assert ((logits(model) - logits(plain)).abs().max() > 0.1) == changes
    gguf_models.write(model, again := tmp_path / "again.gguf")
    assert_as_in_llama_cpp(model, again)
    if changes:
        with pytest.raises(ValueError, match=r"rope_parameters is .* in the checkpoint"):
            qk.quantize_model(plain, file)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"prism.hadamard.block_size": 32}, r"prism\.hadamard\.block_size"),
        ({"*.logit_scale": 2.0}, r"llama\.logit_scale = 2"),
        ({"*.attention.causal": False}, r"attention\.causal"),
        ({"*.attention.sliding_window": 4}, "sliding_window"),
        ({"*.attention.value_length": 16}, "value_length"),
        ({"*.attention.head_count_kv": [2, 4]}, "a list for llama.attention.head_count_kv"),
        ({"*.rope.dimension_count": 16}, "dimension_count"),
        ({"*.rope.scaling.type": "longrope"}, "longrope"),
        (YARN | {"*.rope.scaling.yarn_beta_fast": 8.0}, "yarn_beta_fast"),
        ({"*.expert_count": 8}, "expert_count"),
        ({"general.type": "adapter"}, r"general\.type"),
    ],
)
def test_a_gguf_key_that_is_not_applied_is_refused(file, keys, message):
    edit_gguf(file, keys)
    assert_refused(file, message, tiny("llama", seed=1))


@pytest.mark.parametrize(
    "changes",
    [
        {"hidden_act": "gelu"},
        {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}},
    ],
)
def test_what_gguf_cannot_say_is_not_written(tmp_path, changes):
    with pytest.raises(ValueError, match=r"hidden_act is 'gelu'|cannot have dynamic"):
        gguf_models.write(tiny("llama", **changes), tmp_path / "model.gguf")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("quantized", [False, True])
def test_a_scale_tensor_multiplies_its_weight(file, quantized, ggml):
    if quantized:
        gguf_models.write(qk.quantize_model(tiny("llama"), {"*.down_proj": "q8_0"}), file)
    name, before = "blk.0.ffn_down.weight", qk.load(file)
    values = before.dequantize(name)
    edit_gguf(file, {}, {"blk.0.ffn_down.scale": torch.tensor([3.0])})
    assert torch.equal(qk.load(file).dequantize(name), 3 * values)
    if quantized:
        with pytest.raises(WeightFileError, match=r"\.scale tensor, which q8_0 cannot hold"):
            qk.load(file)[name]
        with llama.running(file, IDS.numel(), 1) as peer:  # it rounds the activations
            theirs = peer.logits(IDS[0].tolist(), 5)
        torch.testing.assert_close(logits(qk.load_model(file))[0, 4:], theirs, atol=0.08, rtol=0)
    else:
        assert_as_in_llama_cpp(qk.load_model(file), file)


def test_generation_stops_at_every_token_that_stops_llama_cpp(file, ggml):
    first = int(logits(tiny("llama"))[0, -1].argmax())
    tokens = [f"t{number}" for number in range(200)]
    tokens[5], tokens[first] = "<|im_end|>", "the end of a turn"
    vocabulary = {"model": "llama", "tokens": tokens, "eos_token_id": 2, "eot_token_id": first}
    edit_gguf(file, {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()})
    with llama.running(file, 8, 1) as peer:
        held = peer.api.llama_model_get_vocab(peer.api.llama_get_model(peer.context))
        stops = {t for t in range(200) if peer.api.llama_vocab_is_eog(held, t)}
    for model in (qk.load_model(file), qk.quantize_model(tiny("llama", seed=1), file)):
        assert set(model.generation_config.eos_token_id) == stops == {2, 5, first}
        assert model.generate(IDS, max_new_tokens=5)[0, IDS.numel() :].tolist() == [first]


def checkpoint(folder, tensors=(), metadata=None, **config):
    tiny("llama").save_pretrained(folder)
    weights, settings = folder / "model.safetensors", folder / "config.json"
    held = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    save_file(held | dict(tensors), weights, metadata or {"format": "pt"})
    settings.write_text(json.dumps(json.loads(settings.read_text()) | config))
    return folder


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "pack-quantized"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (GPTQ | {"rotation": "hadamard"}, "rotation = 'hadamard'"),
        (GPTQ | {"adapter": {"name": "lora"}}, r"quantization_config\.adapter"),
        (GPTQ | {"dynamic": {"+:.*": {"bits": 8, "novel": 1}}}, "novel = 1"),
        (GPTQ | {"novel": False}, "novel = False"),
        ({"quant_method": "bitnet", "quantization_mode": "online"}, "quant_method = 'bitnet'"),
        ({"load_in_4bit": True}, "load_in_4bit"),
        (COMPRESSED | {"transform_config": {"config_groups": {"R4": {}}}}, "transform_config"),
        (COMPRESSED | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (COMPRESSED | {"config_groups": {"a": {"weights": {"dynamic": True}}}}, "weights.dynamic"),
        ({"bits": 4, "group_size": 32, "mode": "novel"}, "mode = 'novel'"),
    ],
)
def test_a_setting_that_is_not_applied_is_refused(tmp_path, settings, message):
    assert_refused(checkpoint(tmp_path, quantization_config=settings), message, tiny("llama", 1))
    assert "model.norm.weight" in qk.load(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        transformers.GPTQConfig(4, dataset="c4").to_dict() | {"rotation": None},
        transformers.AwqConfig().to_dict(),
        transformers.Mxfp4Config().to_dict(),
        {"bits": 4, "group_size": 64, "mode": "affine", "lm_head": False, "a.b": {"bits": 8}},
    ],
)
def test_what_the_tools_usually_write_is_understood(tmp_path, settings):
    assert_same(qk.load_model(checkpoint(tmp_path, quantization_config=settings)), tiny("llama"))


def test_a_model_that_compressed_tensors_wrote_loads_without_its_rounding_of_activations(tmp_path):
    ct = pytest.importorskip("compressed_tensors")
    model, tools = tiny("llama"), ct.quantization
    scheme = tools.preset_name_to_scheme("FP8", ["Linear"])
    config = tools.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    tools.apply_quantization_config(model, config)
    twin = tiny("llama")
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            layer.weight_scale.fill_(2**-9), layer.input_scale.fill_(1)
            layer.quantization_status = tools.QuantizationStatus.FROZEN
            rounded = (layer.weight * 2**9).to(torch.float8_e4m3fn).float() / 2**9
            twin.get_submodule(name).weight.copy_(rounded)
    compressor = ct.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(str(tmp_path))
    assert any(name.endswith("input_scale") for name in qk.load(tmp_path))
    assert_same(qk.load_model(tmp_path), twin)


@pytest.mark.parametrize("name", ["mlp.act.scales", "mlp.up_proj.bias", "mlp.up_proj.input_scale"])
def test_a_tensor_that_the_model_has_no_place_for_is_refused(tmp_path, name):
    checkpoint(tmp_path, {f"model.layers.0.{name}": torch.ones(96)})
    assert_refused(tmp_path, f"no place for .*{name}", tiny("llama", seed=1))


def test_parts_that_text_never_passes_through_are_left_out(tmp_path):
    checkpoint(tmp_path, {"vision_tower.a.weight": torch.ones(2), "lm_head.weight": torch.ones(2)})
    base = qk.quantize_model(tiny("llama", seed=1).model, tmp_path)
    assert torch.equal(base(IDS)[0], tiny("llama").model(IDS)[0])


def test_an_adapter_codes_without_a_meaning_and_mlxs_changed_tensors_are_refused(tmp_path):
    (checkpoint(tmp_path / "a") / "adapter_config.json").write_text("{}")
    assert_refused(tmp_path / "a", "adapter_config", tiny("llama"))
    checkpoint(tmp_path / "b", metadata={"format": "mlx"}, rope_traditional=True)
    assert_refused(tmp_path / "b", "rope_traditional", tiny("llama"))
    tiny("gpt2").save_pretrained(tmp_path / "c")
    weights = tmp_path / "c/model.safetensors"
    save_file({k: v.clone() for k, v in load_file(weights).items()}, weights, {"format": "mlx"})
    assert_refused(tmp_path / "c", "MLX's conversion of a gpt2", tiny("gpt2"))
    codes = {"model.layers.0.mlp.up_proj.weight": torch.ones(96, 64, dtype=torch.int8)}
    with pytest.raises(ValueError, match=r"torch\.int8 codes"):
        qk.load_model(checkpoint(tmp_path / "d", codes))


def test_a_config_means_what_it_does_to_transformers(tmp_path):
    windows = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3}
    checkpoint(tmp_path, model_type="mistral", architectures=["MistralForCausalLM"], **windows)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    settings = tmp_path / "config.json"
    plain = transformers.MistralForCausalLM(transformers.MistralConfig.from_json_file(settings))
    settings.write_text(settings.read_text(), "utf-8-sig")
    assert_same(qk.load_model(tmp_path), theirs)
    with pytest.raises(ValueError, match="model_type is 'ministral' in the checkpoint"):
        qk.quantize_model(plain, tmp_path)
    assert_same(qk.quantize_model(type(theirs)(theirs.config).eval(), tmp_path), theirs)


def test_a_model_of_another_config_is_not_filled(tmp_path):
    with pytest.raises(ValueError, match=r"rms_norm_eps is 1e-06 in the checkpoint, and 0\.1 in"):
        qk.quantize_model(tiny("llama", rms_norm_eps=0.1), checkpoint(tmp_path))
    other = tiny("llama", seed=1, attention_dropout=0.5, use_cache=False, eos_token_id=7)
    assert_same(qk.quantize_model(other, tmp_path), tiny("llama"))


def test_a_saved_mamba_2_loads_again(tmp_path):
    sizes = {"hidden_size": 64, "num_heads": 4, "head_dim": 32, "n_groups": 1, "state_size": 8}
    config = transformers.Mamba2Config(num_hidden_layers=1, vocab_size=200, chunk_size=8, **sizes)
    model = qk.quantize_model(transformers.Mamba2ForCausalLM(config).eval(), {"*_proj": "q8_0"})
    model.save_pretrained(tmp_path)
    assert "__float__" in (tmp_path / "config.json").read_text()
    assert torch.equal(logits(qk.load_model(tmp_path)), logits(model))


def assert_refused_cheaply(call, message):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            call()
        assert tracemalloc.get_traced_memory()[1] < 2e7
    finally:
        tracemalloc.stop()


def test_an_empty_tensor_of_a_huge_shape_is_refused(tmp_path):
    head = b"GGUF" + struct.pack("<IQQQ", 3, 1, 0, 1) + b"w"
    tensor = struct.pack("<I3QIQ", 3, 32, 0, 2**30, gguf.GGMLQuantizationType.Q4_0, 0)
    (path := tmp_path / "empty.gguf").write_bytes((head + tensor).ljust(96, b"\0"))
    assert_refused_cheaply(lambda: qk.load(path)["w"], r"\[1073741824, 0, 32\].* up to 65536")
    assert qk.quantize(torch.empty(2**30, 0, 32), "q4_0").nbytes == 0


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
@pytest.mark.parametrize("key", ["block_count", "embedding_length", "attention.key_length"])
def test_a_gguf_past_the_limits_is_refused(file, key, architecture):
    edit_gguf(file, {f"*.{key}": 4_000_000}, architecture=architecture)
    assert_refused_cheaply(lambda: qk.load_model(file), f"4000000 for .*{key}, and the limit")


@pytest.mark.parametrize(
    "changes",
    [
        {"num_hidden_layers": 10**7},
        {"text_config": {"num_hidden_layers": 10**7}},
        {"model_type": "gpt2", "n_layer": 10**7},
        {"model_type": "gpt_neo", "attention_types": [[["global"], 10**8]]},
        {"hidden_size": 2**31},
        {"num_labels": 10**8},
    ],
)
def test_a_config_past_the_limits_is_refused(tmp_path, changes):
    checkpoint(tmp_path, **changes)
    assert_refused_cheaply(lambda: qk.load_model(tmp_path), "the limit is")


def test_a_mask_that_would_fill_the_memory_is_never_made(tmp_path):
    config = {"model_type": "gpt_neo", "max_position_embeddings": 10**5}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="masks and position tables would take"):
        qk.load_model(tmp_path)


@pytest.mark.parametrize("kind", ["llama4_text", "deepseek_v3", "gemma3n_text", "qwen3_next"])
def test_large_real_models_are_within_the_limits(kind):
    facts = transformers.AutoConfig.for_model(kind).to_dict()
    assert configs.read_config(facts, kind).model_type == kind


def test_a_macs_companion_file_is_no_second_model(file):
    shutil.copy(file, file.with_name("._model.gguf"))
    write_gguf(file.with_name(".hidden.gguf"), {})
    assert qk.load(file.parent).path == file
