"""The gradient of x, by torch's own operations."""

from dataclasses import replace

import torch
from torch import Tensor

from qkernels.kernels.layout import Layout, bands


def check_experts(ids: Tensor, experts: int) -> None:
    if len(bad := ids[(ids < 0) | (ids >= experts)]):
        raise ValueError(f"expert {bad[0]} is out of range: the weight has {experts}")


def backward(layout: Layout, grad: Tensor, data: Tensor, k: int, ids: Tensor | None) -> Tensor:
    """`grad @ w.dequantize()`, a band of rows at a time."""
    n, rows = grad.shape[-1], grad.reshape(-1, grad.shape[-1]).float()
    ids = rows.new_zeros(len(rows), dtype=torch.int64) if ids is None else ids.flatten()
    check_experts(ids, len(data))
    ordered, order = ids.sort(stable=True)
    experts, counts = ordered.unique_consecutive(return_counts=True)
    total, as_stored = rows.new_empty(len(rows), k), replace(layout.format, permuted=False)
    with torch.autocast("cpu", enabled=False):
        for expert, pairs in zip(experts.tolist(), order.split(counts.tolist()), strict=True):
            own, part = rows[pairs], rows.new_zeros(len(pairs), k)
            for _, band in bands((n, k)):
                values = replace(
                    layout.unpack(data[expert], k, band), format=as_stored
                ).dequantize()
                part.addmm_(own[:, band], values)
            total[pairs] = part
    return total.view(*grad.shape[:-1], k).to(grad.dtype)
