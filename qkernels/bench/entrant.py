"""One entry during its race: its copies of the weight, its check, and what befell it."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qkernels.bench.cases import Case, Entry, Status
from qkernels.bench.check import Wrong
from qkernels.bench.contender import Bound, Call, Series, Unsupported
from qkernels.bench.interpreting import refusing_triton
from qkernels.bench.registry import CONTENDERS
from qkernels.bench.stopwatch import Lane, short
from qkernels.weight import QuantizedWeight


class Input(NamedTuple):
    x: Tensor
    routings: Tensor | None
    """[routing, T, topk]: the tokens' experts, and then the same pattern on the other experts."""

    @classmethod
    def of(cls, x: Tensor, ids: Tensor | None, experts: int) -> "Input":
        """A call reads only some of a stack. So that it stays cold, the next calls read others."""
        if ids is None:
            return cls(x, None)
        used, ranks = ids.unique(return_inverse=True)
        every = torch.arange(experts, device=ids.device)
        order = torch.cat([used, every[~torch.isin(every, used)]])
        starts = torch.arange(0, experts, len(used), device=ids.device)
        return cls(x, order[(ranks + starts[:, None, None]) % experts])


@dataclass
class Entrant:
    entry: Entry
    watch: Callable[[], AbstractContextManager[object]]
    copies: list[Call] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    nbytes: int = 0
    series: Series | None = None
    count: int = 1
    """The copies that make a rotation."""
    detail: str | Callable[[Tensor], str] = ""
    out: tuple[Status, str] | None = None

    @property
    def guest(self) -> bool:
        return not self.entry.contender.ours and self.entry.contender.name not in CONTENDERS

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Whatever goes wrong in here costs this entry its place, and nothing else."""
        try:
            with self.watch():
                yield
        except Unsupported as error:
            self.out = "skipped", str(error)
        except Wrong as error:
            self.out = "wrong", str(error)
        except Exception as error:
            self.out = "failed", f"{type(error).__name__}: {error}"

    def prepare(self, w: QuantizedWeight, rotation_bytes: int) -> None:
        contender, start = self.entry.contender, time.perf_counter()
        prepare = partial(contender.prepared, dtype=self.entry.dtype)
        call = prepare(w)
        self.facts["prepare_seconds"] = short(time.perf_counter() - start)
        self.detail = call.detail if isinstance(call, Bound | Series) else ""
        self.nbytes = call.nbytes if isinstance(call, Bound | Series) else w.nbytes
        # A tiny weight counts as a page, which is about what Python's objects around it take.
        count = max(1, math.ceil(rotation_bytes / max(self.nbytes, 4096)))
        if isinstance(call, Series):
            if count > call.most:
                raise Unsupported("one graph cannot hold enough copies of a weight of this size")
            self.series, self.count = replace(call, build=cache(call.build)), count
        elif isinstance(call, Bound):
            self.facts |= {"scalar": call.scalar, "loads": call.loads}
            only = call.placed and count == 1
            self.copies = [call] if only else [call.clone() for _ in range(count)]
        else:
            self.copies = [prepare(w.clone()) for _ in range(count)]

    def calls(self, given: Input) -> list[Call]:
        """A rotation, each call of which takes only x. The first has the tokens' own experts."""
        copies = [self.series.build(self._in_series(given))] if self.series else self.copies
        if given.routings is None:
            return copies
        routings = [given.routings] if self.series else given.routings.unbind()
        return [partial(copy, experts=ids) for copy in copies for ids in routings]

    def _in_series(self, given: Input) -> int:
        return 1 if self.series and len(given.x) >= self.series.single_from else self.count

    def products(self, given: Input) -> int:
        """In one of `calls`."""
        routings = 1 if given.routings is None else len(given.routings)
        return self._in_series(given) * self.series.repeats * routings if self.series else 1

    def results(self, inputs: Sequence[Input], n: int) -> Tensor:
        found = []
        for given in inputs:
            x, ids, most = given.x, given.routings, self.entry.contender.max_m
            if len(x) > most:
                raise Unsupported(f"takes M up to {most}")
            with refusing_triton() if self.guest and x.is_cpu else nullcontext():
                y = self.calls(given)[0](copy := x.clone())
            expected = (len(x), n) if ids is None else (*ids.shape[1:], n)
            if y.shape != expected or y.dtype != x.dtype:
                raise Wrong(f"gave {y.dtype} {list(y.shape)} for {x.dtype} {list(expected)}")
            if not torch.equal(copy, x):
                raise Wrong("changed its input")
            found.append(y.clone())
        return torch.cat(found)

    def lane(self, given: Input) -> Lane:
        first = self.series or self.copies[0]
        graph = not self.series and not getattr(first, "waits", False)
        if graph and self.guest and given.x.is_cuda:
            graph = not _synchronises(self.calls(given)[0], given.x)
        return Lane(self.calls(given), given.x, graph, getattr(first, "own_threads", True))

    def turn(self, lane: Lane) -> None:
        if not self.out:
            with self.guarded():
                lane.turn()

    def case(self, m: int, threads: int) -> Case:
        contender, fmt, dtype = self.entry.contender, self.entry.format, self.entry.dtype
        names = (contender.name, contender.ours, contender.activations, fmt.key, fmt.bits)
        status = self.out or ("timed", "")
        case = Case(*names, str(dtype).removeprefix("torch."), m, threads, *status)
        return replace(case, baseline=contender.baseline, guest=self.guest, **self.facts)


def _synchronises(call: Call, x: Tensor) -> bool:
    """Whether it waits for the GPU, as `w.dequantize()` does. No CUDA graph can hold that."""
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        call(x)
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode(before)
    return False
