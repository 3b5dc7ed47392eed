"""The format table, and finding a row by its name."""

import difflib
import hashlib
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch

from qkernels.formats.row import E2M1, E4M3, FLOAT_TYPES, Encoding, Factor, Format

GROUPS = (16, 32, 64, 128, 256)
MLX_BITS, MLX_GROUPS = (1, 2, 3, 4, 5, 6, 8), (32, 64, 128)

_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_NF4 = (  # quantiles of the normal distribution, from QLoRA (Dettmers et al., arXiv 2305.14314)
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


def _scale(span: int, encoding: Encoding = Encoding.F16) -> tuple[Factor]:
    return (Factor("scale", encoding, span),)


def _offset(span: int) -> tuple[Factor]:
    return (Factor("offset", Encoding.F16, span),)


def _integer(name: str, span: int, values: range) -> Factor:
    encoding = Encoding.I8 if values[0] else Encoding.U4 if len(values) <= 16 else Encoding.U8
    return Factor(name, encoding, span, values)


def _centred(bits: int) -> range:
    """-1 and 1 for one bit; otherwise the values of a signed integer."""
    return range(-1, 2, 2) if bits == 1 else range(-(2 ** (bits - 1)), 2 ** (bits - 1))


def _k_quant(name: str, table: range | tuple[float, ...], group: int, subscales: range) -> Format:
    """A float16 for 256 weights, times an integer for each group. Unsigned codes get an offset."""
    scale = (*_scale(256), _integer("subscale", group, subscales))
    offset = () if table[0] else (*_offset(256), _integer("suboffset", group, subscales))
    bits = len(table).bit_length() - 1
    return Format(name, bits, table, "search", scale, offset, activation_group=256)


def _family(kind: str, bits: int, group: int) -> Format:
    name, codes, scale = f"{kind}{bits}g{group}", range(2**bits), _scale(group)
    if kind == "affine":
        return Format(name, bits, codes, "mlx", scale, _offset(group))
    if kind == "uint":
        return Format(
            name, bits, codes, "zero point", scale, zero=(_integer("zero", group, codes),)
        )
    if kind == "fp":
        return Format(name, bits, E4M3.table, "peak", scale)
    return Format(name, bits, _centred(bits), "sign" if bits == 1 else "peak", scale)


_FAMILIES = {
    row.name: row
    for kind, widths, groups in [
        ("int", range(1, 9), GROUPS),
        ("uint", range(1, 9), GROUPS),
        ("affine", MLX_BITS, MLX_GROUPS),
        ("fp", [8], GROUPS),
    ]
    for row in (_family(kind, bits, group) for bits in widths for group in groups)
}
"""All that a checkpoint may need. `FORMATS` lists the usual ones."""
_USUAL = re.compile(r"(int[12348]|uint[2348]|affine\d)g(32|64|128)|fp8g128")

FORMATS = {
    row.name: row
    for row in [
        Format("q1_0", 1, _centred(1), "sign in order", _scale(128)),
        Format("q2_0", 2, range(-1, 3), "ties away", _scale(64)),
        Format("tq1_0", 2, range(-1, 2), "ties away", _scale(256), activation_group=256),
        Format("tq2_0", 2, range(-1, 2), "ties away", _scale(256), activation_group=256),
        Format("q4_0", 4, _centred(4), "signed peak", _scale(32)),
        Format("q4_1", 4, range(16), "extremes", _scale(32), _offset(32)),
        Format("q5_0", 5, _centred(5), "signed peak", _scale(32)),
        Format("q5_1", 5, range(32), "extremes", _scale(32), _offset(32)),
        Format("q8_0", 8, _centred(8), "ties away", _scale(32)),
        _k_quant("q2_k", range(4), 16, subscales=range(16)),
        _k_quant("q3_k", _centred(3), 16, subscales=_centred(6)),
        _k_quant("q4_k", range(16), 32, subscales=range(64)),
        _k_quant("q5_k", range(32), 32, subscales=range(64)),
        _k_quant("q6_k", _centred(6), 16, subscales=_centred(8)),
        Format("iq4_nl", 4, _IQ4, "search", _scale(32)),
        _k_quant("iq4_xs", _IQ4, 32, subscales=_centred(6)),
        Format("mxfp4", 4, E2M1.table, "mx", _scale(32, Encoding.E8M0)),
        Format("nvfp4", 4, E2M1.table, "nv", _scale(16, Encoding.E4M3), global_scale=True),
        Format("mxfp8", 8, E4M3.table, "mx", _scale(32, Encoding.E8M0)),
        Format("nf4", 4, _NF4, "peak", _scale(64, Encoding.F32)),
        *(row for row in _FAMILIES.values() if _USUAL.fullmatch(row.name)),
    ]
}


@cache
def _variant(row: Format, variants: tuple[str, ...]) -> Format:
    scale_types = list(FLOAT_TYPES) if row.name in _FAMILIES else []
    chosen = [variant for variant in variants if variant != "permuted"]
    if len(chosen) > 1 or not set(chosen) <= set(scale_types):
        known = ", ".join([*scale_types, "permuted"])
        raise ValueError(f"{row} has no variant {':'.join(chosen)!r}; it has {known}")
    row = row.with_scales(FLOAT_TYPES[chosen[0]]) if chosen else row
    return replace(row, permuted=True) if "permuted" in variants else row


def get_format(name: str | Format) -> Format:
    """The row with this name, in any case. Variants follow colons: "affine4g64:bfloat16"."""
    if isinstance(name, Format):
        return name
    key, *variants = str(name).strip().lower().split(":")
    row = FORMATS.get(key) or _FAMILIES.get(key)
    if not row:
        nearest = difflib.get_close_matches(key, FORMATS, n=4, cutoff=0)
        raise ValueError(f"unknown format {name!r}; the nearest are {', '.join(nearest)}")
    return _variant(row, tuple(variants)) if variants else row


def family_format(
    kind: str, bits: int, group: int, scales: torch.dtype, permuted: bool = False
) -> Format:
    """The format that holds a checkpoint's numbers as they are."""
    if scales not in FLOAT_TYPES.values():
        raise TypeError(f"scales are float16, bfloat16 or float32, not {scales}")
    return get_format(f"{kind}{bits}g{group}:{str(scales).split('.')[1]}{':permuted' * permuted}")


DEFINED: dict[str, dict[str, Any]] = {}
"""The arguments of each `define_format`, as JSON holds them."""


def define_format(
    name: str, table: Iterable[float], *, group: int = 32, scales: torch.dtype = torch.float16
) -> Format:
    """Add a format whose values are a scale for each `group` weights times an entry of `table`."""
    name, entries = name.lower(), tuple(np.fromiter(table, np.float32).tolist())
    if not re.fullmatch(r"[a-z]\w*", name, re.ASCII):
        raise ValueError(f"{name!r} cannot name a format; use letters, digits and _")
    if len(entries) not in (2, 4, 8, 16) or not all(map(math.isfinite, entries)):
        raise ValueError(f"a table has 2, 4, 8 or 16 finite entries, not {list(entries)}")
    if len(set(entries)) < 2 or not 2**-4 <= max(map(abs, entries)) <= 2**10:
        raise ValueError("a table's entries must differ, and the largest be from 1/16 to 1024")
    if group not in GROUPS or scales not in FLOAT_TYPES.values():
        raise ValueError(f"group is one of {GROUPS}, and scales one of {', '.join(FLOAT_TYPES)}")
    bits = len(entries).bit_length() - 1
    row = Format(name, bits, entries, "search", _scale(group, Encoding.of(scales)))
    if name in _FAMILIES or FORMATS.setdefault(name, row) != row:
        raise ValueError(f"{name} already names another format, which weights may be using")
    DEFINED[name] = {"table": entries, "group": group, "scales": str(scales).split(".")[1]}
    return FORMATS[name]


def saved_format(key: str, definition: Mapping[str, Any]) -> Format:
    """The format of a saved weight. One of the user's own comes with its entry of `DEFINED`.

    If its name now means another table, a hash of its own is added to the name.
    """
    if "table" not in definition:
        return get_format(key)
    (name, *variants), table = key.split(":"), definition["table"]
    options = {"group": definition["group"], "scales": FLOAT_TYPES[definition["scales"]]}
    try:
        row = define_format(name, table, **options)
    except ValueError:
        mark = hashlib.sha256(repr((list(table), options)).encode()).hexdigest()[:8]
        row = define_format(f"{name}_{mark}", table, **options)
    return get_format(":".join([row.name, *variants]))
