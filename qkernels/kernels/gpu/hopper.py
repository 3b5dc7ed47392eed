"""The kernel for 64 tokens and up on Hopper, in Gluon: Triton's dialect with explicit pipelines.

One program stays on each multiprocessor, and takes items of work in turn. It has three warpgroups:

- One fills a ring of buffers in shared memory: with tiles of x by TMA, and with the words of the
  weights that each thread of the others will need.
- The others each take half of the tile's rows. They unpack those words in registers, while the
  tensor cores multiply what was unpacked before.

Each slot of the ring has two barriers: `full` when all has arrived, and `empty` when both
warpgroups are done with it.

With int8 tokens, which `int8_token.round_tokens` wrote, the weights are rotated and rounded here as
`int8_token.round_weights` would, and never written to memory.
"""

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from qkernels.kernels.gpu import fetch, int8_token, program, unpack
from qkernels.kernels.gpu.threads import layout, own

PIECE = tl.constexpr(64)
"""The rows and the columns that a warpgroup unpacks at a time."""
_STORED = tl.constexpr(128)
"""The most tokens that there are registers to store at a time."""
_ROWS = tl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_LOADERS = tl.constexpr(128)
_WORDS = tl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [2, 3, 1, 0]))
"""A thread's words lie side by side, and then come those of the next thread."""

_copy_tile, _copy_words = (  # Triton 3.9 renamed both
    getattr(module, "async_load", module.async_copy_global_to_shared)
    for module in (tma, async_copy)
)


def descriptor(x: Tensor, tokens: int, columns: int) -> TensorDescriptor:
    """What TMA needs to copy tiles of x. Past its last token or column, it writes zeros."""
    layout = gl.NVMMASharedLayout(128, 8 * x.element_size(), 2)
    return TensorDescriptor.from_tensor(x, [tokens, columns], layout)


@gluon.jit
def _copy(words, slot, piece, w, first, k, F: tl.constexpr, T: tl.constexpr):
    """Starts to copy a piece's words. The pieces of a tile count down its rows first."""
    DOWN: tl.constexpr = T.block_n // PIECE
    found = fetch.addresses(w, first + piece % DOWN * PIECE, k + piece // DOWN * PIECE, F, T)
    for i in gl.static_range(len(found)):
        target = words[i].index(slot * (DOWN * T.block_k // PIECE) + piece)
        _copy_words(target, found[i][0], None if T.even else found[i][1])


@gluon.jit
def _load(x, ring, w, work, F: tl.constexpr, T: tl.constexpr):
    tokens, words, full, empty = ring
    items, tiles, whole = work
    PIECES: tl.constexpr = T.block_n * T.block_k // (PIECE * PIECE)
    # Unrolled, the loop over pieces is shorter, but keeps more addresses than these have room for.
    ROLLED: tl.constexpr = x.dtype == gl.int8 or (F.group < 32 and len(F.planes) > 4)
    count = 0
    for item in range(gl.program_id(0), items, gl.num_programs(0)):
        tile, first, start, end, _ = program.assigned(item, tiles, whole, w[3], T)
        for k in range(start, end, T.block_k):
            slot = count % T.stages
            # A new barrier lets a wait for its odd phase pass, so the first lap does not wait.
            mbarrier.wait(empty.index(slot), count // T.stages & 1 ^ 1)
            mbarrier.expect(full.index(slot), x.block_type.nbytes)
            at = [tile * T.block_m, k]
            _copy_tile(x, at, full.index(slot), tokens.index(slot))
            for half in range(2 + unpack.nothing(w) * ROLLED):
                for piece in gl.static_range(PIECES // 2):
                    _copy(words, slot, half * (PIECES // 2) + piece, w, first, k, F, T)
            async_copy.mbarrier_arrive(full.index(slot), increment_count=False)
            count += 1
    async_copy.commit_group()
    async_copy.wait_group(0)  # a warp may not end while its copies run


@gluon.constexpr_function
def _sums_layout(tokens, bits):
    """Triton 3.6 aborts on an int8 instruction of 256 tokens."""
    shape = [16, min(tokens, 16 * bits), 256 // bits]
    return gl.NVMMADistributedLayout([3, 0], [4, 1], shape)


@gluon.jit
def _as_operand(a, SUMS: tl.constexpr):
    LAYOUT: tl.constexpr = gl.DotOperandLayout(0, SUMS, 32 // a.dtype.primitive_bitwidth)
    return gl.convert_layout(a, LAYOUT, assert_trivial=True)


@gluon.jit
def _row_steps(rounding, first, N):
    rows = first + gl.arange(0, PIECE, gl.SliceLayout(1, _sums_layout(PIECE, 16)))
    return int8_token.row_steps(rounding[1], rows, N)


@gluon.jit
def _rotated_and_rounded(a, matrix, over_steps):
    SUMS: tl.constexpr = _sums_layout(PIECE, 16)
    zeros = gl.full((PIECE, PIECE), 0, gl.float32, SUMS)
    rotated = hopper.warpgroup_mma(_as_operand(a, SUMS), matrix, zeros, use_acc=False)
    return int8_token.rounded(rotated, over_steps[:, None])


@gluon.jit
def _words(buffers, index, T: tl.constexpr):
    """What `fetch.tile` would give."""
    words = ()
    for i in gl.static_range(len(buffers)):
        words += (own(buffers[i].index(index).load(layout(buffers[i].shape[3], T.warps)), T),)
    return words


@gluon.jit
def _sums(ring, count, w, gain, rounding, first, steps, GROUP, F, T, KIND: tl.constexpr):
    """[row, token] for each piece of the warpgroup's rows, after so many `steps` along K."""
    tokens, words, full, empty = ring
    INT8: tl.constexpr = tokens.dtype == gl.int8
    SUMS: tl.constexpr = _sums_layout(T.block_m, tokens.dtype.primitive_bitwidth)
    DOWN: tl.constexpr = T.block_n // (2 * PIECE)
    ACROSS: tl.constexpr = T.block_k // PIECE
    sums = ()
    for _ in gl.static_range(DOWN):
        sums += (gl.full((PIECE, T.block_m), 0, gl.int32 if INT8 else gl.float32, SUMS),)
    if INT8:
        over_steps = 1 / _row_steps(rounding, first, w[2])

    # Were `count` only a bound of this loop, Triton 3.6 would take it for unused, and keep it at 0.
    for step in range(steps):
        slot = (count + step) % T.stages
        mbarrier.wait(full.index(slot), (count + step) // T.stages & 1)
        running = sums
        for i in gl.static_range(DOWN * ACROSS):
            piece = ((slot * ACROSS + i // DOWN) * 2 + GROUP) * DOWN + i % DOWN
            a = unpack.values(_words(words, piece, T), w, gain, F, T, KIND)
            if INT8:
                a = _rotated_and_rounded(a, rounding[2], over_steps)
            x = tokens.index(slot).slice(i // DOWN * PIECE, PIECE, 1).permute((1, 0))
            # Each piece of rows has its turn at the front.
            running = running[1:] + (
                hopper.warpgroup_mma(_as_operand(a, SUMS), x, running[0], is_async=True),
            )
        # Nothing runs on into the next step, which would overwrite the operands' registers.
        done = hopper.warpgroup_mma_wait(0, running)
        sums = done if DOWN > 1 else (done,)
        tl.debug_barrier()  # one thread arrives for the warpgroup, whose warps each waited alone
        mbarrier.arrive(empty.index(slot))
    return sums


@gluon.jit
def _store(sums, gain, rounding, out, token, row, part, whole, N, T: tl.constexpr):
    """Sums [row, token] go through shared memory, so that a thread has 8 neighbours of y."""
    y_ptr, parts_ptr, M = out
    y = gl.convert_layout(gl.permute(sums, (1, 0)), _ROWS)
    tokens = token + gl.arange(0, y.shape[0], gl.SliceLayout(1, _ROWS))
    if y.dtype == gl.int32:
        token_steps = gl.load(rounding[0] + tokens, tokens < M)
        row_steps = gl.convert_layout(_row_steps(rounding, row, N), gl.SliceLayout(0, _ROWS))
        y = int8_token.unscaled(y, token_steps[:, None], row_steps[None, :])
    program.finish(
        y_ptr, parts_ptr, y * gain, tokens.to(gl.int64), tokens < M, row, part, whole, M, N, T
    )


@gluon.jit
def _multiply(ring, w, line, rounding, out, work, GROUP: tl.constexpr, F, T):
    items, tiles, whole = work
    KIND: tl.constexpr = gl.bfloat16 if ring[0].dtype == gl.int8 else ring[0].dtype
    before, after = fetch.gains(line, F, KIND)
    count = 0
    for item in range(gl.program_id(0), items, gl.num_programs(0)):
        tile, first, start, end, part = program.assigned(item, tiles, whole, w[3], T)
        first += GROUP * T.block_n // 2
        steps = gl.cdiv(gl.maximum(end - start, 0), T.block_k)
        sums = _sums(ring, count, w, before, rounding, first, steps, GROUP, F, T, KIND)
        count += steps
        if T.block_m > _STORED:
            sums = gl.split(gl.permute(gl.reshape(sums[0], (PIECE, 2, _STORED)), (0, 2, 1)))
        for i in gl.static_range(len(sums)):
            token = tile * T.block_m + i * _STORED * (T.block_m > _STORED)
            row = first + i * PIECE * (T.block_m <= _STORED)
            _store(sums[i], after, rounding, out, token, row, part, whole, w[2], T)


@gluon.jit
def _buffers(COUNT: tl.constexpr, like):
    SHAPE: tl.constexpr = (COUNT, 1, like.shape[1], like.shape[2], like.shape[3])
    return gl.allocate_shared_memory(gl.int32, SHAPE, _WORDS)


@gluon.jit(do_not_specialize=["M", "items", "whole"])
def persistent(
    y_ptr,
    parts_ptr,
    w_ptr,
    steps_ptr,
    peaks_ptr,
    x,
    M,
    items,
    whole,
    N,
    K,
    F: tl.constexpr,
    T: tl.constexpr,
):
    """`x @ w.dequantize().T`, where x is a TMA descriptor."""
    w, line = fetch.locate(w_ptr, 0, N, K, F)
    tokens = gl.allocate_shared_memory(x.dtype, [T.stages, T.block_m, T.block_k], x.layout)
    PIECES: tl.constexpr = T.stages * T.block_n * T.block_k // (PIECE * PIECE)
    addresses, words = fetch.addresses(w, 0, 0, F, T), ()
    for i in gl.static_range(len(addresses)):
        words += (_buffers(PIECES, addresses[i][0]),)
    full = gl.allocate_shared_memory(gl.int64, [T.stages, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [T.stages, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(T.stages):
        mbarrier.init(full.index(slot), count=1 + _LOADERS)  # for x, and for each thread's copies
        mbarrier.init(empty.index(slot), count=2)
    rounding = (steps_ptr, peaks_ptr)
    if x.dtype == gl.int8:
        SHARED: tl.constexpr = gl.NVMMASharedLayout(128, 16, 2)
        matrix = gl.set_auto_layout(int8_token.hadamard(gl.bfloat16, T), _ROWS)
        rounding += (gl.allocate_shared_memory(gl.bfloat16, [PIECE, PIECE], SHARED, matrix),)
    hopper.fence_async_shared()
    program.wait(T)

    ring, out, work = (
        (tokens, words, full, empty),
        (y_ptr, parts_ptr, M),
        (items, gl.cdiv(M, T.block_m), whole),
    )
    gl.warp_specialize(
        [
            (_multiply, (ring, w, line, rounding, out, work, 0, F, T)),
            (_multiply, (ring, w, line, rounding, out, work, 1, F, T)),
            (_load, (x, ring, w, work, F, T)),
        ],
        [4, 4],
        [216, 72] if x.dtype == gl.int8 else [200, 104],
    )
