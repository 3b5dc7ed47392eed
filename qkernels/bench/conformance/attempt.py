"""One problem through one kernel, with its inputs and its output between guards."""

import time
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from qkernels.bench.check import Reference, Wrong
from qkernels.bench.conformance.draws import Problem
from qkernels.bench.conformance.hazards import CHANGED, OUTSIDE
from qkernels.bench.conformance.judging import Expected
from qkernels.bench.contender import Contender, Unsupported
from qkernels.bench.stopwatch import wait_for
from qkernels.privacy import without_folders

RAISED, MISSHAPEN, WRONG, UNSTABLE = "raised", "misshapen", "wrong", "unstable"
_GUARD_ROWS = 256
"""More than a tile overshoots by, so that a stray access lands in a guard and harms nothing."""
_POOL = {"exact": 1024, "int8": 4096, "int8-token": 4096}
"""Activations. With fewer, or under 1024 outputs, a sound kernel may miss a bound by chance."""


@dataclass(frozen=True)
class Fault:
    kind: str
    reason: str
    excess: Tensor | None = None
    """[tokens or pairs, N]: above 1 where an output is wrong."""
    y: Tensor | None = None
    expected: Tensor | None = None


class _Guarded:
    """A tensor amid NaNs: reading them spoils the result, and writing over them shows."""

    def __init__(
        self, like: Tensor, rows: int, strides: tuple[int, ...] | None = None, offset: int = 0
    ) -> None:
        strides = strides or torch.empty(like.shape, device="meta").stride()
        reach = 1 + sum(
            max(0, size - 1) * step for size, step in zip(like.shape, strides, strict=True)
        )
        self._margin = rows * 64 * -(-like.shape[-1] // 64)
        self._memory = like.new_full((2 * self._margin + reach + offset,), torch.nan)
        self.tensor = self._memory.as_strided(like.shape, strides, self._margin + offset)

    def bits(self) -> Tensor:
        return self._memory.view(torch.uint8).clone()


class _Output(_Guarded):
    def __init__(self, like: Tensor, rows: int) -> None:
        super().__init__(like, rows)
        self._memory.view(torch.uint8).fill_(255)  # another NaN than a kernel could get from x

    def spoilt(self) -> int:
        """How many numbers of the guards were written."""
        written = self._memory.view(torch.uint8).view(len(self._memory), -1).ne(255).any(1)
        return int(written.sum() - written[self._margin :][: self.tensor.numel()].sum())


def _where(wrong: Tensor, routed: bool) -> str:
    def extent(name: str, hit: Tensor) -> str:
        first, last = hit.nonzero().flatten()[[0, -1]].tolist()
        return f"{name} {first}" if first == last else f"{name}s {first} to {last}"

    places = extent("pair" if routed else "token", wrong.any(1)), extent("column", wrong.any(0))
    return f"{int(wrong.sum())} of {wrong.numel()} outputs ({', '.join(places)})"


class Attempt:
    """`faults` has at most one of each kind."""

    def __init__(
        self, contender: Contender, problem: Problem, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.contender, self.problem, self.device = contender, problem, device
        self.x, self.faults, self.seconds = problem.x.to(dtype), list[Fault](), 0.0
        try:
            first, *others = self._results()
        except Unsupported:
            raise
        except Wrong as error:
            self.faults.append(Fault(MISSHAPEN, str(error)))
        except Exception as error:
            self.faults.append(
                Fault(RAISED, without_folders(f"raised {type(error).__name__}: {error}"))
            )
        else:
            self._judge(first)
            self._compare(first, others)

    def _results(self) -> list[Tensor]:
        problem, contender, dtype = self.problem, self.contender, self.x.dtype
        rows = 0 if problem.corner else _GUARD_ROWS
        x = _Guarded(self.x.to(self.device), rows, problem.strides, problem.offset)
        expanded = problem.strides and not problem.strides[0]
        (x.tensor[:1] if expanded else x.tensor).copy_(self.x[:1] if expanded else self.x)
        w = problem.w.to(self.device)
        w, routing = w if problem.corner else w.clone(), {}
        if problem.experts is not None:
            routing = {"experts": problem.experts.to(self.device, copy=True)}
        shape = (*(routing["experts"].shape if routing else [len(self.x)]), w.shape[-2])
        inputs = {"x": x.bits} | {name: ids.clone for name, ids in routing.items()}
        inputs |= {} if problem.corner else {"w": w.data.clone}
        before, results = {name: read() for name, read in inputs.items()}, []

        start = time.perf_counter()
        call = partial(contender.prepared(w, dtype), x.tensor, **routing)
        for _ in range(problem.calls):
            out = _Output(x.tensor.new_empty(()).expand(shape), rows) if contender.out else None
            y = call(out=out.tensor) if out else call()
            wait_for(x.tensor)
            if not isinstance(y, Tensor) or (y.shape, y.dtype) != (shape, dtype):
                got = f"{y.dtype} {list(y.shape)}" if isinstance(y, Tensor) else type(y).__name__
                raise Wrong(f"gave {got} for {dtype} {list(shape)}")
            if problem.corner:
                y = y.flatten(0, -2)[-len(problem.corner.x) :, -problem.corner.w.shape[0] :]
            results.append(y.detach().to("cpu", copy=True))
            if out and not self.faults and (count := out.spoilt()):
                self.faults.append(Fault(OUTSIDE, f"wrote {count} numbers outside its output"))
        self.seconds = (time.perf_counter() - start) / problem.calls
        if changed := [
            name for name, read in inputs.items() if not torch.equal(read(), before[name])
        ]:
            self.faults.append(Fault(CHANGED, f"changed {' and '.join(changed)}"))
        return results

    def _judge(self, y: Tensor) -> None:
        problem, activations = self.problem.corner or self.problem, self.contender.activations
        x = problem.x.to(y.dtype)
        expected = Expected.of(x, problem.w, problem.experts, activations)
        expected = replace(expected, room=expected.room + problem.negligible)
        if y.numel() and not expected.room.isfinite().any() and expected.y.isfinite().all():
            raise Unsupported(f"{y.dtype} cannot hold these weights or their results")
        excess, flat = expected.excess(y), y.flatten(0, -2)
        fault = Fault(WRONG, "", excess, flat, expected.y)
        if (wrong := excess > 1).any():
            at = divmod(int(excess.argmax()), excess.shape[1])
            worst = f"[{at[0]}, {at[1]}] is {flat[at]:.6g}, not {expected.y[at]:.6g}"
            where = _where(wrong, problem.experts is not None)
            self.faults.append(replace(fault, reason=f"wrong in {where}: {worst}"))
        elif problem.pooled and y.numel() >= 1024 and x.numel() >= _POOL[activations]:
            try:
                Reference.of(x, problem.w, problem.experts).judge(y, activations)
            except Wrong as error:
                self.faults.append(replace(fault, reason=str(error)))

    def _compare(self, first: Tensor, others: list[Tensor]) -> None:
        for number, y in enumerate(others, 2):
            bits = (t.flatten(0, -2).float().view(torch.int32) for t in (first, y))
            if (differ := torch.ne(*bits)).any():
                where = _where(differ, self.problem.experts is not None)
                reason = f"call {number} differs from the first in {where}"
                self.faults.append(Fault(UNSTABLE, reason, differ * 2.0, y, first))
                return
