"""What a kernel's author and a model's user call, on a GPU."""

import pytest
import torch
from tiny_models import IDS, tiny

import qkernels as qk

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def dense(x, w):
    return x @ w.dequantize().to(x.dtype).T


def without_the_last_column(x, w):
    return dense(torch.cat([x[..., :-1], 0 * x[..., -1:]], -1), w)


@pytest.mark.parametrize("name", ["triton", "triton-int8-token"])
def test_check_passes_our_kernels(name):
    assert not qk.check(name, "q4_0", device="cuda").failures


def test_check_finds_a_fault():
    assert qk.check(without_the_last_column, "q4_0", device="cuda", only=["plain input"]).failures


def test_compare_times_a_function_beside_ours():
    done = qk.compare(dense, "1024x1024", m=[1, 64], rivals=["triton"], device="cuda", rounds=6)
    times = done.to_dataframe().query("status == 'timed'").pivot_table("ms", "m", "contender")
    assert (times["dense"] > times["triton"]).tolist() == [True, True]


@pytest.mark.parametrize("activations", ["exact", "int8-token"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3_moe"])
def test_a_quantized_model_has_the_logits_that_it_has_on_a_cpu(name, activations):
    model = qk.quantize_model(tiny(name).cuda(), "q8_0", activations=activations)
    expected = qk.quantize_model(tiny(name), "q8_0")
    assert {m.held.w.kernel for m in model.modules() if hasattr(m, "held")} == {"triton"}
    with torch.no_grad():
        torch.testing.assert_close(
            model(IDS.cuda()).logits.cpu(), expected(IDS).logits, atol=5e-3, rtol=0
        )
    assert (
        model.generate(IDS.cuda(), max_new_tokens=3, min_new_tokens=3).shape[1] == IDS.shape[1] + 3
    )
