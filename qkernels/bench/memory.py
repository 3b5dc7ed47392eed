"""The most memory that one call holds at once."""

import os
from itertools import accumulate

from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from qkernels.bench.contender import Call


def peak_bytes(call: Call, x: Tensor) -> int:
    """Of what it takes from torch's allocators, its result included."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces itself
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as seen:
        call(x)
    events = [e for e in seen.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(
        accumulate((e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())), initial=0)
    )
