"""What several peers need: their library, and a weight as plain integers and scales."""

from collections.abc import Callable, Collection
from functools import partial
from importlib import import_module, metadata
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from qkernels.bench.contender import Bound, Contender, Unsupported
from qkernels.weight import QuantizedWeight


def imported(module: str, package: str) -> tuple[Any, str]:
    """The module, and its package's name and version."""
    try:
        version = metadata.version(package)
    except metadata.PackageNotFoundError:
        raise Unsupported(f"{package} is not installed") from None
    return import_module(module), f"{package} {version}"


_blocks = WeakKeyDictionary[QuantizedWeight, Tensor]()


def ggml_blocks(w: QuantizedWeight) -> Tensor:
    """One copy for all who read them, without any global scale: a model's head is large."""
    if w not in _blocks:
        _blocks[w] = w.to_ggml(unscaled=True)
    return _blocks[w]


class Integers(NamedTuple):
    """`scales * (codes - zeros)`"""

    codes: Tensor
    """uint8 [N, K]"""
    scales: Tensor
    """float32 [N, groups]"""
    zeros: Tensor
    """uint8 [N, groups]"""
    centred: bool
    """Whether every zero point is the middle code."""
    group: int


def integers(
    w: QuantizedWeight, peer: str, bits: Collection[int], least_group: int = 32, expert: int = 0
) -> Integers:
    """Groups of over 128 are split, which keeps them on every peer's fast path."""
    fmt = w.format
    even = isinstance(fmt.table, range) and fmt.table.step == 1
    simple = even and not fmt.offset and len(fmt.scale) == 1 and not fmt.permuted
    if not simple or fmt.bits not in bits or fmt.group < least_group:
        widths = ", ".join(map(str, bits))
        raise Unsupported(f"{peer} holds integers of {widths} bits, a scale and a whole zero point")
    rows, group = w.canonical(expert), min(fmt.group, 128)
    scales = rows.product(fmt.scale)
    zeros = rows.factors.get("zero", torch.full_like(scales, -fmt.table[0], dtype=torch.uint8))
    scales, zeros = (part.repeat_interleave(fmt.group // group, 1) for part in (scales, zeros))
    return Integers(rows.codes, scales, zeros, bool(zeros.eq(2 ** (fmt.bits - 1)).all()), group)


def for_half_types(name: str, prepare: Callable[..., Bound], **limits: Any) -> Contender:
    """A GPU peer whose packed weight depends on the type of x."""
    halves = (torch.float16, torch.bfloat16)
    prepare = partial(prepare, dtype=halves[0])
    return Contender(name, prepare, dtypes=halves, devices=("cuda",), typed=True, **limits)
