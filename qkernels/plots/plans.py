"""The advisor's plans, as tables and as the files that `quantize_model` takes."""

import json
from collections import Counter
from collections.abc import Sequence
from html import escape
from pathlib import Path

import pandas as pd
from IPython.display import HTML
from slugify import slugify

from qkernels.atomic import write_atomically
from qkernels.formats import get_format
from qkernels.models.summaries import kind_of
from qkernels.plots.summaries import show
from qkernels.results.models import ModelRun


def _spelt_out(name: str) -> str:
    """As MLX does, its formats would otherwise take the dense weight's type for their scales."""
    return name + ":float16" * (get_format(name).quantizer == "mlx" and ":" not in name)


def plans(runs: Sequence[ModelRun], place: Path) -> HTML:
    parts, stems = [], Counter[str]()
    for facts in (run.facts for run in runs if run.facts.layers[0].planned):
        stem = slugify(f"{facts.name} {facts.budget}", max_length=150)
        stems[stem] += 1  # the same model and budget, on another text
        file = f"plan-{stem}{f'-{stems[stem]}' * (stems[stem] > 1)}.json"
        plan = {layer.name: _spelt_out(layer.planned) for layer in facts.layers}
        write_atomically(place / file, json.dumps(plan, indent=1).encode() + b"\n")
        layers = pd.DataFrame(
            {"layer": layer.name, "shape": layer.shape, "planned": layer.planned}
            | layer.sensitivity
            for layer in facts.layers
        )
        counts = pd.crosstab(layers.layer.map(kind_of), layers.planned).rename_axis(columns=None)
        order = sorted(counts, key=lambda name: get_format(name).bits)
        parts += [
            f"<p><b>{escape(facts.name)}</b>, on {escape(facts.text)}: <code>{file}</code></p>",
            show(counts[order].reset_index()).data,
            show(layers.round(6), folded="Each layer's sensitivity, in nats a token").data,
        ]
    return HTML("".join(parts) or "<p>None: a plan needs the model's weights, and a text.</p>")
