"""Other libraries' arrays, read as CPU tensors a band of rows at a time."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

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
        self.array, self.shape = array, tuple(array.shape)
        self.device = array.device if isinstance(array, Tensor) else CPU
        check_device(self.device)
        self.dtype = _tensor(array[None][:0]).dtype

    def __call__(self, expert: int, band: slice) -> Tensor:
        return _tensor(self.array[expert, band] if len(self.shape) == 3 else self.array[band])


def _tensor(part: Tensor | np.ndarray) -> Tensor:
    if isinstance(part, Tensor):
        return part.detach().cpu()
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
