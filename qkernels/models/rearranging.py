"""Rows of weights put in another order or together, dense or quantized, without loss."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qkernels.formats import Canonical
from qkernels.weight import CPU, QuantizedWeight

Value = QuantizedWeight | Tensor
Readers = dict[str, Callable[[], Value]]


def reordered(value: Value, order: Tensor) -> Value:
    """`value[order]`"""
    if isinstance(value, Tensor):
        return value[order]
    rows = value.canonical().rows(order)
    return QuantizedWeight.from_rows(
        lambda _, band: rows.rows(band), value.shape, value.format, CPU
    )


def _joined(parts: Sequence[Canonical]) -> Canonical:
    first = parts[0]
    if not all(torch.equal(p.shared[key], first.shared[key]) for p in parts for key in p.shared):
        raise ValueError("its parts differ in their global scale or their order of columns")
    factors = {name: torch.cat([part.factors[name] for part in parts]) for name in first.factors}
    return Canonical(first.format, torch.cat([p.codes for p in parts]), factors, first.shared)


def stacked(columns: Sequence[Sequence[Value]]) -> Value:
    """[E, N, K]. Each column has a matrix for each expert, or one stack, and adds to N."""
    values = [value for column in columns for value in column]
    kinds = {v.format.key if isinstance(v, QuantizedWeight) else "dense" for v in values}
    if len(kinds) > 1:
        raise ValueError(f"its parts are {' and '.join(sorted(kinds))}, and a stack has one format")
    places = [[(v, e) for v in column for e in range(v.shape[:-2].numel())] for column in columns]
    experts = list(zip(*places, strict=True))
    if isinstance(first := values[0], Tensor):
        return torch.stack(
            [torch.cat([v.view(-1, *v.shape[-2:])[e] for v, e in parts]) for parts in experts]
        )
    current: dict[int, Canonical] = {}

    def rows(expert: int, band: slice) -> Canonical:
        if not band.start:
            current[0] = _joined([v.canonical(e) for v, e in experts[expert]])
        return current[0].rows(band)

    shape = (len(experts), sum(column[0].shape[-2] for column in columns), first.shape[-1])
    return QuantizedWeight.from_rows(rows, shape, first.format, CPU)
