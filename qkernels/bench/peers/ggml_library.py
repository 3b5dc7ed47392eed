"""The ggml libraries that llama-cpp-python builds for this machine, through ctypes."""

import ctypes
from ctypes import POINTER, c_bool, c_char, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qkernels.bench.contender import Unsupported
from qkernels.formats import Format
from qkernels.formats.ggml import BLOCKS, row_bytes, weights_in_block

F32, I32 = 0, 26
REPACK_BUFFER_TYPE = "_Z35ggml_backend_cpu_repack_buffer_typev"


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
    "ggml_new_tensor_3d": (_T, c_void_p, c_int, *[c_int64] * 3),
    "ggml_set_name": (_T, _T, c_char_p),
    "ggml_mul_mat": (_T, c_void_p, _T, _T),
    "ggml_mul_mat_id": (_T, c_void_p, _T, _T, _T),
    "ggml_get_rows": (_T, c_void_p, _T, _T),
    "ggml_mul_inplace": (_T, c_void_p, _T, _T),
    "ggml_scale_inplace": (_T, c_void_p, _T, ctypes.c_float),
    "ggml_new_graph_custom": (c_void_p, c_void_p, c_size_t, c_bool),
    "ggml_build_forward_expand": (None, c_void_p, _T),
    "ggml_graph_plan": (_Plan, c_void_p, c_int, c_void_p),
    "ggml_graph_compute": (c_int, c_void_p, POINTER(_Plan)),
    "ggml_backend_cpu_buffer_type": (c_void_p,),
    REPACK_BUFFER_TYPE: (c_void_p,),
    "ggml_backend_buft_alloc_buffer": (c_void_p, c_void_p, c_size_t),
    "ggml_backend_buffer_init_tensor": (c_int, c_void_p, _T),
    "ggml_backend_cpu_init": (c_void_p,),
    "ggml_backend_alloc_ctx_tensors": (c_void_p, c_void_p, c_void_p),
    "ggml_backend_graph_compute": (c_int, c_void_p, c_void_p),
    "ggml_backend_buffer_free": (None, c_void_p),
    "ggml_backend_tensor_set": (None, _T, c_void_p, c_size_t, c_size_t),
    "ggml_quantize_chunk": (c_size_t, c_int, c_void_p, c_void_p, *[c_int64] * 3, c_void_p),
    "ggml_log_set": (None, c_void_p, c_void_p),
}
QUIET = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)(lambda *_: None)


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
    lib.ggml_log_set(QUIET, None)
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
