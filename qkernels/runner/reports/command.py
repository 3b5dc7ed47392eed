"""The commands that measure stored results again."""

import json
import shlex
from collections.abc import Iterable
from typing import Any

from qkernels.results.store import Record
from qkernels.runner.params import SUBJECTS, Params, project_root
from qkernels.runner.study import Study


def _command(study: Study, values: dict[str, Any], kind: str) -> str:
    """From the profile that is nearest to them."""
    differences = {}
    for profile in study.profiles:
        usual = Study.load(project_root(), study.name, profile, {}).values
        usual |= Params.of(usual | {"device": "cpu"}).model_dump(include=set(usual))
        differences[profile] = {k: v for k, v in values.items() if usual.get(k, v) != v}
    profile = min(differences, key=lambda name: len(differences[name]))
    words = ["qkernels", "figures", "--study", study.name, "--device", kind]
    words += ["--profile", profile] * (profile != "default")
    changed = ", ".join(
        f"{key}: {json.dumps(value)}" for key, value in differences[profile].items()
    )
    return shlex.join(words + ["--set", changed] * bool(changed))


def commands(study: Study, records: Iterable[Record]) -> list[str]:
    """One for each set of parameters. A record that does not say its own gets the study's."""
    runs: dict[tuple[str, str], dict[str, list[str]]] = {}
    for record in records:
        shared = {k: v for k, v in record.parameters.items() if k not in SUBJECTS}
        kind = "cpu" if record.measurement.machine.kind == "cpu" else "gpus"
        subjects = runs.setdefault((json.dumps(shared), kind), {})
        for key in record.parameters.keys() & SUBJECTS:
            subjects[key] = [*dict.fromkeys([*subjects.get(key, []), *record.parameters[key]])]
    found = (
        _command(study, own | json.loads(shared), kind) for (shared, kind), own in runs.items()
    )
    return list(dict.fromkeys(found))
