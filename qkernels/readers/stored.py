"""A tensor's place in a file. Reading copies it out, so nothing depends on the file afterwards."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from qkernels.arrays import Stack
from qkernels.kernels.layout import allocate
from qkernels.weight import CPU


class WeightFileError(ValueError):
    """A file is damaged or inconsistent, or a tensor in it is of a type that cannot be run."""


class Unreachable(FileNotFoundError):
    """The Hub has no such model, or there is no way to the Hub."""


class UnknownArchitecture(ValueError):
    """The files are sound, but describe a model that cannot be built here, or not rightly."""


@contextmanager
def naming(source: object) -> Iterator[None]:
    """Whatever is wrong with the input in here, the error says where."""
    try:
        yield
    except WeightFileError:
        raise
    except (ValueError, TypeError, RuntimeError) as error:
        raise WeightFileError(f"{source}: {error}") from error


@dataclass(frozen=True)
class File:
    path: Path
    size: int
    modified: int

    @classmethod
    def of(cls, path: Path) -> Self:
        status = path.stat()
        return cls(path.absolute(), status.st_size, status.st_mtime_ns)

    def read_into(self, tensor: Tensor, offset: int) -> Tensor:
        with self.path.open("rb") as file:
            file.seek(offset)
            count = file.readinto(tensor.view(-1).view(torch.uint8).numpy().data)
            status = os.fstat(file.fileno())
        if (count, status.st_size, status.st_mtime_ns) != (tensor.nbytes, self.size, self.modified):
            raise WeightFileError(f"{self.path} has changed since it was opened; load it again")
        return tensor


@dataclass
class Stored(Stack):
    file: File
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> Tensor:
        return self.file.read_into(allocate(self.shape, CPU, self.dtype), self.offset)

    def __call__(self, expert: int, band: slice) -> Tensor:
        *_, n, columns = self.shape
        rows = torch.empty(band.stop - band.start, columns, dtype=self.dtype, device=CPU)
        return self.file.read_into(rows, self.offset + (expert * n + band.start) * rows[0].nbytes)

    def viewed(self, dtype: torch.dtype) -> Self:
        """The same bytes, with the last axis in another type."""
        *leading, last = self.shape
        count, extra = divmod(last * self.dtype.itemsize, dtype.itemsize)
        if extra:
            raise ValueError(f"rows of {last} {self.dtype} do not fill whole words")
        return replace(self, shape=(*leading, count), dtype=dtype)
