"""Each hazard, and the trials that would show it. Most come from public reports of faults."""

import math
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch

from qkernels.bench.conformance.draws import DRAWS, EDGE, EXPERTS, TOPK
from qkernels.formats.row import FLOAT_TYPES

PLAIN = "plain input"
HUGE = "offsets past 2^31"
ROUTED = "many routed rows"
OUTLIERS = "outliers over dead weights"
ATOMICS = "split-K by atomics"
TUNING = "tuning that changes results"
BFLOAT16 = "bfloat16 in the interpreter"
CHANGED = "a changed input"
OUTSIDE = "a write outside the output"
WATCHED = (CHANGED, OUTSIDE)
"""These have no trials of their own: they are looked for in all the others."""


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Trial:
    hazard: str
    draw: str
    m: int
    n: int
    k: int
    dtype: torch.dtype

    @property
    def input(self) -> str:
        return f"{self.draw}, M={self.m} N={self.n} K={self.k}, {type_name(self.dtype)}"

    def __str__(self) -> str:
        return f"{self.hazard}: {self.input}"

    @classmethod
    def parse(cls, text: str) -> Self | None:
        match = re.fullmatch(r"(.+): (.+), M=(\d+) N=(\d+) K=(\d+), (\w+)", text)
        if not match or match[2] not in DRAWS or match[6] not in FLOAT_TYPES:
            return None
        hazard, draw, m, n, k, dtype = match.groups()
        return cls(hazard, draw, int(m), int(n), int(k), FLOAT_TYPES[dtype])


@dataclass(frozen=True)
class Room:
    """The sizes that a kernel takes."""

    n_step: int
    k_step: int
    most_m: float
    gathered: bool

    def trial(self, hazard: str, draw: str, m: int, n: int, k: int, dtype: torch.dtype) -> Trial:
        """At the nearest sizes that it takes."""
        n, k = (
            math.ceil(size / step) * step for size, step in ((n, self.n_step), (k, self.k_step))
        )
        return Trial(hazard, draw, int(min(m, self.most_m)), n, k, dtype)

    def plain(self, dtype: torch.dtype) -> Trial:
        return self.trial(
            BFLOAT16 if dtype is torch.bfloat16 else PLAIN, "normal", 1, 128, 256, dtype
        )


Case = tuple[str, int, int, int]
"""(draw, M, N, K)"""


def _each(*draws: str, m: int = 2, n: int = 64, k: int = 512) -> list[Case]:
    return [(draw, m, n, k) for draw in draws]


def _random_shapes(room: Room, seed: int) -> list[Case]:
    rng = random.Random(seed)

    def size(most: int) -> int:
        return round(most ** rng.random())

    return [
        ("normal", size(70), size(300), room.k_step * size(2048 // min(room.k_step, 512)))
        for _ in range(24)
    ]


def cases(room: Room, seed: int) -> dict[str, list[Case]]:
    """By hazard. Unless it is about them, sizes are whole tiles, so that faults stay apart."""
    step, routed = room.k_step, room.gathered
    return {
        PLAIN: [("normal", 16, 64, 256), *_each("an input for each expert") * routed],
        "rows past the last full tile": [
            ("normal", m, n, 256) for m, n in [(3, 145), (1, 1), (1, 17), (1, 1001), (33, 64)]
        ],
        "K past the last full tile": [
            ("normal", m, 64, k)
            for m, k in [(1, 3 * step), (1, 704), (1, 2880), (33, 704), (33, 2880)]
        ],
        "half-precision overflow inside": _each("x near 60,000", k=256),
        "zero or tiny groups": _each("zeros in x", "1e-30 in x", "zeros in w", "1e-30 in w"),
        "extreme scales": _each("largest scales", "smallest scales", "a NaN scale", k=256),
        "a NaN or infinity in x": _each("a NaN in x", "an infinity in x", m=3, k=256),
        OUTLIERS: _each("outliers", m=4, n=256, k=256),
        "strided input": _each(
            *(draw for draw in DRAWS if draw.endswith(" x") and " in " not in draw), k=256
        ),
        "nothing to do": [("normal", 0, 64, 256), *_each("idle experts") * routed],
        "a cache key that lacks a field": [
            ("other weights", 1, 192, 256),
            ("another group", 1, 64, 768),
        ],
        "16-bit saturation": _each("largest codes", "smallest codes"),
        "a zero point of 0": _each("no negative weight", "no positive weight", k=256),
        TUNING: _each("two calls", m=8, n=320, k=1024),
        ATOMICS: _each("100 calls", m=1, k=4096),
        BFLOAT16: [("normal", 16, 64, 256)],
        ROUTED: _each("normal", m=33_000 // TOPK, n=16, k=32),
        HUGE: [
            ("a huge weight", 1, 2**19 // EXPERTS**routed + 16 * EDGE, 8192),
            *[("a huge output", 2**15 + EDGE, 2**16, 32)] * (not routed),
        ],
        "random shapes": _random_shapes(room, seed),
        CHANGED: [],
        OUTSIDE: [],
    }


def trials(room: Room, dtypes: list[torch.dtype], seed: int) -> Iterator[Trial]:
    """In the first of `dtypes`, unless a hazard is about another."""
    for hazard, listed in cases(room, seed).items():
        for index, case in enumerate(listed):
            chosen = dtypes[:1]
            if hazard == "random shapes":
                chosen = [dtypes[index % len(dtypes)]]
            elif hazard == BFLOAT16:
                chosen = [dtype for dtype in dtypes if dtype is torch.bfloat16]
            elif hazard == PLAIN or case[0] == "x near 60,000":
                chosen = [dtype for dtype in dtypes if dtype is not torch.bfloat16] or dtypes
            yield from (room.trial(hazard, *case, dtype) for dtype in chosen)
