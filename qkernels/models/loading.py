"""A language model of transformers, from a Hub id, a folder, a GGUF file or a config.json."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from qkernels.models.converting import quantize_model
from qkernels.models.gguf_models import config_of
from qkernels.readers import UnknownArchitecture, Weights, load, locate
from qkernels.readers.files import CONFIGS, GENERATION, read_json
from qkernels.readers.safetensors import QUANTIZATION, quantization_of


def _of_gguf(path: Path) -> dict[str, Any]:
    """transformers knows the sizes of more architectures than can be filled here."""
    try:
        return config_of(load(path))
    except UnknownArchitecture as unknown:
        try:
            return transformers.PreTrainedConfig.get_config_dict(path.parent, gguf_file=path.name)[
                0
            ]
        except (ValueError, KeyError, OSError):
            raise unknown from None


@dataclass(frozen=True)
class Source:
    """Finding one downloads only its config, unless it is a GGUF file."""

    given: str
    """As `load` takes it."""
    path: Path
    """Its config.json, or its GGUF file."""
    revision: str | None = None

    @classmethod
    def find(
        cls, name: str | os.PathLike[str], root: Path = Path(), revision: str | None = None
    ) -> Self:
        found = locate(name, revision, root, weights=False).absolute()
        given = str(found if (root / Path(name).expanduser()).exists() else name)
        beside = (found if found.is_dir() else found.parent) / CONFIGS[0]
        if found.suffix == ".json" and "safetensors" not in found.name:
            return cls(given, found, revision)
        if beside.is_file() and found.suffix != ".gguf":
            return cls(given, beside, revision)
        if (file := load(found)).metadata is None:
            raise ValueError(f"{name} has no config.json, which says what model its tensors make")
        return cls(given, file.path, revision)

    @property
    def is_gguf(self) -> bool:
        return self.path.suffix != ".json"

    @property
    def name(self) -> str:
        """It never says where the model lies."""
        path = Path(self.given)
        if not path.is_absolute():
            return self.given
        return path.parent.name if path.name == CONFIGS[0] else path.name

    @property
    def _quantization(self) -> dict[str, Any]:
        return quantization_of(self.path.parent)[1]

    @property
    def quantized(self) -> bool:
        """As far as can be told without a download."""
        return self.is_gguf or bool(self._quantization)

    @cached_property
    def config(self) -> Any:
        facts = _of_gguf(self.path) if self.is_gguf else read_json(self.path)
        kind, known = facts.get("model_type"), transformers.CONFIG_MAPPING
        if not isinstance(kind, str) or kind not in known:
            raise UnknownArchitecture(
                f"transformers {transformers.__version__} does not know {self.name}'s model_type, "
                f"{kind!r}; no model's own code is run"
            )
        try:
            return known[kind].from_dict({k: v for k, v in facts.items() if k not in QUANTIZATION})
        except Exception as error:  # its validation has classes of its own
            raise ValueError(f"{self.name} has a faulty config: {error}") from error

    def check_architecture(self) -> None:
        if self.config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            kind = self.config.model_type
            raise UnknownArchitecture(f"{self.name} is a {kind}, which is no causal language model")

    def skeleton(self, dtype: torch.dtype = torch.float32) -> Any:
        """Its parameters are on "meta". Its buffers are real, for no checkpoint has them all."""
        self.check_architecture()
        with register_module_parameter_registration_hook(_hollow):  # type: ignore[arg-type]
            model = transformers.AutoModelForCausalLM.from_config(
                self.config, dtype=dtype, trust_remote_code=False
            )
        return model.eval()

    def check_runs(self) -> None:
        """Whether there may be weights to fill it with. None is downloaded."""
        if self.is_gguf:
            config_of(load(self.path))
        elif Path(self.given) == self.path:
            raise ValueError(f"{self.name} was given as a config, without weights")
        elif self._quantization.get("transform_config"):
            raise UnknownArchitecture(
                f"{self.name} rotates its activations, which is not done here"
            )

    def weights(self) -> Weights:
        self.check_runs()
        return load(self.path if self.is_gguf else self.given, revision=self.revision)

    def tokenizer(self) -> Any:
        local = self.is_gguf or Path(self.given).is_absolute()
        file = {"gguf_file": self.path.name} if self.is_gguf else {}
        try:
            return transformers.AutoTokenizer.from_pretrained(
                self.path.parent if local else self.given, trust_remote_code=False, **file
            )
        except Exception as error:  # each kind of tokenizer fails in its own way
            raise ValueError(f"{self.name} has no tokenizer that loads ({error!r})") from error

    def reason(self, error: Exception) -> str:
        """For results, which never say where a model lies."""
        return " ".join(str(error).replace(str(self.path.parent), self.path.parent.name).split())


def _hollow(module: nn.Module, name: str, p: nn.Parameter | None) -> nn.Parameter | None:
    return None if p is None or p.is_meta else nn.Parameter(p.to("meta"), p.requires_grad)


def load_model(
    path: str | os.PathLike[str],
    *,
    activations: str = "exact",
    dtype: torch.dtype = torch.float32,
    revision: str | None = None,
) -> Any:
    """A causal language model with a checkpoint's own weights, and never a dense copy of them.

    `path` is as for `load`. `dtype` is that of the activations, and of what is not quantized.
    """
    source = Source.find(path, revision=revision)
    model, weights = source.skeleton(dtype), source.weights()
    if (source.path.parent / GENERATION).is_file() and not source.is_gguf:
        model.generation_config = transformers.GenerationConfig.from_pretrained(source.path.parent)
    return quantize_model(model, weights, activations)
