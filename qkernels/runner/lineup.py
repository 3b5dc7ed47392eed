"""Users' kernels in a study's races, and two revisions in place of one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from qkernels.bench.cases import Entry
from qkernels.bench.guests import SEPARATOR, contender_of
from qkernels.bench.registry import CONTENDERS
from qkernels.bench.revisions import has_package, labelled, ours_in


def guests(field: Sequence[Entry], kernels: Sequence[str], root: Path) -> list[Entry]:
    """Each runs what any of ours does: the same formats, types and numbers of tokens."""
    work: dict[tuple[object, object], Entry] = {}
    for entry in (e for e in field if e.contender.ours):
        known = work.setdefault((entry.format, entry.dtype), entry)
        work[entry.format, entry.dtype] = replace(known, m=tuple(sorted({*known.m, *entry.m})))
    contenders = [contender_of(spec, root) for spec in kernels]
    return [replace(entry, contender=c) for c in contenders for entry in work.values()]


def at_revisions(
    field: Sequence[Entry], like: Sequence[Entry], kernels: Sequence[str], trees: Sequence[Path]
) -> Iterator[Entry]:
    """Peers are left out. A kernel whose file a revision lacks races only in the other.

    One that the notebook itself defines is today's, and so runs only on the last side.
    """
    for entry in (e for e in field if e.contender.name not in CONTENDERS):
        yield replace(entry, contender=labelled(entry.contender, trees[-1]))
    field = [entry for entry in field if entry.contender.name in CONTENDERS]
    for tree in trees:
        present = [spec for spec in kernels if (tree / spec.rpartition(SEPARATOR)[0]).exists()]
        ours = [e for e in field if e.contender.ours and has_package(tree)]
        for entry in (replace(e, contender=ours_in(tree, e.contender)) for e in ours):
            yield replace(entry, contender=labelled(entry.contender, tree))
        for entry in guests(like, present, tree):
            yield replace(entry, contender=labelled(entry.contender, tree))
