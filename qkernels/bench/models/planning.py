"""A budget as people write it, and the formats that lose the least within it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qkernels.formats import get_format

_UNITS = {
    **{
        "mb": ("bytes", 1e6),
        "gb": ("bytes", 1e9),
        "mib": ("bytes", 2**20),
        "gib": ("bytes", 2**30),
    },
    **dict.fromkeys(("bit", "bits", "bpw"), ("bits", 1)),
    **dict.fromkeys(("tokens/s", "tok/s", "t/s"), ("tokens/s", 1)),
}
_STEPS = 2**16


class Budget(NamedTuple):
    kind: str
    """"bytes", "bits", "tokens/s", or a format's name: as many bytes as the model has in it."""
    amount: float = 0

    @classmethod
    def of(cls, text: str) -> "Budget":
        match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(\S*)", text.strip().lower())
        if not re.match(r"\s*[\d.]", text):
            return cls(get_format(text).key)
        if not match or match[2] not in _UNITS or not float(match[1]):
            raise ValueError(f"{text!r} is not like 80 MB, 4.5 bits, 60 tokens/s or q4_0")
        kind, factor = _UNITS[match[2]]
        return cls(kind, float(match[1]) * factor)


def cheapest(
    costs: Sequence[Sequence[float]], losses: Sequence[Sequence[float]], limit: float
) -> list[int] | None:
    """An option for each item, with the least loss in all, at a cost within the limit.

    It is the knapsack's dynamic programme. Costs are rounded up, to a step of 1/65536 of what is
    left to spend when every item has its cheapest option.
    """
    extras = [np.subtract(options, min(options)) for options in costs]
    if (spare := limit - sum(map(min, costs))) < 0:
        return None
    steps = [
        np.ceil((extra / (spare or 1e-30) * _STEPS).clip(0, _STEPS + 1)).astype(int)
        for extra in extras
    ]
    least, picks = np.zeros(_STEPS + 1), []
    for item, loss in zip(steps, losses, strict=True):
        totals = np.full((len(item), _STEPS + 1), np.inf)
        for row, step, own in zip(totals, item, loss, strict=True):
            row[step:] = least[: _STEPS + 1 - step] + own
        least = totals.min(0)
        picks.append(totals.argmin(0).astype(np.uint8))
    chosen, left = [], _STEPS
    for item, pick in zip(steps[::-1], picks[::-1], strict=True):
        chosen.append(int(pick[left]))
        left -= item[chosen[-1]]
    return chosen[::-1]
