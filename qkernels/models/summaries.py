"""What a model holds: each layer's format, or why it is dense."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from qkernels.models.layers import Quantized, QuantizedStack
from qkernels.models.sites import sites

REASONS = "_qkernels_left"
"""On a module: for each of its matrices, why `quantize_model` left it."""


def kind_of(name: str) -> str:
    """The pattern for this layer in every block."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def grouped(values: Mapping[str, str]) -> list[str]:
    """A line for each value, with the layers that have it. Those of a kind are counted."""
    groups: dict[str, dict[str, list[str]]] = {}
    for name, value in values.items():
        kinds = groups.setdefault(value, {})
        kinds.setdefault(kind_of(name), []).append(name)
    return [
        ", ".join(f"{kind} ({len(n)})" if n[1:] else n[0] for kind, n in kinds.items())
        + f": {value}"
        for value, kinds in groups.items()
    ]


@dataclass(frozen=True, repr=False)
class Summary:
    formats: dict[str, str]
    """Of each quantized layer. `quantize_model` takes this as a plan."""
    left: dict[str, str]
    """Why each of the other matrices is dense."""
    quantized_bytes: int
    dense_bytes: int

    def __repr__(self) -> str:
        return "\n".join(
            [
                f"Quantized, {self.quantized_bytes / 1e6:.1f} MB",
                *(f"  {line}" for line in grouped(self.formats)),
                f"Dense, {self.dense_bytes / 1e6:.1f} MB with the biases and norms",
                *(f"  {line}" for line in grouped(self.left)),
            ]
        )


def summary(model: nn.Module) -> Summary:
    """Which layers are quantized to what, and which are left dense and why."""
    layers = {path: m for path, m in model.named_modules() if isinstance(m, Quantized)}
    formats = {
        re.sub(r"stacks\.(\w+)$", r"\1", path) if isinstance(layer, QuantizedStack) else path: (
            layer.held.w.format.key
        )
        for path, layer in layers.items()
    }
    left = {
        site.name: vars(site.module).get(REASONS, {}).get(site.attribute)
        or site.obstacle
        or site.optional
        or "it has not been quantized"
        for site in sites(model)
    }
    held = sum(w.nbytes for w in {layer.held.w for layer in layers.values()})
    return Summary(formats, left, held, sum(p.nbytes for p in model.parameters()))
