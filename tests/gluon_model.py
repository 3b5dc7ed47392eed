"""Runs the Hopper kernel's own source in Triton's interpreter, on a model of Hopper.

The warpgroups are threads that take turns in a random order. Copies and matrix instructions finish
at random later moments, and a buffer holds garbage while it is being filled. So a wait that is
missing gives a wrong result, and one too many a `Deadlock`. The barriers follow the PTX manual.
Layouts mean nothing here: the compiler checks those.
"""

import random
import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.runtime.interpreter import InterpretedFunction, TensorHandle, _get_np_dtype

from qkernels.kernels.gpu import hopper, threads

WARPGROUP = 128
TYPES = {torch.half: tl.float16, torch.bfloat16: tl.bfloat16, torch.int8: tl.int8}


class Deadlock(Exception):
    pass


def tensor(array, dtype):
    return tl.tensor(TensorHandle(np.array(array), dtype), tl.block_type(dtype, list(array.shape)))


class Shared:
    def __init__(self, array, dtype):
        self.array, self.dtype, self.shape = array, dtype, list(array.shape)

    def index(self, at):
        assert 0 <= at.__index__() < len(self.array)
        return Shared(self.array[at.__index__()], self.dtype)

    def slice(self, start, length, axis):
        part = (slice(None),) * axis + (slice(int(start), int(start) + int(length)),)
        return Shared(self.array[part], self.dtype)

    def permute(self, order):
        return Shared(self.array.transpose(order), self.dtype)

    def load(self, layout=None):
        return tensor(self.array, self.dtype)

    def spoil(self):
        self.array[...] = 0x7F


class Machine:
    def __init__(self, seed):
        self.random, self.barriers, self.pending = random.Random(seed), {}, []
        self.me = threading.local()

    # Taking turns

    def warp_specialize(self, partitions, warps, registers):
        self.back, faults = threading.Semaphore(0), []
        workers = [
            SimpleNamespace(go=threading.Semaphore(0), ready=lambda: True) for _ in partitions
        ]

        def work(worker, function, arguments):
            self.me.worker, self.me.copies = worker, []
            worker.go.acquire()
            try:
                function(*arguments)
                assert all(copy.done for copy in self.me.copies), "it ended before its copies"
            except BaseException as fault:
                faults.append(fault)
            workers.remove(worker)
            self.back.release()

        for worker, partition in zip(workers, partitions, strict=True):
            worker.speed = 10 ** self.random.uniform(-1, 1)
            threading.Thread(target=work, args=(worker, *partition), daemon=True).start()
        while workers and not faults:
            choices = [one for one in (*workers, *self.pending) if one.ready()]
            if not choices:
                raise Deadlock
            (chosen,) = self.random.choices(choices, [one.speed for one in choices])
            if hasattr(chosen, "go"):
                chosen.go.release()
                self.back.acquire()
            else:
                self.pending = [event for event in self.pending if event is not chosen]
                chosen.result, chosen.done = chosen.action(), True
        if faults:
            raise faults[0]

    def until(self, ready=lambda: True):
        self.me.worker.ready = ready
        self.back.release()
        self.me.worker.go.acquire()

    def later(self, action, after=()):
        event = SimpleNamespace(action=action, done=False, speed=10 ** self.random.uniform(-2, 1))
        event.ready = lambda: all(other.done for other in after)
        self.pending.append(event)
        return event

    # Barriers

    def state(self, barrier):
        return self.barriers[barrier.array.ctypes.data]

    def init(self, barrier, count):
        state = SimpleNamespace(count=int(count), left=int(count), bytes=0, phase=0)
        self.barriers[barrier.array.ctypes.data] = state

    def signal(self, barrier, arrivals=0, bytes=0):
        state = self.state(barrier)
        state.left, state.bytes = state.left - arrivals, state.bytes + bytes
        assert state.left >= 0, "more arrivals than the barrier counts"
        if state.left == state.bytes == 0:
            state.left, state.phase = state.count, state.phase + 1

    def arrive(self, barrier):
        self.signal(barrier, arrivals=1)
        self.until()

    def expect(self, barrier, bytes):
        self.signal(barrier, arrivals=1, bytes=bytes)

    def wait(self, barrier, parity):
        parity = parity.__index__()
        self.until(lambda: self.state(barrier).phase % 2 != parity)

    # Copies

    def copy_tile(self, x, at, barrier, target):
        (row, column), (rows, columns) = (one.__index__() for one in at), target.shape
        assert (row < len(x.array), column < x.array.shape[1]) == (True, True)

        def finish():
            tile = x.array[row : row + rows, column : column + columns]
            target.array[...] = 0
            target.array[: len(tile), : tile.shape[1]] = tile
            self.signal(barrier, bytes=-target.array.nbytes)

        target.spoil()
        self.later(finish)

    def copy_words(self, target, pointers, mask):
        read = pointers.handle.data if mask is None else pointers.handle.data[mask.handle.data]
        assert ((self.weight.start <= read) & (read < self.weight.stop)).all(), "out of bounds"
        words = tl.load(pointers) if mask is None else tl.load(pointers, mask, 0)
        target.spoil()
        self.me.copies.append(self.later(lambda: np.copyto(target.array, words.handle.data)))

    def arrive_after_copies(self, barrier, increment_count):
        """Each thread of the warpgroup arrives."""
        assert not increment_count
        self.me.copies = [copy for copy in self.me.copies if not copy.done]
        self.later(lambda: self.signal(barrier, arrivals=WARPGROUP), list(self.me.copies))

    def wait_for_copies(self, groups):
        copies = self.me.copies
        self.until(lambda: all(copy.done for copy in copies))

    # Tensor cores

    def mma(self, a, b, sums, use_acc=True, is_async=False):
        before = [] if isinstance(sums, tl.tensor) else [sums]

        def finish():
            start = before[0].result if before else sums
            return tl.dot(a, b.load(), start if use_acc else None, out_dtype=start.dtype)

        event = self.later(finish, before)
        return event if is_async else self.mma_wait(0, (event,))

    def mma_wait(self, outstanding, events):
        assert outstanding == 0
        self.until(lambda: all(event.done for event in events))
        return tuple(e.result for e in events) if len(events) > 1 else events[0].result


def allocate(dtype, shape, layout, value=None):
    shared = Shared(np.empty([int(size) for size in shape], _get_np_dtype(dtype)), dtype)
    shared.spoil() if value is None else np.copyto(shared.array, value.handle.data)
    return shared


def descriptor(x, tokens, columns):
    array = (x.view(torch.uint16) if x.dtype is torch.bfloat16 else x).numpy()
    block = SimpleNamespace(nbytes=tokens * columns * x.itemsize)
    return SimpleNamespace(array=array, dtype=TYPES[x.dtype], block_type=block, layout=None)


def halves(assembly, constraints, arguments, *_):
    assert assembly == "mov.b32 {$0, $1}, $2;"
    both = np.ascontiguousarray(arguments[0].handle.data).view("<i2")
    return tensor(both[..., 0::2], tl.int16), tensor(both[..., 1::2], tl.int16)


class Language(SimpleNamespace):
    """What Gluon shares with Triton is Triton's, as the interpreter has patched it."""

    def __getattr__(self, name):
        return getattr(tl if hasattr(tl, name) else gl, name)


@contextmanager
def on_a_model_of_hopper(data, seed=0):
    """For a plan that is made and called within it, on a weight with these bytes."""
    machine = Machine(seed)
    machine.weight = range(data.data_ptr(), data.data_ptr() + data.nbytes)
    language = Language(
        arange=lambda start, end, layout=None: tl.arange(start, end),
        full=lambda shape, value, dtype, layout: tl.full(shape, value, dtype),
        convert_layout=lambda t, layout, assert_trivial=False: t,
        set_auto_layout=lambda t, layout: t,
        static_range=lambda count: map(tl.constexpr, range(count)),
        allocate_shared_memory=allocate,
        warp_specialize=machine.warp_specialize,
    )
    replaced = {
        "gl": language,
        "range": lambda *ends: (tl.full((), i, tl.int32) for i in range(*ends)),
        "descriptor": descriptor,
        "mbarrier": SimpleNamespace(
            MBarrierLayout=lambda: None,
            **{name: getattr(machine, name) for name in ("init", "arrive", "expect", "wait")},
        ),
        "_copy_tile": machine.copy_tile,
        "_copy_words": machine.copy_words,
        "async_copy": SimpleNamespace(
            mbarrier_arrive=machine.arrive_after_copies,
            commit_group=lambda: None,
            wait_group=machine.wait_for_copies,
        ),
        "hopper": SimpleNamespace(
            warpgroup_mma=machine.mma,
            warpgroup_mma_wait=machine.mma_wait,
            fence_async_shared=lambda: None,
        ),
    }
    for name, value in vars(hopper).items():
        if isinstance(value, gluon._runtime.GluonJITFunction):
            replaced[name] = InterpretedFunction(value.fn)
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(hopper, create=True, **replaced))
        stack.enter_context(patch.object(threads, "gl", language))
        stack.enter_context(patch.object(tl, "inline_asm_elementwise", halves))
        yield machine
