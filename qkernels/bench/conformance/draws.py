"""The inputs that bring faults out. Each kind is made from a seed, at any size."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from qkernels.bench.contender import Unsupported
from qkernels.create import quantize, random_weight
from qkernels.formats import FORMATS, Canonical, Encoding, Format, get_format
from qkernels.formats.random import random_rows
from qkernels.formats.table import GROUPS
from qkernels.weight import CPU, QuantizedWeight

EXPERTS, TOPK = 4, 2
EDGE = 64
"""Rows or tokens at the end of a huge input that are judged."""
_SCALES = {  # (smallest, largest); the wide types stop where sums of products still fit
    Encoding.F16: (2**-24, 65504),
    Encoding.BF16: (1e-36, 1e30),
    Encoding.F32: (1e-36, 1e30),
    Encoding.E8M0: (0, 230),
    Encoding.E4M3: (1, 126),
}


@dataclass(frozen=True)
class Problem:
    x: Tensor
    """float32 [M, K], or for a stack also [M, topk, K]."""
    w: QuantizedWeight
    experts: Tensor | None
    strides: tuple[int, ...] | None = None
    offset: int = 0
    """x's place in memory."""
    pooled: bool = False
    """Whether the data is of the kind that the bounds on pooled errors are stated for."""
    negligible: float = 0
    """Any error up to this is allowed."""
    calls: int = 1
    """All must give the same bits."""
    before: "Problem | None" = None
    """A call that comes first, to leave something in a cache."""
    probe: "Problem | None" = None
    """A kernel that gets this wrong does not take such inputs at all."""
    optional: bool = False
    """Whether a kernel may raise."""
    corner: "Problem | None" = None
    """For a huge one: the problem whose result is its last tokens' last rows."""


@dataclass(frozen=True)
class Source:
    """What every draw starts from."""

    format: Format
    m: int
    n: int
    k: int
    gathered: bool
    seed: int
    formats: Collection[str] = ()
    """Those that the kernel says it takes."""
    random: torch.Generator = field(default_factory=torch.Generator)

    def __post_init__(self) -> None:
        self.random.manual_seed(self.seed)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*[EXPERTS] * self.gathered, self.n, self.k)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.random)

    def problem(self, x: Tensor | None = None, w: QuantizedWeight | None = None) -> Problem:
        """Normal activations and random blocks, unless others are given."""
        ids = torch.rand(self.m, EXPERTS, generator=self.random).argsort()[:, :TOPK].contiguous()
        return Problem(
            self.normal(self.m, self.k) if x is None else x,
            w or random_weight(self.shape, self.format, seed=self.seed),
            ids if self.gathered else None,
        )

    def quantized(self, dense: Tensor) -> QuantizedWeight:
        fmt = self.format
        if not fmt.permuted:
            return quantize(dense, fmt, global_scale=fmt.global_scale)
        backwards = replace(self, format=replace(fmt, permuted=False)).quantized(dense.flip(-1))
        order = {"order": torch.arange(self.k).flip(0).int()}

        def rows(expert: int, band: slice) -> Canonical:
            stored = backwards.rows(expert, band)
            return replace(stored, format=fmt, shared=stored.shared | order)

        return QuantizedWeight.from_rows(rows, self.shape, fmt, CPU)

    def edited(self, edit: Callable[[Canonical], object]) -> QuantizedWeight:
        rng = np.random.default_rng(self.seed)

        def rows(_: int, band: slice) -> Canonical:
            edit(drawn := random_rows(self.format, band.stop - band.start, self.k, rng))
            return drawn

        return QuantizedWeight.from_rows(rows, self.shape, self.format, CPU)


def _normal(s: Source) -> Problem:
    return replace(s.problem(), pooled=True)


def _own_inputs(s: Source) -> Problem:
    return replace(s.problem(s.normal(s.m, TOPK, s.k)), pooled=True, optional=True)


def _idle_experts(s: Source) -> Problem:
    return replace(s.problem(), experts=torch.tensor([EXPERTS - 1, 1]).repeat(s.m, 1))


def _loud(s: Source) -> Problem:
    x, dense = (torch.rand(size, generator=s.random) for size in ((s.m, s.k), s.shape))
    return s.problem(5e4 + 1e4 * x, s.quantized(dense * (0.25 / s.k)))


def _quiet_x(value: float, s: Source) -> Problem:
    """A whole token, and half of each other, so that a group of any size is hit."""
    x = s.normal(s.m, s.k)
    x[:, : s.k // 2], x[1:2] = value, value
    return replace(s.problem(x), negligible=value * s.k)


def _quiet_w(value: float, s: Source) -> Problem:
    dense = s.normal(*s.shape)
    dense[..., : s.k // 2], dense[..., 1:2, :] = value, value
    return replace(s.problem(w=s.quantized(dense)), negligible=value * s.k)


def _scaled(largest: bool, s: Source) -> Problem:
    scale = s.format.scale[0]
    w = s.edited(lambda rows: rows.factors[scale.name].fill_(_SCALES[scale.encoding][largest]))
    return s.problem(s.normal(s.m, s.k) * (1 / 16 if largest else 1000), w)


def _nan_scale(s: Source) -> Problem:
    scale = s.format.scale[0]
    if not scale.encoding.dtype.is_floating_point:
        raise Unsupported(f"no scale of {s.format} decodes to NaN")
    return s.problem(w=s.edited(lambda rows: rows.factors[scale.name][-1, -1].fill_(torch.nan)))


def _not_finite(value: float, s: Source) -> Problem:
    """In one token, away from the start of any group. The tokens around it must stay right."""
    x = s.normal(s.m, s.k)
    x[s.m // 2 : s.m // 2 + 1, s.k // 2 + 5] = value
    return s.problem(x)


def _outliers(s: Source) -> Problem:
    x, dense = s.normal(s.m, s.k), s.normal(*s.shape)
    x[:, 5::24] *= 1000
    dense[..., 5::24] = 0
    return replace(s.problem(x, s.quantized(dense)), pooled=True)


def _strided(strides: Callable[[Source], tuple[int, int]], offset: int, s: Source) -> Problem:
    x = s.normal(s.m if strides(s)[0] else 1, s.k).expand(s.m, s.k)
    return replace(s.problem(x), strides=strides(s), offset=offset)


def _saturating(end: Callable[..., float], s: Source) -> Problem:
    table = s.format.table
    finite = [entry for entry in table if abs(entry) <= 448]  # e4m3's last code is NaN elsewhere
    w = s.edited(lambda rows: rows.codes.fill_(table.index(end(finite))))  # type: ignore[arg-type]
    return s.problem((-1.0) ** torch.arange(s.m)[:, None].expand(s.m, s.k), w)


def _one_sided(sign: int, s: Source) -> Problem:
    if not s.format.zero and not s.format.offset:
        raise Unsupported(f"{s.format} has no zero point or offset")
    dense = s.normal(*s.shape).abs() * sign
    dense[..., :: s.format.group] = 0
    return s.problem(w=s.quantized(dense))


def _other_weights(s: Source) -> Problem:
    return replace(s.problem(), before=replace(s, seed=s.seed + 1).problem())


def _siblings(fmt: Format) -> list[Format]:
    """Formats that differ in their group. Finer ones first: nothing is then read out of bounds."""
    names = [*FORMATS, *(f"{kind}{fmt.bits}g{g}" for kind in ("int", "uint") for g in GROUPS)]

    def kind(f: Format) -> tuple[object, ...]:
        return f.table, len(f.scale), len(f.offset), len(f.zero)

    alike = (f for f in map(get_format, names) if kind(f) == kind(fmt) and f.group != fmt.group)
    return sorted(alike, key=lambda f: (f.group > fmt.group, abs(f.group - fmt.group)))


def _other_group(s: Source) -> Problem:
    listed = [get_format(name) for name in s.formats]
    others = (f for f in listed or _siblings(s.format) if f != s.format and s.k % f.block == 0)
    if not (other := next(others, None)):
        raise Unsupported("there is no other group size to try")
    sibling = replace(s, format=other)
    probe = None if listed else replace(sibling, n=7 * s.n, k=5 * s.k).problem()
    return replace(sibling.problem(), before=s.problem(), probe=probe)


def _huge_weight(s: Source) -> Problem:
    """All zeros, which take no memory until they are written, but for the very last rows."""
    corner = replace(s, n=EDGE, gathered=False).problem()
    layout, last = corner.w.layout, slice(s.n - EDGE, s.n)
    data = torch.from_numpy(np.zeros((EXPERTS if s.gathered else 1, layout.nbytes(s.n, s.k)), "u1"))
    rows = corner.w.rows(0, slice(0, EDGE))
    layout.pack(rows, data[-1], last)
    experts = torch.full((s.m, 1), EXPERTS - 1) if s.gathered else None
    return Problem(corner.x, QuantizedWeight(data, layout, s.shape), experts, corner=corner)


def _huge_output(s: Source) -> Problem:
    whole = s.problem()
    rows = whole.w.rows(0, slice(s.n - EDGE, s.n))
    w = QuantizedWeight.from_rows(lambda *_: rows, (EDGE, s.k), s.format, CPU)
    return replace(whole, corner=Problem(whole.x[-EDGE:], w, None))


DRAWS: dict[str, Callable[[Source], Problem]] = {
    "normal": _normal,
    "an input for each expert": _own_inputs,
    "idle experts": _idle_experts,
    "x near 60,000": _loud,
    "zeros in x": partial(_quiet_x, 0),
    "1e-30 in x": partial(_quiet_x, 1e-30),
    "zeros in w": partial(_quiet_w, 0),
    "1e-30 in w": partial(_quiet_w, 1e-30),
    "largest scales": partial(_scaled, True),
    "smallest scales": partial(_scaled, False),
    "a NaN scale": _nan_scale,
    "a NaN in x": partial(_not_finite, torch.nan),
    "an infinity in x": partial(_not_finite, torch.inf),
    "outliers": _outliers,
    "transposed x": partial(_strided, lambda s: (1, s.m), 0),
    "padded x": partial(_strided, lambda s: (s.k + 32, 1), 0),
    "every other column of x": partial(_strided, lambda s: (2 * s.k, 2), 0),
    "expanded x": partial(_strided, lambda s: (0, 1), 0),
    "unaligned x": partial(_strided, lambda s: (s.k, 1), 1),
    "100 calls": lambda s: replace(s.problem(), calls=100),
    "two calls": lambda s: replace(s.problem(), calls=2),
    "other weights": _other_weights,
    "another group": _other_group,
    "largest codes": partial(_saturating, max),
    "smallest codes": partial(_saturating, min),
    "no negative weight": partial(_one_sided, 1),
    "no positive weight": partial(_one_sided, -1),
    "a huge weight": _huge_weight,
    "a huge output": _huge_output,
}
