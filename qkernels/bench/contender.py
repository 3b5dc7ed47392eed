"""The one kind of thing that is checked and raced."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from qkernels.kernels.layout import allocate
from qkernels.ops import DTYPES
from qkernels.weight import QuantizedWeight

Call = Callable[..., Tensor]
"""It takes x, and for a stack of experts also `experts=`."""


class Unsupported(Exception):
    """This case cannot run here. The message is stored as the reason that it was skipped."""


@dataclass(frozen=True)
class Contender:
    """`prepare(w)` returns `call(x)`. Only the call is timed. `prepare` may raise Unsupported."""

    name: str
    prepare: Callable[[QuantizedWeight], Call]
    activations: str = "exact"
    """"int8" if it rounds them. This sets its error bound, and whom it is compared with."""
    dtypes: tuple[torch.dtype, ...] = DTYPES
    devices: tuple[str, ...] = ("cpu", "cuda")
    ours: bool = False
    typed: bool = False
    """Whether `prepare` must also be told the type of x, as `dtype=`."""
    stacks: bool = False
    """Whether it also takes a stack of experts."""
    baseline: str = ""
    """A contender of the same race, with whose time and result this one's are compared."""
    identical: bool = False
    """Whether a bit that differs from the baseline's result makes this one wrong."""
    tunes: bool = False
    """Whether its first calls time themselves, so that it needs a GPU to itself for them."""

    @classmethod
    def of(cls, fn: Callable[[Tensor, QuantizedWeight], Tensor], **limits: Any) -> Self:
        """Wrap a plain `fn(x, w)`."""
        return cls(fn.__name__, lambda w: Bound(fn, (w,)), **limits)

    def check_limits(self, dtype: torch.dtype, device: torch.device, stack: bool = False) -> None:
        if stack and not self.stacks:
            raise Unsupported("does not take a stack of experts")
        if device.type not in self.devices:
            raise Unsupported(f"does not run on {device.type}")
        if dtype not in self.dtypes:
            raise Unsupported(f"does not take {dtype}")


@dataclass(frozen=True)
class Bound:
    """A call `fn(x, *held)` that says what it reads, so cold copies need no second `prepare`."""

    fn: Callable[..., Tensor]
    held: tuple[Tensor | QuantizedWeight, ...]
    detail: str | Callable[[Tensor], str] = ""
    """What really runs: kernel, instruction set, version. It may depend on x."""
    scalar: bool = False
    """A fallback without vector code. It is shown, but no speedup is claimed over it."""
    own_threads: bool = True
    """Whether it may have a pool besides torch's, which would spin on into the next turn."""
    again: "Callable[[], Bound] | None" = None
    """Makes a copy, for an `fn` that keeps its own references to what is held."""
    placed: bool = False
    """Whether all that is held came from `allocate`, so that it can be a race's only copy."""
    waits: bool = False
    """Whether it waits for a GPU, so that no CUDA graph can hold it."""
    loads: dict[int, int] | None = None
    """In the compiled code, for a block of weights: how many loads there are of so many bits."""

    def __call__(self, x: Tensor, **experts: Tensor) -> Tensor:
        return self.fn(x, *self.held, **experts)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.held)

    def clone(self) -> "Bound":
        return self.again() if self.again else replace(self, held=tuple(map(_clone, self.held)))


@dataclass(frozen=True)
class Series:
    """For a library that runs whole graphs: `build(count)` gives one call that multiplies by so
    many copies of the weight in turn. Its time is shared out among them.

    For a stack, `experts` is [routing, T, topk]. Each copy meets every routing, the first one last.
    """

    build: Callable[[int], Call]
    nbytes: int
    most: int
    """Copies that one call can hold."""
    detail: str = ""
    repeats: int = 1
    """How often a call goes through all of them."""
    single_from: float = math.inf
    """From so many tokens a product is long enough to be a turn, and one copy is used."""

    def __call__(self, x: Tensor, **experts: Tensor) -> Tensor:
        return self.build(1)(x, **experts)


def _clone(part: Tensor | QuantizedWeight) -> Tensor | QuantizedWeight:
    """Every contender's copies come from one allocator, so all get the same kind of pages."""
    if isinstance(part, QuantizedWeight):
        return part.clone()
    return allocate(part.shape, part.device, part.dtype).copy_(part)
