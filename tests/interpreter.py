"""Makes Triton's interpreter compute as a GPU does, where the kernel depends on it.

As shipped, it does bfloat16 arithmetic on the bit patterns, gives tf32 dots all 24 bits, and rounds
an fma twice. It also keeps all of a bfloat16 literal, of which Triton 3.6 compiles six decimals.
"""

from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import numpy as np
import torch


@cache
def mend_interpreter():
    import triton.language as tl
    from triton.runtime import interpreter

    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    binary_op, cast, dot = builder.binary_op, builder.cast_impl, builder.create_dot
    patch_tensor = interpreter._patch_lang_tensor
    device_call = interpreter.InterpretedFunction.__call__

    def wide(value):
        if value.dtype.scalar != tl.bfloat16:
            return value
        return handle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def narrow(value):
        rounded = torch.from_numpy(np.array(value.data, np.float32)).bfloat16()
        return handle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def tf32(value):
        if value.dtype.scalar != tl.float32:
            return value
        return handle((value.data.view(np.int32) & -8192).view(np.float32), tl.float32)

    def mended_binary_op(self, a, b, op):
        result = binary_op(self, wide(a), wide(b), op)
        return narrow(result) if a.dtype.scalar == tl.bfloat16 else result

    def mended_cast(self, value, to):
        return narrow(wide(value)) if to.scalar == tl.bfloat16 else cast(self, wide(value), to)

    def mended_fma(self, a, b, c):
        a64, b64, c64 = (wide(value).data.astype(np.float64) for value in (a, b, c))
        exact = handle(a64 * b64 + c64, tl.float64)
        return narrow(exact) if c.dtype.scalar == tl.bfloat16 else cast(self, exact, c.dtype)

    def quick_call(function, *args, **kwargs):
        if function.fn.__module__.startswith("qkernels"):  # the kernel has patched the language
            return function.rewrite()(*args, **kwargs)
        return device_call(function, *args, **kwargs)

    def mended_patch_tensor(tensor, scope):
        patch_tensor(tensor, scope)  # before Triton 3.9, its __index__ fails on NumPy 2.4
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    builder.binary_op, builder.cast_impl = mended_binary_op, mended_cast
    builder.create_dot = lambda self, a, b, *rest: dot(self, tf32(wide(a)), tf32(wide(b)), *rest)
    builder.create_fma = mended_fma
    builder.get_bf16 = lambda self, value: narrow(self.get_fp32(round(value, 6)))
    interpreter._patch_lang_tensor = mended_patch_tensor
    # These two only save time. Overflow is otherwise worked out for an assertion that is off.
    interpreter.InterpretedFunction.__call__ = quick_call
    shared = interpreter.interpreter_builder
    shared.options = replace(shared.options, sanitize_overflow=False)


@contextmanager
def programs_shuffled():
    """Each launch runs its programs in a new order, as a GPU may. As shipped, it has only one."""
    from triton.runtime.interpreter import InterpreterBuilder

    set_dim, set_index = InterpreterBuilder.set_grid_dim, InterpreterBuilder.set_grid_idx
    rng, orders = np.random.default_rng(0), []

    def set_grid_dim(self, *sizes):
        orders[:] = (rng.permutation(size).tolist() for size in sizes)
        set_dim(self, *sizes)

    def set_grid_idx(self, *index):
        set_index(self, *(order[i] for order, i in zip(orders, index, strict=True)))

    with patch.multiple(InterpreterBuilder, set_grid_dim=set_grid_dim, set_grid_idx=set_grid_idx):
        yield
