"""What it costs to get into a format: the error, and the time to quantize and to import."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from statistics import median

import torch
from torch import Tensor

from qkernels.bench.contender import Unsupported
from qkernels.bench.peers.ggml_library import quantize_blocks
from qkernels.bench.stopwatch import interleave, short
from qkernels.bench.workload import Workload, quantized
from qkernels.create import from_ggml, from_mlx, quantize
from qkernels.formats import Format, get_format
from qkernels.formats.ggml import BLOCKS, weights_in_block
from qkernels.formats.mlx import is_mlx
from qkernels.kernels.layout import bands
from qkernels.weight import QuantizedWeight

SAMPLE = 2**20
"""Weights on which the quantizers race. ggml takes over a second for a whole layer."""
ROUNDS = 5


@dataclass(frozen=True)
class Conversion:
    """One weight in one format, on one thread. What does not apply is None."""

    format: str
    bits_per_weight: float
    """In memory, without padding."""
    error: float
    """The RMS of the difference from the dense values, over theirs."""
    quantize_ns: float
    """For each weight."""
    import_mb_per_s: float | None = None
    ggml_quantize_ns: float | None = None
    error_over_ggml: float | None = None


def _error(w: QuantizedWeight, dense: Tensor) -> float:
    parts = ((w.rows(e, band).dequantize(), dense[band]) for e, band in bands(w.shape))
    norms = torch.tensor([[(ours - true).norm(), true.norm()] for ours, true in parts]).double()
    error, size = norms.norm(dim=0).tolist()
    return float(error / (size or 1))


def _seconds(*calls: Callable[[], object]) -> list[float]:
    """Medians. Each has been called before, so nothing is left to compile."""
    samples: list[list[float]] = [[] for _ in calls]

    def turn(index: int) -> None:
        start = time.perf_counter()
        calls[index]()
        samples[index].append(time.perf_counter() - start)

    interleave([partial(turn, index) for index in range(len(calls))], ROUNDS)
    return list(map(median, samples))


def _import_rate(w: QuantizedWeight) -> float | None:
    if w.format.key in BLOCKS and w.shape[1] % weights_in_block(w.format) == 0:
        arrays = [w.to_ggml(unscaled=True)]
        read = partial(from_ggml, arrays[0], w.format)
    elif is_mlx(w.format):
        given = w.to_mlx()
        arrays, read = (
            [a for a in given.values() if isinstance(a, Tensor)],
            partial(from_mlx, **given),
        )
    else:
        return None
    read()
    return sum(array.nbytes for array in arrays) / _seconds(read)[0] / 1e6


def _conversion(dense: Tensor, w: QuantizedWeight) -> Conversion:
    fmt, k = w.format, dense.shape[1]
    sample = dense[: max(1, SAMPLE // k // 64) * 64]
    calls: list[Callable[[], object]] = [partial(quantize, sample, fmt)]
    ratio, error = None, _error(quantize(sample, fmt), sample)
    with suppress(Unsupported):
        ratio = error / (_error(from_ggml(quantize_blocks(sample, fmt), fmt), sample) or 1)
        calls.append(partial(quantize_blocks, sample, fmt))
    ours_ns, *theirs = (seconds / sample.numel() * 1e9 for seconds in _seconds(*calls))
    rows = 2**30  # so many that what a matrix has only once does not count
    bits = round(8 * w.layout.nbytes(rows, k) / (rows * k), 4)
    others = (_import_rate(w), theirs[0] if theirs else None, ratio)
    rounded = (number and short(number) for number in others)
    return Conversion(fmt.key, bits, short(_error(w, dense)), short(ours_ns), *rounded)


def _conversions(dense: Tensor, formats: Iterable[Format]) -> Iterator[Conversion]:
    for fmt in formats:
        try:
            w = quantized(dense, fmt)
        except ValueError:  # the race records why this format cannot hold the weight
            continue
        yield _conversion(dense, w)


def conversions(
    workload: Workload, formats: Iterable[str], seed: int = 0
) -> tuple[Conversion, ...]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return tuple(_conversions(workload.dense(seed), map(get_format, dict.fromkeys(formats))))
    finally:
        torch.set_num_threads(threads)
