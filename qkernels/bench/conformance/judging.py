"""Each output against float64, with room for any order of summation. One output is enough."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qkernels.bench.check import FLOAT32_NMSE, HALF_RMS_RATIO, ROUNDED_NMSE
from qkernels.weight import QuantizedWeight

SIGMAS = 6
"""One output may be off by so many times the RMS error that the pooled bound allows."""
_PEAK_OVER_RMS = 3
"""Of normal activations, for which the int8 bound is stated. Rounding errors follow the peak."""


def _peaks(rows: Tensor) -> Tensor:
    return (rows.abs().amax(-1, keepdim=True) / _PEAK_OVER_RMS).expand_as(rows)


@dataclass(frozen=True)
class Expected:
    """Both are float64 [tokens or pairs, N]."""

    y: Tensor
    room: Tensor
    """Infinite where the type of x cannot hold the result, or a weight."""

    @classmethod
    def of(
        cls, x: Tensor, w: QuantizedWeight, experts: Tensor | None, activations: str
    ) -> "Expected":
        info, values = torch.finfo(x.dtype), w.dequantize().view(-1, *w.shape[-2:])
        ids = torch.zeros(len(x), 1, dtype=torch.int64) if experts is None else experts
        rows = (x[:, None] if x.ndim == 2 else x).expand(*ids.shape, -1).flatten(0, 1).double()

        def times(left: Tensor, right: Tensor) -> Tensor:
            return (left @ right.double().mT)[ids.flatten(), torch.arange(len(left))]

        def usual(left: Tensor, right: Tensor) -> Tensor:
            """The size of the sum, were the signs of its terms random."""
            return times(left.square(), right.double().square()).sqrt()

        y = times(rows, values)
        size = usual(rows, values).maximum(y.abs())
        # With an offset, a zero weight is the difference of two rounded numbers.
        near_zero = (
            1e-6 * size.nanmean(1, keepdim=True) + torch.finfo(torch.float32).smallest_normal
        )
        room = SIGMAS * FLOAT32_NMSE**0.5 * size + near_zero
        if activations in ROUNDED_NMSE:
            sizes = usual(_peaks(rows), values)
            if activations == "int8-token":  # which may round each row of the weight too
                sizes += usual(rows, _peaks(values))
            room += ROUNDED_NMSE[activations] ** 0.5 * (SIGMAS * sizes + y.abs())
        if x.dtype != torch.float32:  # as a dense matmul would, which rounds the weights too
            lost = values - values.to(x.dtype).float()
            dense = SIGMAS * usual(rows, lost) + times(rows, lost).abs()
            room += HALF_RMS_RATIO * (dense + info.eps * (size + info.smallest_normal))
        room = room.where(room.isfinite() & (y.abs() + room < info.max), torch.inf)
        return cls(y, room)

    def excess(self, y: Tensor) -> Tensor:
        """Each output's error over its room. Where no finite one is right, any is wrong."""
        y = y.flatten(0, -2).double()
        ratio = ((y - self.y).abs() / self.room).nan_to_num(torch.inf, torch.inf)
        ratio = ratio.where(self.room.isfinite(), 0)
        return ratio.masked_fill(~self.y.isfinite() & y.isfinite(), torch.inf)
