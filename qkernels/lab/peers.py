"""`check` on every peer, and on our own kernels, as a report."""

from collections.abc import Iterator
from functools import partial
from html import escape
from itertools import product
from pathlib import Path
from typing import Any

import loky
import pandas as pd
import torch
from tqdm import tqdm

from qkernels import plots
from qkernels.bench.conformance import hazards
from qkernels.bench.machine import describe, versions
from qkernels.bench.registry import CONTENDERS, PEERS
from qkernels.bench.supervisor import submit
from qkernels.lab.checking import FAILED, NOT_RUN, PASSED, Conformance, check
from qkernels.privacy import anonymous
from qkernels.runner.reports.page import write_page

FORMATS = ("q4_0", "q4_1", "q4_k", "q6_k", "q8_0", "tq2_0", "mxfp4", "nf4", "uint4g128")
_OURS = ("dot", "dot-exact", "lut", "triton", "triton-int8-token")
_ANY_FORMAT = ("dense", "torch-int8", "torch-fp8")
"""These start from the dequantized weight."""
_HAZARDS = list(hazards.cases(hazards.Room(1, 32, 1, False), 0))


def _isolated(name: str, fmt: str, device: str, gathered: bool, only: list[str]) -> Conformance:
    """A crash costs only the hazard in which it happens."""
    options: dict[str, Any] = {"gathered": True} if gathered else {}
    try:
        return submit(partial(check, name, fmt, device=device, only=only, **options)).result()
    except loky.BrokenProcessPool:
        if len(only) == 1:
            return Conformance("", [(only[0], FAILED, 0, "crashed its process")], [])
    parts = [
        _isolated(name, fmt, device, gathered, [hazard])
        for hazard in only
        if hazard not in hazards.WATCHED
    ]
    rows = {row[0]: row for part in parts for row in part.rows}
    failures = {f.hazard: f for part in parts for f in part.failures}
    return Conformance(max(p.subject for p in parts), [*rows.values()], [*failures.values()])


def _subjects(device: str) -> Iterator[tuple[str, str, bool]]:
    """Dense peers, and all on experts, have the first format."""
    for contender, fmt in product([*PEERS, *map(CONTENDERS.__getitem__, _OURS)], FORMATS):
        if torch.device(device).type in contender.devices:
            first = fmt == FORMATS[0]
            if contender.matrices and (first or not contender.name.startswith(_ANY_FORMAT)):
                yield contender.name, fmt, False
            if contender.stacks and first:
                yield contender.name, fmt, True


def publish(device: str, place: Path) -> Path:
    rows, details = [], []
    for name, fmt, gathered in tqdm(list(_subjects(device)), unit="check", disable=None):
        result = _isolated(name, fmt, device, gathered, _HAZARDS)
        subject = {"kernel": name, "format": fmt + " experts" * gathered}
        if set(result.results.values()) != {NOT_RUN}:
            rows += [subject | row for row in result.to_dataframe().to_dict("records")]
            title = escape(f"{name}, {subject['format']}")
            details += [f"<details><summary>{title}</summary>{result._repr_html_()}</details>"] * (
                FAILED in result.results.values()
            )
    table = pd.DataFrame(rows)
    table["note"] = table.note.map(anonymous)
    failed = table[table.result == FAILED]
    found = failed.groupby(["kernel", "hazard"], sort=False).agg(
        formats=("format", ", ".join), example=("note", "first")
    )
    clean = [name for name in table.kernel.unique() if name not in set(failed.kernel)]
    sentences = [
        f"{name} fails on {', '.join(r.hazard.unique())}."
        for name, r in failed.groupby("kernel", sort=False)
    ]
    sentences += [f"No fault in {', '.join(clean)}."] * bool(clean)
    counts = table.pivot_table("hazard", ["kernel", "format"], "result", "count", 0, sort=False)
    counts = counts.reindex(columns=[FAILED, PASSED, NOT_RUN], fill_value=0).rename_axis(
        columns=None
    )
    idle = [c.name for c in PEERS if c.name not in set(table.kernel)]
    software = ", ".join(f"{name} {version}" for name, version in versions().items())
    body = [
        "<h1>What qk.check finds in the peers</h1>",
        plots.headline(sentences, place).data,
        "<p>Each is held to this project's error bounds, which it does not itself promise, and is "
        "called through this project's adapter.</p>",
        plots.show(found.reset_index()).data,
        "<h2>Each failure, and where it is</h2>",
        *details,
        "<h2>Hazards, by kernel and format</h2>",
        plots.show(counts.reset_index()).data,
        f"<h2>Conditions</h2><p>{escape(f'{describe(device)}. {software}.')} Not run here: "
        f"{escape(', '.join(idle) or 'none')}. <code>make check-peers</code> makes this page.</p>",
    ]
    return write_page(place / "report.html", "Conformance of the peers", "\n".join(body))
