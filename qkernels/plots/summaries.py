"""The report's tables and sentences, each computed from one machine's rows of the results."""

import re
from collections.abc import Collection, Iterable, Iterator
from html import escape
from pathlib import Path

import pandas as pd
from IPython.display import HTML

from qkernels.atomic import write_atomically
from qkernels.plots.style import with_threads
from qkernels.results import geometric_mean
from qkernels.results.speedups import PEER_FAILED
from qkernels.results.store import FINDING
from qkernels.results.views import notes, shown, view_of

_GROUP = ["m", "threads", "contender", "dtype"]


def show(table: pd.DataFrame, folded: str = "") -> HTML:
    """Every row, with users' text escaped. `folded` is the title of a table that starts closed."""
    rows = re.sub(r">\s+<", "><", table.to_html(index=False, na_rep="", border=0))
    html = f'<div class="table">{rows}</div>' if len(table) else "<p>None.</p>"
    return HTML(f"<details><summary>{escape(folded)}</summary>{html}</details>" if folded else html)


def headline(sentences: Iterable[str], place: Path) -> HTML:
    """A report's lead, after any notes on its run. It is also stored, for the index."""
    text = " ".join(sentences).replace("\n ", "\n").strip()
    caveats = notes(*shown(place)) if view_of(place) else []
    text = "\n".join([*caveats, text or "Nothing was timed that would answer this."])
    write_atomically(place / FINDING, f"{text}\n".encode())
    lines = "<br><br>".join(map(escape, text.splitlines()))
    return HTML(f'<p class="finding"><b>{lines}</b></p>')


def guests(table: pd.DataFrame) -> list[str]:
    """The users' own kernels, for a figure that otherwise names its contenders."""
    return list(table.contender[table.guest].unique())


def span(values: pd.Series, pattern: str) -> str:
    low, high = pattern.format(values.min()), pattern.format(values.max())
    return low if low == high else f"{low} to {high}"


def _tally(words: pd.Series) -> str:
    counts = words.value_counts()
    return ", ".join(f"{w} ({n})" if len(counts) > 1 else str(w) for w, n in counts.items())


def _ratio(values: pd.Series, rival: str) -> str:
    cases = f"{span(values, '{:.2f}x')} over {len(values)} cases" if len(values) > 1 else "one case"
    return f"{geometric_mean(values):.2f}x as fast as {rival} ({cases})"


def _over_both(rows: pd.DataFrame) -> list[str]:
    """Two numbers, of which neither ever stands in for the other."""
    peers, dense = rows.dropna(subset="speedup"), rows.dense_speedup.dropna()
    found = []
    if len(peers):
        best = _ratio(peers.speedup, "the best peer with quantized weights")
        found.append(f"{best}, which was {_tally(peers.rival)}")
    return found + ([_ratio(dense, "dense")] if len(dense) else [])


def _unlike(rows: pd.DataFrame) -> Iterator[str]:
    """A peer that does other work is named if it rounds where we do not, or if it ever wins."""
    raced = rows.dropna(subset="unlike_speedup")
    for (rival, takes), cases in raced.groupby(["unlike_rival", "unlike_rival_takes"]):
        lost = cases[cases.unlike_speedup < 1]
        if len(lost) or ("rounds" in takes and cases.activations.eq("exact").any()):
            losses = f", and slower in {len(lost)}: {', '.join(lost.format.unique())}"
            ratio = _ratio(cases.unlike_speedup, f"{rival}, which takes {takes}")
            yield ratio + losses * bool(len(lost))


def standing(rows: pd.DataFrame, subject: str) -> str:
    """How some cases stand against the peers and against dense, if any ran; losses included."""
    claims = [*filter(None, [", and ".join(_over_both(rows))]), *_unlike(rows)]
    if not claims:
        return ""
    alone = rows.rival.isna().all() and rows.left_out.isna().all()
    ending = " No peer with quantized weights ran the same work." * bool(alone)
    return f"{subject} is {'. It is '.join(claims)}.{ending}"


def left_out(rows: pd.DataFrame) -> Iterator[str]:
    if count := rows.left_out.eq(PEER_FAILED).sum():
        yield f"That leaves out {count} in which a peer got no time, as it was wrong or failed."


def over_peers(table: pd.DataFrame, ours: Collection[str]) -> Iterator[str]:
    """Sentences for each M, on some of our kernels."""
    raced = table[table.contender.isin(ours)]
    for m, rows in raced.groupby("m"):
        if paragraph := standing(rows, f"At M={m}, qkernels"):
            yield f"{paragraph}\n"
    yield from left_out(raced)
    if marked := set(table.contender[table.over_bound]) & set(raced.rival):
        yield f"The error of {', '.join(sorted(marked))} is above our bound in some cases."


def _compared(table: pd.DataFrame) -> pd.DataFrame:
    return table.dropna(subset=["speedup", "dense_speedup", "unlike_speedup"], how="all")


def findings(table: pd.DataFrame) -> HTML:
    """Sentences for each of our kernels at each M and number of threads, losses included."""
    items = []
    for (m, threads, contender, dtype), rows in _compared(table).groupby(_GROUP):
        sentences, peers = [standing(rows, "It")], rows.dropna(subset="speedup")
        if len(peers):
            same = (peers.format == peers.rival_format).all()
            verdicts = (f"{verdict} in {n}" for verdict, n in peers.verdict.value_counts().items())
            blocks = "the same weights" if same else "as many bits"
            sentences.append(
                f"Against that peer, on {blocks}: {', '.join(verdicts)} of {len(peers)} cases."
            )
        sentences.append(f"It reaches {span(rows.read_share, '{:.0%}')} of read bandwidth.")
        sentences.append(f"Bound by {_tally(rows.bound)}.")
        lead = f"{with_threads(f'M={m}', threads)}: {contender} ({dtype})."
        items.append(f"<li><b>{escape(lead)}</b> {escape(' '.join(sentences))}</li>")
    return HTML(f"<ul>{''.join(items)}</ul>" if items else "<p>No peer ran the same work.</p>")


def _mean(values: pd.Series) -> str:
    return f"{geometric_mean(values.dropna()):.2f}x" if values.notna().any() else ""


def speedups(table: pd.DataFrame) -> pd.DataFrame:
    """Our kernels by format, over all shapes."""
    found = []
    for (m, threads, contender, dtype, _, fmt), rows in _compared(table).groupby(
        [*_GROUP, "bits", "format"]
    ):
        peers, unlike = (rows.dropna(subset=f"{kind}speedup") for kind in ("", "unlike_"))
        row = {
            "case": with_threads(f"M={m}", threads),
            "kernel": f"{contender} ({dtype})",
            "format": fmt,
            "quantized peer": ", ".join(
                {f"{r.rival} {r.rival_format}": 0 for r in peers.itertuples()}
            ),
            "over that peer": _mean(peers.speedup),
            "range": span(peers.speedup, "{:.2f}") if len(peers) else "",
            "over dense": _mean(rows.dense_speedup),
            "over a peer with other activations": " ".join(
                [_mean(unlike.unlike_speedup), *unlike.unlike_rival.unique()]
            ),
            "read bandwidth": span(rows.read_share, "{:.0%}"),
            "peak arithmetic": span(rows.arithmetic_share, "{:.0%}"),
            "bound by": _tally(rows.bound),
        }
        found.append(row)
    return pd.DataFrame(found)


def _caveat(table: pd.DataFrame) -> pd.Series:
    marks = pd.Series(None, table.index, object).mask(table.over_bound, "error above our bound")
    return marks.mask(table.disturbed, "disturbed by a busy machine")


def caveats(table: pd.DataFrame) -> pd.DataFrame:
    """The timed cases that are marked."""
    marked = table.assign(caveat=_caveat).dropna(subset="caveat")
    return marked[["caveat", "contender", "format", "shape", "m", "threads", "reason"]]


def cases(table: pd.DataFrame) -> pd.DataFrame:
    """Every timed case."""
    timed = table[table.status == "timed"].assign(caveat=_caveat)
    patterns = {
        **dict.fromkeys(("ms", "eager_ms", "gb_per_s", "prepare_seconds"), "{:.3g}"),
        **dict.fromkeys(("read_share", "arithmetic_share"), "{:.0%}"),
        **dict.fromkeys(("speedup", "low", "high", "dense_speedup", "unlike_speedup"), "{:.2f}"),
        "nmse": "{:.1e}",
    }
    timed = timed.assign(
        **{c: timed[c].map(p.format, na_action="ignore") for c, p in patterns.items()}
    )
    columns = [
        *(
            "shape",
            *["cache"] * (timed.cache.nunique() > 1),
            *_GROUP,
            "format",
            "ms",
            "eager_ms",
            "gb_per_s",
            "read_share",
            "arithmetic_share",
        ),
        *("bound", "rival", "speedup", "low", "high", "verdict", "left_out", "dense_speedup"),
        *("unlike_rival", "unlike_speedup", "nmse", "caveat", "prepare_seconds"),
    ]
    filled = timed[columns].dropna(axis="columns", how="all").fillna("")
    return filled.rename(columns=lambda name: name.replace("_", " "))


def conversions(table: pd.DataFrame) -> pd.DataFrame:
    """What each weight lost in each format, and how long it took to get there."""
    columns = {
        "bits_per_weight": ("bits", "{:.2f}"),
        "error": ("error", "{:.2%}"),
        "error_over_ggml": ("over ggml's", "{:.3f}"),
        "quantize_ns": ("quantize, ns a weight", "{:.2f}"),
        "ggml_quantize_ns": ("ggml, ns a weight", "{:.2f}"),
        "import_mb_per_s": ("import, MB/s", "{:.0f}"),
    }
    rows = table.dropna(subset="error").drop_duplicates(["shape", "origin", "format"])
    rows = rows.sort_values(["shape", "error"])
    numbers = {
        name: rows[column].map(pattern.format, na_action="ignore")
        for column, (name, pattern) in columns.items()
    }
    return rows[["shape", "format"]].assign(**numbers).fillna("")


def not_timed(table: pd.DataFrame) -> pd.DataFrame:
    """What was skipped, wrong or failed, and why."""
    left = table[table.status != "timed"].groupby(["status", "reason"])[
        ["contender", "format", "shape"]
    ]
    return left.agg(lambda values: ", ".join(values.unique())).reset_index()


def conditions(table: pd.DataFrame) -> pd.DataFrame:
    timed = table[table.status == "timed"]
    facts = {
        "device": table.device,
        "measured on": table.created.dt.strftime("%Y-%m-%d"),
        "source hash": table.source,
        "versions": table.versions,
        "weights": table.origin,
        "cache": table.cache,
        "rounds": timed.rounds.astype(str),
    }
    rows = {name: "; ".join(values.unique()) for name, values in facts.items()}
    for threads, group in timed.groupby("threads"):
        read = span(group.read_gb_per_s, "{:.1f}")
        rows[with_threads("read bandwidth", threads)] = f"{read} GB/s"
    for contender, group in timed.groupby("contender"):
        scalar = ", ".join(group[group.scalar].format.unique())
        rows[str(contender)] = "; ".join(group.detail.unique()) + f"; scalar for {scalar}" * bool(
            scalar
        )
    return pd.DataFrame({"condition": list(rows), "value": list(rows.values())})


def particulars(table: pd.DataFrame) -> HTML:
    """How every report ends."""
    parts = {
        "Every case": cases,
        "Conditions": conditions,
        **({"Timed, with a caveat": caveats} if len(caveats(table)) else {}),
        "What was not timed, and why": not_timed,
    }
    return HTML("".join(f"<h2>{name}</h2>{show(of(table)).data}" for name, of in parts.items()))
