"""ONNX Runtime's MatMulNBits on the CPU, with the very same codes, scales and zero points."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qkernels.bench.contender import Contender, Series, Unsupported
from qkernels.bench.peers.common import Integers, imported, integers
from qkernels.formats.streams import pack_stream
from qkernels.weight import QuantizedWeight

_MOST_NODES = 2048
_LONG_PRODUCT = 2**29
"""Multiply-adds."""
_MANY_TOKENS = 64


def _arrays(held: Integers, bits: int) -> list[np.ndarray]:
    """The codes, the scales and, unless they are the default, the zero points."""
    arrays = [
        pack_stream(held.codes, bits).view(torch.uint8).view(*held.scales.shape, -1),
        held.scales,
    ]
    if not held.centred:
        groups = held.zeros.shape[1]
        packed = pack_stream(torch.nn.functional.pad(held.zeros, (0, -groups % 32)), bits)
        arrays.append(packed.view(torch.uint8)[:, : -(-groups * bits // 8)].contiguous())
    return [array.numpy() for array in arrays]


def _model(arrays: list[np.ndarray], copies: int, **attributes: Any) -> bytes:
    """Without the weights' data, which would take seconds to pass through protobuf."""
    from onnx import TensorProto, helper

    def value(name: str, size: int) -> Any:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["M", size])

    outputs = [value(f"y{copy}", attributes["N"]) for copy in range(copies)]
    model = helper.make_model(
        helper.make_graph([], "products", [value("x", attributes["K"])], outputs),
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)],
        ir_version=10,
    )
    for copy in range(copies):
        names = [f"w{copy}.{i}" for i in range(len(arrays))]
        for name, array in zip(names, arrays, strict=True):
            kind, place = helper.np_dtype_to_tensor_dtype(array.dtype), TensorProto.EXTERNAL
            tensor = model.graph.initializer.add(
                name=name, data_type=kind, dims=array.shape, data_location=place
            )
            tensor.external_data.add(key="location", value=name)
        node = helper.make_node("MatMulNBits", ["x", *names], [f"y{copy}"], **attributes)
        node.domain = "com.microsoft"
        model.graph.node.append(node)
    return bytes(model.SerializeToString())


def _marked(array: np.ndarray, copy: int) -> np.ndarray:
    """ONNX Runtime packs equal weights only once, and that one would stay in the cache.

    So each copy but the first, whose result is the one that is read, differs in its first bytes.
    """
    marked = array.copy()
    first = marked.reshape(-1).view(np.uint8)[:2]
    first ^= np.array([copy & 255, copy >> 8], np.uint8)[: len(first)]
    return marked


@dataclass
class _Products:
    """One graph with a node for each copy of the weight, as a model would have."""

    arrays: list[np.ndarray]
    attributes: dict[str, int]
    lookup: bool
    copies: int
    _sessions: dict[int, Any] = field(default_factory=dict)

    def _session(self, threads: int) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        # There is nothing to fuse, and the copies must not be merged.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # Its threads spin between nodes as usual, but not on into another contender's turn.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.add_session_config_entry("mlas.use_lut_gemm", str(int(self.lookup)))
        model = _model(self.arrays, self.copies, **self.attributes)
        held = {
            f"w{copy}.{i}": onnxruntime.OrtValue.ortvalue_from_numpy(_marked(array, copy))
            for copy in range(self.copies)
            for i, array in enumerate(self.arrays)
        }
        options.add_external_initializers(list(held), list(held.values()))
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        session.held = held  # it may read them where they lie
        return session

    def __call__(self, x: Tensor) -> Tensor:
        if (threads := torch.get_num_threads()) not in self._sessions:
            self._sessions = {threads: self._session(threads)}
        return torch.from_numpy(self._sessions[threads].run(["y0"], {"x": x.numpy()})[0])


def _prepare(w: QuantizedWeight, accuracy_level: int, lookup: bool) -> Series:
    _, version = imported("onnxruntime", "onnxruntime")
    imported("onnx", "onnx")
    fmt, (n, k), held = w.format, w.shape, integers(w, "MatMulNBits", (2, 4, 8), least_group=16)
    arrays = _arrays(held, fmt.bits)
    if lookup and fmt.bits != 2:
        raise Unsupported("ONNX Runtime's table lookup is for 2 bits")
    if accuracy_level != 4 and fmt.bits != 4:
        raise Unsupported("without rounding, ONNX Runtime has a kernel for 4 bits only")
    nbytes = sum(array.nbytes for array in arrays)
    attributes = {"K": k, "N": n, "bits": fmt.bits, "block_size": held.group}
    products = partial(_Products, arrays, attributes | {"accuracy_level": accuracy_level}, lookup)
    detail = f"{version}, accuracy_level={accuracy_level}"
    return Series(
        products,
        nbytes,
        _MOST_NODES,
        detail,
        single_from=min(_MANY_TOKENS, _LONG_PRODUCT / (n * k)),
    )


def _contender(name: str, activations: str, lookup: bool = False) -> Contender:
    prepare = partial(_prepare, accuracy_level=4 if activations == "int8" else 1, lookup=lookup)
    return Contender(name, prepare, activations, (torch.float32,), ("cpu",))


CONTENDERS = [
    _contender("onnxruntime", "int8"),
    _contender("onnxruntime-lut", "int8", lookup=True),
    _contender("onnxruntime-exact", "exact"),
]
