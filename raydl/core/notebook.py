"""What Jupyter shows of an object, and the clean-up after showing one."""

import html
import sys
import weakref
from collections.abc import Mapping
from typing import Any

Facts = Mapping[str, Any]  # A value is a number, a text, or more facts.
_MOST_ROWS = 20
_CELL = 'style="text-align: left; vertical-align: top"'

_shown: weakref.WeakSet[Any] = weakref.WeakSet()


def as_html(title: str, facts: Facts) -> str:
    return f"<div><strong>{html.escape(title)}</strong>{_table(facts)}</div>"


def as_text(facts: Facts, indent: str = "") -> str:
    rows = _rows(facts)
    width = max((len(name) for name, _ in rows), default=0)
    return "\n".join(
        f"{indent}{name}\n{as_text(value, indent + '  ')}"
        if isinstance(value, Mapping)
        else f"{indent}{name:{width}}  {value}"
        for name, value in rows
    )


def close_when_only_shown(loader: Any) -> None:
    """IPython keeps what a cell has shown, so each run of that cell would leave actors behind."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is not None:
        _shown.add(loader)
        if _close_the_unnamed not in shell.events.callbacks["post_run_cell"]:
            shell.events.register("post_run_cell", _close_the_unnamed)


def _close_the_unnamed(_: Any) -> None:
    """One that is still in use through some other object just starts its actors again."""
    variables = sys.modules["IPython"].get_ipython().user_ns
    named = {id(value) for name, value in variables.items() if name.strip("_0123456789")}
    for loader in [each for each in _shown if id(each) not in named]:
        _shown.discard(loader)
        loader.close()


def _table(facts: Facts) -> str:
    rows = (
        f"<tr><th {_CELL}>{html.escape(name)}</th><td {_CELL}>"
        f"{_table(value) if isinstance(value, Mapping) else html.escape(value)}</td></tr>"
        for name, value in _rows(facts)
    )
    return f"<table>{''.join(rows)}</table>"


def _rows(facts: Facts) -> list[tuple[str, Any]]:
    rows = [
        (str(name), _as_cell(value))
        for name, value in facts.items()
        if value is not None and value != {}
    ]
    more = [("...", f"{len(rows) - _MOST_ROWS:,} more")] if len(rows) > _MOST_ROWS else []
    return rows[:_MOST_ROWS] + more


def _as_cell(value: Any) -> Facts | str:
    if isinstance(value, Mapping):
        return value
    return f"{value:,}" if type(value) is int else str(value)
