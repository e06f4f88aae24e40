"""Deals with the open files, connections and locks in a user's objects, which no pickle holds."""

import os
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from raydl.core import holdings
from raydl.errors import PathError

_DRIVERS_OF_PLAIN_FILES = ("sec2", "stdio", "direct", "windows")


def reopened(value: Any) -> tuple[Any, ...] | None:
    """Returns how a pickle opens an HDF5 file, group or dataset again, for reading."""
    h5py = sys.modules.get("h5py")
    if not (h5py and type(value) in (h5py.File, h5py.Group, h5py.Dataset)):
        return None
    if not value.id.valid or value.name is None:
        return None
    file = value.file
    if file.driver not in _DRIVERS_OF_PLAIN_FILES:
        return None
    if file.mode != "r":
        file.flush()
    name = None if isinstance(value, h5py.File) else value.name
    _, slots, size, eviction = file.id.get_access_plist().get_cache()
    cache = {"rdcc_nslots": slots, "rdcc_nbytes": size, "rdcc_w0": eviction}
    options = {**cache, "swmr": file.swmr_mode}
    return _open_hdf5, (os.path.abspath(file.filename), name, options)


def _open_hdf5(path: str, name: str | None, options: dict[str, Any]) -> object:
    import h5py

    if not os.path.exists(path):
        raise PathError(
            f"{path} is missing on node {socket.gethostname()}. An open HDF5 file travels as its "
            "path, so mount it on every node."
        )
    try:
        file = h5py.File(path, "r", **options)
    except OSError:  # The user's process has it open for writing, or without locks.
        file = h5py.File(path, "r", locking=False, **options)
    return file if name is None else file[name]


@contextmanager
def left_unopened(user_objects: Sequence[object]) -> Iterator[None]:
    """Undoes a trial run of the objects, if it leaves something in them that cannot be pickled.

    A dataset that opens its file at the first read counts on being copied before that.
    """
    held = (value for holder in user_objects for _, value in holdings.walk(holder))
    holders = {id(value): value for value in held if _is_changeable(value)}.values()
    before = [(holder, _parts_of(holder)) for holder in holders]
    try:
        yield
    finally:
        changed = []
        added = []
        for holder, old in before:
            now = _parts_of(holder)
            new = [part for name, part in now.items() if name not in old or old[name] is not part]
            if new:
                changed.append((holder, old))
                added += new
        if added and not _can_be_pickled(added):
            for holder, old in changed:
                _put_back(holder, old)


def _is_changeable(value: object) -> bool:
    if isinstance(value, dict | list):
        return not holdings.holds_data(value)
    return not isinstance(value, type) and bool(holdings.attributes_of(value))


def _parts_of(holder: object) -> dict[Any, Any]:
    if isinstance(holder, dict):
        return dict(dict.items(holder))
    if isinstance(holder, list):
        return dict(enumerate(holder))
    return holdings.attributes_of(holder)


def _put_back(holder: object, parts: dict[Any, Any]) -> None:
    if isinstance(holder, dict):
        holder.clear()
        holder.update(parts)
    elif isinstance(holder, list):
        holder[:] = parts.values()
    else:
        for name in holdings.attributes_of(holder).keys() - parts.keys():
            object.__delattr__(holder, name)
        for name, value in parts.items():
            object.__setattr__(holder, name, value)


def _can_be_pickled(value: object) -> bool:
    from ray import cloudpickle

    return fits(cloudpickle.CloudPickler, value)


def fits(pickler_class: Callable[..., Any], value: object) -> bool:
    """Tells whether such a pickler takes the value. It keeps no bytes."""
    try:
        pickler_class(SimpleNamespace(write=id), protocol=5, buffer_callback=_drop).dump(value)
    except Exception:
        return False
    return True


def _drop(_: object) -> None:
    """Keeps a large array out of the pickle."""


def culprit(pickler_class: Callable[..., Any], whole: object) -> str | None:
    """Names the part of a user's object that cannot be pickled, as in "Scans.index['a'].lock"."""
    seen = {id(whole)}

    def search(value: object, name: str | None) -> str | None:
        if name is None and holdings.package_of(value) not in ("raydl", "builtins", "functools"):
            name = getattr(value, "__name__", type(value).__name__)
        is_only_a_way_back = False
        for link, held in holdings.held_by(value):
            if holdings.is_plain(held) or fits(pickler_class, held):
                continue
            if id(held) in seen:
                is_only_a_way_back = True
                continue
            seen.add(id(held))
            if found := search(held, name and f"{name}{link}"):
                return found
            is_only_a_way_back = True
        if name is None or is_only_a_way_back:
            return None
        return f"{name}, a {type(value).__name__},"

    return search(whole, None)
