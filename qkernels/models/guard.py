"""Whatever in a checkpoint can change the maths is applied, known to be harmless, or refused.

This module judges a safetensors checkpoint, and `gguf_config` a GGUF file's metadata.
"""

import re
from collections.abc import Collection
from pathlib import Path

from torch import nn

from qkernels.readers import UnknownArchitecture, Weights
from qkernels.readers.files import ADAPTER, CONFIGS, read_json
from qkernels.readers.quantization import not_understood, quantization_of

_MLX_TYPES = """
    afmoe apertus cohere cohere2 deepseek_v2 dots1 ernie4_5 ernie4_5_moe exaone4 exaone_moe gemma
    gemma2 gemma3 gemma3_text glm glm4 glm4_moe gpt_bigcode gpt_neox gptj granite helium
    hunyuan_v1_dense llama minicpm3 minimax_m2 ministral3 mistral mixtral nemotron olmo olmo2 olmo3
    olmoe phi phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_moe seed_oss smollm3 solar_open stablelm
    starcoder2
""".split()  # noqa: SIM905
"""mlx-lm only renames and stacks the tensors of these. Others it transposes, or adds 1 to."""
_ROUNDING = re.compile(r"\.(input|output|q|k|v)_(scale|zero_point|global_scale)$")
"""With these, compressed-tensors rounds activations or the cache. Not rounding them is exact."""
_OTHER_PARTS = {
    "vision_tower",
    "vision_model",
    "visual",
    "audio_tower",
    "multi_modal_projector",
    "mtp",
}
"""Text never passes through these, so a model may be built without them."""


def some(names: Collection[str]) -> str:
    return ", ".join(list(names)[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)


def refuse(source: object, unapplied: Collection[str]) -> None:
    if unapplied:
        rotates = re.search("rotation|hadamard|transform_config", " ".join(unapplied))
        effect = "rotates its activations" if rotates else "may change what the model computes"
        raise UnknownArchitecture(
            f"{source} has {some(unapplied)}. That {effect}, and qkernels does not apply it"
        )


def folder_of(checkpoint: Weights) -> Path:
    return checkpoint.path if checkpoint.path.is_dir() else checkpoint.path.parent


def check_settings(folder: Path, name: object) -> None:
    """All that can be judged before any weight is downloaded."""
    refuse(name, not_understood(folder) + [ADAPTER] * (folder / ADAPTER).exists())


def check_checkpoint(checkpoint: Weights) -> None:
    folder = folder_of(checkpoint)
    check_settings(folder, checkpoint.path)
    by_mlx = checkpoint.framework == "mlx" or quantization_of(folder)[0] == "mlx"
    config = read_json(folder / CONFIGS[0]) if by_mlx and (folder / CONFIGS[0]).is_file() else {}
    refuse(checkpoint.path, ["rope_traditional"] * bool(config.get("rope_traditional")))
    if (kind := config.get("model_type")) and kind not in _MLX_TYPES:
        raise UnknownArchitecture(
            f"{checkpoint.path} is MLX's conversion of a {kind} model, "
            "whose tensors may be stored changed in ways that qkernels does not undo"
        )


def harmless_tensors(checkpoint: Weights) -> set[str]:
    rounds = quantization_of(folder_of(checkpoint))[0] == "compressed-tensors"
    return set(filter(_ROUNDING.search, checkpoint)) if rounds else set()


def check_leftovers(model: nn.Module, names: Collection[str]) -> None:
    """`names` are the checkpoint's tensors that the model has no place for."""
    parts = {path.rpartition(".")[2] for path, _ in model.named_modules()}
    headless = getattr(model, "base_model", None) is model
    absent = {*_OTHER_PARTS, *["lm_head"] * headless} - parts
    left = sorted(name for name in names if absent.isdisjoint(name.split(".")))
    if left:
        raise UnknownArchitecture(
            f"the model has no place for the checkpoint's {some(left)}, "
            "and would compute something else without it"
        )
