"""Users' text as text, in Markdown and in CSV."""

import re

import pandas as pd

_JOINER = "&#8288;"
"""It shows as nothing, and keeps GitHub from seeing a link, a person, an issue or an emoji."""


def markdown(text: object) -> str:
    escaped = re.sub(r"[\\`*_\[\]<>|&~$!#]|^[-+=]", r"\\\g<0>", " ".join(str(text).split()))
    escaped = re.sub(r"^(\d+)([.)])(?!\S)", r"\1\\\2", escaped)
    return re.sub(r"(?i)[@#:](?=\S)|\bwww(?=\.)", rf"\g<0>{_JOINER}", escaped)


def markdown_table(table: pd.DataFrame) -> str:
    rows = [map(markdown, row) for row in (table.columns, *table.to_numpy())]
    head, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([head, "|" + "---|" * table.shape[1], *body])


def fenced(code: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}\n{code}\n{fence}"


def csv(table: pd.DataFrame) -> bytes:
    """Text that a spreadsheet would run gets an apostrophe. Excel needs the byte-order mark."""

    def cell(value: object) -> object:
        if isinstance(value, list):
            return " ".join(map(str, value))
        runs = isinstance(value, str) and re.match(r"[\t\r]|\s*[-+=@]", value)
        return f"'{value}" if runs else value

    content: str = table.map(cell).to_csv(index=False, float_format="%.5g", lineterminator="\r\n")
    return content.encode("utf-8-sig", "replace")
