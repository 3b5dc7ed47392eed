"""A kernel that does nothing but read: torch's own sum and copy are slower than a good matmul."""

import triton
import triton.language as tl
from torch import Tensor

_WORDS = 4096


@triton.jit
def _sum(words_ptr, totals_ptr, WORDS: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * WORDS + tl.arange(0, WORDS)
    tl.store(totals_ptr + tl.program_id(0), tl.sum(tl.load(words_ptr + at)))


def read(words: Tensor) -> Tensor:
    """The sum of each 4096 of some int32."""
    totals = words.new_empty(len(words) // _WORDS)
    _sum[len(totals),](words, totals, _WORDS)
    return totals
