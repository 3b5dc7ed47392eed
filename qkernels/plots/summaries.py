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
from qkernels.results.store import FINDING

_GROUP = ["m", "threads", "contender", "dtype"]


def show(table: pd.DataFrame, folded: str = "") -> HTML:
    """Every row, with users' text escaped. `folded` is the title of a table that starts closed."""
    rows = re.sub(r">\s+<", "><", table.to_html(index=False, na_rep="", border=0))
    html = f'<div class="table">{rows}</div>' if len(table) else "<p>None.</p>"
    return HTML(f"<details><summary>{escape(folded)}</summary>{html}</details>" if folded else html)


def headline(sentences: Iterable[str], place: Path) -> HTML:
    """A report's lead. It is also stored in the study's folder, for the index."""
    text = (
        " ".join(sentences).replace("\n ", "\n").strip()
        or "Nothing was timed that would answer this."
    )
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


def doubtful(table: pd.DataFrame) -> pd.Series:
    """The cases in whose heat a peer failed the check: that peer may have been the fastest."""
    heat = pd.MultiIndex.from_frame(table[["race", "m", "threads", "format", "dtype"]])
    wrong = ~table.ours & ~table.guest & (table.status == "wrong")
    return pd.Series(heat.isin(heat[wrong]), table.index)


def over_peers(table: pd.DataFrame, ours: Collection[str]) -> Iterator[str]:
    """A sentence for each M: some of our kernels against the best peer, losses included."""
    raced = table.assign(doubtful=doubtful(table))[table.contender.isin(ours)].dropna(
        subset="speedup"
    )
    for m, rows in raced[~raced.doubtful].groupby("m"):
        yield (
            f"At M={m}, qkernels is {geometric_mean(rows.speedup):.2f}x as fast as the best peer "
            f"({span(rows.speedup, '{:.2f}x')} over {len(rows)} cases), "
            f"which was {_tally(rows.rival)}."
        )
    if count := raced.doubtful.sum():
        yield f"That leaves out {count} in which a peer missed its error bound."


def findings(table: pd.DataFrame) -> HTML:
    """A sentence for each of our kernels at each M and number of threads, losses included."""
    items = []
    for (m, threads, contender, dtype), rows in table.dropna(subset="speedup").groupby(_GROUP):
        blocks = "the same weights" if (rows.format == rows.rival_format).all() else "as many bits"
        verdicts = (f"{verdict} in {n}" for verdict, n in rows.verdict.value_counts().items())
        sentence = (
            f"is {geometric_mean(rows.speedup):.2f}x as fast as the best peer "
            f"({', '.join(rows.rival.unique())}) on {blocks}, ranging over "
            f"{span(rows.speedup, '{:.2f}x')}: "
            f"{', '.join(verdicts)} of {len(rows)} cases. "
            f"It reaches {span(rows.read_share, '{:.0%}')} of read bandwidth. "
            f"Bound by {_tally(rows.bound)}."
        )
        lead = f"{with_threads(f'M={m}', threads)}: {contender} ({dtype})"
        items.append(f"<li><b>{escape(lead)}</b> {escape(sentence)}</li>")
    return HTML(f"<ul>{''.join(items)}</ul>" if items else "<p>No peer ran the same work.</p>")


def speedups(table: pd.DataFrame) -> pd.DataFrame:
    """Our kernels by format, over all shapes."""
    return pd.DataFrame(
        {
            "case": with_threads(f"M={m}", threads),
            "kernel": f"{contender} ({dtype})",
            "format": fmt,
            "against": ", ".join((rows.rival + " " + rows.rival_format).unique()),
            "speedup": f"{geometric_mean(rows.speedup):.2f}x",
            "range": span(rows.speedup, "{:.2f}"),
            "read bandwidth": span(rows.read_share, "{:.0%}"),
            "peak arithmetic": span(rows.arithmetic_share, "{:.0%}"),
            "bound by": _tally(rows.bound),
        }
        for (m, threads, contender, dtype, _, fmt), rows in table.dropna(subset="speedup").groupby(
            [*_GROUP, "bits", "format"]
        )
    )


def cases(table: pd.DataFrame) -> pd.DataFrame:
    """Every timed case."""
    timed = table[table.status == "timed"]
    patterns = {
        **dict.fromkeys(("ms", "eager_ms", "gb_per_s", "prepare_seconds"), "{:.3g}"),
        **dict.fromkeys(("read_share", "arithmetic_share"), "{:.0%}"),
        **dict.fromkeys(("speedup", "low", "high"), "{:.2f}"),
        "nmse": "{:.0e}",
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
        *("bound", "rival", "speedup", "low", "high", "verdict", "nmse", "prepare_seconds"),
    ]
    shown = timed[columns].dropna(axis="columns", how="all").fillna("")
    return shown.rename(columns=lambda name: name.replace("_", " "))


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
        "What was not timed, and why": not_timed,
    }
    return HTML("".join(f"<h2>{name}</h2>{show(of(table)).data}" for name, of in parts.items()))
