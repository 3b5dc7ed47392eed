"""Runs the PTX that Triton emits on a CPU, to check what the compiler made of a kernel.

The interpreter runs a kernel's source, and so cannot see a wrong layout, descriptor or pipeline,
or a fault of the compiler. This follows the PTX manual, for the instructions that our kernels use.
Every access must be aligned and within a tensor. `cp.async` lands only when it is waited for; TMA
and `wgmma` finish at once. It knows nothing of speed, or of what the assembler does afterwards.
"""

import random
from types import SimpleNamespace

import numpy as np

from ptx.memory import GARBAGE, Global
from ptx.syntax import parse
from ptx.warp import Warp


def launch(text, shared_bytes, grid, values, tensors, tma=None):
    """`tma` is the tensor of the kernel's one descriptor, and the rows of its tile."""
    program, order = parse(text), random.Random(0)
    assert len(program.parameters) == len(values) + 2  # Triton adds two for scratch memory
    for y, x in np.ndindex(grid[1], grid[0]):
        named = {"%ctaid.x": x, "%ctaid.y": y, "%nctaid.x": grid[0], "%nctaid.y": grid[1]}
        block = SimpleNamespace(
            program=program,
            named=named | {"global_smem": 0} | dict(zip(program.parameters, values, strict=False)),
            memory=Global(tensors),
            shared=np.full(shared_bytes, GARBAGE, np.uint8),
            tma=tma,
            barriers={},
            mbarriers={},
        )
        _run([Warp(block, number).run() for number in range(program.threads // 32)], order)


def _run(warps, order):
    """A warp runs to its next wait or branch, and yields whether it got anywhere."""
    stalls = 0
    while warps:
        order.shuffle(warps)
        stalls += 1
        for warp in list(warps):
            moved = next(warp, None)
            if moved is None:
                warps.remove(warp)
            if moved is not False:
                stalls = 0
        assert stalls < 3, "the warps wait for each other"
