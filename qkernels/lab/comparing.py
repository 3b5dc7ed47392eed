"""`compare`: a user's functions in a race with ours and the peers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from matplotlib.figure import Figure

from qkernels import plots, results
from qkernels.bench import Contender, Entry, Workload, measure
from qkernels.bench.contender import dtype_of
from qkernels.bench.guests import Kernel, contender_of
from qkernels.bench.registry import CONTENDERS, PEERS, ours_for
from qkernels.bench.supervisor import Measurement
from qkernels.formats import Format, get_format
from qkernels.formats.row import FLOAT_TYPES
from qkernels.ops import check_activations
from qkernels.results.store import results_file
from qkernels.results.table import table_of
from qkernels.runner.params import Params, ParamsError


@dataclass(frozen=True, repr=False)
class Comparison:
    measurements: list[Measurement]
    given: list[str]
    """The names of the contenders that were asked for."""
    params: Params

    @cached_property
    def _table(self) -> pd.DataFrame:
        return table_of(self.measurements, self.params.machine_name)

    def to_dataframe(self) -> pd.DataFrame:
        """A row for each case, as `results.load` gives."""
        return self._table.copy()

    def save(self, path: str | Path | None = None) -> Path:
        """Add to a results file, or to a folder's; by default to outputs/<machine>/compare."""
        p = self.params
        file = results_file(Path(path or results.folder(p.outputs_path, p.machine_name, "compare")))
        results.save(self.measurements, file)
        return file

    def figure(self, **style: Any) -> Figure:
        """It takes what a params file has under `figure`."""
        if self._table.m.nunique() > 1:
            return plots.time_by_tokens(self._table, **style)
        return plots.by_shape(self._table.assign(panel=self._table.format), "us", **style)

    def _findings(self) -> list[str]:
        found: list[str] = []
        for name, rows in self._table[self._table.contender.isin(self.given)].groupby("contender"):
            found += filter(None, [plots.standing(rows, str(name))])
            if len(raced := rows.dropna(subset="speedup")):
                verdicts = ", ".join(f"{v} in {n}" for v, n in raced.verdict.value_counts().items())
                found.append(f"Against that peer it is {verdicts} of {len(raced)} cases.")
            found += plots.left_out(rows)
            found += [f"{name}: {why}." for why in rows.reason[rows.over_bound][:1]]
            lost = rows[rows.status != "timed"].drop_duplicates("status")
            found += [f"{name}: {row.status}: {row.reason}." for row in lost.itertuples()]
        if busy := self._table.disturbed.sum():
            found.append(f"A busy machine disturbed {busy} cases, which have no speedup.")
        return found

    def _times(self) -> pd.DataFrame:
        timed = self._table.query("status == 'timed'").sort_values("ms")
        timed = timed.sort_values(["shape", "format", "m"], kind="stable")
        ours = results.against(self._table, [*timed[timed.ours].contender.unique(), ""])
        case = ["race", "m", "contender"]
        ratios = {
            tuple(row[case]): f"{row.speedup:.3g}x ({row.low:.3g} to {row.high:.3g}), {row.verdict}"
            for _, row in ours[ours.contender != ours.rival].iterrows()
        }
        return timed[["shape", "format", "m", "contender", "activations"]].assign(
            **{
                "\N{MICRO SIGN}s": (1e3 * timed.ms).round(1),
                "of read bandwidth": timed.read_share.map("{:.0%}".format),
                "speed over qkernels": [
                    ratios.get(tuple(key), "") for key in timed[case].to_numpy()
                ],
                "NMSE": timed.nmse.map("{:.0e}".format),
                "caveat": plots.caveats(timed).caveat.reindex(timed.index, fill_value=""),
            }
        )

    def __repr__(self) -> str:
        times = self._times()
        return "\n".join([*self._findings(), *[times.to_string(index=False)] * bool(len(times))])

    def _repr_html_(self) -> str:
        return "".join(
            [
                *(f"<p><b>{escape(sentence)}</b></p>" for sentence in self._findings()),
                plots.inline(self.figure(width=9), "The contenders' times"),
                plots.show(self._times()).data,
                plots.show(plots.not_timed(self._table), folded="Not timed").data,
                plots.show(plots.conditions(self._table), folded="Conditions").data,
            ]
        )


def _given(kernels: Any, activations: str | None) -> list[Contender]:
    """Each under a name of its own. `activations` is for functions that declare none."""
    several = (
        kernels if isinstance(kernels, Iterable) and not isinstance(kernels, str) else [kernels]
    )
    named = kernels.items() if isinstance(kernels, Mapping) else (("", k) for k in several)
    found: dict[str, Contender] = {}
    for name, kernel in named:
        made = contender_of(kernel)
        made = made.limited(activations=activations) if made.undeclared and activations else made
        if made is not CONTENDERS.get(made.name):
            base = str(name or made.name)
            names = (base, *(f"{base} {number}" for number in range(2, len(found) + 4)))
            made = replace(made, name=next(n for n in names if n not in found | CONTENDERS))
        found[made.name] = made
    return list(found.values())


def _rivals(
    fmt: Format, workload: Workload, modes: set[str], dtype: torch.dtype, device: torch.device
) -> list[Contender]:
    """Ours, and the peers that round activations as the given contenders do."""
    ours = {mine.name: mine for mine in (ours_for(fmt, device, mode) for mode in sorted(modes))}
    if device.type == "cpu":  # where "int8" serves for "int8-token"
        modes = modes | {mine.activations for mine in ours.values()}
    return [
        *ours.values(),
        *(
            peer
            for peer in PEERS
            if peer.activations in modes and dtype in peer.dtypes and device.type in peer.devices
            if (peer.stacks if workload.experts else peer.matrices)
        ),
    ]


def _listed(value: Any) -> Any:
    if isinstance(value, Format):
        return value.key
    if isinstance(value, Path):
        return str(value)
    return (
        [*map(_listed, value)]
        if isinstance(value, Iterable) and not isinstance(value, str)
        else value
    )


def compare(
    contenders: Kernel | Iterable[Kernel] | Mapping[str, Kernel] = (),
    shapes: Any = "4096x4096",
    formats: Any = "q4_0",
    m: int | Iterable[int] = 1,
    activations: str | None = None,
    *,
    rivals: Iterable[str] | None = None,
    dtype: torch.dtype | str | None = None,
    device: str = "auto",
    threads: int | str = "all",
    rounds: int = 12,
    cache: str = "cold",
    seed: int = 0,
) -> Comparison:
    """Check and time functions `fn(x, w)` beside ours and the peers, or beside the `rivals` named.

    A shape is "NxK", (N, K), or anything else that a params file takes.
    """
    check_activations(activations or "exact")
    given, sizes = _given(contenders, activations), _listed(shapes)
    one_shape = isinstance(sizes, list) and [type(size) for size in sizes] == [int, int]
    values = {
        "shapes": [sizes] if one_shape else sizes,
        "formats": _listed(formats),
        "m": _listed(m),
    }
    values |= dict.fromkeys(("threads", "batch_threads"), [threads])  # noqa: RUF024
    values |= dict.fromkeys(("rounds", "batch_rounds"), rounds)
    p = Params.of(values | {"device": str(device), "cache": cache, "seed": seed, "any_shape": True})
    p.check_threads()
    if not p.formats:
        raise ParamsError("formats", "name at least one")
    place = torch.device(p.device)
    modes = {c.activations for c in given} or {activations or "exact"}
    usual = [torch.float16, torch.bfloat16] * (place.type == "cuda") + [
        torch.float32,
        *FLOAT_TYPES.values(),
    ]
    taken = (t for t in usual if all(t in c.dtypes for c in given))
    kind = dtype_of(dtype or next(taken, usual[0]))
    named = (
        None
        if rivals is None
        else [*map(contender_of, [rivals] if isinstance(rivals, str) else rivals)]
    )

    done = []
    for workload in p.workloads:
        for fmt in map(get_format, p.formats):
            others = _rivals(fmt, workload, modes, kind, place) if named is None else named
            field = [Entry(c, fmt, kind, tuple(p.m)) for c in (*given, *others)]
            done.append(measure(field, workload, isolated=False, **p.timing))
    return Comparison(done, [c.name for c in given], p)
