"""The command that measures a stored run again."""

import json
import shlex

from qkernels.results.records import RunRecords
from qkernels.runner.runs import of_profile
from qkernels.runner.study import Study

_UNKNOWN = "# The parameters of these results are unknown. This runs the study's defaults:\n"


def command(study: Study, one: RunRecords) -> str:
    """From the profile that is nearest to its parameters."""
    differences, values = {}, one.run.parameters
    for profile in study.profiles:
        usual = of_profile(study.name, profile)
        differences[profile] = {k: v for k, v in values.items() if usual.get(k, v) != v}
    profile = min(differences, key=lambda name: len(differences[name]))
    kind = "cpu" if one.records[0].measurement.machine.kind == "cpu" else "gpus"
    words = ["qkernels", "figures", "--study", study.name, "--device", kind]
    words += ["--profile", profile] * (profile != "default")
    changed = ", ".join(
        f"{key}: {json.dumps(value)}" for key, value in differences[profile].items()
    )
    return _UNKNOWN * (not values) + shlex.join(words + ["--set", changed] * bool(changed))
