"""The float64 check that a contender passes before it is timed."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from qkernels.kernels.layout import bands
from qkernels.weight import QuantizedWeight

MIN_OUTPUTS = 256
INT8_NMSE = 1e-4
FLOAT32_NMSE = 1e-8
HALF_RMS_RATIO = 2
STRAY = 0.1
"""No output may be off by this share of its usual size: pooling would hide one among thousands."""


class Wrong(Exception):
    """The result is outside its bound."""


@dataclass(frozen=True)
class Reference:
    """`x @ w.dequantize().T` in float64, for x [tokens, K]."""

    y: Tensor
    usual: Tensor
    """[N]: the RMS that each column has for activations like these."""
    dense: Tensor | None
    """For the half types, the result of torch's own dense matmul in that type."""

    @classmethod
    def of(cls, x: Tensor, w: QuantizedWeight) -> "Reference":
        wide, half = x.double(), x.dtype != torch.float32
        y, norms = wide.new_empty(len(x), w.shape[0]), wide.new_empty(w.shape[0])
        dense = x.new_empty(y.shape) if half else None
        for expert, band in bands(w.shape):
            values = w.rows(expert, band).dequantize()
            y[:, band], norms[band] = wide @ values.double().T, values.norm(dim=1)
            if dense is not None:
                dense[:, band] = x @ values.to(x.dtype).T
        return cls(y, norms * wide.square().mean().sqrt(), dense)

    def judge(self, y: Tensor, activations: str) -> float:
        """The NMSE of results for the first len(y) tokens. Raises Wrong if it is out of bounds."""
        expected = self.y[: len(y)]
        if not y.isfinite().all():
            raise Wrong("the result holds NaN or infinity")
        error = (y.double() - expected).abs_()
        nmse = _ratio(error, expected)
        if activations == "int8":
            worst, bound = nmse, INT8_NMSE
        elif self.dense is not None:
            worst = nmse
            bound = HALF_RMS_RATIO**2 * _ratio(self.dense[: len(y)] - expected, expected)
        else:  # in each row, or in as few rows together as make enough outputs
            rows = math.ceil(MIN_OUTPUTS / y.shape[1])
            parts = (t.tensor_split(max(1, len(y) // rows)) for t in (error, expected))
            worst, bound = max(map(_ratio, *parts)), FLOAT32_NMSE
        if worst > bound:
            raise Wrong(f"NMSE is {worst:.2g}, and the bound is {bound:.2g}")
        strays = (error > STRAY * self.usual + 1e-6 * self.usual.mean()).nonzero()
        if len(strays):
            raise Wrong(f"{len(strays)} outputs are far off, the first at {strays[0].tolist()}")
        return nmse


def _ratio(error: Tensor, expected: Tensor) -> float:
    return (float(error.norm()) / (float(expected.norm()) or 1e-100)) ** 2
