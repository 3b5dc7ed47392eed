"""The one kind of thing that is checked and raced."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from qkernels.formats import Format, get_format
from qkernels.formats.row import FLOAT_TYPES
from qkernels.kernels.layout import allocate
from qkernels.ops import DTYPES, check_activations
from qkernels.weight import QuantizedWeight

Call = Callable[..., Tensor]
"""It takes x, and for a stack of experts also `experts=`."""
_HELD = (Tensor, QuantizedWeight, np.ndarray)


class Unsupported(Exception):
    """This case cannot run here. The message is stored as the reason that it was skipped."""


@dataclass(frozen=True)
class Contender:
    """`prepare(w)` returns `call(x)`. Only the call is timed. `prepare` may raise Unsupported."""

    name: str
    prepare: Callable[[QuantizedWeight], Call]
    activations: str = "exact"
    """"int8" or "int8-token" if it rounds them. This sets its error bound, and its rivals."""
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
    matrices: bool = True
    """Whether it takes a plain weight."""
    formats: tuple[str, ...] = ()
    """The only ones that it takes, if any."""
    n_multiple: int = 1
    k_multiple: int = 1
    max_m: float = math.inf
    out: bool = False
    """Whether the call also takes `out=`, and writes its result there."""
    interpretable: bool = False
    """Whether it may be a Triton kernel, which `check` can run without a GPU."""
    undeclared: bool = False
    """Whether it is a function that has not said what it does with activations."""

    @classmethod
    def of(cls, fn: Call, **limits: Any) -> Self:
        """Wrap a plain `fn(x, w)`, or `fn(x, w, experts)`. With `prepare=`, w is its result."""
        limits = getattr(fn, "limits", {}) | limits
        pack, parameters = limits.pop("prepare", None), _parameters(fn)
        given = [name for name, p in parameters.items() if p.default is p.empty and name != "out"]
        if len(given) > 2 and not limits.get("stacks"):
            limits.setdefault("gathered", True)
        name, out = (
            getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__),
            "out" in parameters,
        )
        made = cls(name.strip("<>"), partial(_prepare, fn, pack, out), out=out, interpretable=True)
        return replace(made, undeclared=True).limited(**limits)

    def limited(self, **limits: Any) -> Self:
        """With limits as people write them: one value for a list, and a name for a type."""
        if (gathered := limits.pop("gathered", None)) is not None:
            limits |= {"stacks": gathered, "matrices": not gathered}
        if unknown := limits.keys() - {field.name for field in fields(self)}:
            raise TypeError(f"unknown limit {min(unknown)!r}; the usual ones are {_USUAL}")
        for name, value in limits.items():
            many = value if isinstance(value, list | tuple | set) else [value]
            if name in _LISTS:
                limits[name] = tuple(map(_LISTS[name], many))
            elif name in ("n_multiple", "k_multiple", "max_m") and not (
                type(value) is int and value > 0
            ):
                raise ValueError(f"{name} is a positive whole number, not {value!r}")
        if "activations" in limits:
            check_activations(limits["activations"])
            limits["undeclared"] = False
        return replace(self, **limits) if limits else self

    def prepared(self, w: QuantizedWeight, dtype: torch.dtype) -> Call:
        self.check_format(w.format)
        for name, size, step in zip(
            "NK", w.shape[-2:], (self.n_multiple, self.k_multiple), strict=True
        ):
            if size % step:
                raise Unsupported(f"needs {name} to be a multiple of {step}")
        return self.prepare(w, **({"dtype": dtype} if self.typed else {}))

    def check_format(self, fmt: Format) -> None:
        if self.formats and fmt.key not in self.formats:
            raise Unsupported(f"takes only {', '.join(self.formats)}")

    def check_limits(self, dtype: torch.dtype, device: torch.device, stack: bool = False) -> None:
        if not (self.stacks if stack else self.matrices):
            raise Unsupported(f"{'does not take' if stack else 'takes only'} a stack of experts")
        if device.type not in self.devices:
            raise Unsupported(f"does not run on {device.type}")
        if dtype not in self.dtypes:
            raise Unsupported(f"does not take {dtype}")


def dtype_of(given: object) -> torch.dtype:
    if (dtype := FLOAT_TYPES.get(str(given).removeprefix("torch."))) is None:
        raise ValueError(f"a dtype is one of {', '.join(FLOAT_TYPES)}, not {given}")
    return dtype


_LISTS: dict[str, Callable[[Any], object]] = {
    "dtypes": dtype_of,
    "devices": lambda device: torch.device(device).type,
    "formats": lambda name: get_format(name).key,
}
_USUAL = "prepare, activations, dtypes, devices, formats, n_multiple, k_multiple, max_m, gathered"


def _parameters(fn: Call) -> dict[str, inspect.Parameter]:
    try:
        found = inspect.signature(getattr(fn, "forward", fn)).parameters
    except ValueError:  # compiled functions often have no signature
        return {}
    return {name: p for name, p in found.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def _prepare(
    fn: Call, pack: Callable[[QuantizedWeight], Any] | None, out: bool, w: QuantizedWeight
) -> Call:
    n, writes = w.shape[-2], out

    def bound(packed: Any) -> Call:
        def call(
            x: Tensor, *_: Any, experts: Tensor | None = None, out: Tensor | None = None
        ) -> Tensor:
            ids = () if experts is None else (experts,)
            if not writes:
                return fn(x, packed, *ids)
            out = x.new_empty(*(experts.shape if ids else x.shape[:-1]), n) if out is None else out  # type: ignore[union-attr]
            fn(x, packed, *ids, out=out)
            return out

        held = tuple(part for part in tree_leaves(packed) if isinstance(part, _HELD))
        if not held:  # nothing here can be copied, so each copy is prepared anew
            return call
        return Bound(call, held, again=lambda: bound(tree_map_only(_HELD, _clone, packed)))  # type: ignore[arg-type,return-value]

    return bound(pack(w) if pack else w)


@dataclass(frozen=True)
class Bound:
    """A call `fn(x, *held)` that says what it reads, so cold copies need no second `prepare`."""

    fn: Callable[..., Tensor]
    held: tuple[Tensor | QuantizedWeight | np.ndarray, ...]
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


def _clone(part: Any) -> Any:
    """Every contender's copies come from one allocator, so all get the same kind of pages."""
    if isinstance(part, np.ndarray):
        return part.copy("K")
    if isinstance(part, QuantizedWeight) or not part.is_contiguous():
        return part.clone()
    return allocate(part.shape, part.device, part.dtype).copy_(part)
