"""Notices what a user has changed in a dataset, transform or `collate` function between passes.

Readers have copies of those. A new number or string travels to them with each request, as an
edit. After any other change they start again, with new copies.
"""

import mmap
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from raydl.core import holdings
from raydl.core.holdings import Route
from raydl.core.schema import is_tensor

_LARGEST_HASHED_TENSOR = 256 << 20  # A larger one may be a mapped file, which nothing shows.
_VALUES_AT_ONCE = 1 << 20
_PICKLING_HOOKS = ("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__")
_KEEP_ATTRIBUTES = ("builtins", "collections", "functools", "types", "torch.nn.modules.module")

Place = tuple[int, Route]  # The number of one of the user's objects, and the way from there.
Edits = dict[Place, object]


class Edited(NamedTuple):
    """A request with all edits since the pool began, which a reader that is replaced needs too."""

    request: object
    edits: Edits


class _Mark(NamedTuple):
    """A value, and what shows a later change inside it."""

    value: Any
    items: list[object]  # Of a container that the walk does not enter.
    digest: object


class Snapshot:
    """Records what the user's objects hold now. It refers to the values, and copies no data."""

    def __init__(self, user_objects: Sequence[object]) -> None:
        self.marks: dict[Place, _Mark] = {}
        known: dict[int, _Mark] = {}
        for number, holder in enumerate(user_objects):
            for route, value in holdings.walk(holder, holdings.is_plain):
                if id(value) not in known:
                    known[id(value)] = _Mark(value, _items_of(value), _digest_of(value))
                self.marks[number, route] = known[id(value)]

    def changes_since(self, before: "Snapshot") -> list[Place]:
        """Returns the places whose values are new, changed or gone."""
        old = before.marks
        new = self.marks
        changed = [at for at in new if at not in old or not _are_same(old[at], new[at])]
        return changed + [at for at in old if at not in new]

    def as_edits(self, places: Sequence[Place]) -> Edits | None:
        """Returns the edits that make these changes, or `None` if some cannot be made so."""
        if not all(map(self._is_editable, places)):
            return None
        return {place: self.marks[place].value for place in places}

    def _is_editable(self, place: Place) -> bool:
        if place not in self.marks or not holdings.is_plain(self.marks[place].value):
            return False
        number, route = place
        if any(link.kind == "variable" or not holdings.is_plain(link.name) for link in route):
            return False
        holders = (self.marks[number, route[:length]].value for length in range(len(route)))
        return all(map(_travels_as_it_is, holders))


def apply(edits: Edits, user_objects: Sequence[object]) -> None:
    """Makes the edits in a reader's copies of the user's objects."""
    for (number, route), value in edits.items():
        *way, last = route
        holder: Any = user_objects[number]
        for link in way:
            holder = holder[link.name] if link.kind == "item" else getattr(holder, link.name)
        if last.kind == "attribute":
            object.__setattr__(holder, last.name, value)
        elif isinstance(holder, list) and last.name == len(holder):
            holder.append(value)
        else:
            holder[last.name] = value


def _travels_as_it_is(value: object) -> bool:
    """Tells whether a reader's copy has the same attributes. A pickling hook may change them."""
    bases = (base for base in type(value).__mro__ if base.__module__ not in _KEEP_ATTRIBUTES)
    return not any(hook in vars(base) for base in bases for hook in _PICKLING_HOOKS)


def _are_same(old: _Mark, new: _Mark) -> bool:
    if holdings.is_plain(old.value) and type(old.value) is type(new.value):
        return old.value is new.value or (holdings.is_plain(new.value) and old.value == new.value)
    if old.value is not new.value or old.digest != new.digest or len(old.items) != len(new.items):
        return False
    return all(map(operator.is_, old.items, new.items))


def _items_of(value: object) -> list[object]:
    if isinstance(value, set):
        return list(value)
    if not holdings.holds_data(value):
        return []
    if isinstance(value, dict):
        return [*value, *dict.values(value)]
    return list(value) if isinstance(value, list) else []


def _digest_of(value: Any) -> object:
    """Returns something that differs once an array or a table is changed in place."""
    if isinstance(value, np.ndarray):
        if not value.flags.writeable or _is_mapped(value):
            return None
        return _digest_of_array(value)
    if is_tensor(value):
        return _digest_of_tensor(value)
    if holdings.package_of(value) == "pandas" and hasattr(type(value), "iloc"):
        columns = value.items() if value.ndim == 2 else [(value.name, value)]
        return [(name, _digest_of_column(column)) for name, column in columns]
    return None


def _digest_of_column(column: Any) -> object:
    if isinstance(column.dtype, np.dtype):
        return _digest_of_array(column.to_numpy())
    from pandas.util import hash_pandas_object

    try:
        return _digest_of_array(hash_pandas_object(column, index=False).to_numpy())
    except (TypeError, ValueError, NotImplementedError):  # Its values are nested.
        return len(column)


def _digest_of_tensor(tensor: Any) -> object:
    try:
        if tensor.nbytes <= _LARGEST_HASHED_TENSOR:
            return _digest_of_array(tensor.detach().numpy())
    except (TypeError, RuntimeError):  # It has no NumPy dtype, or is not on the CPU.
        pass
    return None if tensor.is_inference() else tensor._version  # noqa: SLF001


def _digest_of_array(array: np.ndarray) -> object:
    """Hashes the array in pieces. Python objects in it count by their addresses."""
    state = xxhash.xxh3_64()
    rows = np.atleast_1d(np.asarray(array))
    step = max(_VALUES_AT_ONCE * len(rows) // max(rows.size, 1), 1)
    for start in range(0, len(rows), step):
        state.update(rows[start : start + step].tobytes())
    return array.shape, state.digest()


def _is_mapped(array: object) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)
