"""The layers of an MLX checkpoint, and other checkpoints' small floats, which are packed alike."""

from collections.abc import Callable

import torch
from torch import Tensor

from qkernels.create import from_mlx
from qkernels.formats import FORMATS
from qkernels.formats.mlx import FLOAT_MODES, format_of
from qkernels.readers.layer import Layer
from qkernels.readers.stored import Stored
from qkernels.readers.weights import Entry
from qkernels.weight import QuantizedWeight


def floats_entry(
    codes: Stored, scales: Stored, global_scale: Callable[[], Tensor] | None = None
) -> Entry:
    """The bits that share a scale tell the three modes apart."""
    if min(len(codes.shape), len(scales.shape)) < 2 or scales.dtype.itemsize != 1:
        raise ValueError(f"its scales are {scales.dtype} {list(scales.shape)}, not rows of bytes")
    words, scales = codes.viewed(torch.uint32), scales.viewed(torch.uint8)
    modes = {
        FORMATS[mode].bits * FORMATS[mode].group * scales.shape[-1]: mode for mode in FLOAT_MODES
    }
    if not (mode := modes.get(32 * words.shape[-1])):
        shapes = f"{list(codes.shape)} and {list(scales.shape)}"
        raise ValueError(f"its codes and scales, {shapes}, fit none of {', '.join(FLOAT_MODES)}")

    def read() -> QuantizedWeight:
        return from_mlx(words, scales, mode=mode, global_scale=global_scale and global_scale())

    return Entry((*words.shape[:-1], scales.shape[-1] * FORMATS[mode].group), mode, True, read)


def entry(layer: Layer) -> Entry:
    layer.only("weight", "scales", "biases", "global_scale")
    codes, scales = layer.part("weight", dtype=torch.uint32), layer.part("scales")
    global_scale = layer.parts.get("global_scale")
    if scales.dtype == torch.uint8:
        return floats_entry(codes, scales, global_scale.read if global_scale else None)
    own = layer.config.get(layer.name)
    settings = own if isinstance(own, dict) else layer.config
    fmt = format_of("affine", settings.get("bits"), settings.get("group_size"), scales.dtype)
    if len(scales.shape) < 2:
        raise ValueError(f"its scales are {list(scales.shape)}, not rows")
    arrays = (codes, scales, layer.part("biases", scales.shape), "affine", fmt.bits, fmt.group)
    shape = (*scales.shape[:-1], scales.shape[-1] * fmt.group)
    return Entry(
        shape, fmt.key, True, lambda: from_mlx(*arrays, global_scale and global_scale.read())
    )
