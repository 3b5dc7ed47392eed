"""The rows of x and y, in float32 or bfloat16, and which of them a product works on."""

from dataclasses import dataclass

from qkernels.codegen.vector import F32, I16, I32, I64, Value, Variable, constant, vector, when


def narrowed(floats: Value) -> Value:
    """To bfloat16's bits, with ties to even."""
    bits = floats.view(I32)
    rounded = bits + 0x7FFF + (bits >> 16 & 1) >> 16
    return floats.equals(floats).where(rounded, 0x7FC0).to(I16)


def widened(bits: Value) -> Value:
    return (bits.to(I32) << 16).view(F32)


@dataclass(frozen=True)
class Row:
    start: Value
    size: Value
    """Bytes of a number: 4 or 2."""

    @classmethod
    def of(cls, matrix: Value, size: Value, width: Value, index: Value) -> "Row":
        return cls(matrix + index * width * size, size)

    def load(self, at: Value, count: int) -> Value:
        floats = Variable(constant(vector(F32, count), 0))
        with when(self.size > 2):
            floats.value = (self.start + at * 4).load(vector(F32, count))
        with when(self.size < 4):
            floats.value = widened((self.start + at * 2).load(vector(I16, count)))
        return floats.value

    def store(self, floats: Value) -> None:
        with when(self.size > 2):
            self.start.store(floats)
        with when(self.size < 4):
            self.start.store(narrowed(floats))


def pair_of(token: Value, pairs: Value) -> Value:
    """The row of y for a product's token. `pairs` lists them, or is null for all in order."""
    pair = Variable(token)
    with when(pairs.address() > 0):
        pair.value = (pairs + token * 8).load(I64)
    return pair.value
