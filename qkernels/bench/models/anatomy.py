"""A model's matrices, and copies of the model that differ only in them."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Size

from qkernels.formats import Format
from qkernels.kernels.choice import default_kernel, layout_for
from qkernels.models.sites import Site, install, matrices
from qkernels.weight import QuantizedWeight


@dataclass(frozen=True)
class Matrix:
    name: str
    shape: Size
    layers: tuple[str, ...]
    """The paths of the quantized modules that will use it."""

    def options(self, formats: Sequence[Format]) -> list[Format]:
        return [fmt for fmt in formats if not self.shape[-1] % fmt.block]

    def nbytes(self, fmt: Format, device: str) -> int:
        place = torch.device(device)
        layout = layout_for(fmt, default_kernel(fmt, place), place.type)
        return self.shape[:-2].numel() * layout.nbytes(*self.shape[-2:])


def by_name(model: Any) -> dict[str, list[Site]]:
    """Every matmul's sites, and the token embedding's, which llama.cpp quantizes too."""
    tokens = model.get_input_embeddings()
    groups = (g for g in matrices(model) if not g[0].optional or g[0].module is tokens)
    return {group[0].name: group for group in groups}


def matrices_of(model: Any, formats: Sequence[Format]) -> list[Matrix]:
    """Those that one of the formats can hold."""
    found = (
        Matrix(name, group[0].dense.shape, tuple(site.layer for site in group))
        for name, group in by_name(model).items()
    )
    return [matrix for matrix in found if matrix.options(formats)]


def with_weights(model: Any, weights: Mapping[str, QuantizedWeight], activations: str) -> Any:
    """A copy in which these matrices are quantized. It shares the other parameters."""
    twin = copy.deepcopy(model, {id(p): p for p in model.parameters()})
    groups = by_name(twin)
    install(twin, {site: w for name, w in weights.items() for site in groups[name]}, activations)
    return twin
