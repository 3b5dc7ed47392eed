"""Routing tables for Humming's indexed kernels, which come with none that a CUDA graph can hold.

They have the layout of vLLM's `moe_align_block_size`, and take one launch. A *pair* is a token and
one of its experts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit(do_not_specialize=["M"], do_not_specialize_on_alignment=["ids_ptr"])
def _sort(
    ids_ptr,
    pairs_ptr,
    owners_ptr,
    total_ptr,
    M,
    BLOCK_M: tl.constexpr,
    BINS: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program counts every expert's pairs, then lists those of its own."""
    expert, offs, bins = tl.program_id(0), tl.arange(0, CHUNK), tl.arange(0, BINS)
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
    counts = tl.zeros((BINS,), tl.int32)
    for first in range(0, M, CHUNK):
        there = first + offs < M
        counts += tl.histogram(tl.load(ids_ptr + first + offs, there, 0).to(tl.int32), BINS, there)
    padded = tl.cdiv(counts, BLOCK_M) * BLOCK_M
    place = tl.sum(tl.where(bins < expert, padded, 0))
    end = tl.sum(tl.where(bins <= expert, padded, 0))
    tl.store(total_ptr, end, expert == tl.num_programs(0) - 1)
    if place < end:
        for first in range(0, M, CHUNK):
            mine = tl.load(ids_ptr + first + offs, first + offs < M, -1) == expert
            places = place + tl.cumsum(mine.to(tl.int32), 0) - 1
            tl.store(pairs_ptr + places, first + offs, mine)
            tl.store(owners_ptr + places // BLOCK_M, expert, mine & (places % BLOCK_M == 0))
            place += tl.sum(mine.to(tl.int32))
        for first in range(place, end, CHUNK):
            tl.store(pairs_ptr + first + offs, M, first + offs < end)


def expert_blocks(
    experts: Tensor, count: int, block_m: int, pdl: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """The pairs in order of expert, the expert of each block of them, and the rows in use.

    Each of the `count` experts has whole blocks, filled up with the pair after the last one.
    """
    m = experts.numel()
    blocks = (m + min(m, count) * (block_m - 1)) // block_m
    pairs, owners, total = (
        experts.new_empty(size, dtype=torch.int32) for size in (blocks * block_m, blocks, 1)
    )
    bins, chunk = (
        max(32, 1 << (count - 1).bit_length()),
        min(max(128, 1 << (m - 1).bit_length()), 4096),
    )
    _sort[(count,)](
        *(experts.contiguous(), pairs, owners, total, m, block_m, bins, chunk, pdl),
        num_warps=max(4, chunk // 256),
        launch_pdl=pdl,
    )
    return pairs, owners, total
