"""A quantized layer does what torch's does, or says that it cannot."""

import copy
import gc
import multiprocessing
import pickle
import weakref
from pathlib import Path

import pytest
import torch
from tiny_models import IDS, assert_same, logits, rounded, tiny
from torch import nn
from transformers.pytorch_utils import Conv1D

import qkernels as qk
from qkernels.bench import cpu_kernel
from qkernels.formats import table
from qkernels.portable import from_tensors, to_tensors


@pytest.fixture
def layer():
    return qk.quantize_model(nn.Linear(64, 32), "q8_0")


@pytest.fixture
def own_formats():
    before = [(known, dict(known)) for known in (table.FORMATS, table.DEFINED)]

    def forget():
        for known, held in before:
            known.clear(), known.update(held)

    yield forget
    forget()


def test_a_layers_weight_serves_wherever_values_are_read(layer):
    values, x = layer.held.w.dequantize(), torch.randn(3, 64)
    for name in ("q4_0", "nvfp4", "nf4"):
        again = qk.quantize(layer.weight, name).dequantize()
        assert torch.equal(again, qk.quantize(values, name).dequantize())
    w = qk.quantize(x, "q4_0")
    assert torch.equal(qk.matmul(layer.weight, w), qk.matmul(values, w))
    copies = copy.deepcopy(layer.weight), pickle.loads(pickle.dumps(layer.weight))
    for read in (*copies, torch.tensor(layer.weight.tolist()), torch.tensor(layer.weight.numpy())):
        assert type(read) is torch.Tensor
        assert torch.equal(read, values)


def test_nothing_without_memory_reaches_generated_code(layer):
    freed, kernel = torch.ones(32, 64), cpu_kernel(lambda row, n, k, x: x.store(n))
    freed.untyped_storage().resize_(0)
    for call in (
        lambda: qk.quantize(freed, "q4_0"),
        lambda: qk.matmul(freed, layer.held.w),
        lambda: qk.gather_matmul(freed, qk.random_weight((1, 8, 64), "q4_0"), IDS.new_zeros(32, 1)),
        lambda: kernel(1, 1, 1, layer.weight),
        lambda: kernel(1, 1, 1, torch.empty(8, device="meta")),
    ):
        with pytest.raises(ValueError, match="no values in the CPU's memory"):
            call()
    with pytest.raises(TypeError, match="sparse"):
        qk.quantize(torch.ones(4, 32).to_sparse(), "q4_0")


WRITES = [
    "layer.weight.data = z",
    "layer.weight = nn.Parameter(z)",
    "layer.weight.data += z",
    "torch.add(z, z, out=layer.weight)",
    "torch.max(z, 0, out=(layer.weight[0], torch.empty(64).long()))",
    "torch._foreach_add_([z, layer.weight], 1)",
    "layer.weight.reshape(-1).zero_()",
    "layer.weight.T.flatten(0, 0).narrow(0, 0, 2).zero_()",
    "layer.weight.contiguous().float().zero_()",
    "layer.weight.set_(z)",
    "nn.init.normal_(layer.weight)",
    "layer.weight.requires_grad_()",
    "layer.weight.numpy()[0] = 0",
    "torch.from_dlpack(layer.weight).zero_()",
]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_no_write_to_the_weight_is_lost_without_a_word(layer, write, mode):
    with mode(), pytest.raises((RuntimeError, ValueError), match=r"quantized layer|read-only"):
        exec(write, globals(), {"layer": layer, "z": torch.ones(32, 64)})


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("name", "targets"),
    [("llama", "all-linear"), ("gpt2", ["c_proj"]), ("llama", ["embed_tokens"])],
)
@pytest.mark.parametrize("dora", [False, True])
def test_lora_trains_as_on_the_dense_twin_and_a_merge_is_refused(name, targets, dora):
    peft = pytest.importorskip("peft")
    model = qk.quantize_model(tiny(name), "q4_0")
    both, gradients = [model, rounded(tiny(name), qk.summary(model).formats)], []
    for at, base in enumerate(both):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=targets, init_lora_weights=False, use_dora=dora)
        both[at] = peft.get_peft_model(base, config).eval()
        both[at](IDS, labels=IDS).loss.backward()
        gradients.append([p.grad for p in both[at].parameters() if p.requires_grad])
    assert_same(*both)
    assert gradients[0]
    torch.testing.assert_close(*gradients, atol=2e-3, rtol=1e-2)
    for safe in (False, True):
        with pytest.raises(RuntimeError, match="merging an adapter"):
            both[0].merge_and_unload(safe_merge=safe)


@pytest.mark.parametrize("name", ["gpt2", "qwen3_moe"])
def test_autocast(layer, name):
    model, x = qk.quantize_model(tiny(name), "q8_0"), torch.randn(3, 64, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        y, found = layer(x), logits(model)
        torch.testing.assert_close(y, nn.functional.linear(x, layer.weight, layer.bias), **ROUGHLY)
    y.sum().backward()
    assert (y.dtype, found.dtype, x.grad.dtype) == (torch.bfloat16, torch.bfloat16, torch.float32)
    assert (found - logits(model)).abs().median() < 0.02


ROUGHLY = {"atol": 0.02, "rtol": 0}


def test_transformers_counts_the_quantized_weights_and_the_model_is_still_freed():
    dense, model = tiny("gpt2"), qk.quantize_model(tiny("gpt2"), "q4_0")
    held = qk.summary(model)
    for one in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert one.get_memory_footprint(False) == held.quantized_bytes + held.dense_bytes
        for options in ({}, {"exclude_embeddings": True}):
            assert one.num_parameters(**options) == dense.num_parameters(**options)
    gone = weakref.ref(model)
    gc.disable()
    del model
    freed = gone() is None
    gc.enable()
    assert freed


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("plan", [{"layers.1.*": "q8_0"}, {"layers.0.*": "q8_0"}])
def test_an_encoder_takes_a_padding_mask(plan):
    dense = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 2, 64, batch_first=True), 2).eval()
    with pytest.warns(UserWarning, match="MultiheadAttention"):
        model = qk.quantize_model(copy.deepcopy(dense), plan)
    x, padding = torch.randn(2, 5, 64), torch.arange(5) >= torch.tensor([[5], [2]])
    with torch.no_grad():
        twin = rounded(dense, qk.summary(model).formats)
        ours, theirs = (m(x, src_key_padding_mask=padding)[~padding] for m in (model, twin))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)


def test_a_jagged_tensor(layer):
    parts = [torch.randn(length, 64) for length in (3, 1)]
    y = layer(x := torch.nested.nested_tensor(parts, layout=torch.jagged))
    assert y.shape[1] == x.shape[1]
    torch.testing.assert_close(y.unbind(), tuple(map(layer, parts)))


def test_a_weight_reaches_a_spawned_process(own_formats):
    fmt = qk.define_format("travelling", [-2, -0.5, 0.25, 3])
    weights = [qk.quantize(torch.randn(4, 64), name) for name in ("q4_0", fmt)]
    context = multiprocessing.get_context("spawn")
    loader = torch.utils.data.DataLoader(
        weights, None, num_workers=1, multiprocessing_context=context
    )
    for back, w in zip(loader, weights, strict=True):
        assert torch.equal(back.dequantize(), w.dequantize())


@pytest.mark.parametrize("now", [None, [-1, 0, 1, 2]])
def test_a_saved_format_of_ones_own_keeps_its_table(own_formats, now):
    w = qk.quantize(torch.randn(2, 4, 64), qk.define_format("travelling", [-2, -0.5, 0.25, 3]))
    pickled, saved, x = pickle.dumps(w), to_tensors(w, "w"), torch.randn(1, 64, requires_grad=True)
    own_formats()
    other = now and qk.define_format("travelling", now)
    for back in (pickle.loads(pickled), from_tensors(saved, "w")):
        assert torch.equal(back.dequantize(), w.dequantize())
        y = qk.gather_matmul(x, back, torch.tensor([[1]]))[0]  # the op finds a format by its name
        torch.testing.assert_close(y, x @ w.dequantize()[1].T, atol=1e-3, rtol=0)
    assert not now or qk.get_format("travelling") == other


def test_what_release_0_5_0_pickled_and_saved_opens_whole():
    old = torch.load(Path(__file__).with_name("stored") / "pickles_0.5.0.pt", weights_only=False)
    for name, w in old["weights"].items():
        assert torch.equal(w.dequantize(), old["values"][name])
    dense = nn.Sequential(nn.Embedding(4, 32), Conv1D(32, 32), nn.Linear(32, 2))
    for model in (old["model"], qk.quantize_model(dense, old["state"])):
        torch.testing.assert_close(model(old["ids"]), old["y"], atol=1e-4, rtol=0)
        assert [isinstance(part, nn.Linear) for part in model] == [False, False, True]
        assert "32x32, q4_0" in repr(model)


def test_an_adalora_merge_is_refused_and_keeps_the_adapter():
    peft = pytest.importorskip("peft")
    config = peft.AdaLoraConfig(target_modules=["q_proj"], total_step=9, init_lora_weights=False)
    model = peft.get_peft_model(qk.quantize_model(tiny("llama"), "q4_0"), config).eval()
    before = logits(model)
    with pytest.raises(RuntimeError, match="merging an adapter"):
        model.merge_adapter(safe_merge=True)
    assert torch.equal(logits(model), before)
