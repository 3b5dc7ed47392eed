"""`quantize_model`, against the dense model that has the same values."""

import copy
import gc
import io
import json
import pickle
import weakref

import pytest
import torch
import transformers
from numerics import kernels_for
from safetensors.torch import load_file, save_file
from tiny_models import CONFIGS, IDS, assert_same, logits, rounded, tiny
from torch import nn

import qkernels as qk
from qkernels.bench.models.texts import Text
from qkernels.codegen.isa import Isa
from qkernels.kernels.cpu.dot import DotLayout
from qkernels.models.lookup import rows
from qkernels.portable import from_tensors, to_tensors


@pytest.mark.filterwarnings("ignore:quantize_model")
@pytest.mark.parametrize("name", CONFIGS)
def test_a_model_computes_and_generates_as_its_dense_twin_does(name):
    dense = tiny(name)
    model = copy.deepcopy(dense)
    assert qk.quantize_model(model, "q4_0") is model
    said = qk.summary(model)
    assert "lm_head" in said.formats
    assert not any("experts" in layer or "proj" in layer for layer in said.left) or name == "mamba"
    twin = rounded(dense, said.formats)
    assert_same(model, twin)
    assert (logits(model) - logits(dense)).abs().max() > 0.05
    texts = [m.generate(IDS, max_new_tokens=4, do_sample=False) for m in (model, twin)]
    assert torch.equal(*texts)


def test_dense_weights_are_freed_and_ties_survive_copies_moves_and_retying():
    model = tiny("gpt2")
    gone = [weakref.ref(p) for p in (model.lm_head.weight, model.transformer.h[0].mlp.c_fc.weight)]
    qk.quantize_model(model, "q4_0").tie_weights()
    gc.collect()
    assert [ref() for ref in gone] == [None, None]
    assert set(qk.summary(model).left) == {"transformer.wpe"}
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(other), logits(model))
        other.to(torch.bfloat16)
        assert other.lm_head.held is other.transformer.wte.held is not model.lm_head.held
        assert logits(other).dtype == other.lm_head.weight.dtype == torch.bfloat16
        torch.testing.assert_close(logits(other).float(), logits(model), atol=0.15, rtol=0)
    with pytest.raises(ValueError, match="cpu and cuda devices, not on meta"):
        model.lm_head.to("meta")


def test_a_plan_goes_by_name_then_by_pattern_then_by_what_fits():
    model = tiny("llama3", intermediate_size=256)
    plan = {
        "*.mlp.*": ["Q4_K", "q5_0"],
        "*.k_proj": None,
        "*": "q8_0",
        "model.embed_tokens": "q4_0",
    }
    qk.quantize_model(model, plan | {"model.layers.1.mlp.up_proj": "nf4"})
    said = qk.summary(model)
    layer = {name.split(".")[-1]: f for name, f in said.formats.items() if ".0." not in name}
    assert layer == dict.fromkeys(("q_proj", "v_proj", "o_proj", "lm_head"), "q8_0") | {
        "embed_tokens": "q4_0",
        "down_proj": "q4_k",
        "gate_proj": "q5_0",
        "up_proj": "nf4",
    }
    assert "model.layers.*.self_attn.k_proj (2): the plan gives it no format" in repr(said)


def test_what_is_left_is_said_with_its_reason():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    normed = nn.utils.parametrizations.weight_norm(nn.Linear(64, 64))
    block = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True)
    dense = nn.Sequential(nn.Linear(48, 64), Doubling(64, 64), normed, block).eval()
    with pytest.warns(UserWarning, match=r"(?s)stay dense.*0: K=48 is no multiple of 32"):
        model = qk.quantize_model(copy.deepcopy(dense), "q4_0")
    said, x = qk.summary(model), torch.randn(2, 5, 48)
    assert set(said.formats) == {"3.linear1", "3.linear2"}
    assert "forward of its own" in said.left["1"]
    assert "computed from other" in said.left["2"]
    assert "MultiheadAttention" in said.left["3.self_attn.out_proj"]
    with torch.no_grad():
        torch.testing.assert_close(model(x), rounded(dense, said.formats)(x), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("q4_O", "unknown format"),
        ({"lm_haed": "q4_0"}, "no layer matches the plan's 'lm_haed'; the nearest are lm_head"),
        ({"lm_head": "q4_0", "model.embed_tokens": "q8_0"}, "are tied"),
        ("q4_0", "model.layers.1.mlp.down_proj: .*NaN"),
        ({"model.norm.weight": torch.zeros(64)}, "the checkpoint lacks model.embed_tokens.weight"),
    ],
)
def test_after_an_error_the_model_is_as_it_was(given, message):
    model = tiny("llama")
    model.model.layers[1].mlp.down_proj.weight[0, 0] = torch.nan
    before = [*model.parameters()]
    with pytest.raises(ValueError, match=message):
        qk.quantize_model(model, given)
    assert list(map(id, model.parameters())) == list(map(id, before))


def test_a_bare_layer_keeps_its_hooks_its_gradient_and_a_readable_weight():
    layer, x = nn.Linear(64, 8), torch.randn(3, 64, requires_grad=True)
    values = qk.quantize(layer.weight, "q4_0").dequantize()
    layer.register_forward_hook(lambda _, __, y: -y)
    qk.quantize_model(layer, "q4_0")(x).sum().backward()
    torch.testing.assert_close(x.grad, -values.sum(0).expand_as(x))
    assert layer.bias.grad.tolist() == [-3] * 8
    assert torch.equal(layer.weight + 0, values)
    with pytest.raises(RuntimeError, match="in place"):
        layer.weight.data.zero_()
    with pytest.raises(RuntimeError, match="in place"):
        layer.weight[0] = 0
    with pytest.raises(RuntimeError, match="in place"):
        layer.weight.T.chunk(2)[1].zero_()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert torch.equal(layer.weight.T[3:].reshape(-1) + 0, values.T[3:].reshape(-1))
            assert torch.equal(layer.weight.chunk(2)[1].double(), values[4:].double())


@pytest.mark.parametrize("name", ["gpt2", "gpt_oss"])
def test_a_model_compiles_to_one_graph(name):
    model = qk.quantize_model(tiny(name, num_hidden_layers=1), "q4_0", "int8")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(logits(compiled), logits(model))


def test_rows_and_saved_tensors_are_exact_in_every_layout(fmt, kernel):
    if kernel not in kernels_for(qk.get_format(fmt)):
        pytest.skip("the table lookup takes evenly spaced values of 1 to 4 bits")
    w = qk.random_weight((70, 256), fmt, kernel=kernel)
    ids = torch.tensor([[69, 0, 33], [33, 64, 5]])
    assert torch.equal(rows(w, ids), w.dequantize()[ids])
    assert torch.equal(from_tensors(to_tensors(w, "w"), "w").dequantize(), w.dequantize())
    for outside in (-1, 70):
        with pytest.raises(IndexError):
            rows(w, torch.tensor([outside]))


def test_saved_tensors_do_not_depend_on_the_instruction_set():
    w = qk.random_weight((70, 256), "q2_k")
    layout = DotLayout(w.format, Isa("wider", 16).strip)
    data = torch.zeros(1, layout.nbytes(70, 256), dtype=torch.uint8)
    layout.pack(w.canonical(), data[0], slice(0, 70))
    other = qk.QuantizedWeight(data, layout, w.shape)
    assert not torch.equal(other.data, w.data)
    torch.testing.assert_close(to_tensors(other, "w"), to_tensors(w, "w"), atol=0, rtol=0)


def test_version_1_of_the_saved_form_is_as_documented():
    facts = json.dumps({"version": 1, "format": "q4_0", "shape": [1, 32]})
    saved = {"w": torch.full((1, 4), 0x76543210, dtype=torch.int32)}
    saved |= {"w_scale": torch.tensor([[0.5]]).half(), "w_format": torch.tensor([*facts.encode()])}
    assert from_tensors(saved, "w").dequantize().tolist() == [[c / 2 - 4 for c in range(8)] * 4]
    newer = torch.tensor([*facts.replace(": 1", ": 2").encode()])
    with pytest.raises(ValueError, match="upgrade"):
        from_tensors(saved | {"w_format": newer}, "w")
    with pytest.raises(ValueError, match="w_scale should be"):
        from_tensors(saved | {"w_scale": torch.ones(1, 2).half()}, "w")


@pytest.mark.parametrize("name", ["gpt2", "mixtral", "gpt_oss"])
def test_a_state_dict_loads_whole_by_every_road(name, tmp_path):
    model = qk.quantize_model(tiny(name), {"*.1.*": "nvfp4", "*": "q5_1"})
    torch.save(model.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    save_file(state, tmp_path / "state.safetensors")
    model.save_pretrained(tmp_path / "saved")
    other = qk.quantize_model(tiny(name, seed=1), "q8_0")
    other.load_state_dict(load_file(tmp_path / "state.safetensors"))
    filled = qk.quantize_model(tiny(name, seed=2), state)
    for loaded in (other, filled, qk.load_model(tmp_path / "saved")):
        assert qk.summary(loaded).formats == qk.summary(model).formats
        assert qk.summary(loaded).quantized_bytes == qk.summary(model).quantized_bytes
        assert torch.equal(logits(loaded), logits(model))
    with pytest.raises(RuntimeError, match="is dense"):
        other.load_state_dict(tiny(name).state_dict())
    with pytest.raises(RuntimeError):  # and never a model with random weights
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")


@pytest.mark.parametrize(
    ("given", "head"),
    [
        ("q4_0", "q8_0"),
        (["q4_k", "mxfp8"], "q8_0"),
        ("int8g32", "int8g32"),
        ({"*": "q4_0"}, "q4_0"),
        ({"lm_head": "q5_0", "*": "q4_0"}, "q5_0"),
    ],
)
@pytest.mark.parametrize("name", ["gpt2", "qwen2"])
def test_the_head_gets_eight_bits_unless_a_plan_says_otherwise(name, given, head):
    formats = qk.summary(qk.quantize_model(tiny(name), given)).formats
    assert formats.pop("lm_head") == formats.pop("transformer.wte", head) == head
    assert "q8_0" not in formats.values()


def test_gpt2_in_q4_0_keeps_its_perplexity():
    model = qk.load_model("openai-community/gpt2")
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    ids = tokenizer(Text.read("python").content[:1200], return_tensors="pt").input_ids
    with torch.no_grad():
        dense = model(ids, labels=ids).loss.exp()
        assert qk.quantize_model(model, "q4_0")(ids, labels=ids).loss.exp() < 1.15 * dense
