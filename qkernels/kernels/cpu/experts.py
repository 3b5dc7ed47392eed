"""Sorting tokens by expert, and the gradient, which is done by expert too."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from qkernels.kernels.layout import Layout, bands


def by_expert(ids: Tensor, experts: int) -> tuple[Tensor, list[tuple[int, int, int]]]:
    """The pairs in order of expert, and (expert, start, count) of each that has any."""
    flat = ids.numpy().ravel()
    if len(bad := flat[(flat < 0) | (flat >= experts)]):
        raise ValueError(f"expert {bad[0]} is out of range: the weight has {experts}")
    counts = np.bincount(flat)
    (used,) = counts.nonzero()
    runs = zip(
        used.tolist(), (counts.cumsum() - counts)[used].tolist(), counts[used].tolist(), strict=True
    )
    return torch.from_numpy(flat.argsort(kind="stable")), list(runs)


def backward(layout: Layout, grad: Tensor, data: Tensor, k: int, ids: Tensor | None) -> Tensor:
    """`grad @ w.dequantize()`, a band of rows at a time."""
    n, rows = grad.shape[-1], grad.reshape(-1, grad.shape[-1]).float()
    order, runs = by_expert(
        rows.new_zeros(len(rows), dtype=torch.int64) if ids is None else ids, len(data)
    )
    total, as_stored = rows.new_empty(len(rows), k), replace(layout.format, permuted=False)
    with torch.autocast("cpu", enabled=False):
        for expert, start, count in runs:
            own, part = rows[order[start : start + count]], rows.new_zeros(count, k)
            for _, band in bands((n, k)):
                values = replace(
                    layout.unpack(data[expert], k, band), format=as_stored
                ).dequantize()
                part.addmm_(own[:, band], values)
            total[order[start : start + count]] = part
    return total.view(*grad.shape[:-1], k).to(grad.dtype)
