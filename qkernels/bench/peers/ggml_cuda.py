"""llama.cpp's CUDA kernels, if llama-cpp-python was built with them.

ggml has a stream and CUDA graphs of its own, so its products are timed as one graph of many.
"""

import ctypes
import weakref
from ctypes import c_void_p
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qkernels.bench.contender import Contender, Series, Unsupported
from qkernels.bench.peers.common import ggml_blocks
from qkernels.bench.peers.ggml_graph import Context, indices, output
from qkernels.bench.peers.ggml_library import library, type_id
from qkernels.bench.stopwatch import wait_for
from qkernels.weight import QuantizedWeight

REPEATS = 8
"""Passes over the copies in one graph, so that waiting for its end hardly counts."""
_MOST_COPIES = 2048


@cache
def _backend(device: torch.device) -> int:
    lib = library()
    if device.type == "cpu":  # the same graphs, which is how they are tested without a GPU
        return int(lib.ggml_backend_cpu_init())
    found = sorted(Path(lib._name).parent.glob("*ggml-cuda.*"))
    if not found:
        raise Unsupported("llama.cpp was built without CUDA: CMAKE_ARGS=-DGGML_CUDA=on make peers")
    start = ctypes.CDLL(str(found[0])).ggml_backend_cuda_init
    start.restype = c_void_p
    if not (backend := start(device.index or 0)):
        raise Unsupported("ggml's CUDA backend does not start")
    return int(backend)


class _Products:
    def __init__(self, w: QuantizedWeight, blocks: Tensor, repeats: int, copies: int) -> None:
        self.lib, self.backend, self.context = library(), _backend(w.device), Context(copies)
        self.n, self.scale = w.shape[-2], w.global_scale
        weights = [self.context.weight(w) for _ in range(copies)]
        self.buffer = self.lib.ggml_backend_alloc_ctx_tensors(self.context.handle, self.backend)
        if not self.buffer:
            raise MemoryError("ggml could not allocate the weights")
        weakref.finalize(self, self.lib.ggml_backend_buffer_free, self.buffer)
        for weight in weights:
            self.lib.ggml_backend_tensor_set(weight, blocks.data_ptr(), 0, blocks.nbytes)
        self.weights = weights * repeats
        self.graphs: dict[tuple[int, int], tuple[Any, ...]] = {}
        self.routings: dict[int, tuple[Tensor, Tensor]] = {}

    def _graph(self, x: Tensor, experts: Tensor | None) -> tuple[Any, ...]:
        routings = [None] if experts is None else indices(experts, self.routings).unbind()[::-1]
        context = Context(len(self.weights) * len(routings), self.buffer)
        source, y = context.source(x, experts is not None), output(x, experts, self.n)
        every = [None if ids is None else context.over(ids.clone()) for ids in routings]
        products = [
            context.product(w, source, ids, self.scale, y) for w in self.weights for ids in every
        ]
        return source.contents, context.graph(products), y, context

    def __call__(self, x: Tensor, experts: Tensor | None = None) -> Tensor:
        key, x = (len(x), id(experts)), x.contiguous()
        if key not in self.graphs:
            self.graphs[key] = self._graph(x, experts)
        source, graph, y, _ = self.graphs[key]
        source.data = x.data_ptr()
        wait_for(x)
        if status := self.lib.ggml_backend_graph_compute(self.backend, graph):
            raise RuntimeError(f"ggml_backend_graph_compute returned {status}")
        return y


def _prepare(w: QuantizedWeight) -> Series:
    type_id(w.format, w.shape[-1])
    _backend(w.device)
    blocks, version = ggml_blocks(w).cpu(), library().ggml_version().decode()
    repeats = REPEATS if len(w.shape) == 2 else 2
    build = partial(_Products, w, blocks, repeats)
    return Series(build, blocks.nbytes, _MOST_COPIES, f"ggml {version}", repeats)


CONTENDERS = [Contender("ggml-cuda", _prepare, "int8", (torch.float32,), ("cuda",), stacks=True)]
