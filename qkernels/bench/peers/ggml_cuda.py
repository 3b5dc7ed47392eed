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
from qkernels.bench.peers import ggml
from qkernels.bench.stopwatch import wait_for
from qkernels.weight import QuantizedWeight

REPEATS = 8
"""Passes over the copies in one graph, so that waiting for its end hardly counts."""
_MOST_COPIES = 2048


@cache
def _backend(device: torch.device) -> int:
    lib = ggml.library()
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
    def __init__(self, w: QuantizedWeight, blocks: Tensor, copies: int) -> None:
        self.lib, self.backend, (self.n, self.k) = ggml.library(), _backend(w.device), w.shape
        context, kind = self._context(copies), ggml.type_id(w.format, self.k)
        self.weights = [
            self.lib.ggml_new_tensor_2d(context, kind, self.k, self.n) for _ in range(copies)
        ]
        self.buffer = self.lib.ggml_backend_alloc_ctx_tensors(context, self.backend)
        if not self.buffer:
            raise MemoryError("ggml could not allocate the weights")
        weakref.finalize(self, self.lib.ggml_backend_buffer_free, self.buffer)
        for weight in self.weights:
            self.lib.ggml_backend_tensor_set(weight, blocks.data_ptr(), 0, blocks.nbytes)
        self.graphs: dict[int, tuple[Any, ...]] = {}

    def _context(self, tensors: int) -> int:
        context = self.lib.ggml_init(ggml.InitParams(2**20 + 1024 * tensors, None, True))
        weakref.finalize(self, self.lib.ggml_free, context)
        return int(context)

    def _graph(self, x: Tensor) -> tuple[Any, ...]:
        """Its input and its outputs lie in torch's memory."""
        lib, weights, y = self.lib, self.weights * REPEATS, x.new_empty(len(x), self.n)
        context = self._context(len(weights))
        source = lib.ggml_new_tensor_2d(context, ggml.F32, self.k, len(x))
        source.contents.buffer = self.buffer
        graph = lib.ggml_new_graph_custom(context, 2 * len(weights) + 2, False)
        for weight in weights:
            product = lib.ggml_mul_mat(context, weight, source)
            product.contents.buffer, product.contents.data = self.buffer, y.data_ptr()
            lib.ggml_build_forward_expand(graph, product)
        return source.contents, graph, y

    def __call__(self, x: Tensor) -> Tensor:
        if len(x) not in self.graphs:
            self.graphs[len(x)] = self._graph(x)
        (source, graph, y), x = self.graphs[len(x)], x.contiguous()
        source.data = x.data_ptr()
        wait_for(x)
        if status := self.lib.ggml_backend_graph_compute(self.backend, graph):
            raise RuntimeError(f"ggml_backend_graph_compute returned {status}")
        return y


def _prepare(w: QuantizedWeight) -> Series:
    ggml.type_id(w.format, w.shape[1])
    _backend(w.device)
    if w.global_scale is not None and w.global_scale != 1:
        raise Unsupported("a global scale would be a second kernel for ggml")
    blocks, version = w.to_ggml().cpu(), ggml.library().ggml_version().decode()
    return Series(
        partial(_Products, w, blocks), blocks.nbytes, _MOST_COPIES, f"ggml {version}", REPEATS
    )


CONTENDERS = [Contender("ggml-cuda", _prepare, "int8", (torch.float32,), ("cuda",))]
