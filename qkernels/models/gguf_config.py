"""A GGUF file's metadata as a config of transformers, and back. llama.cpp says what it means."""

import math
from typing import Any

from qkernels.models import configs
from qkernels.models.guard import refuse
from qkernels.readers import UnknownArchitecture, Weights
from qkernels.readers.gguf_header import read_header
from qkernels.readers.stored import File, naming

_SIZES = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
}
_LLAMA = _SIZES | {
    "feed_forward_length": "intermediate_size",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_EXPERTS = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_GPT2 = {"feed_forward_length": "n_inner", "attention.layer_norm_epsilon": "layer_norm_epsilon"}
ARCHITECTURES = {  # transformers' name, and the config's name for each key
    "llama": ("llama", _LLAMA),
    "qwen2": ("qwen2", _LLAMA),
    "qwen3": ("qwen3", _LLAMA),
    "qwen3moe": ("qwen3_moe", _LLAMA | _EXPERTS),
    "gpt2": ("gpt2", _SIZES | _GPT2),
}
"""Others store some tensors changed in ways of their own, so a guess would be silently wrong."""
OF_TYPE = {"mistral": "llama"} | {kind: name for name, (kind, _) in ARCHITECTURES.items()}
FREQUENCIES = "rope_freqs.weight"
"""Llama 3 divides each rotary frequency by one of these."""

_OPTIONAL = ("attention.head_count_kv", "attention.key_length")
_DESCRIPTIVE = (
    *("general.", "tokenizer.", "split.", "quantize.", "imatrix.", "training."),
    *("mradermacher.", "unsloth."),  # publishers' notes on their conversions
)
_HARMLESS = ("rope.scaling.finetuned", "tensor_data_layout", "pooling_type")
_NEUTRAL = {  # the one value of each that changes nothing
    "attention.causal": True,
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_shared_feed_forward_length": 0,
    "expert_gating_func": 1,
    "expert_weights_norm": True,
    "rope.scaling.yarn_beta_fast": 32,
    "rope.scaling.yarn_beta_slow": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_truncate": True,
}
_STOP_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_STOP_TEXTS = {
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "</s>"),
    *("<|endoftext|>", "<|end_of_text|>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<eos>"),
    *("<end_of_utterance>", "<|fim_pad|>", "<|fim_repo|>", "<|repo_name|>", "<|file_sep|>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
}
"""Many files name only one stop token, and llama.cpp knows the others by their text."""


def known(name: object, among: Any) -> Any:
    if name not in among:
        listed = ", ".join(ARCHITECTURES)
        raise UnknownArchitecture(f"a GGUF model is one of {listed}, and this one is {name}")
    return among[name]


def _rope(own: dict[str, Any], config: dict[str, Any], divisors: list[float]) -> dict[str, Any]:
    """Takes from `own` the keys that it applies. A factor without a type is a linear one."""

    def take(key: str, default: Any) -> Any:
        return own.pop(key) if isinstance(own.get(key), int | float) else default

    context, kind = config["max_position_embeddings"], own.get("rope.scaling.type", "linear")
    factor = take("rope.scaling.factor", take("rope.scale_linear", 0)) or 1
    factor, gain = 1.0 if kind == "none" else float(factor), take("rope.scaling.attn_factor", 1.0)
    original = take("rope.scaling.original_context_length", 0) or context
    rope = {"rope_type": "default", "rope_theta": take("rope.freq_base", 10000.0)}
    if not (rope["rope_theta"] > 0 and 0 < factor < math.inf and math.isfinite(gain)):
        raise ValueError("its rotary base or scaling is not a positive number")
    if kind in ("none", "linear") or (kind == "yarn" and not divisors):
        own.pop("rope.scaling.type", None)
    if kind == "yarn":
        gain *= 1 + 0.1 * math.log(max(factor, 1))
        more = {"attention_factor": gain, "original_max_position_embeddings": original}
        return rope | {"rope_type": "yarn", "factor": factor} | more
    if divisors or gain != 1:  # the one kind of scaling that takes any divisors
        each = [factor * divisor for divisor in divisors or [1] * (config["head_dim"] // 2)]
        rope |= {"rope_type": "longrope", "short_factor": each, "long_factor": each, "factor": 1.0}
        return rope | {"attention_factor": gain, "original_max_position_embeddings": context}
    return rope if factor == 1 else rope | {"rope_type": "linear", "factor": factor}


def config_of(file: Weights) -> dict[str, Any]:
    """As a config.json would have it. A key that is not understood is refused."""
    facts = file.metadata or {}
    configs.check_limits(facts, file.path)
    kind, keys = known(name := str(facts.get("general.architecture")), ARCHITECTURES)
    own = {k.removeprefix(f"{name}."): v for k, v in facts.items() if k.startswith(f"{name}.")}
    foreign = [key for key in facts if not key.startswith((f"{name}.", *_DESCRIPTIVE))]
    refuse(file.path, foreign + ["general.type"] * (facts.get("general.type", "model") != "model"))
    refuse(file.path, [f"a list for {name}.{key}" for key in keys if own.get(key, 0) is None])
    for key in keys:
        value = own.get(key, 1 if key in _OPTIONAL else None)
        if not isinstance(value, int | float) or not value > 0:
            raise ValueError(f"{file.path} does not say its {name}.{key}")
    if "token_embd.weight" not in file:
        raise ValueError(f"{file.path} lacks token_embd.weight")

    config: dict[str, Any] = {ours: own.pop(key) for key, ours in keys.items() if key in own} | {
        "model_type": kind,
        "vocab_size": file.info("token_embd.weight").shape[0],
        "tie_word_embeddings": "output.weight" not in file,
        **{f"{e}_token_id": facts.get(f"tokenizer.ggml.{e}_token_id") for e in ("bos", "eos")},
    }
    heads = config["num_attention_heads"]
    size = config.get("head_dim", config["hidden_size"] // heads)
    neutral = _NEUTRAL | {"vocab_size": config["vocab_size"], "attention.head_count_kv": heads}
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        neutral[key] = size
    if name != "gpt2":
        config = {"num_key_value_heads": heads, "head_dim": size} | config
        config["attention_bias"] = "blk.0.attn_output.bias" in file
        config |= {"mlp_bias": "blk.0.ffn_up.bias" in file} if name == "llama" else {}
        config |= {"norm_topk_prob": True} if name == "qwen3moe" else {}
        with naming(file.path):
            scaled = name == "llama" and FREQUENCIES in file
            if scaled and file.info(FREQUENCIES).shape != (size // 2,):
                raise ValueError(f"{FREQUENCIES} does not have {size // 2} numbers")
            divisors = file.dequantize(FREQUENCIES).tolist() if scaled else []
            config["rope_parameters"] = _rope(own, config, divisors)
    window = own.get("attention.sliding_window")
    if isinstance(window, int) and not 0 < window < config["max_position_embeddings"]:
        del own["attention.sliding_window"]
    left = (
        f"{name}.{key}" + f" = {value!r:.60}" * (value is not None)
        for key, value in own.items()
        if key not in _HARMLESS and (key not in neutral or value != neutral[key])
    )
    refuse(file.path, list(left))
    return config


def generation_of(file: Weights) -> dict[str, list[int]]:
    """The tokens that end a text, and those never generated, under `GenerationConfig`'s names."""
    lists = ("tokenizer.ggml.tokens", "tokenizer.ggml.suppress_tokens")
    facts, _ = read_header(File.of(file.path), lists)
    tokens, suppressed = (facts.get(key) or [] for key in lists)
    named = (facts.get(f"tokenizer.ggml.{key}_token_id") for key in _STOP_KEYS)
    # In the Harmony format, "<|end|>" only ends one message of a turn.
    texts = _STOP_TEXTS ^ {"<|end|>", "<|return|>", "<|call|>"} if "<|call|>" in tokens else None
    spelt = (at for at, text in enumerate(tokens) if text in (texts or _STOP_TEXTS))
    stops = [token for token in (*named, *spelt) if token is not None]
    return {"eos_token_id": stops, "suppress_tokens": suppressed}


def metadata_of(config: Any) -> tuple[dict[str, Any], Any]:
    """The architecture's keys, and the tensor of `FREQUENCIES` if it needs one."""
    name = known(config.model_type, OF_TYPE)
    usual = {"n_inner": 4 * config.hidden_size, "head_dim": configs.head_dim(config)}
    own = {
        key: getattr(config, ours, None) or usual[ours]
        for key, ours in ARCHITECTURES[name][1].items()
    }
    own["vocab_size"] = config.vocab_size
    if name == "gpt2":
        return own, None
    rope, scaled = config.rope_parameters, configs.rotary(config)
    kind = rope["rope_type"]
    if not scaled or (kind in ("llama3", "longrope") and name != "llama"):
        raise ValueError(f"a {name} model in GGUF cannot have {kind} rotary scaling")
    frequencies, gain = scaled
    own["attention.value_length"] = own["attention.key_length"]
    own["rope.freq_base"] = float(rope["rope_theta"])
    if kind in ("linear", "yarn"):
        own |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
    if kind == "yarn":
        own["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
        gain /= 1 + 0.1 * math.log(max(rope["factor"], 1))
    if not math.isclose(gain, 1):
        own["rope.scaling.attn_factor"] = float(gain)
    divided = kind in ("llama3", "longrope")
    return own, (configs.plain_frequencies(config) / frequencies).numpy() if divided else None
