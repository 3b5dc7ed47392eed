"""A run's parameters as they are stored, and whether it asks for all that its study does."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import PurePath
from typing import Any

from qkernels.privacy import placeless
from qkernels.results.records import Run
from qkernels.runner.params import Params, ParamsError, project_root
from qkernels.runner.study import Study

NOT_MEASURED = ("figure", "outputs", "name", "job", "device", "run_id")
_WITH_FILES = ("kernels", "contenders", "without", "text")
_SAME_CASES = (
    "rounds",
    "batch_rounds",
    "seed",
    "timeout",
    "tune_seconds",
    "weight_bytes",
    "kernels",
)
"""Another value of one of these takes no case away."""


def _file_names(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_file_names, value))
    return PurePath(value).name if isinstance(value, str) else value


def stored(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those that bear on the measuring, with no folder in them."""
    return {
        key: placeless(_file_names(value) if key in _WITH_FILES else value)
        for key, value in values.items()
        if key not in NOT_MEASURED
    }


def of_profile(study: str, profile: str) -> dict[str, Any]:
    """What the params file asks for, as a run would store it."""
    values = Study.load(project_root(), study, profile, {}).values
    return stored(values | Params.of(values | {"device": "cpu"}).model_dump(include=set(values)))


def _in_one_spelling(items: list[Any]) -> set[str]:
    return {re.sub(r"[X*\N{MULTIPLICATION SIGN}]", "x", str(i)).replace(" ", "") for i in items}


def _asks_for(key: str, given: Any, usual: Any) -> bool:
    if key in _SAME_CASES or given == usual or (key == "contenders" and given is None):
        return True
    if not isinstance(given, list) or not isinstance(usual, list):
        return False
    if key == "without":
        return set(given) <= set(usual)
    return bool(usual) and _in_one_spelling(usual) <= _in_one_spelling(
        given
    )  # [] may stand for all


def _is_full(study: str, parameters: Mapping[str, Any]) -> bool:
    for profile in ("default", "paper"):
        with suppress(ParamsError):  # the study has no such profile, or no params file
            usual = of_profile(study, profile)
            if all(_asks_for(key, parameters.get(key, v), v) for key, v in usual.items()):
                return True
    return False


def begin(study: str, values: Mapping[str, Any], main: bool = False) -> Run:
    """It has no jobs yet. `main` makes it the study's main run, however narrow it is."""
    parameters = stored(values)
    return Run(datetime.now(UTC), parameters, [], main or _is_full(study, parameters))
