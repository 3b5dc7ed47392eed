"""A GGUF file's header. The gguf package takes seconds over a vocabulary, which this steps over."""

import mmap
import struct
from collections.abc import Collection
from typing import Any, NamedTuple

from qkernels.readers.stored import File

MAGIC = b"GGUF"
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
MOST_KEYS, MOST_TENSORS, MOST_ITEMS = 2**14, 2**17, 2**22


class TensorInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]
    """Rows first, as in torch."""
    type_id: int
    offset: int
    """From the start of the file."""


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.at = data, len(MAGIC)

    def numbers(self, pattern: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{pattern}", self.data, self.at)
        self.at += struct.calcsize(f"<{pattern}")
        return values

    def text(self) -> str:
        return str(self.numbers(f"{self.numbers('Q')[0]}s")[0].decode(errors="replace"))

    def value(self, kind: int, whole: bool = False) -> Any:
        """None for an array, unless it is wanted `whole`."""
        if kind in _NUMBERS:
            return self.numbers(_NUMBERS[kind])[0]
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY:
            raise ValueError(f"its header is damaged: no value has the type {kind}")
        kind, count = self.numbers("IQ")
        if count > MOST_ITEMS and (whole or kind not in _NUMBERS):
            raise ValueError(f"it has a list of {count} items, and the limit is {MOST_ITEMS}")
        if whole:
            return [self.value(kind) for _ in range(count)]
        if kind in _NUMBERS:
            self.at += count * struct.calcsize(f"<{_NUMBERS[kind]}")
        elif count > (len(self.data) - self.at) // _LENGTH.size:
            raise struct.error
        elif kind == _STRING:
            at, data, length = self.at, self.data, _LENGTH.unpack_from
            for _ in range(count):
                at += 8 + length(data, at)[0]
            self.at = at
        else:
            for _ in range(count):
                self.value(kind)
        return None


def _parse(cursor: _Cursor, lists: Collection[str]) -> tuple[dict[str, Any], list[TensorInfo]]:
    version, tensor_count, key_count = cursor.numbers("IQQ")
    if version not in (2, 3):
        what = "big-endian" if version and not version & 0xFFFF else f"of version {version}"
        raise ValueError(f"it is {what}; only little-endian GGUF 2 and 3 can be read")
    if max(tensor_count, key_count) > len(cursor.data) // 12:
        raise struct.error
    if key_count > MOST_KEYS or tensor_count > MOST_TENSORS:
        limits = f"the limits are {MOST_KEYS} and {MOST_TENSORS}"
        raise ValueError(f"it has {key_count} keys and {tensor_count} tensors, and {limits}")
    metadata = {}
    for _ in range(key_count):
        if (key := cursor.text()) in metadata:
            raise ValueError(f"its header is damaged: it has the key {key[:80]!r} twice")
        metadata[key] = cursor.value(cursor.numbers("I")[0], key in lists)
    tensors = []
    for _ in range(tensor_count):
        name, (axes,) = cursor.text(), cursor.numbers("I")
        if axes > 4:
            raise ValueError(f"its header is damaged: {name[:80]!r} has {axes} axes")
        tensors.append(TensorInfo(name, cursor.numbers(f"{axes}Q")[::-1], *cursor.numbers("IQ")))
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment.bit_count() != 1:
        raise ValueError(f"its alignment of {alignment} is not a power of two")
    start = cursor.at + -cursor.at % alignment
    if cursor.at > len(cursor.data):
        raise struct.error
    for tensor in tensors:
        if tensor.offset % alignment:
            raise ValueError(f"its header is damaged: {tensor.name} is not aligned")
    return metadata, [tensor._replace(offset=start + tensor.offset) for tensor in tensors]


def read_header(file: File, lists: Collection[str] = ()) -> tuple[dict[str, Any], list[TensorInfo]]:
    """The metadata, with None for each array that is not among `lists`, and the tensors."""
    with file.path.open("rb") as handle:
        if handle.read(len(MAGIC)) != MAGIC:
            raise ValueError("it is truncated or not a GGUF file: it does not start with GGUF")
        with mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                return _parse(_Cursor(data), lists)
            except (struct.error, OverflowError, RecursionError):
                raise ValueError("it is truncated or damaged in its header") from None
