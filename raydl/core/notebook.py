"""A summary of an object, as HTML for Jupyter or as text."""

import html
from collections.abc import Mapping

from raydl.redaction import redact

Summary = Mapping[str, object]  # A value is a number, a text, or a nested summary.
_MOST_ROWS = 20
_CELL = 'style="text-align: left; vertical-align: top"'


def as_html(title: str, summary: Summary) -> str:
    return f"<div><strong>{html.escape(printable(title))}</strong>{_table(summary)}</div>"


def as_text(summary: Summary, indent: str = "") -> str:
    rows = _rows(summary)
    width = max((len(name) for name, _ in rows), default=0)
    return "\n".join(
        f"{indent}{name}\n{as_text(value, indent + '  ')}"
        if isinstance(value, Mapping)
        else f"{indent}{name:{width}}  {value}"
        for name, value in rows
    )


def _table(summary: Summary) -> str:
    rows = (
        f"<tr><th {_CELL}>{html.escape(name)}</th><td {_CELL}>"
        f"{_table(value) if isinstance(value, Mapping) else html.escape(value)}</td></tr>"
        for name, value in _rows(summary)
    )
    return f"<table>{''.join(rows)}</table>"


def _rows(summary: Summary) -> list[tuple[str, Summary | str]]:
    rows = [
        (one_line(name), _as_cell(value))
        for name, value in summary.items()
        if value is not None and value != {}
    ]
    more = [("...", f"{len(rows) - _MOST_ROWS:,} more")] if len(rows) > _MOST_ROWS else []
    return rows[:_MOST_ROWS] + more


def _as_cell(value: object) -> Summary | str:
    if isinstance(value, Mapping):
        return value
    return f"{value:,}" if type(value) is int else one_line(value)


def one_line(value: object) -> str:
    return printable(str(value)).replace("\n", "\\n")


def printable(text: str) -> str:
    """Hides secrets, and escapes bytes that are not UTF-8 and control characters but line ends."""
    text = redact(text)
    return "".join(
        c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text
    )
