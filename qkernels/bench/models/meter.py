"""Where a generated token's time goes, from a clock around each matmul and each call of torch."""

from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import ExitStack
from time import perf_counter
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from qkernels.bench.models.harness import Course, generate

MATMULS, ATTENTION, OTHER = "matmuls", "attention", "other ops"


class _Meter(TorchFunctionMode):
    """Its own cost lies between the readings of the clock, and so is in no part."""

    def __init__(self) -> None:
        super().__init__()
        self.part, self.seconds = OTHER, defaultdict[str, float](float)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, start = kwargs or {}, perf_counter()
        result = func(*args, **kwargs)
        if getattr(func, "__name__", "") != "__get__":  # reading `.shape` is Python's time
            self.seconds[self.part] += perf_counter() - start
        return result

    def matmul(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            with torch._C.DisableTorchFunction():
                start = perf_counter()
                result = forward(*args, **kwargs)
                self.seconds[MATMULS] += perf_counter() - start
            return result

        return timed

    def attention(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def marked(*args: Any, **kwargs: Any) -> Any:
            before, self.part = self.part, ATTENTION
            result = forward(*args, **kwargs)
            self.part = before
            return result

        return marked


def split(model: Any, matmuls: Collection[nn.Module], course: Course) -> dict[str, float]:
    """Seconds a token, on a CPU. What these leave of an unwatched token's time is Python's.

    Attention is all that an attention module has torch do besides its projections.
    """
    meter, found = _Meter(), dict[str, float]()

    def each(token: int) -> None:
        if not token:
            meter.seconds.clear()
        found.update({p: meter.seconds[p] / course.tokens for p in (MATMULS, ATTENTION, OTHER)})

    with ExitStack() as stack:
        for module in model.modules():
            if module in matmuls or type(module).__name__.endswith("Attention"):
                wrap = meter.matmul if module in matmuls else meter.attention
                stack.enter_context(patch.dict(vars(module), forward=wrap(module.forward)))
        with meter:
            generate(model, course, each)
    return found
