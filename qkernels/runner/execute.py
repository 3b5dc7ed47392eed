"""One notebook through papermill, in this interpreter."""

import os
import threading
from collections.abc import Mapping
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from nbformat import NotebookNode

from qkernels.bench.sharing import CPU_HELD, holds_cpu


class NotebookFailed(Exception):
    pass


class _ThisInterpreter(AsyncKernelManager):
    """Ignores installed kernels: the user's "python3" may be another environment."""

    def __init__(self, **options: Any) -> None:
        super().__init__(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), **options)


class _HoldingTheCpu(_ThisInterpreter):
    async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
        await super().start_kernel(**options | {"env": os.environ | {CPU_HELD: "1"}})


def execute(notebook: NotebookNode, parameters: Mapping[str, Any], path: Path) -> NotebookNode:
    """Run a notebook, and leave it with its outputs at `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(notebook, path)
    outcome: Future[NotebookNode] = Future()
    manager = _HoldingTheCpu if holds_cpu() else _ThisInterpreter

    def run() -> None:
        try:
            outcome.set_result(
                papermill.execute_notebook(
                    nbformat.read(path, as_version=4),
                    # papermill would fill in any {name} that a folder's name holds
                    str(path).replace("{", "{{").replace("}", "}}"),
                    dict(parameters),
                    kernel_name="python3",
                    kernel_manager_class=manager,
                    progress_bar=False,
                    # A kernel logs the interrupt that comes with its shutdown as an error.
                    extra_arguments=["--IPKernelApp.log_level=CRITICAL"],
                )
            )
        except BaseException as error:
            outcome.set_exception(error)

    # On the main thread nbclient would take Ctrl-C for itself, and the run would go on.
    threading.Thread(target=run, daemon=True).start()
    while not outcome.done():  # a Ctrl-C that reaches another thread does not end a wait
        wait([outcome], timeout=0.1)
    try:
        return outcome.result()
    except papermill.PapermillExecutionError as error:
        raise NotebookFailed(f"cell {error.exec_count}: {error.ename}: {error.evalue}") from error
    except (DeadKernelError, RuntimeError) as error:
        raise NotebookFailed(f"the notebook's kernel died ({error})") from error
