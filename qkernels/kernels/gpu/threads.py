"""Tensors of four axes, whose last is the program's threads. The others are a thread's registers.

Triton works out by itself that such a tensor never leaves its thread. Gluon has to be told, and
these functions tell it, so that the same unpacking compiles in both. `T` is a `Tiling`.
"""

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl


@triton.constexpr_function
def layout(vector, warps):
    """`vector` neighbours along the third axis are loaded at once."""
    return gl.BlockedLayout([1, 1, vector, 1], [1, 1, 1, 32], [1, 1, 1, warps], [2, 3, 1, 0])


@triton.jit
def own(t, T: tl.constexpr, VECTOR: tl.constexpr = 1):
    """`t`, after a change of shape."""
    if T.gluon:
        t = gl.convert_layout(t, layout(VECTOR, T.warps), assert_trivial=True)
    return t


@triton.jit
def arange(LENGTH: tl.constexpr, T: tl.constexpr):
    """In Gluon, it takes the layout of the tensor that it meets."""
    return gl.arange(0, LENGTH) if T.gluon else tl.arange(0, LENGTH)


@triton.jit
def along(AXIS: tl.constexpr, LENGTH: tl.constexpr, T: tl.constexpr):
    """0 to LENGTH - 1, along one of the four axes."""
    index = arange(LENGTH, T)
    for axis in tl.static_range(4):
        if axis != AXIS:
            index = tl.expand_dims(index, axis)
    if T.gluon:
        index = gl.set_auto_layout(index, layout(1, T.warps))
    return index


@triton.jit
def position(T: tl.constexpr):
    """Each thread's lane, and its warp's first strip, half of a strip, and first column.

    A thread has `T.rows` rows of each of `T.strips` strips, and a quarter of `T.run` columns. With
    four rows, the warps share the tile's rows and each takes a run of K. With two, they share the
    run.
    """
    thread = along(3, 32 * T.warps, T)
    warp = thread // 32
    if T.rows == 4:
        return thread % 32, warp * 0, warp * 0, warp * T.run
    else:
        return thread % 32, warp // 2, warp % 2, warp * 0


@triton.jit
def repeated(t, TIMES: tl.constexpr, T: tl.constexpr):
    """[a, b, c, thread] to [a, b, c * TIMES, thread]"""
    OUTER: tl.constexpr = t.numel // t.shape[3]
    wide = own(tl.reshape(t, (1, OUTER, 1, t.shape[3])), T)
    wide = tl.broadcast_to(wide, (1, OUTER, TIMES, t.shape[3]))
    return own(tl.reshape(wide, (t.shape[0], t.shape[1], t.shape[2] * TIMES, t.shape[3])), T)


@triton.jit
def stretched(t, LENGTH: tl.constexpr, T: tl.constexpr):
    """[a, b, c, thread] to [a, LENGTH, c, thread]"""
    OUTER: tl.constexpr = t.shape[0] * t.shape[1]
    wide = own(tl.reshape(t, (OUTER, 1, t.shape[2], t.shape[3])), T)
    wide = tl.broadcast_to(wide, (OUTER, LENGTH // t.shape[1], t.shape[2], t.shape[3]))
    return own(tl.reshape(wide, (t.shape[0], LENGTH, t.shape[2], t.shape[3])), T)
