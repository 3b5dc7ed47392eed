"""GPT-2's layer, quantized. It has a module of its own, since it needs transformers."""

from torch import nn
from transformers.pytorch_utils import Conv1D

from qkernels.models.layers import Projection


class QuantizedConv1D(Projection, Conv1D):  # type: ignore[misc]
    __repr__ = nn.Module.__repr__
