"""Low-bit matrix multiplication. Importing this loads no Jupyter, plotting or peer code."""

from importlib import import_module
from typing import Any

from qkernels.create import from_ggml, from_mlx, quantize, random_weight
from qkernels.formats import FORMATS, Format, define_format, get_format
from qkernels.models import quantize_model, summary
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
    "quantize_model",
    "random_weight",
    "summary",
]
_OF_THE_LAB = {
    "Unsupported": "bench.contender",
    "check": "lab.checking",
    "compare": "lab.comparing",
    "declare": "bench.guests",
    "load_model": "models.loading",
    "regressions": "lab.regressing",
}


def __getattr__(name: str) -> Any:
    if name not in _OF_THE_LAB:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(import_module(f"{__name__}.{_OF_THE_LAB[name]}"), name)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"qk.{name} needs {error.name}: `qkernels doctor` says how to get the lab"
        ) from error


def __dir__() -> list[str]:
    return [*globals(), *_OF_THE_LAB]
