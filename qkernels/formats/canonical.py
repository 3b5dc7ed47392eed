"""The one form that every format decodes to without loss, and that every layout packs from."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from qkernels.formats.row import E4M3, Encoding, Factor, Format

_BYTES = {  # each over its encoding's gain
    Encoding.E8M0: tuple(math.ldexp(1, byte - 128) for byte in range(256)),
    Encoding.E4M3: tuple(value / E4M3.over_half for value in E4M3.table),
}


def _looked_up(table: tuple[float, ...], codes: Tensor) -> Tensor:
    entries = codes.new_tensor(table, dtype=torch.float32)
    return entries.index_select(0, codes.flatten().int()).view(codes.shape)


@dataclass(frozen=True)
class Canonical:
    """Some rows of a matrix, independent of any device."""

    format: Format
    codes: Tensor
    """uint8 [rows, K], a code to a byte."""
    factors: dict[str, Tensor]
    """[rows, K / span] for each of the format's factors."""
    shared: dict[str, Tensor] = field(default_factory=dict)
    """What all rows have in common, where the format has it: "global_scale", float32 [1], and
    "order", int32 [K], the column of the matrix that each column of the codes stands for."""

    def rows(self, which: slice | Tensor) -> Self:
        factors = {name: values[which] for name, values in self.factors.items()}
        return replace(self, codes=self.codes[which], factors=factors)

    def dequantize(self) -> Tensor:
        """float32 [rows, K]. This is the meaning of every format."""
        fmt, codes = self.format, self.codes.unflatten(1, (-1, self.format.group))
        if isinstance(fmt.table, range):
            values = codes.float()
            if fmt.table.step != 1:
                values *= fmt.table.step
            values += fmt.table.start
        else:
            values = _looked_up(fmt.table, codes)
        if fmt.zero:
            values -= self.product(fmt.zero).unsqueeze(-1)
        values *= self.product(fmt.scale).unsqueeze(-1)
        if fmt.gain != 1:
            values *= fmt.gain
        if fmt.offset:
            values += self.product(fmt.offset).unsqueeze(-1)
        if fmt.global_scale:
            values *= self.shared["global_scale"]
        values = values.flatten(1)
        return values.index_select(1, self.shared["order"].argsort()) if fmt.permuted else values

    def line(self, code: int) -> tuple[Tensor, Tensor]:
        """float32 [rows, groups]: an even table's spacing, and the value of `code`."""
        fmt, scales = self.format, self.product(self.format.scale)
        entry, spacing = fmt.table[code], fmt.table[1] - fmt.table[0]
        values = scales * (entry - self.product(fmt.zero) if fmt.zero else entry)
        return scales * spacing, values + self.product(fmt.offset) if fmt.offset else values

    def product(self, term: tuple[Factor, ...]) -> Tensor:
        """float32 [rows, groups], without the gains of the factors' encodings."""
        first, *rest = map(self._decoded, term)
        for values in rest:
            first = first * values
        return first

    def _decoded(self, factor: Factor) -> Tensor:
        stored, table = self.factors[factor.name], _BYTES.get(factor.encoding)
        values = _looked_up(table, stored) if table else stored.float()
        return values.repeat_interleave(factor.span // self.format.group, dim=1)
