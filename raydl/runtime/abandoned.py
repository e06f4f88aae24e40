"""In a notebook, ends the actors of loaders that no variable leads to any more.

IPython keeps what cells have shown and the frames of the last error, and an error's reference
cycles outlive even that. Each run of a cell would so leave readers behind. Closing is safe: one
that is still in use after all starts its actors again.
"""

import gc
import sys
import threading
import weakref
from collections.abc import Iterable
from types import FrameType, TracebackType
from typing import Any, NamedTuple, Protocol

_DEEPEST = 16
_LONGEST_SEARCHED = 1000  # A longer container holds data, not loaders.
_CONTAINERS = (list, tuple, dict, set)


class Closable(Protocol):
    def close(self) -> None: ...


class _Use(NamedTuple):
    thread: threading.Thread
    cell: object


_watched: weakref.WeakKeyDictionary[Closable, _Use] = weakref.WeakKeyDictionary()
_cell = object()  # Stands for the one that is running.


def note_use(user: Closable) -> None:
    """From now on, `user` is closed once it is abandoned."""
    if (shell := _shell()) is not None:
        _watched[user] = _Use(threading.current_thread(), _cell)
        if _after_cell not in shell.events.callbacks["post_run_cell"]:
            shell.events.register("post_run_cell", _after_cell)


def close_abandoned() -> None:
    """Those that the running cell or another thread has used may be held by local variables."""
    if (shell := _shell()) is None:
        return
    uses = ((user, _watched.get(user)) for ref in _watched.keyrefs() if (user := ref()) is not None)
    idle = {id(user): user for user, use in uses if use and _is_over(use)}
    for abandoned in _unreachable(idle, shell) if idle else ():
        if _watched.pop(idle[abandoned], None):
            idle[abandoned].close()


def _after_cell(_: object) -> None:
    global _cell
    _cell = object()
    close_abandoned()


def _is_over(use: _Use) -> bool:
    is_elsewhere = use.thread is not threading.current_thread() and use.thread.is_alive()
    return use.cell is not _cell and not is_elsewhere


def _shell() -> Any:
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def _unreachable(ids: Iterable[int], shell: Any) -> set[int]:
    """Those that the user's own variables and modules do not lead to."""
    variables, hidden = shell.user_ns, shell.user_ns_hidden
    level = [
        value
        for name, value in list(variables.items())
        if name.strip("_0123456789") and hidden.get(name) is not value
    ]
    history = (shell, variables, variables.get("_oh"), shell.last_execution_result)
    seen, missing = {*map(id, history), *_library_namespaces()}, set(ids)
    for _ in range(_DEEPEST):
        fresh = {id(each): each for each in level if id(each) not in seen and _may_hold(each)}
        missing.difference_update(fresh)
        if not (missing and fresh):
            break
        seen.update(fresh)
        level = gc.get_referents(*fresh.values())
    return missing


def _may_hold(value: Any) -> bool:
    kind = type(value)
    if kind in _CONTAINERS and len(value) > _LONGEST_SEARCHED:
        return False
    return gc.is_tracked(value) and kind is not FrameType and kind is not TracebackType


def _library_namespaces() -> Iterable[int]:
    """Through these, everything in the process could be reached."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), type(sys)):
            namespace = object.__getattribute__(module, "__dict__")  # A lazy module stays unloaded.
            file = str(namespace.get("__file__") or sys.base_prefix)
            if file.startswith(sys.base_prefix) or "-packages" in file:
                yield id(namespace)
