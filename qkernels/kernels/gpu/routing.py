"""Which tokens and which matrix a program multiplies.

A *pair* is a token and one of its experts: a row of y. Without experts, it is a token.
"""

import triton
import triton.language as tl

from qkernels.kernels.gpu.configs import ROUTES
from qkernels.kernels.gpu.program import wait

PLAIN, GATHERED = (tl.constexpr(ROUTES.index(route)) for route in ("plain", "gathered"))


@triton.jit
def route(tile, slots, pairs_ptr, starts_ptr, M, E, T: tl.constexpr):
    """A tile's expert, which may be out of range, the pairs in `slots`, and which of those exist.

    Gathered, a tile is one pair, and `pairs_ptr` holds each pair's expert. Grouped, it holds the
    pairs in order of expert, and `starts_ptr` where those of experts 0 to E start.
    """
    if T.route == PLAIN:
        expert, pairs = 0, tile.to(tl.int64) * T.block_m + slots
        there = pairs < M
    elif T.route == GATHERED:
        expert, pairs = tl.load(pairs_ptr + tile).to(tl.int64), tile.to(tl.int64) + slots
        there = slots < 1
    else:
        # The experts that are too low count as expert -1, and those too high as expert E.
        experts = tl.arange(0, T.lanes) - 1
        starts = tl.load(starts_ptr + experts, (experts >= 0) & (experts <= E), 0)
        ends = tl.load(starts_ptr + experts + 1, experts < E, M)
        tiles = tl.where(experts <= E, tl.cdiv(ends - starts, T.block_m), 0)
        within = tile - (tl.cumsum(tiles, 0) - tiles)
        mine = (within >= 0) & (within < tiles)
        expert = tl.sum(tl.where(mine, experts, 0)).to(tl.int64)
        places = tl.sum(tl.where(mine, starts + within * T.block_m, 0)) + slots
        there = places < tl.sum(tl.where(mine, ends, 0))
        pairs = tl.load(pairs_ptr + places, there, 0).to(tl.int64)
    return expert, pairs, there


@triton.jit
def checked(expert, E, ROUTE: tl.constexpr):
    """An expert that can be read, and a factor for the result: NaN if that is a stand-in."""
    if ROUTE == PLAIN:
        return expert, 1.0
    else:
        known = (expert >= 0) & (expert < E)
        return tl.where(known, expert, 0), tl.where(known, 1.0, float("nan"))


@triton.jit
def _experts_at(ids_ptr, at, M, E):
    """Those out of range become -1 or E, and past the last pair comes one that nobody has."""
    ids = tl.minimum(tl.maximum(tl.load(ids_ptr + at, at < M), -1), E).to(tl.int32)
    return tl.where(at < M, ids, E + 1)


@triton.jit(do_not_specialize=["M", "E"], do_not_specialize_on_alignment=["ids_ptr"])
def sort_pairs(ids_ptr, pairs_ptr, starts_ptr, M, E, BLOCK: tl.constexpr, T: tl.constexpr):
    """What `route` reads. A program counts the pairs before one expert's, then lists its own."""
    expert, offs = tl.program_id(0) - 1, tl.arange(0, BLOCK)
    wait(T)
    before = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, M, BLOCK):
        before += (_experts_at(ids_ptr, first + offs, M, E) < expert).to(tl.int32)
    place = tl.sum(before)
    tl.store(starts_ptr + expert, place, expert >= 0)
    for first in range(0, M, BLOCK):
        mine = _experts_at(ids_ptr, first + offs, M, E) == expert
        counts = mine.to(tl.int32)
        tl.store(pairs_ptr + place + tl.cumsum(counts, 0) - 1, first + offs, mine)
        place += tl.sum(counts)
