"""A generated function that is run on each block of some arrays."""

from collections.abc import Callable, Sequence

from llvmlite import ir
from torch import Tensor

from qkernels.codegen.isa import host_isa
from qkernels.codegen.jit import compile_function, pointer
from qkernels.codegen.threads import LAUNCHER, available_threads, parallel
from qkernels.codegen.vector import I64, POINTER, function

_PARALLEL_BYTES = 2**17


def blockwise(
    body: Callable[..., None], variant: object, sizes: Sequence[int]
) -> Callable[..., None]:
    """`body` gets a pointer to a block of each array, and `sizes` are those blocks' bytes.

    The result takes contiguous CPU tensors. With a size of 0, every block sees the whole tensor.
    """

    def generate() -> ir.Module:
        module = ir.Module()
        with function(module, "main", *[I64] * 3, *[POINTER] * len(sizes)) as arguments:
            count, threads, launcher, *arrays = arguments
            with parallel(launcher, threads, count, *arrays) as (block, *starts):
                body(*(start + block * size for start, size in zip(starts, sizes, strict=True)))
        return module

    main = compile_function(generate, (variant, sizes), host_isa(), 3 + len(sizes))

    def run(*tensors: Tensor) -> None:
        count = tensors[0].nbytes // sizes[0]
        for tensor, size in zip(tensors, sizes, strict=True):
            if not (
                tensor.is_cpu and tensor.is_contiguous() and size * count in (0, tensor.nbytes)
            ):
                raise ValueError(f"expected {count} blocks of {size} bytes, not {tensor.nbytes}")
        threads = available_threads() if count * sum(sizes) > _PARALLEL_BYTES else 1
        main(count, threads, LAUNCHER, *map(pointer, tensors))

    return run
