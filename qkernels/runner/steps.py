"""The campaign's steps, as `params/campaign/steps.yaml` gives them, and the command of each."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationError

from qkernels.bench.machine import describe, free_bytes
from qkernels.runner.params import ParamsError, Strict, first_fault
from qkernels.runner.yaml import parse_yaml

STEPS = Path("params/campaign/steps.yaml")
SANITIZER = "compute-sanitizer"
_WORKERS = 14
_JOB_BYTES = 8 * 2**30


class Step(Strict):
    """It runs `tests`, `studies` or a `command` of `qkernels`."""

    share: Annotated[float, Field(gt=0, le=1)]
    tests: list[str] = []
    matching: str = ""
    sanitize: bool = False
    studies: list[str] = []
    profile: str = "default"
    set: dict[str, Any] = {}
    main: bool = False
    jobs: Annotated[int, Field(gt=0)] = _WORKERS
    command: list[str] = []
    on_cpu: bool = False
    rehearsal: dict[str, Any] | None = None

    def arguments(self, outputs: Path) -> list[str]:
        workers, python = min(self.jobs, describe("cpu").threads), [sys.executable, "-m"]
        if self.tests:
            files = (f"tests/{name}.py" for name in self.tests)
            tests = [*python, "pytest", "-q", "--tb=short", "-k", self.matching, *files]
            if self.sanitize:
                return [SANITIZER, "--error-exitcode", "1", *tests]
            return [*tests, "-n", str(workers * (workers > 1))]
        if self.command:
            return [*python, "qkernels.runner", *self.command, "--outputs", str(outputs)]
        jobs = 1 if self.on_cpu else max(1, min(workers, free_bytes("cuda:0") // _JOB_BYTES))
        settings = {"outputs": str(outputs), "timeout": 120} | self.set
        return [
            *(*python, "qkernels.runner", "figures", "--no-report", *["--main"] * self.main),
            *("--study", ",".join(self.studies), "--profile", self.profile),
            *("--device", "cpu" if self.on_cpu else "cuda:0", "--parallel", str(jobs)),
            *("--set", ", ".join(f"{key}: {json.dumps(value)}" for key, value in settings.items())),
        ]

    def environment(self) -> dict[str, str]:
        found = {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
        if self.jobs > 1:  # with a process on each core, none should start threads or pools
            found |= {"LOKY_MAX_CPU_COUNT": "1", "OMP_NUM_THREADS": "1"}
        if self.sanitize:  # or torch's pool would hide a read past the end of a tensor
            found |= {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        return found | ({"CUDA_VISIBLE_DEVICES": ""} if self.on_cpu else {})


def read_steps(root: Path, rehearsal: bool) -> dict[str, Step]:
    """A rehearsal takes the steps that say what to change for it, and runs them on the CPU."""
    try:
        given = parse_yaml((root / STEPS).read_bytes(), STEPS)
        steps = {name: Step.model_validate(step) for name, step in dict(given).items()}
    except FileNotFoundError:
        raise ParamsError("campaign", f"there is no {STEPS}; run it in a checkout") from None
    except ValidationError as error:
        raise ParamsError(*first_fault(error, Step.model_fields), STEPS) from None
    if not rehearsal:
        return steps
    alone = {"on_cpu": True, "jobs": 1, "share": 1}
    rehearsed = {name: step for name, step in steps.items() if step.rehearsal is not None}
    return {name: s.model_copy(update=alone | (s.rehearsal or {})) for name, s in rehearsed.items()}
