"""Language models of two small layers, with weights large enough for every part to matter."""

import copy

import torch
import transformers

import qkernels as qk
from qkernels.models.sites import sites

_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 200}
_LLAMA = _SIZES | {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 32}
_EXPERTS = _LLAMA | {"num_experts_per_tok": 2}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0}
_LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
CONFIGS = {
    "llama": ("llama", _LLAMA | {"tie_word_embeddings": True}),
    "llama3": ("llama", _LLAMA | {"rope_parameters": _LLAMA3, "attention_bias": True}),
    "gpt2": ("gpt2", _SIZES),
    "qwen2": ("qwen2", _LLAMA | {"head_dim": 16}),
    "qwen3": ("qwen3", _LLAMA),
    "qwen3_moe": (
        "qwen3_moe",
        _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 32, "norm_topk_prob": True},
    ),
    "mixtral": ("mixtral", _EXPERTS | {"num_local_experts": 4}),
    "gpt_oss": ("gpt_oss", _EXPERTS | {"num_local_experts": 4}),  # transposed stacks with biases
    "gemma2": ("gemma2", _LLAMA),  # a scaled, tied embedding
    "mamba": ("mamba", {"hidden_size": 64, "num_hidden_layers": 1, "vocab_size": 200}),
}
IDS = torch.arange(3, 200, 9)[None]


def tiny(name, seed=0, **changes):
    kind, sizes = CONFIGS[name]
    ends = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(sizes | ends | changes))
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for p in model.parameters():
        p.add_(torch.randn_like(p) / 12)
    return model


def rounded(model, formats):
    """transformers' own model, with the values that these layers' formats give."""
    model = copy.deepcopy(model)
    for site in {id(s.parameter): s for s in sites(model) if s.name in formats}.values():
        site.dense.copy_(qk.quantize(site.dense, formats[site.name]).dequantize())
    return model


def logits(model):
    with torch.no_grad():
        return model(IDS).logits


def assert_same(model, other):
    torch.testing.assert_close(logits(model), logits(other), atol=5e-3, rtol=0)
