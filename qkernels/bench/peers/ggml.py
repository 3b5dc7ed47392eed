"""llama.cpp's CPU kernels, through the ggml libraries that llama-cpp-python builds for this CPU."""

import ctypes
import weakref
from ctypes import POINTER, c_bool, c_char, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qkernels.bench.contender import Bound, Contender, Unsupported
from qkernels.codegen.isa import supported
from qkernels.codegen.threads import LAUNCHER
from qkernels.formats import Format
from qkernels.formats.ggml import BLOCKS, row_bytes, weights_in_block
from qkernels.weight import QuantizedWeight

F32 = 0
_REPACK_BUFFER_TYPE = "_Z35ggml_backend_cpu_repack_buffer_typev"
_FEATURES = ("avx2", "avx_vnni", "avx512", "avx512_vnni", "neon", "dotprod", "matmul_int8", "sve")


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),
        ("nb", c_size_t * 4),
        ("op", c_int),
        ("op_params", c_int32 * 16),
        ("flags", c_int32),
        ("src", c_void_p * 10),
        ("view_src", c_void_p),
        ("view_offs", c_size_t),
        ("data", c_void_p),
        ("name", c_char * 64),
        ("extra", c_void_p),
        ("padding", c_char * 8),
    )


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class _Plan(ctypes.Structure):
    _fields_ = (
        ("work_size", c_size_t),
        ("work_data", c_void_p),
        ("n_threads", c_int),
        ("threadpool", c_void_p),
        ("abort_callback", c_void_p),
        ("abort_callback_data", c_void_p),
        ("use_ref", c_bool),
    )


_T = POINTER(_Tensor)
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the parameters
    "ggml_version": (c_char_p,),
    "ggml_init": (c_void_p, InitParams),
    "ggml_free": (None, c_void_p),
    "ggml_new_tensor_2d": (_T, c_void_p, c_int, c_int64, c_int64),
    "ggml_set_name": (_T, _T, c_char_p),
    "ggml_mul_mat": (_T, c_void_p, _T, _T),
    "ggml_scale_inplace": (_T, c_void_p, _T, ctypes.c_float),
    "ggml_new_graph_custom": (c_void_p, c_void_p, c_size_t, c_bool),
    "ggml_build_forward_expand": (None, c_void_p, _T),
    "ggml_graph_plan": (_Plan, c_void_p, c_int, c_void_p),
    "ggml_graph_compute": (c_int, c_void_p, POINTER(_Plan)),
    "ggml_backend_cpu_buffer_type": (c_void_p,),
    _REPACK_BUFFER_TYPE: (c_void_p,),
    "ggml_backend_alloc_ctx_tensors_from_buft": (c_void_p, c_void_p, c_void_p),
    "ggml_backend_cpu_init": (c_void_p,),
    "ggml_backend_alloc_ctx_tensors": (c_void_p, c_void_p, c_void_p),
    "ggml_backend_graph_compute": (c_int, c_void_p, c_void_p),
    "ggml_backend_buffer_free": (None, c_void_p),
    "ggml_backend_tensor_set": (None, _T, c_void_p, c_size_t, c_size_t),
    "ggml_quantize_chunk": (c_size_t, c_int, c_void_p, c_void_p, *[c_int64] * 3, c_void_p),
    "ggml_log_set": (None, c_void_p, c_void_p),
}
_QUIET = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)(lambda *_: None)


@cache
def library() -> ctypes.CDLL:
    spec = find_spec("llama_cpp")
    found = sorted(Path(spec.origin).parent.glob("lib/*ggml-cpu.*")) if spec and spec.origin else []
    if not found:
        raise Unsupported("llama-cpp-python is not installed; `make peers` builds it")
    try:
        lib = ctypes.CDLL(str(found[0]))
        for name, (result, *parameters) in _SIGNATURES.items():
            getattr(lib, name).restype, getattr(lib, name).argtypes = result, parameters
    except (OSError, AttributeError) as error:
        raise Unsupported("this build of ggml does not load; `make peers` rebuilds it") from error
    lib.ggml_log_set(_QUIET, None)
    lib.ggml_cpu_init()
    return lib


def type_id(fmt: Format, k: int) -> int:
    if fmt.key not in BLOCKS:
        raise Unsupported("ggml has no such type")
    if k % weights_in_block(fmt):
        raise Unsupported(f"ggml's {fmt} needs K to be a multiple of {weights_in_block(fmt)}")
    return BLOCKS[fmt.key].type_id


def quantize_blocks(dense: Tensor, fmt: Format) -> Tensor:
    """ggml's own quantizer: [N, K] to uint8 [N, bytes per row]."""
    dense, (n, k) = dense.float().contiguous(), dense.shape
    kind = type_id(fmt, k)
    blocks = torch.empty(n, row_bytes(fmt, k), dtype=torch.uint8)
    library().ggml_quantize_chunk(kind, dense.data_ptr(), blocks.data_ptr(), 0, n, k, None)
    return blocks


class _Product:
    """A graph for each M and thread count, run over whichever copy of the blocks is given.

    As in llama.cpp, the plan, its scratch memory and the output are made once, outside the time.
    So the next call with the same M overwrites the result.
    """

    def __init__(self, w: QuantizedWeight) -> None:
        self.lib, (self.n, self.k) = library(), w.shape
        kind, self.scale = type_id(w.format, self.k), w.global_scale
        self.context = self.lib.ggml_init(InitParams(2**20, None, True))
        weakref.finalize(self, self.lib.ggml_free, self.context)
        self.weight = self.lib.ggml_new_tensor_2d(self.context, kind, self.k, self.n)
        self.fields = self.lib.ggml_set_name(self.weight, b"weight").contents
        if self.fields.name != b"weight":
            raise Unsupported("this version of ggml lays out its tensors in an unknown way")
        self.graphs: dict[tuple[torch.Size, int], tuple[Any, ...]] = {}

    def load(self, blocks: Tensor, repack: bool) -> Tensor:
        """The blocks as ggml keeps them."""
        lib = self.lib
        kind = getattr(lib, _REPACK_BUFFER_TYPE if repack else "ggml_backend_cpu_buffer_type")()
        buffer = lib.ggml_backend_alloc_ctx_tensors_from_buft(self.context, kind)
        if not buffer:
            raise MemoryError("ggml could not allocate the weight")
        weakref.finalize(self, lib.ggml_backend_buffer_free, buffer)
        if repack and not self.fields.extra:
            raise Unsupported("ggml has no repacked layout for this type and N on this CPU")
        lib.ggml_backend_tensor_set(self.weight, blocks.data_ptr(), 0, blocks.nbytes)
        ctypes.memmove(blocks.data_ptr(), self.fields.data, blocks.nbytes)
        return blocks

    def _graph(self, shape: torch.Size, threads: int) -> tuple[Any, ...]:
        lib = self.lib
        x = lib.ggml_new_tensor_2d(self.context, F32, self.k, shape[:-1].numel())
        product = inner = lib.ggml_mul_mat(self.context, self.weight, x)
        if self.scale is not None and self.scale != 1:  # llama.cpp too has a second node for it
            product = lib.ggml_scale_inplace(self.context, inner, self.scale.item())
        graph = lib.ggml_new_graph_custom(self.context, 8, False)
        lib.ggml_build_forward_expand(graph, product)
        plan = lib.ggml_graph_plan(graph, threads, None)
        work, y = torch.empty(plan.work_size, dtype=torch.uint8), torch.empty(*shape[:-1], self.n)
        plan.work_data = work.data_ptr()
        product.contents.data = inner.contents.data = y.data_ptr()
        return x.contents, graph, ctypes.pointer(plan), y, work

    def __call__(self, x: Tensor, blocks: Tensor) -> Tensor:
        key = x.shape, torch.get_num_threads()
        if key not in self.graphs:
            self.graphs[key] = self._graph(*key)
        source, graph, plan, y, _ = self.graphs[key]
        x = x.contiguous()
        source.data, self.fields.data = x.data_ptr(), blocks.data_ptr()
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
    blocks = product.load(w.to_ggml(unscaled=True), repack)
    pool = ctypes.cast(getattr(lib, "GOMP_parallel", 0), c_void_p).value
    return Bound(product, (blocks,), detail, _is_scalar(w.format, features), pool != LAUNCHER)


CONTENDERS = [
    Contender(name, partial(_prepare, repack=repack), "int8", (torch.float32,), ("cpu",))
    for name, repack in (("ggml", False), ("ggml-repack", True))
]
