"""Low-bit matrix multiplication. Importing this loads no Jupyter, plotting or peer code."""

from qkernels.create import from_ggml, from_mlx, quantize, random_weight
from qkernels.formats import FORMATS, Format, define_format, get_format
from qkernels.ops import gather_matmul, matmul
from qkernels.readers import load
from qkernels.weight import QuantizedWeight

__all__ = [
    "FORMATS",
    "Format",
    "QuantizedWeight",
    "define_format",
    "from_ggml",
    "from_mlx",
    "gather_matmul",
    "get_format",
    "load",
    "matmul",
    "quantize",
    "random_weight",
]
