"""The parts of an HTML page that loads nothing and runs no script. All text is escaped."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape

_STYLE = """
:root { color-scheme: light dark; --paper: #fff; --ink: #1f2328; --soft: #59636e; --rule: #d1d9e0;
  --panel: #f6f8fa; --accent: #0969da; --warn: #9a6700 }
@media (prefers-color-scheme: dark) { :root { --paper: #0d1117; --ink: #e6edf3; --soft: #9198a1;
  --rule: #3d444d; --panel: #161b22; --accent: #58a6ff; --warn: #e3b341 } }
body { background: var(--paper); color: var(--ink); font: 15px/1.5 system-ui, sans-serif;
  max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.5rem; margin-bottom: 0 }
h2 { font-size: 1.2rem; border-bottom: 1px solid var(--rule); margin-top: 2rem }
h3 { font-size: 1rem; margin-bottom: .3rem }
pre, code, summary { font: 13px/1.45 ui-monospace, Menlo, Consolas, monospace }
pre { background: var(--panel); border-radius: 6px; padding: .7rem; overflow: auto;
  margin: .4rem 0 }
details { border-left: 2px solid var(--rule); padding-left: .7rem; margin: .6rem 0 }
summary { cursor: pointer }
a { color: var(--accent); margin-right: 1rem }
figure { margin: .5rem 0 }
figcaption, .soft { color: var(--soft); font-size: 13px }
.refused li::marker, .advice li::marker { color: var(--warn) }
.refused { color: var(--warn); font-size: 14px; margin: .3rem 0 }
table { border-collapse: collapse }
th, td { text-align: right; padding: .2rem .7rem; border-bottom: 1px solid var(--rule) }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
.words td, .words th { text-align: left; font-size: 13px; overflow-wrap: break-word }
.bar { background: var(--accent); height: .35rem; min-width: 1px }
"""


def tag(name: str, text: object, style: str = "") -> str:
    attribute = f' class="{style}"' if style else ""
    return f"<{name}{attribute}>{escape(str(text))}</{name}>"


def listed(items: Iterable[object], style: str = "plain") -> str:
    inside = "".join(tag("li", item) for item in items)
    return inside and f'<ul class="{style}">{inside}</ul>'


def folded(summary: object, inside: str, is_open: bool = False) -> str:
    return f"<details{' open' * is_open}>{tag('summary', summary)}{inside}</details>"


def row(cell: str, items: Iterable[object]) -> str:
    return f"<tr>{''.join(tag(cell, '-' if x is None else x) for x in items)}</tr>"


def document(title: str, body: str) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"{tag('title', title)}<style>{_STYLE}</style></head>\n<body>"
        f"{tag('h1', title)}{body}\n</body></html>\n"
    )


def framed(page: str) -> str:
    """A frame keeps the page's style away from a notebook's, and the base its links."""
    inside = escape(page.replace("<head>", '<head><base href="about:srcdoc">', 1))
    return f'<iframe style="width:100%;height:40rem;border:0" srcdoc="{inside}"></iframe>'
