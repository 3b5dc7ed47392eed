"""Medians, with intervals that assume nothing about the noise."""

import math
from collections.abc import Sequence
from itertools import accumulate
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike


def median_interval(samples: Sequence[float], alpha: float = 0.05) -> tuple[float, float, float]:
    """(median, low, high): the sign test's interval, which misses with at most `alpha`.

    Too few samples (at 5%, fewer than six) cannot give one, and get (0, infinity).
    """
    ordered, count = sorted(samples), len(samples)
    tails = accumulate(math.comb(count, i) for i in range(count))
    rank = sum(2 * tail / 2**count <= alpha for tail in tails)
    low, high = (ordered[rank - 1], ordered[-rank]) if rank else (0.0, math.inf)
    return float(np.median(ordered)), low, high


def speedup(ours: Sequence[float], theirs: Sequence[float]) -> tuple[float, float, float, str]:
    """(median, low, high, verdict) of the ratios within each round."""
    ratio, low, high = median_interval([b / a for a, b in zip(ours, theirs, strict=True)])
    return ratio, low, high, "faster" if low > 1 else "slower" if high < 1 else "inconclusive"


def trimmed_mean(samples: ArrayLike) -> tuple[float, float, int]:
    """Without the highest and lowest fifth: (mean, its variance, degrees of freedom)."""
    ordered = np.sort(samples)
    kept = ordered[len(ordered) // 5 :][: len(ordered) - len(ordered) // 5 * 2]
    squares, count = ordered.clip(kept[0], kept[-1]).var() * len(ordered), len(kept)
    return float(kept.mean()), float(squares / max(1, count * (count - 1))), count - 1


def critical_value(alpha: float, freedom: float = 1e9) -> float:
    """Of Student's t, two-sided, by Gaver and Kafadar's approximation."""
    z = NormalDist().inv_cdf(1 - alpha / 2)
    return math.sqrt(freedom * math.expm1(z**2 * (freedom - 1.5) / (freedom - 1) ** 2))


def geometric_mean(values: ArrayLike) -> float:
    return float(np.exp(np.log(np.asarray(values, dtype=float)).mean()))
