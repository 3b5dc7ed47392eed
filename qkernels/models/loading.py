"""A language model of transformers, from a Hub id, a folder, a GGUF file or a config.json."""

import os
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.initialization import no_init_weights
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from qkernels.models import configs, guard
from qkernels.models.filling import fill
from qkernels.models.gguf_config import config_of
from qkernels.ops import check_activations
from qkernels.readers import UnknownArchitecture, Weights, load, locate
from qkernels.readers.files import CONFIGS, GENERATION, read_json
from qkernels.readers.quantization import quantization_of

MOST_BUFFER_BYTES = 2**30
"""Of the masks and tables that a model computes for itself when it is built."""


def _of_gguf(path: Path) -> dict[str, Any]:
    """transformers knows the sizes of more architectures than can be filled here."""
    try:
        return config_of(load(path))
    except UnknownArchitecture as unknown:
        try:
            read = transformers.PreTrainedConfig.get_config_dict
            return read(path.parent, gguf_file=path.name)[0]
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
    def quantized(self) -> bool:
        """As far as can be told without a download."""
        return self.is_gguf or bool(quantization_of(self.path.parent)[1])

    @cached_property
    def config(self) -> Any:
        facts = _of_gguf(self.path) if self.is_gguf else read_json(self.path)
        return configs.read_config(facts, self.name)

    def check_architecture(self) -> None:
        if self.config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            kind = self.config.model_type
            raise UnknownArchitecture(f"{self.name} is a {kind}, which is no causal language model")

    def skeleton(self, dtype: torch.dtype = torch.float32) -> Any:
        """Its parameters are on "meta". Its buffers are real, for no checkpoint has them all."""
        self.check_architecture()
        build = partial(
            transformers.AutoModelForCausalLM.from_config, dtype=dtype, trust_remote_code=False
        )
        try:
            with torch.device("meta"), no_init_weights():
                buffers = sum(b.nbytes for b in build(deepcopy(self.config)).buffers())
            if buffers > MOST_BUFFER_BYTES:
                sizes = f"{buffers >> 20} MiB, and the limit is {MOST_BUFFER_BYTES >> 20}"
                raise ValueError(f"its masks and position tables would take {sizes}")
            with register_module_parameter_registration_hook(_hollow):  # type: ignore[arg-type]
                return build(self.config).eval()
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(f"{self.name} has a faulty config: {error}") from error

    def check_runs(self) -> None:
        """Whether there may be weights to fill it with. None is downloaded."""
        if self.is_gguf:
            config_of(load(self.path))
        elif Path(self.given) == self.path:
            raise ValueError(f"{self.name} was given as a config, without weights")
        else:
            guard.check_settings(self.path.parent, self.name)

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
    check_activations(activations)
    source = Source.find(path, revision=revision)
    source.check_runs()
    model, weights = source.skeleton(dtype), source.weights()
    if (source.path.parent / GENERATION).is_file() and not source.is_gguf:
        model.generation_config = transformers.GenerationConfig.from_pretrained(source.path.parent)
    fill(model, weights, activations)
    return model
