"""Calls `set_epoch` on the user's datasets and transforms, unless the user does.

A script's own epoch may differ from the loader's, as after a look at a first batch or a resume
without the loader's state. The script's then wins. To see its calls, the class's method is wrapped.
Comparing the object would not do: after that look, the script sets the very epoch that it has.
"""

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from raydl.core import holdings
from raydl.core.own_generators import OwnGenerators
from raydl.core.randomness import key
from raydl.core.user_code import seed_globals

_is_our_call = ContextVar("is_our_call", default=False)
_set_by_user: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()


def receivers(user_objects: Sequence[object]) -> list[Any]:
    """Returns the outermost objects with `set_epoch`, such as the dataset in a `Subset`."""
    found: dict[int, object] = {}
    for holder in user_objects:
        for route, value in holdings.walk(holder, _has_set_epoch):
            if _has_set_epoch(value) and all(link.kind != "variable" for link in route):
                found[id(value)] = value
    return list(found.values())


def notice_own_calls(user_objects: Sequence[object]) -> None:
    """From now on, notes each object whose `set_epoch` the user calls."""
    for receiver in receivers(user_objects):
        method = type(receiver).set_epoch
        if not hasattr(method, "_is_noticed"):
            type(receiver).set_epoch = _noticing(method)


def set_epoch(user_objects: Sequence[object], epoch: int, seed: int) -> None:
    """Calls `set_epoch`, seeded so that a dataset which reshuffles itself is alike on all ranks."""
    own_key = key("set_epoch", seed, epoch)
    for receiver in receivers(user_objects):
        if id(receiver) in _set_by_user:
            continue
        generators = OwnGenerators(receiver)
        token = _is_our_call.set(True)
        try:
            with generators.borrowed():
                seed_globals(own_key)
                generators.seed(own_key)
                receiver.set_epoch(epoch)
        finally:
            _is_our_call.reset(token)


def _has_set_epoch(value: object) -> bool:
    if holdings.package_of(value) == "raydl":  # A loader that the object refers to.
        return False
    return isinstance(getattr(type(value), "set_epoch", None), types.FunctionType)


def _noticing(method: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(method)
    def set_epoch(self: object, *given: object, **named: object) -> object:
        _note_call(self)
        return method(self, *given, **named)

    vars(set_epoch)["_is_noticed"] = True
    return set_epoch


def _note_call(receiver: object) -> None:
    if not _is_our_call.get():
        with contextlib.suppress(TypeError):  # It has slots, and none for weak references.
            _set_by_user[id(receiver)] = receiver
