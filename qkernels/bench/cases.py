"""What goes into a race, and what comes out of it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

import torch

from qkernels.bench.contender import Contender
from qkernels.bench.registry import get_contender
from qkernels.formats import Format, get_format

Status = Literal["timed", "skipped", "wrong", "failed"]


@dataclass(frozen=True)
class Entry:
    contender: Contender
    format: Format
    dtype: torch.dtype
    m: tuple[int, ...]


def entries(
    contenders: Iterable[str | Contender],
    formats: Iterable[str | Format],
    m: Iterable[int],
    dtype: str = "float32",
) -> list[Entry]:
    """Each contender on each format, at each M, with activations of `dtype`."""
    chosen, sizes = list(map(get_contender, contenders)), tuple(m)
    return [Entry(c, get_format(f), getattr(torch, dtype), sizes) for f in formats for c in chosen]


@dataclass(frozen=True)
class Settings:
    device: str
    threads: dict[int, tuple[int, ...]]
    """For each M, the thread counts to time it on. On a GPU, 0."""
    rounds: int
    batch_rounds: int
    cache: str
    seed: int
    probe: bool = True
    """Whether the machine's limits are measured in this race."""
    memory: bool = False
    """Whether each call's peak is measured."""


@dataclass(frozen=True)
class Case:
    """One entry at one M on one number of threads."""

    contender: str
    ours: bool
    activations: str
    format: str
    bits: int
    dtype: str
    m: int
    threads: int
    status: Status = "timed"
    reason: str = ""
    detail: str = ""
    scalar: bool = False
    bytes: int = 0
    """The weight's, the input's and the output's, once each."""
    prepare_seconds: float = 0.0
    nmse: float = 0.0
    samples: list[float] = field(default_factory=list)
    """Seconds a call, one for each round. Equal positions in a race are from the same round."""
    eager_samples: list[float] = field(default_factory=list)
    peak_bytes: int | None = None
    loads: dict[int, int] | None = None
    """As `Bound.loads`."""
    baseline: str = ""
    difference: float | None = None
    """The largest, from the baseline's result."""
    mismatches: int | None = None
    """Outputs whose bits differ from the baseline's."""
    bandwidth: float = 0.0
    """Bytes a second that probes usually read in the same rounds, if there were any."""
    guest: bool = False
    """Whether it is a user's own kernel: neither ours nor a peer."""
    over_bound: bool = False
    """Whether its error is above qkernels' own bound, as `reason` then says, but not gross."""
    disturbed: bool = False
    """Whether a busy machine spoilt half its rounds or more, even when they were run again."""
