"""The one rule for a speedup. Every headline, table, CSV file and figure takes it from here."""

from collections.abc import Sequence
from statistics import median
from typing import Any

from qkernels.results.statistics import speedup

_RATIO = ("speedup", "low", "high", "verdict")
COLUMNS = ("rival", "rival_format", "rival_takes", "rival_ms", *_RATIO, "left_out")
PREFIXES = ("", "dense_", "unlike_")
"""Of the columns for each kind of rival; see `rivals_of`."""
BUSY, PEER_FAILED = "the machine was busy", "a rival was wrong or failed"
_ROUNDING = {"int8": " and rounds it to int8", "int8-token": " and rounds each token to 8 bits"}
Timed = Any
"""A `Case`, or its row in the table."""


def is_dense(case: Timed) -> bool:
    return bool(case.contender.startswith("dense") and not case.guest)


def over_fastest(case: Timed, rivals: Sequence[Timed]) -> dict[str, Any]:
    """The `COLUMNS` for a case against the fastest of rivals that ran in the same rounds.

    Those on the same blocks come first. There is no ratio if the fastest cannot be known.
    """
    running = [rival for rival in rivals if rival.status != "skipped" and not rival.scalar]
    pool = [rival for rival in running if rival.format == case.format] or running
    if not pool:
        return {}
    if not all(rival.samples for rival in pool):
        return {"left_out": PEER_FAILED}
    best = min(pool, key=lambda rival: median(rival.samples))
    found = {
        "rival": best.contender,
        "rival_format": best.format,
        "rival_takes": best.dtype + _ROUNDING.get(best.activations, ""),
        "rival_ms": 1e3 * median(best.samples),
    }
    if any(one.disturbed for one in (case, *pool)):
        return found | {"left_out": BUSY}
    return found | dict(zip(_RATIO, speedup(case.samples, best.samples), strict=True))


def rivals_of(case: Timed, race: Sequence[Timed]) -> list[list[Timed]]:
    """Three kinds, and none ever stands in for another:

    - peers with quantized weights of as many bits, on the same activations, rounded alike;
    - dense matmuls in the same type;
    - the other peers with quantized weights, which round activations or take another type.

    A user's kernel has ours for peers too, and is nobody's rival.
    """
    others = [c for c in race if (c.m, c.threads) == (case.m, case.threads) and not c.guest]
    peers = [c for c in others if c.bits == case.bits and (case.guest or not c.ours)]
    quantized = [c for c in peers if not is_dense(c) and c.status != "skipped"]
    alike = [c for c in quantized if (c.activations, c.dtype) == (case.activations, case.dtype)]
    names = {c.contender for c in alike}
    return [
        alike,
        [c for c in others if is_dense(c) and c.dtype == case.dtype],
        [c for c in quantized if c.contender not in names],
    ]


def speedups_of(case: Timed, race: Sequence[Timed]) -> dict[str, Any]:
    return {
        prefix + column: value
        for prefix, rivals in zip(PREFIXES, rivals_of(case, race), strict=True)
        for column, value in over_fastest(case, rivals).items()
    }
