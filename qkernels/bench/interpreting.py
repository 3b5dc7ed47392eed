"""Triton kernels on a CPU's tensors: run in Triton's interpreter, or refused.

Triton itself decides that for good when a kernel is defined. These decide it for a while.
"""

import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

from qkernels.bench.contender import Unsupported


@dataclass
class Launches:
    """What has happened so far."""

    interpreted: bool = False


@contextmanager
def replacing(**kinds: dict[str, Callable[..., Any]]) -> Iterator[None]:
    """Methods of Triton's classes, by the names of both."""
    with ExitStack() as stack:
        if find_spec("triton"):
            from triton.runtime import Autotuner, JITFunction, interpreter

            classes = (Autotuner, JITFunction, interpreter.InterpretedFunction)
            for kind in classes:
                for name, method in kinds.get(kind.__name__, {}).items():
                    stack.enter_context(patch.object(kind, name, method, create=True))
        yield


@contextmanager
def refusing_triton() -> Iterator[None]:
    def run(*_: Any, **__: Any) -> None:
        raise Unsupported("a Triton kernel is timed only on a GPU; qk.check interprets it here")

    with replacing(
        Autotuner={"run": run}, JITFunction={"run": run}, InterpretedFunction={"run": run}
    ):
        yield


class StaticAssertion(Exception):
    """A `tl.static_assert` failed, so on a GPU the kernel would not have compiled."""


def _is_static_assertion(error: BaseException) -> bool:
    while error.__cause__:
        error = error.__cause__
    frames = traceback.extract_tb(error.__traceback__)
    return isinstance(error, AssertionError) and "static_assert" in frames[-1].name


@contextmanager
def interpreting() -> Iterator[Launches]:
    launches, patched, undo = Launches(), set[str](), ExitStack()

    def rewritten(kernel: Any) -> Callable[..., Any]:
        from triton.runtime.interpreter import InterpretedFunction

        return InterpretedFunction(kernel.fn).rewrite()

    def run(kernel: Any, *arguments: Any, grid: Any, warmup: bool, **options: Any) -> None:
        from triton.runtime.interpreter import GridExecutor

        launches.interpreted = True
        launch = GridExecutor(rewritten(kernel), kernel.arg_names, grid, kernel.pre_run_hooks)
        with undo:
            undo.callback(patched.clear)
            language(kernel)
            try:
                if not warmup:
                    launch(*arguments, **options)
            except Exception as error:
                if _is_static_assertion(error):
                    raise StaticAssertion(str(error.__cause__)) from None
                if isinstance(error.__cause__, NotImplementedError):
                    raise Unsupported(
                        f"Triton's interpreter cannot run it: {error.__cause__}"
                    ) from None
                raise

    def language(kernel: Any) -> None:
        """Triton would do this for each call of a device function, and never undo it."""
        from triton.runtime.interpreter import _patch_lang

        if kernel.fn.__module__ not in patched:
            patched.add(kernel.fn.__module__)
            undo.callback(_patch_lang(kernel.fn).restore)

    def call(kernel: Any, *arguments: Any, **options: Any) -> Any:
        language(kernel)
        return rewritten(kernel)(*arguments, **options)

    def bound(kernel: Any, tensor: Any, _: Any = None) -> Any:
        """For `x.sum()`."""
        return kernel if tensor is None else partial(call, kernel, tensor)

    both = {"run": run, "__call__": call}
    with replacing(
        JITFunction=both | {"__get__": bound},
        InterpretedFunction=both,
    ):
        yield launches
