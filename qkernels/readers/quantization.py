"""A safetensors checkpoint's `quantization_config`, and which of its fields are understood."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from qkernels.readers.files import CONFIGS, read_json

QUANTIZATION = ("quantization", "quantization_config", "compression_config")
"""Where a config may have its settings."""

Fields = Mapping[str, Any]
"""For each field that is understood: ANY, a tuple of the values that are, or its own `Fields`.
The key "*" stands for names that the checkpoint chooses."""
ANY = object()


def _any(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), ANY)


# The readers apply these, or refuse the layer if they cannot.
_PACKING = _any(
    "quant_method method bits w_bit group_size q_group_size desc_act sym zero_point "
    "format checkpoint_format version is_marlin_format"
)
# How the codes were chosen, and which layers have them. The tensors hold the outcome.
_CALIBRATION = _any(
    "meta damp_percent damp_auto_increment true_sequential static_groups act_group_aware mse "
    "dataset tokenizer batch_size pad_token_id model_seqlen cache_block_outputs lm_head "
    "block_name_to_quantize module_name_preceding_first_block modules_in_block_to_quantize "
    "modules_to_not_convert model_name_or_path model_file_base_name"
)
# Which kernels another library should run.
_KERNELS = _any(
    "use_exllama disable_exllama exllama_config use_cuda_fp16 max_input_length do_fuse "
    "fuse_max_seq_len modules_to_fuse dequantize run_compressed use_optimized_inference"
)
# `activation` only rounds a layer's input, as compressed-tensors' `input_activations` does.
_INTEGERS = _PACKING | _CALIBRATION | _KERNELS | _any("activation") | {"pack_dtype": ("int32",)}
_SCHEME = _any("targets format input_activations output_activations") | {
    "weights": _any(
        "num_bits type symmetric group_size strategy block_structure actorder scale_dtype "
        "zp_dtype observer observer_kwargs"
    )
    | {"dynamic": (False,)}
}
_MLX = _any("bits group_size") | {"mode": ("affine", "mxfp4", "nvfp4", "mxfp8")}
_UNDERSTOOD: dict[str, Fields] = {
    "gptq": _INTEGERS | _any("backend") | {"dynamic": {"*": _INTEGERS}},
    "awq": _INTEGERS | _any("backend"),
    "mxfp4": _KERNELS | _any("quant_method modules_to_not_convert"),
    "mlx": _MLX | _any("quant_method") | {"*": _MLX},
    "compressed-tensors": _KERNELS
    | _any(
        "quant_method version format ignore quantization_status global_compression_ratio "
        "kv_cache_scheme"
    )
    | {
        "config_groups": {"*": _SCHEME},
        "sparsity_config": {"format": ("dense",)}
        | _any("targets ignore global_sparsity sparsity_structure registry_requires_subclass"),
    },
}


def quantization_of(folder: Path) -> tuple[str, dict[str, Any]]:
    """The method and its settings. Older GPTQ and AWQ tools wrote them to a file of their own."""
    model, old_gptq, old_awq = (
        read_json(folder / name) if (folder / name).is_file() else {} for name in CONFIGS
    )
    places = [model, model.get("text_config")]
    found = (place.get(key) for place in places if isinstance(place, dict) for key in QUANTIZATION)
    config = next((c for c in found if c and isinstance(c, dict)), {})
    implied = "gptq" if old_gptq else "awq" if "w_bit" in old_awq else "mlx" * ("bits" in config)
    config = old_awq | old_gptq | config
    return str(config.get("quant_method") or implied).lower(), config


def _unknown(settings: Mapping[str, Any], fields: Fields, prefix: str) -> Iterator[str]:
    for key, value in settings.items():
        known = fields.get(key, fields.get("*"))
        if known is ANY or value in (None, "", [], {}):
            continue
        if isinstance(known, Mapping) and isinstance(value, dict):
            yield from _unknown(value, known, f"{prefix}{key}.")
        elif isinstance(known, tuple) and value in known:
            continue
        # MLX says `true` or `false` of a layer, and compressed-tensors lists a preset's targets.
        elif not (known is _MLX and _is_layer(key, value)) and not (
            known is _SCHEME and isinstance(value, list)
        ):
            yield f"{prefix}{key}" + f" = {value!r:.60}" * (not isinstance(value, dict))


def _is_layer(key: str, value: object) -> bool:
    return isinstance(value, bool) and ("." in key or key == "lm_head")


def not_understood(folder: Path) -> list[str]:
    """The settings that may change what the model computes, and that nothing here applies."""
    method, settings = quantization_of(folder)
    if method and method not in _UNDERSTOOD:
        return [f"quantization_config.quant_method = {method!r}"]
    return list(_unknown(settings, _UNDERSTOOD.get(method, {}), "quantization_config."))
