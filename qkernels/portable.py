"""A weight as plain tensors that mean the same on any machine: what a `state_dict` holds.

Under the weight's own name are its codes, a little-endian stream of bits in int32 [..., N, words].
Beside it, "_format" is a JSON object in uint8, and each factor has its name: "_scale" and so on.
"""

import json
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from qkernels.formats import Canonical, Format
from qkernels.formats.row import Encoding
from qkernels.formats.streams import pack_stream, unpack_stream
from qkernels.formats.table import DEFINED, saved_format
from qkernels.weight import CPU, QuantizedWeight

VERSION = 1
DESCRIPTION = "_format"
_Parts = dict[str, tuple[int, torch.dtype]]
"""The columns and the type of each."""


def _of_rows(fmt: Format, k: int) -> _Parts:
    factors = {f"_{f.name}": (k // f.span, f.encoding.dtype) for f in fmt.factors}
    return {"": (k * fmt.bits // 32, torch.int32)} | factors


def _of_matrices(fmt: Format, k: int) -> _Parts:
    scale: _Parts = {"_global_scale": (1, torch.float32)} if fmt.global_scale else {}
    return scale | ({"_order": (k, torch.int32)} if fmt.permuted else {})


def to_tensors(w: QuantizedWeight, name: str) -> dict[str, Tensor]:
    """On the CPU."""
    w, fmt, (*experts, _, k) = w.host_copy(), w.format, w.shape
    facts = {"version": VERSION, "format": fmt.key, "shape": w.shape} | DEFINED.get(fmt.name, {})
    found = {DESCRIPTION: torch.tensor(list(json.dumps(facts).encode()), device=CPU).byte()}

    def packed(rows: Canonical) -> list[Tensor]:
        return [pack_stream(rows.codes, fmt.bits), *(rows.factors[f.name] for f in fmt.factors)]

    parts = _of_rows(fmt, k)
    found |= zip(parts, w.converted(packed, *parts.values()), strict=True)
    for part in _of_matrices(fmt, k):
        shared = [w.layout.shared(matrix, k)[part[1:]] for matrix in w.data]
        found[part] = torch.stack(shared).view(*experts, -1)
    return {name + part: tensor for part, tensor in found.items()}


def described(description: Tensor) -> tuple[Format, tuple[int, ...]]:
    """The format and the shape. A format of the user's own is defined, if it is not yet."""
    try:
        facts = json.loads(bytes(description.tolist()))
        if facts["version"] != VERSION:
            raise ValueError(f"it is saved in version {facts['version']}, not {VERSION}: upgrade")
        return saved_format(facts["format"], facts), tuple(map(int, facts["shape"]))
    except (KeyError, TypeError, UnicodeError, json.JSONDecodeError) as error:
        raise ValueError(f"the description of its format is damaged: {error!r}") from error


def from_tensors(
    tensors: Mapping[str, Tensor], name: str, device: torch.device = CPU
) -> QuantizedWeight:
    fmt, shape = described(tensors[name + DESCRIPTION])
    *experts, n, k = shape
    parts = {}
    for kinds, rows in ((_of_rows(fmt, k), [n]), (_of_matrices(fmt, k), [])):
        for part, (columns, dtype) in kinds.items():
            found, wanted = tensors.get(name + part), (*experts, *rows, columns)
            if found is None or (found.shape, found.dtype) != (wanted, dtype):
                raise ValueError(f"{name}{part} should be {dtype} {list(wanted)} for {fmt.key}")
            parts[part[1:]] = found.cpu().reshape(math.prod(experts), *rows, columns)
    for key in tensors:
        if key.startswith(f"{name}_") and key[len(name) + 1 :] not in (*parts, DESCRIPTION[1:]):
            raise ValueError(f"it has {key}, which is no part of a {fmt.key} weight")
    for factor in fmt.factors:
        if factor.encoding is Encoding.U4 and parts[factor.name].gt(15).any():
            raise ValueError(f"{name}_{factor.name} is damaged: it has numbers of over four bits")
    if fmt.permuted and parts["order"].sort().values.ne(torch.arange(k, device=CPU)).any():
        raise ValueError(f"{name}_order is damaged: it is no order of the columns")

    def band_of(expert: int, band: slice) -> Canonical:
        factors = {f.name: parts[f.name][expert, band] for f in fmt.factors}
        shared = {part[1:]: parts[part[1:]][expert] for part in _of_matrices(fmt, k)}
        return Canonical(fmt, unpack_stream(parts[""][expert, band], fmt.bits), factors, shared)

    return QuantizedWeight.from_rows(band_of, shape, fmt, device)
