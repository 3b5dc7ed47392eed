"""The ggml libraries that llama-cpp-python builds for this machine, through ctypes."""

import ctypes
import subprocess
import sys
from collections.abc import Collection, Mapping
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


_ADVICE = "`qkernels doctor` says how to build it"
_FEATURES = {  # ggml's names, and torch's
    **{name: name for name in ("avx", "avx2", "f16c", "bmi2", "avx_vnni", "amx_int8", "sve")},
    **{name: name for name in ("avx512_vbmi", "avx512_vnni", "avx512_bf16")},
    **{"fma": "fma3", "avx512": "avx512_f", "dotprod": "dot", "matmul_int8": "i8mm"},
}
_EXPECTED = ("avx2", "avx512", "avx512_vnni", "dotprod")
"""Any compiler uses these where it finds them. It may be too old for the others."""
_PROBE = """
import ctypes, sys
lib = ctypes.CDLL(sys.argv[1])
print(*(name for name in sys.argv[2:] if getattr(lib, "ggml_cpu_has_" + name)()))
"""


def _built_for(path: Path) -> list[str]:
    """In a process of its own, since even loading it may run an instruction that this CPU lacks."""
    command = [sys.executable, "-I", "-S", "-c", _PROBE, str(path), *_FEATURES]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    if run.returncode:
        raise Unsupported(f"this build of ggml does not load on this CPU; {_ADVICE}")
    return run.stdout.split()


def check_build(built: Collection[str], cpu: Mapping[str, Any]) -> None:
    """A build for a better CPU would crash, and one for a lesser would be an unfair rival."""
    faults = [
        *(f"needs {name}" for name in built if not cpu.get(_FEATURES[name], True)),
        *(f"lacks {name}" for name in _EXPECTED if cpu.get(_FEATURES[name]) and name not in built),
    ]
    if faults:
        raise Unsupported(f"ggml was built for another CPU: it {', '.join(faults)}; {_ADVICE}")


@cache
def library() -> ctypes.CDLL:
    spec = find_spec("llama_cpp")
    found = sorted(Path(spec.origin).parent.glob("lib/*ggml-cpu.*")) if spec and spec.origin else []
    if not found:
        raise Unsupported(f"llama-cpp-python is not installed; {_ADVICE}")
    check_build(_built_for(found[0]), torch.cpu.get_capabilities())
    try:
        lib = ctypes.CDLL(str(found[0]))
        for name, (result, *parameters) in _SIGNATURES.items():
            getattr(lib, name).restype, getattr(lib, name).argtypes = result, parameters
    except (OSError, AttributeError) as error:
        raise Unsupported(f"this build of ggml does not load; {_ADVICE}") from error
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
