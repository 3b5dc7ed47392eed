"""Every config of a `triton.autotune` kernel in turn, since any of them may win on some GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

from qkernels.bench.interpreting import StaticAssertion, replacing


@dataclass
class Forced:
    """What the autotuners have run so far."""

    count: int = 0
    """The most configs that one of them had to choose from."""
    configs: dict[str, None] = field(default_factory=dict)
    unfit: bool = False
    """Whether one did not compile, so that its autotuner would never choose it."""


@contextmanager
def config_number(index: int) -> Iterator[Forced]:
    """Each autotuner runs this one of the configs that it does not prune, and times nothing."""
    forced = Forced()
    if not find_spec("triton"):
        yield forced
        return
    from triton.compiler.errors import CompileTimeAssertionFailure
    from triton.runtime import Autotuner
    from triton.runtime.errors import OutOfResources, PTXASError

    choosing = Autotuner.run

    def run(tuner: Any, *arguments: Any, **options: Any) -> Any:
        tuner.nargs = dict(zip(tuner.arg_names, arguments, strict=False))
        configs = tuner.prune_configs(options) if tuner.configs[1:] else tuner.configs
        config = configs[index % len(configs)]
        forced.count, forced.configs[str(config)] = max(forced.count, len(configs)), None
        try:
            with patch.object(tuner, "configs", [config]):
                return choosing(tuner, *arguments, **options)
        except (OutOfResources, PTXASError, CompileTimeAssertionFailure, StaticAssertion):
            forced.unfit = True
            raise

    with replacing(Autotuner={"run": run}):
        yield forced
