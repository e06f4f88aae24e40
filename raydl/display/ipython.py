"""Ends the actors of a loader that only a notebook's output history still holds."""

import sys
import weakref
from typing import Protocol


class Closable(Protocol):
    def close(self) -> None: ...


_shown: weakref.WeakSet[Closable] = weakref.WeakSet()


def close_when_only_shown(loader: Closable) -> None:
    """IPython keeps what a cell has shown, so each run of that cell would leave actors behind."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is not None:
        _shown.add(loader)
        if _close_the_unnamed not in shell.events.callbacks["post_run_cell"]:
            shell.events.register("post_run_cell", _close_the_unnamed)


def _close_the_unnamed(_: object) -> None:
    """One that is still in use through some other object just starts its actors again."""
    variables = sys.modules["IPython"].get_ipython().user_ns
    named = {id(value) for name, value in variables.items() if name.strip("_0123456789")}
    for loader in [each for each in _shown if id(each) not in named]:
        _shown.discard(loader)
        loader.close()
