"""transformers' counts of a model's weights and bytes, with the quantized ones included."""

import weakref
from typing import Any

from torch import nn

from qkernels.models.layers import Quantized, QuantizedEmbedding


def _footprint(model: Any, *arguments: Any, **options: Any) -> int:
    held = {layer.held.w for layer in model.modules() if isinstance(layer, Quantized)}
    dense = type(model).get_memory_footprint(model, *arguments, **options)
    return int(dense + sum(w.nbytes for w in held))


def _parameters(model: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
    layers = [] if only_trainable else [m for m in model.modules() if isinstance(m, Quantized)]
    held = {layer.held.w for layer in layers}
    held -= {m.held.w for m in layers if exclude_embeddings and isinstance(m, QuantizedEmbedding)}
    dense = type(model).num_parameters(model, only_trainable, exclude_embeddings)
    return int(dense + sum(w.shape.numel() for w in held))


_METHODS: dict[str, Any] = {"get_memory_footprint": _footprint, "num_parameters": _parameters}


class Method:
    """Bound weakly: a model that referred to itself would hold its memory after `del model`."""

    def __init__(self, name: str, model: nn.Module) -> None:
        self.name, self.model = name, weakref.ref(model)

    def __call__(self, *arguments: Any, **options: Any) -> int:
        return _METHODS[self.name](self.model(), *arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return Method, (self.name, self.model())


def count_quantized_weights(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).update({n: Method(n, module) for n in _METHODS if hasattr(type(module), n)})
