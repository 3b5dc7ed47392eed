"""One quantized layer of a checkpoint, and the format that holds its groups as they are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qkernels.codegen.transpose import transposed
from qkernels.formats import Canonical
from qkernels.formats.mlx import refuse_nan
from qkernels.formats.row import UNIT
from qkernels.formats.table import GROUPS, family_format
from qkernels.readers.stored import Stored
from qkernels.weight import CPU, QuantizedWeight


@dataclass(frozen=True)
class Layer:
    name: str
    parts: dict[str, Stored]
    config: dict[str, Any]

    def part(
        self, name: str, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None
    ) -> Stored:
        """In `shape`, -1 is any size."""
        if name not in self.parts:
            raise ValueError(
                f"{self.name}.{name} is missing; if it is in another shard, load the folder"
            )
        found = self.parts[name]
        sizes = zip(shape or (), found.shape, strict=False)
        if shape and (len(shape) != len(found.shape) or any(a not in (-1, b) for a, b in sizes)):
            raise ValueError(f"its {name} is {list(found.shape)}, but should be {list(shape)}")
        if dtype and found.dtype != dtype:
            raise ValueError(f"its {name} is {found.dtype}, but should be {dtype}")
        return found

    def only(self, *names: str) -> None:
        """A part that nothing reads would leave the values wrong."""
        if unknown := sorted(set(self.parts) - set(names)):
            raise ValueError(f"it has {', '.join(unknown)}, which qkernels cannot apply")


def words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def _longest_run(groups: Tensor) -> int:
    """The largest group of ours within which the checkpoint's group never changes."""
    for size in reversed(GROUPS):
        if len(groups) % max(size, UNIT) == 0 and groups.view(-1, size).diff().eq(0).all():
            return size
    raise ValueError(f"K={len(groups)} must be a multiple of {UNIT}, and its groups of {GROUPS[0]}")


def from_groups(
    codes: Callable[[int, slice], Tensor],
    shape: tuple[int, ...],
    bits: int,
    scales: Tensor,
    zeros: Tensor | None,
    group_of: Tensor,
) -> QuantizedWeight:
    """`scale * (code - zero)`, or without zeros `scale * e4m3(code)`.

    `scales` and `zeros` are [experts, N, groups], and `group_of` has the group of each column.
    """
    groups, order = group_of.sort(stable=True)
    size, permuted = _longest_run(groups), not torch.equal(groups, group_of)
    centred = zeros is not None and bits > 1 and bool(zeros.eq(2 ** (bits - 1)).all())
    kind = "fp" if zeros is None else "int" if centred else "uint"
    fmt = family_format(kind, bits, size, scales.dtype, permuted)
    stored = {"scale": scales} if zeros is None else {"scale": scales, "zero": zeros}
    shared = {"order": order.int()} if permuted else {}
    which = slice(None) if scales.shape[-1] * size == len(groups) else groups[::size]

    def rows(expert: int, band: slice) -> Canonical:
        found = codes(expert, band)[:, : shape[-1]]
        if permuted:
            found = transposed(transposed(found), order)
        factors = {f.name: stored[f.name][expert, band][:, which] for f in fmt.factors}
        return refuse_nan(Canonical(fmt, found, factors, shared))

    return QuantizedWeight.from_rows(rows, shape, fmt, CPU, band_weights=2**21)
