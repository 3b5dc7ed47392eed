"""Other libraries' arrays, read as CPU tensors a band of rows at a time."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from qkernels.codegen.jit import pointer
from qkernels.kernels.choice import check_device
from qkernels.weight import CPU

Array = Any
"""A torch tensor, or a NumPy or MLX array."""


class Stack(ABC):
    """[N, columns] or [E, N, columns]"""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device = CPU

    @abstractmethod
    def __call__(self, expert: int, band: slice) -> Tensor: ...


class _InMemory(Stack):
    def __init__(self, array: Array) -> None:
        if not isinstance(array, Tensor | np.ndarray):
            foreign = hasattr(array, "__dlpack__")
            array = from_dlpack(array, device=CPU) if foreign else np.asarray(array)
        if isinstance(array, Tensor):
            check_device(array.device)
            array = _with_storage(array.detach())
        self.array, self.shape = array, tuple(array.shape)
        self.device = array.device if isinstance(array, Tensor) else CPU
        self.dtype = _tensor(array[None][:0]).dtype

    def __call__(self, expert: int, band: slice) -> Tensor:
        return _tensor(self.array[expert, band] if len(self.shape) == 3 else self.array[band])


def _with_storage(tensor: Tensor) -> Tensor:
    """A quantized layer's `weight`, and others like it, only compute their values when asked."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError("a weight cannot be made from a sparse, nested or quantized torch tensor")
    tensor = (tensor if type(tensor) is Tensor else tensor.clone()).resolve_neg()
    if type(tensor) is not Tensor:
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
    if tensor.is_cpu:
        pointer(tensor)
    return tensor


def _tensor(part: Tensor | np.ndarray) -> Tensor:
    if isinstance(part, Tensor):
        return part.cpu()
    # torch takes no read-only, reversed or big-endian arrays. One row always counts as contiguous.
    part = np.require(part, part.dtype.newbyteorder("="), ["C", "W", "A"])
    part = part if min(part.strides) >= 0 else part.copy()
    if part.dtype.name == "bfloat16":
        return torch.from_numpy(part.view(np.int16)).view(torch.bfloat16)
    if part.dtype.kind not in "fiubc":
        raise TypeError(f"a weight cannot be made from values of type {part.dtype}")
    return torch.from_numpy(part)


def stack_of(array: Array, what: str = "a weight") -> Stack:
    stack = array if isinstance(array, Stack) else _InMemory(array)
    if len(stack.shape) not in (2, 3):
        raise ValueError(f"{what} must be [N, K] or [E, N, K], not {list(stack.shape)}")
    return stack
