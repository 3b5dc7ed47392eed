"""Parallel loops in generated code, on torch's own OpenMP pool: a second pool would fight it."""

import ctypes
import multiprocessing
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from qkernels.codegen.vector import (
    I32,
    I64,
    POINTER,
    VOID,
    Value,
    Variable,
    as_long_as,
    call,
    call_at,
    constant,
    emit,
    framed,
    function,
    loop,
    unframed,
    when,
)

# A look-up in torch's extension also searches the libraries that it links.
_gomp_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0)
LAUNCHER = ctypes.cast(_gomp_parallel, ctypes.c_void_p).value or 0
# GNU OpenMP hangs in a forked child, also in one that imports this only afterwards.
_forked = multiprocessing.parent_process() and multiprocessing.get_start_method(True) == "fork"
_usable = bool(LAUNCHER) and not _forked


def _leave_pool() -> None:
    global _usable
    _usable = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_pool)


def available_threads() -> int:
    return torch.get_num_threads() if _usable else 1


def _take(counter: Value, amount: Value | int) -> Value:
    return Value(emit().atomic_rmw("add", counter.ir, constant(I64, amount).ir, "monotonic"))


@contextmanager
def team(
    launcher: Value,
    threads: Value,
    count: Value,
    *shared: Value,
    least: Value | int = 1,
    most: int = 2**62,
) -> Iterator[tuple[Iterator[Value], Value, list[Value]]]:
    """Run the body on each worker. Gives (its indices below `count`, its number, `shared`).

    The body becomes a function of its own, so it may use only the values given to it here.
    Workers take runs of indices as they come free: a core that is slow or late holds up nobody.
    Runs shrink towards the end, so that all workers finish together. One has at least `least`
    indices, unless that would leave a worker without any, and else at most `most`.
    """
    shortest = ((count + threads - 1) // threads).min(least)
    captured = [constant(I64, 0), constant(I64, 0), count, threads, shortest, *shared]
    frame, module = framed(captured), emit().module
    name = module.get_unique_name("worker")
    with function(module, name, POINTER) as (state,):
        total, workers, fewest, *inside = unframed(state + 16, (v.type for v in captured[2:]))

        def indices() -> Iterator[Value]:
            end = Variable(constant(I64, 0))
            with as_long_as(lambda: end.value < total):
                left = (total - _take(state + 8, 0)).max(0)
                run = (left // (workers * 3 - 2)).min(most).max(fewest)
                first = _take(state + 8, run)
                end.value = first + run
                yield from loop(first, end.value.min(total))

        yield indices(), _take(state, 1), inside

    with when(threads < 2):
        call(name, I64, frame)
    with when(threads > 1):
        body = Value(emit().bitcast(module.globals[name], POINTER))
        call_at(launcher, VOID, body, frame, threads.to(I32), constant(I32, 0))


@contextmanager
def parallel(
    launcher: Value, threads: Value, count: Value, *shared: Value, most: int = 2**62
) -> Iterator[tuple[Value, ...]]:
    """As `team`, with a body for each index. Gives (index, *shared)."""
    with team(launcher, threads, count, *shared, most=most) as (indices, _, inside):
        for index in indices:
            yield index, *inside
