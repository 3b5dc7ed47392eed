"""A product as nodes of a ggml graph, whose inputs and outputs lie in torch's memory."""

import weakref
from typing import Any

import torch
from torch import Tensor

from qkernels.bench.contender import Unsupported
from qkernels.bench.peers.ggml_library import F32, I32, InitParams, library, type_id
from qkernels.weight import QuantizedWeight


class Context:
    """Owns the descriptions of some tensors, and keeps alive what they point to."""

    def __init__(self, nodes: int = 1, buffer: int | None = None) -> None:
        self.lib, self.buffer, self.kept = library(), buffer, list[Tensor]()
        self.handle = self.lib.ggml_init(InitParams(2**16 + 4096 * nodes, None, True))
        weakref.finalize(self, self.lib.ggml_free, self.handle)

    def new(self, kind: int, shape: tuple[int, ...]) -> Any:
        return self.lib.ggml_new_tensor_3d(self.handle, kind, *(*shape[::-1], 1, 1)[:3])

    def weight(self, w: QuantizedWeight) -> Any:
        tensor = self.new(type_id(w.format, w.shape[-1]), w.shape)
        if self.lib.ggml_set_name(tensor, b"weight").contents.name != b"weight":
            raise Unsupported("this version of ggml lays out its tensors in an unknown way")
        return tensor

    def at(self, tensor: Any, memory: Tensor) -> Any:
        self.kept.append(memory)
        tensor.contents.data, tensor.contents.buffer = memory.data_ptr(), self.buffer
        return tensor

    def over(self, memory: Tensor) -> Any:
        return self.at(self.new(F32 if memory.is_floating_point() else I32, memory.shape), memory)

    def source(self, x: Tensor, stack: bool) -> Any:
        return self.over(x[:, None] if stack and x.ndim == 2 else x)

    def product(self, weight: Any, x: Any, ids: Any, scale: Tensor | None, y: Tensor) -> Any:
        """As in llama.cpp, a global scale is applied by further nodes."""
        lib, handle = self.lib, self.handle
        if ids is None:
            node = self.at(lib.ggml_mul_mat(handle, weight, x), y)
        else:
            node = self.at(lib.ggml_mul_mat_id(handle, weight, x, ids), y)
        if scale is None or scale.eq(1).all():
            return node
        if ids is None:
            return self.at(lib.ggml_scale_inplace(handle, node, scale.item()), y)
        scales = self.over(scale[:, None].repeat(len(y), 1, 1))
        own = self.at(lib.ggml_get_rows(handle, scales, ids), y.new_empty(y.shape[:2]))
        return self.at(lib.ggml_mul_inplace(handle, node, own), y)

    def graph(self, results: list[Any]) -> int:
        graph = self.lib.ggml_new_graph_custom(self.handle, 6 * len(results) + 2, False)
        for result in results:
            self.lib.ggml_build_forward_expand(graph, result)
        return int(graph)


def output(x: Tensor, experts: Tensor | None, n: int) -> Tensor:
    return x.new_empty(*(x.shape[:-1] if experts is None else experts.shape[-2:]), n)


def indices(experts: Tensor, made: dict[int, tuple[Tensor, Tensor]]) -> Tensor:
    """As int32, which is what llama.cpp's router gives. A routing is converted once."""
    if id(experts) not in made:
        made[id(experts)] = experts, experts.to(torch.int32).contiguous()
    return made[id(experts)][1]
