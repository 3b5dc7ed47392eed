"""ggml's blocks, to and from the canonical form. One description serves both directions."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, reduce

import numpy as np
import torch
from torch import Tensor

from qkernels.codegen.bitmap import BitMap
from qkernels.codegen.blockwise import blockwise
from qkernels.codegen.vector import I8, Value, constant, vector
from qkernels.formats.canonical import Canonical
from qkernels.formats.row import Encoding, Format


@dataclass(frozen=True)
class Bits:
    """`size` bytes from `start` that hold `width` bits of some numbers of `target`.

    The numbers come in order of: run of bytes, position in the byte, byte within the run.
    """

    target: str
    start: int
    size: int
    width: int = 8
    run: int = 1
    shift: int = 0
    """Where these bits stand in the number."""
    only: int | None = None
    """The one position in each byte that is the target's, if the bytes are shared."""
    first: int = 0
    """The number of the target that comes first."""

    def places(self) -> np.ndarray:
        """[number, bit]: the bit of the block."""
        positions = np.arange(0, 8, self.width) if self.only is None else np.array([self.only])
        runs = np.arange(self.start, self.start + self.size).reshape(-1, 1, self.run)
        return (8 * runs + positions[:, None]).reshape(-1, 1) + np.arange(self.width)


@dataclass(frozen=True)
class Block:
    type_id: int
    """ggml's `enum ggml_type`."""
    size: int
    halves: dict[str, int]
    """The byte at which each float16 stands."""
    bits: tuple[Bits, ...]
    bias: dict[str, int] = field(default_factory=dict)
    """What to add to a stored number, modulo 256."""
    weights: int = 0
    """In a block, if they are more than the format needs."""
    trits: bool = False
    """Whether codes are five to a byte. Then `bits` describe five copies of the block, one for
    each digit."""


def _nibbles(start: int, size: int = 16, run: int = 16) -> Bits:
    return Bits("codes", start, size, width=4, run=run)


def _fifth_bits(start: int) -> Bits:
    return Bits("codes", start, 4, width=1, shift=4)


_SIX_BIT_PAIRS = tuple(  # the last four of each are split: a nibble, and two bits over the first
    bits
    for name, at, nibble in (("subscale", 4, 0), ("suboffset", 8, 4))
    for bits in (
        Bits(name, at, 4, width=6, only=0),
        Bits(name, 12, 4, width=4, only=nibble, first=4),
        Bits(name, at, 4, width=2, only=6, shift=4, first=4),
    )
)
_TRITS = tuple(
    Bits("codes", 54 * digit + start, size, width=2, only=0, first=5 * start + digit * size)
    for start, size, digits in ((0, 32, 5), (32, 16, 5), (48, 4, 4))
    for digit in range(digits)
)
_SCALE, _BOTH = {"scale": 0}, {"scale": 0, "offset": 2}
_FROM_32 = {"subscale": 256 - 32}

BLOCKS = {
    "q1_0": Block(41, 18, _SCALE, (Bits("codes", 2, 16, width=1),)),
    "q2_0": Block(42, 18, _SCALE, (Bits("codes", 2, 16, width=2),)),
    "tq1_0": Block(34, 54, {"scale": 52}, _TRITS, trits=True),
    "tq2_0": Block(35, 66, {"scale": 64}, (Bits("codes", 0, 64, width=2, run=32),)),
    "q4_0": Block(2, 18, _SCALE, (_nibbles(2),)),
    "q4_1": Block(3, 20, _BOTH, (_nibbles(4),)),
    "q5_0": Block(6, 22, _SCALE, (_fifth_bits(2), _nibbles(6))),
    "q5_1": Block(7, 24, _BOTH, (_fifth_bits(4), _nibbles(8))),
    "q8_0": Block(8, 34, _SCALE, (Bits("codes", 2, 32),), {"codes": 128}),
    "q2_k": Block(
        10,
        84,
        {"scale": 80, "offset": 82},
        (
            Bits("subscale", 0, 16, width=4, only=0),
            Bits("suboffset", 0, 16, width=4, only=4),
            Bits("codes", 16, 64, width=2, run=32),
        ),
    ),
    "q3_k": Block(
        11,
        110,
        {"scale": 108},
        (
            Bits("codes", 0, 32, width=1, run=32, shift=2),
            Bits("codes", 32, 64, width=2, run=32),
            Bits("subscale", 96, 8, width=4, run=8),
            Bits("subscale", 104, 4, width=2, run=4, shift=4),
        ),
        _FROM_32,
    ),
    "q4_k": Block(12, 144, _BOTH, (*_SIX_BIT_PAIRS, _nibbles(16, 128, run=32))),
    "q5_k": Block(
        13,
        176,
        _BOTH,
        (*_SIX_BIT_PAIRS, Bits("codes", 16, 32, width=1, run=32, shift=4), _nibbles(48, 128, 32)),
    ),
    "q6_k": Block(
        14,
        210,
        {"scale": 208},
        (
            _nibbles(0, 128, run=64),
            Bits("codes", 128, 64, width=2, run=32, shift=4),
            Bits("subscale", 192, 16),
        ),
    ),
    "iq4_nl": Block(20, 18, _SCALE, (_nibbles(2),)),
    "iq4_xs": Block(
        23,
        136,
        _SCALE,
        (
            Bits("subscale", 2, 2, width=2, shift=4),
            Bits("subscale", 4, 4, width=4),
            _nibbles(8, 128),
        ),
        _FROM_32,
    ),
    "mxfp4": Block(39, 17, {}, (Bits("scale", 0, 1), _nibbles(1))),
    "nvfp4": Block(40, 36, {}, (Bits("scale", 0, 4), _nibbles(4, 32, run=8)), weights=64),
}


def block_of(fmt: Format) -> Block:
    if fmt.key not in BLOCKS:
        raise ValueError(f"{fmt.key} is not a ggml type; those are {', '.join(BLOCKS)}")
    return BLOCKS[fmt.key]


def weights_in_block(fmt: Format) -> int:
    return block_of(fmt).weights or fmt.block


def row_bytes(fmt: Format, k: int) -> int:
    count, extra = divmod(k, weights := weights_in_block(fmt))
    if extra:
        raise ValueError(f"ggml's {fmt} needs K to be a multiple of {weights}, not {k}")
    return count * block_of(fmt).size


@cache
def _decoder(fmt: Format) -> BitMap:
    """To the codes and then each factor. Base-3 blocks come with their digits after them."""
    block, weights = block_of(fmt), weights_in_block(fmt)
    numbers = {"codes": np.full((weights, 8), -1)}
    for f in fmt.factors:
        numbers[f.name] = np.full((weights // f.span, 8 * f.encoding.dtype.itemsize), -1)
    for name, at in block.halves.items():
        numbers[name][0] = np.arange(16) + 8 * at
    for bits in block.bits:
        places = bits.places() + 8 * block.size * block.trits
        numbers[bits.target][bits.first :, bits.shift :][: len(places), : bits.width] = places
    inputs = [block.size, 5 * block.size] if block.trits else [block.size]
    sources = np.concatenate([bits.ravel() for bits in numbers.values()])
    return BitMap(sources, inputs, [bits.size // 8 for bits in numbers.values()])


@cache
def _digit_reader(size: int) -> Callable[..., None]:
    """A byte is a fraction of 256: tripling it, modulo 256, brings the next digit to the top."""

    def emit(block: Value, digits: Value) -> None:
        for start in {*range(0, size - 32, 32), size - 32}:
            fractions = (block + start).load(vector(I8, 32))
            for digit in range(5):
                signed, one = fractions - 128, constant(fractions.type, 1)
                found = (signed > 85 - 128).where(one, 0) + (signed > 170 - 128).where(one, 0)
                (digits + digit * size + start).store(found)
                fractions *= 3

    return blockwise(emit, "trits", (size, 5 * size))


def decode_blocks(data: Tensor, fmt: Format) -> Canonical:
    """uint8 [rows, bytes per row] to canonical rows, but for any global scale."""
    block, rows, inputs = block_of(fmt), len(data), [data.contiguous()]
    if block.trits:
        inputs.append(data.new_empty(5 * data.numel()))
        _digit_reader(block.size)(*inputs)
    names = ["codes", *(factor.name for factor in fmt.factors)]
    numbers = dict(zip(names, _decoder(fmt)(*inputs), strict=True))
    for name, bias in block.bias.items():
        numbers[name] += bias
    if len(fmt.offset) > 1:  # a K-quant subtracts its offset
        numbers["offset"].view(torch.int16).bitwise_xor_(-0x8000)
    if fmt.scale[0].encoding is Encoding.E4M3 and (scale := numbers["scale"]).max() >= 0x7F:
        numbers["scale"] = (scale & 0x7F).masked_fill_(scale == 0x7F, 0)  # as ggml reads them
    factors = {f.name: numbers[f.name].view(rows, -1).view(f.encoding.dtype) for f in fmt.factors}
    return Canonical(fmt, numbers["codes"].view(rows, -1), factors)


def encode_blocks(canonical: Canonical) -> Tensor:
    """Canonical rows to uint8 [rows, bytes per row]. ggml keeps a global scale elsewhere."""
    fmt, block = canonical.format, block_of(canonical.format)
    numbers = {"codes": canonical.codes} | {f.name: canonical.factors[f.name] for f in fmt.factors}
    for name, bias in block.bias.items():
        numbers[name] = numbers[name].view(torch.uint8) - bias
    if len(fmt.offset) > 1:
        numbers["offset"] = numbers["offset"].view(torch.int16) ^ -0x8000
    if fmt.scale[0].encoding is Encoding.E4M3:
        if (scale := numbers["scale"]).max() > 0x80:
            raise ValueError(f"ggml's {fmt} cannot hold a negative scale")
        numbers["scale"] = scale.masked_fill(scale == 0x7F, 0xFF)
    blocks, *digits = _decoder(fmt).inverse(*numbers.values())
    if block.trits:
        total = reduce(lambda high, low: low.add(high, alpha=3), digits[0].split(block.size, 1))
        blocks += (total * (256 / 3**5)).ceil_().byte()  # up, so that reading finds each digit
    return blocks.view(len(canonical.codes), -1)
