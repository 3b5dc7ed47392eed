"""The float64 check that a contender passes before it is timed."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from qkernels.kernels.layout import bands, float_band
from qkernels.weight import QuantizedWeight

MIN_OUTPUTS = 256
ROUNDED_NMSE = {"int8": 1e-4, "int8-token": 3e-4}
FLOAT32_NMSE = 1e-8
HALF_RMS_RATIO = 2
STRAY = 0.1
"""No output may be off by this share of its usual size: pooling would hide one among thousands."""
GROSS_NMSE = {"exact": 1e-3, "int8": 1e-3, "int8-token": 3e-3}
"""Quantizing to four bits loses 1e-2. No way of rounding or summing explains more than these.
The last leaves room for fp8 on both sides, which errs by 1.4e-3."""


class Wrong(Exception):
    """The result is outside its bound."""


@dataclass(frozen=True)
class Reference:
    """`x @ w.dequantize().T` in float64."""

    y: Tensor
    """[tokens, N], or for a stack [pairs, N]."""
    usual: Tensor
    """[experts, N]: the RMS that each column has for activations like these."""
    experts: Tensor
    """Of each row of y."""
    dense: Tensor | None
    """For the half types, the result of torch's own dense matmul in that type."""

    @classmethod
    def of(cls, x: Tensor, w: QuantizedWeight, experts: Tensor | None = None) -> "Reference":
        """x and `experts` are as `matmul` or `gather_matmul` takes them."""
        x, n = x.flatten(0, -2), w.shape[-2]
        ids = x.new_zeros(len(x), dtype=torch.int64) if experts is None else experts.flatten()
        y, norms = (x.new_zeros(rows, n, dtype=torch.float64) for rows in (len(ids), len(w.data)))
        dense = None if x.dtype == torch.float32 else x.new_empty(y.shape)
        for expert in ids.unique().tolist():
            (rows,) = (ids == expert).nonzero(as_tuple=True)
            own = x[rows // (len(ids) // len(x))]
            wide = own.double()
            for _, band in bands(w.shape[-2:], float_band(x.device)):
                values = w.rows(expert, band).dequantize()
                y[rows, band], norms[expert, band] = wide @ values.double().T, values.norm(dim=1)
                if dense is not None:
                    dense[rows, band] = own @ values.to(x.dtype).T
        return cls(y, norms * x.double().square().mean().sqrt(), ids, dense)

    def judge(self, y: Tensor, activations: str) -> float:
        """The NMSE of results for the first len(y) tokens. Raises Wrong if it is out of bounds."""
        nmse, excess = self.error(y, activations)
        if excess:
            raise Wrong(excess)
        return nmse

    def error(self, y: Tensor, activations: str) -> tuple[float, str]:
        """The NMSE, and how it misses our bound, if it does. Only a gross error raises Wrong."""
        y = y.flatten(0, -2)
        expected, usual = self.y[: len(y)], self.usual[self.experts[: len(y)]]
        if not y.isfinite().all():
            raise Wrong("the result holds NaN or infinity")
        error = (y.double() - expected).abs_()
        nmse = _ratio(error, expected)
        if activations in ROUNDED_NMSE:
            worst, bound = nmse, ROUNDED_NMSE[activations]
        elif self.dense is not None:
            worst = nmse
            bound = HALF_RMS_RATIO**2 * _ratio(self.dense[: len(y)] - expected, expected)
        else:  # in each row, or in as few rows together as make enough outputs
            rows = math.ceil(MIN_OUTPUTS / y.shape[1])
            parts = (t.tensor_split(max(1, len(y) // rows)) for t in (error, expected))
            worst, bound = max(map(_ratio, *parts)), FLOAT32_NMSE
        excess = f"NMSE is {worst:.3g}, and the bound is {bound:.3g}" if worst > bound else ""
        if excess and worst > GROSS_NMSE[activations]:
            raise Wrong(excess)
        share = max(
            STRAY,
            10 * math.sqrt(ROUNDED_NMSE.get(activations, 0)),
            8 * math.sqrt(nmse) * bool(excess),
        )
        strays = (error > share * usual + 1e-6 * usual.mean()).nonzero()
        if len(strays):
            raise Wrong(f"{len(strays)} outputs are far off, the first at {strays[0].tolist()}")
        return nmse, excess


def _ratio(error: Tensor, expected: Tensor) -> float:
    return (float(error.norm()) / (float(expected.norm()) or 1e-100)) ** 2
