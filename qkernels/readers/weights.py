"""The lazy mapping that `load` gives."""

import difflib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from qkernels.readers.stored import Stored, naming
from qkernels.weight import CPU, QuantizedWeight

Reader = Callable[[], QuantizedWeight | Tensor]
EMPTY_AXIS = 2**16
"""A file's size bounds the axes of every other tensor."""


@dataclass(frozen=True)
class Entry:
    """What the headers say of one tensor."""

    shape: tuple[int, ...]
    type: str
    """A format's name, a dtype's, or a checkpoint's kind such as "gptq4"."""
    quantized: bool
    """Whether it reads as a `QuantizedWeight`."""
    read: Reader
    decode: Callable[[], Tensor] | None = None
    """For a type that cannot be run, but whose values can be had."""

    @classmethod
    def dense(cls, stored: Stored) -> "Entry":
        return cls(stored.shape, str(stored.dtype).removeprefix("torch."), False, stored.read)


Entries = dict[str, Callable[[], Entry]]
"""An entry is checked when it is asked for, so that one bad tensor costs no other."""


class Weights(Mapping[str, QuantizedWeight | Tensor]):
    """Names to weights. Each look-up reads the file again, and nothing is kept."""

    def __init__(
        self,
        path: Path,
        entries: Entries,
        metadata: dict[str, Any] | None = None,
        framework: str = "",
    ) -> None:
        self.path, self._entries = path, entries
        self.metadata = metadata
        """A GGUF file's, with None for each array."""
        self.framework = framework
        """What a safetensors file says wrote it, like "pt" or "mlx"."""

    def info(self, name: str) -> Entry:
        """Its `shape` and `type`, without reading it."""
        if name not in self._entries:
            nearest = difflib.get_close_matches(str(name), list(self._entries)[:2000], cutoff=0)
            raise KeyError(f"{self.path} has no {name!r}; the nearest are {', '.join(nearest)}")
        with naming(f"{self.path}: {name}"):
            entry = self._entries[name]()
            if not all(entry.shape) and max(entry.shape) > EMPTY_AXIS:
                sizes = f"{list(entry.shape)}, and an empty tensor's axes may be up to {EMPTY_AXIS}"
                raise ValueError(f"its shape is {sizes}")
            return entry

    def _read(self, name: str, how: Reader) -> QuantizedWeight | Tensor:
        with naming(f"{self.path}: {name}"), CPU:  # whatever torch's default device is
            return how()

    def __getitem__(self, name: str) -> QuantizedWeight | Tensor:
        return self._read(name, self.info(name).read)

    def dequantize(self, name: str) -> Tensor:
        """The values as float32, also of those GGUF types that `matmul` cannot run."""
        entry = self.info(name)
        found = self._read(name, entry.decode or entry.read)
        return found.dequantize() if isinstance(found, QuantizedWeight) else found.float()

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"Weights({str(self.path)!r}, {len(self)} tensors)"
