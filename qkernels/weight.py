"""`QuantizedWeight`: one tensor of bytes in one layout, and the format that gives them meaning."""

import math
import pickle
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor

from qkernels.formats import Canonical, Format
from qkernels.formats.ggml import encode_blocks, row_bytes
from qkernels.formats.mlx import encode_arrays, mlx_twin
from qkernels.formats.quantizers.rules import NV_RANGE
from qkernels.formats.table import DEFINED, saved_format
from qkernels.kernels.choice import default_kernel, layout_for
from qkernels.kernels.layout import FLOAT_BAND, Layout, allocate, bands, float_band

Rows = Callable[[int, slice], Canonical]
"""(expert, rows) -> those rows in the canonical form."""

CPU = torch.device("cpu")
_BYTE_BAND = 2**22


class QuantizedWeight:
    """A matrix [N, K] of low-bit values, or a stack [E, N, K] of them. It never changes.

    Make one with `quantize`, `from_ggml`, `from_mlx`, `random_weight` or `load`.
    """

    def __init__(self, data: Tensor, layout: Layout, shape: tuple[int, ...]) -> None:
        self.data = data
        """uint8 [experts, bytes]"""
        self.layout = layout
        self.format: Format = layout.format
        self.kernel: str = layout.kernel
        self.shape = torch.Size(shape)

    @classmethod
    def from_rows(
        cls,
        rows: Rows,
        shape: tuple[int, ...],
        fmt: Format,
        device: torch.device,
        kernel: str | None = None,
        band_weights: int = _BYTE_BAND,
    ) -> "QuantizedWeight":
        if len(shape) not in (2, 3) or min(shape) < 0:
            raise ValueError(f"a weight is [N, K] or [E, N, K], not {list(shape)}")
        *experts, n, k = shape
        fmt.check_k(k)
        layout = layout_for(fmt, kernel or default_kernel(fmt, device), device.type)
        data = allocate((math.prod(experts), layout.nbytes(n, k)), CPU)
        for expert, band in bands(shape, band_weights):
            layout.pack(rows(expert, band), data[expert], band)
        return cls(data.to(device), layout, shape)

    @property
    def nbytes(self) -> int:
        return self.data.numel()

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def global_scale(self) -> Tensor | None:
        """The factor on all values, float32 [] or [E], if the format has one."""
        if not self.format.global_scale or not self.nbytes:
            return None
        scales = [self.layout.shared(m, self.shape[-1])["global_scale"] for m in self.data]
        return torch.cat(scales).view(self.shape[:-2])

    def __repr__(self) -> str:
        return f"QuantizedWeight({list(self.shape)}, {self.format!r}, {self.kernel}, {self.device})"

    def rows(self, expert: int, band: slice) -> Canonical:
        """One of `bands(self.shape)`, in the canonical form."""
        return self.layout.unpack(self.data[expert], self.shape[-1], band)

    def canonical(self, expert: int = 0) -> Canonical:
        """A matrix's `codes`, uint8 [N, K], and its `factors` by name, to pack your own way."""
        parts = [
            self.rows(expert, band) for _, band in bands(self.shape[-2:], float_band(self.device))
        ]
        factors = {name: torch.cat([p.factors[name] for p in parts]) for name in parts[0].factors}
        return Canonical(self.format, torch.cat([p.codes for p in parts]), factors, parts[0].shared)

    def converted(
        self, convert: Callable[[Canonical], Sequence[Tensor]], *parts: tuple[int, torch.dtype]
    ) -> list[Tensor]:
        """`parts` are the columns and the type of each tensor that `convert` gives."""
        *experts, n, _ = self.shape
        outputs = [allocate((len(self.data), n, width), self.device, t) for width, t in parts]
        for expert, band in bands(self.shape, float_band(self.device)):
            for out, values in zip(outputs, convert(self.rows(expert, band)), strict=True):
                out[expert, band] = values
        return [out.view(*experts, n, out.shape[-1]) for out in outputs]

    def dequantize(self) -> Tensor:
        """The values, as float32."""
        return self.converted(lambda rows: [rows.dequantize()], (self.shape[-1], torch.float32))[0]

    def to_ggml(self, *, unscaled: bool = False) -> Tensor:
        """uint8 [..., N, bytes per row]: the blocks that `from_ggml` takes.

        Blocks have no place for a global scale. `unscaled` says that the caller will apply it.
        """
        part, scale = (row_bytes(self.format, self.shape[-1]), torch.uint8), self.global_scale
        if not unscaled and scale is not None and scale.ne(1).any():
            raise ValueError(
                "ggml's blocks cannot hold this weight's global scale; "
                "use to_ggml(unscaled=True), and multiply by w.global_scale"
            )
        return self.converted(lambda rows: [encode_blocks(rows)], part)[0]

    def to_mlx(self) -> dict[str, Any]:
        """The arguments of `from_mlx` that give these values, as torch tensors."""
        twin, k, scale = mlx_twin(self.format), self.shape[-1], self.global_scale
        factors = ((k // twin.group, factor.encoding.dtype) for factor in twin.factors)
        words = (k * twin.bits // 32, torch.int32)
        codes, scales, *biases = self.converted(encode_arrays, words, *factors)
        return {
            "codes": codes.view(torch.uint32),
            "scales": scales,
            "biases": biases[0] if biases else None,
            "mode": "affine" if biases else twin.name,
            "bits": twin.bits,
            "group_size": twin.group,
            "global_scale": None if scale is None or scale.eq(1).all() else scale * NV_RANGE,
        }

    def host_copy(self) -> "QuantizedWeight":
        """The same bytes in the same layout, where the CPU can read their rows."""
        return type(self)(self.data.cpu(), self.layout, self.shape)

    def _moved(self, device: torch.device, kernel: str) -> "QuantizedWeight":
        return self.from_rows(self.host_copy().rows, self.shape, self.format, device, kernel)

    def pack(self, kernel: str) -> "QuantizedWeight":
        """The same values, laid out for `kernel`: "dot", "lut" or "triton"."""
        return self if kernel == self.kernel else self._moved(self.device, kernel)

    def to(self, device: str | torch.device) -> "QuantizedWeight":
        """The same values on another device, laid out for its default kernel."""
        device = torch.device(device)
        kernel = default_kernel(self.format, device)
        if device.type != self.device.type:
            return self._moved(device, kernel)
        data = self.data.to(device)
        return self if data is self.data else type(self)(data, self.layout, self.shape)

    def clone(self) -> "QuantizedWeight":
        data = allocate(self.data.shape, self.device).copy_(self.data)
        return type(self)(data, self.layout, self.shape)

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantizedWeight":
        return self.clone()

    def __reduce__(self) -> tuple[Any, ...]:
        """Layouts depend on the machine, so a pickle holds the canonical form."""
        on_cpu = self.host_copy()
        parts = (on_cpu.rows(*band) for band in bands(self.shape))
        saved = [(part.codes, part.factors, part.shared) for part in parts]
        own = [DEFINED[self.format.name]] if self.format.name in DEFINED else []
        return _unpickle, (saved, tuple(self.shape), self.format.key, self.device, *own)


def _unpickle(
    saved: list[tuple[Any, ...]],
    shape: tuple[int, ...],
    name: str,
    device: torch.device,
    definition: dict[str, Any] | None = None,
) -> QuantizedWeight:
    fmt, parts = saved_format(name, definition or {}), iter(saved)
    return QuantizedWeight.from_rows(
        lambda *_: Canonical(fmt, *next(parts)), shape, fmt, device, band_weights=FLOAT_BAND
    )


# torch sends a tensor to another process as a handle on shared memory, which dies with the tensor.
# Those of the canonical form are gone before that process starts, so they travel as plain bytes.
ForkingPickler.register(QuantizedWeight, lambda w: (pickle.loads, (pickle.dumps(w),)))
