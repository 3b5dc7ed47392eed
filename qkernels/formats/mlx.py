"""MLX's arrays, to and from the canonical form."""

import torch
from torch import Tensor

from qkernels.formats.canonical import Canonical
from qkernels.formats.row import E4M3, Encoding, Format
from qkernels.formats.streams import pack_stream, unpack_stream
from qkernels.formats.table import MLX_BITS, MLX_GROUPS, family_format, get_format

FLOAT_MODES = ("mxfp4", "nvfp4", "mxfp8")


def format_of(mode: str, bits: int | None, group: int | None, scales: torch.dtype) -> Format:
    """Where `bits` or `group` is None, MLX's default for the mode."""
    if mode == "affine":
        bits, group = 4 if bits is None else bits, 64 if group is None else group
        if bits not in MLX_BITS or group not in MLX_GROUPS:
            raise ValueError(
                f"affine has bits in {MLX_BITS} and groups in {MLX_GROUPS}, not {bits} and {group}"
            )
        return family_format("affine", bits, group, scales)
    if mode not in FLOAT_MODES:
        raise ValueError(f"unknown mode {mode!r}; MLX has affine, {', '.join(FLOAT_MODES)}")
    fmt = get_format(mode)
    if bits not in (None, fmt.bits) or group not in (None, fmt.group):
        raise ValueError(
            f"{fmt} has {fmt.bits} bits and groups of {fmt.group}, not {bits} and {group}"
        )
    if scales != torch.uint8:
        raise TypeError(f"the scales of {fmt} are uint8, not {scales}")
    return fmt


def refuse_nan(rows: Canonical) -> Canonical:
    """MLX and torch read some bytes as NaN which ggml, and so the canonical form, gives a value."""
    fmt, scale = rows.format, rows.factors["scale"]
    for applies, values, mask, what in [
        (fmt.scale[0].encoding is Encoding.E8M0, scale, 0xFF, "e8m0 scale"),
        (fmt.scale[0].encoding is Encoding.E4M3, scale, 0x7F, "e4m3 scale"),
        (fmt.minifloat == E4M3, rows.codes, 0x7F, "e4m3 weight"),
    ]:
        if applies and (values & mask).max() == mask:
            raise ValueError(f"this {fmt} weight holds the {what} 0x{mask:X}, which is NaN")
    return rows


def decode_arrays(
    fmt: Format, words: Tensor, scales: Tensor, biases: Tensor | None, global_scale: Tensor
) -> Canonical:
    factors = {"scale": scales} if biases is None else {"scale": scales, "offset": biases}
    shared = {"global_scale": global_scale} if fmt.global_scale else {}
    return refuse_nan(Canonical(fmt, unpack_stream(words, fmt.bits), factors, shared))


def is_mlx(fmt: Format) -> bool:
    return not fmt.permuted and (fmt.name in FLOAT_MODES or fmt.quantizer == "mlx")


def mlx_twin(fmt: Format) -> Format:
    """The MLX format that holds the same values. Other integer formats need float32 scales."""
    if is_mlx(fmt):
        return fmt
    if fmt.permuted or not isinstance(fmt.table, range) or fmt.group < 32 or fmt.bits == 7:
        raise ValueError(f"no format of MLX can hold {fmt.key}")
    return family_format("affine", fmt.bits, min(fmt.group, 128), torch.float32)


def encode_arrays(rows: Canonical) -> list[Tensor]:
    """The words, the scales and any biases of `mlx_twin(rows.format)`."""
    fmt, twin = rows.format, mlx_twin(rows.format)
    words = pack_stream(refuse_nan(rows).codes, fmt.bits)
    if twin == fmt:
        return [words, *(rows.factors[factor.name] for factor in fmt.factors)]
    return [words, *(p.repeat_interleave(fmt.group // twin.group, dim=1) for p in rows.line(0))]
