"""llama.cpp's CPU kernels."""

import ctypes
import weakref
from ctypes import c_void_p
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qkernels.bench.contender import Bound, Contender, Unsupported
from qkernels.bench.peers.common import ggml_blocks
from qkernels.bench.peers.ggml_graph import Context, indices, output
from qkernels.bench.peers.ggml_library import REPACK_BUFFER_TYPE, library
from qkernels.codegen.isa import supported
from qkernels.codegen.threads import LAUNCHER
from qkernels.formats import Format
from qkernels.kernels.layout import allocate
from qkernels.weight import QuantizedWeight

_FEATURES = ("avx2", "avx_vnni", "avx512", "avx512_vnni", "neon", "dotprod", "matmul_int8", "sve")


class _Product:
    """A graph for each M and thread count, run over whichever copy of the blocks is given.

    As in llama.cpp, the plan, its scratch memory and the output are made once, outside the time.
    So the next call with the same M overwrites the result.
    """

    def __init__(self, w: QuantizedWeight) -> None:
        self.lib, self.n, self.scale, self.context = (
            library(),
            w.shape[-2],
            w.global_scale,
            Context(),
        )
        self.weight = self.context.weight(w)
        self.fields = self.weight.contents
        self.graphs: dict[tuple[torch.Size, int], tuple[Any, ...]] = {}
        self.routings: dict[int, tuple[Tensor, Tensor]] = {}

    def load(self, blocks: Tensor, repack: bool) -> Tensor:
        """The blocks as ggml keeps them. Its buffer only says which way that is."""
        lib = self.lib
        kind = getattr(lib, REPACK_BUFFER_TYPE if repack else "ggml_backend_cpu_buffer_type")()
        self.fields.buffer = buffer = lib.ggml_backend_buft_alloc_buffer(kind, 64)
        weakref.finalize(self, lib.ggml_backend_buffer_free, buffer)
        lib.ggml_backend_buffer_init_tensor(buffer, self.weight)
        if not repack:
            return blocks
        if not self.fields.extra:
            raise Unsupported("ggml has no repacked layout for this type and N on this CPU")
        repacked = allocate(blocks.shape, blocks.device)
        self.fields.data = repacked.data_ptr()
        lib.ggml_backend_tensor_set(self.weight, blocks.data_ptr(), 0, blocks.nbytes)
        return repacked

    def _graph(self, x: Tensor, experts: Tensor | None, threads: int) -> tuple[Any, ...]:
        context, y = Context(), output(x, experts, self.n)
        source = context.source(x, experts is not None)
        ids = None if experts is None else context.over(indices(experts, self.routings))
        graph = context.graph([context.product(self.weight, source, ids, self.scale, y)])
        plan = self.lib.ggml_graph_plan(graph, threads, None)
        context.kept.append(work := torch.empty(plan.work_size, dtype=torch.uint8))
        plan.work_data = work.data_ptr()
        return source.contents, ids and ids.contents, graph, ctypes.pointer(plan), y, context

    def __call__(self, x: Tensor, blocks: Tensor, experts: Tensor | None = None) -> Tensor:
        key, x = (x.shape, torch.get_num_threads()), x.contiguous()
        if key not in self.graphs:
            self.graphs[key] = self._graph(x, experts, key[1])
        source, ids, graph, plan, y, _ = self.graphs[key]
        source.data, self.fields.data = x.data_ptr(), blocks.data_ptr()
        if experts is not None:
            ids.data = indices(experts, self.routings).data_ptr()
        if status := self.lib.ggml_graph_compute(graph, plan):
            raise RuntimeError(f"ggml_graph_compute returned {status}")
        result: Tensor = y
        return result


def _is_scalar(fmt: Format, features: list[str]) -> bool:
    """Whether ggml was built below this CPU, or has no vector code for this type on it.

    Where an architecture lacks a kernel, ggml's portable one takes its name and loses "_generic".
    """
    name = fmt.name.replace("_k", "_K")
    portable = [f"ggml_vec_dot_{name}_{other}_generic" for other in ("q8_0", "q8_1", "q8_K")]
    below = "avx2" not in features and any(isa.name == "avx2" for isa in supported())
    return below or not features or not any(hasattr(library(), symbol) for symbol in portable)


def _prepare(w: QuantizedWeight, repack: bool) -> Bound:
    product, lib = _Product(w), library()
    features = [name for name in _FEATURES if getattr(lib, f"ggml_cpu_has_{name}")()]
    detail = f"ggml {lib.ggml_version().decode()}, {' '.join(features) or 'no vector extension'}"
    blocks = product.load(ggml_blocks(w), repack)
    pool = ctypes.cast(getattr(lib, "GOMP_parallel", 0), c_void_p).value
    return Bound(
        product, (blocks,), detail, _is_scalar(w.format, features), pool != LAUNCHER, placed=True
    )


CONTENDERS = [
    Contender(
        name, partial(_prepare, repack=repack), "int8", (torch.float32,), ("cpu",), stacks=True
    )
    for name, repack in (("ggml", False), ("ggml-repack", True))
]
