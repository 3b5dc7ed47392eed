"""An HTML page that stands alone. Its own policy forbids every request, and any other script."""

import base64
import hashlib
from html import escape
from pathlib import Path

from qkernels.atomic import write_atomically

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 75rem; margin: 1rem auto; padding: 1rem;
  color: #1a1a1a; background: #fff }
h1 { line-height: 1.2; margin-bottom: .2rem }
p, li { max-width: 52rem }
p, li, h1, h2, h3 { overflow-wrap: anywhere }
img { max-width: 100% }
.where { color: #555; margin-top: 0 }
.finding { font-size: 1.1rem; border-left: 4px solid #0173b2; padding: .3rem 1rem;
  background: #f3f8fb }
.finding b { font-weight: 500 }
.table { overflow: auto; max-height: 34rem; margin: .5rem 0 }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .15rem .6rem;
  border-bottom: 1px solid #ddd }
thead th { position: sticky; top: 0; background: #f4f4f4; cursor: pointer }
th[aria-sort=ascending]::after { content: " \\25B2" }
th[aria-sort=descending]::after { content: " \\25BC" }
pre { background: #f6f6f6; padding: .6rem; overflow-x: auto; font-size: 13px }
summary { cursor: pointer }
"""
_SCRIPT = """
const number = text => parseFloat(text.replaceAll(",", ""));
function order(a, b) {
  const difference = /^\\d+x\\d/.test(a) ? 0 : number(a) - number(b);
  return difference || a.localeCompare(b, "en", {numeric: true});
}
function sort(head) {
  const sign = head.ariaSort == "ascending" ? -1 : 1, body = head.closest("table").tBodies[0];
  for (const other of head.parentNode.cells) other.ariaSort = null;
  head.ariaSort = sign > 0 ? "ascending" : "descending";
  const rows = [...body.rows].map(row => [row.cells[head.cellIndex].textContent.trim(), row]);
  rows.sort(([a], [b]) => !a - !b || sign * order(a, b));
  for (const [, row] of rows) body.append(row);
}
for (const head of document.querySelectorAll("thead th")) {
  head.tabIndex = 0;
  head.title = "Sort";
  head.onclick = () => sort(head);
  head.onkeydown = event => { if (event.key == "Enter") sort(head) };
}
"""
_HASH = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{title}</title>
<style>{style}</style>
{body}
<script>{script}</script>
</html>
"""
_POLICY = (
    f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{_HASH}'"
)


def write_page(path: Path, title: str, body: str) -> Path:
    parts = {"policy": _POLICY, "title": escape(title), "style": _STYLE, "script": _SCRIPT}
    write_atomically(path, _PAGE.format(body=body, **parts).encode(errors="replace"))
    return path
