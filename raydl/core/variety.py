"""How rows without a schema differ from each other.

Collation must treat a field alike in every batch, whichever rows that holds. So it asks a sample
of rows, once, and never the batch at hand.
"""

import numbers
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from raydl.core.tree import EVERY_ITEM, Path, for_every_item

_MOST_PICKED = 1024
_MOST_FOR_NESTED_FIELDS = 128  # Their keys may be data, and so be endless in number.
_MOST_NAMES = 256  # Of the fields whose absence counts. Each costs time in every row.
_NUMBERS = {"bool", "integer", "float"}
_JSON = {*_NUMBERS, "null", "str", "list", "record"}


class Trait(NamedTuple):
    """One thing that a row shows about a field."""

    path: Path  # With `EVERY_ITEM` for the positions in lists.
    kind: str
    keys: frozenset[str] = frozenset()  # Of a record.


class Variety(NamedTuple):
    is_uniform: bool = True
    integers: frozenset[Path] = frozenset()  # These paths are as `for_every_item` gives them.
    floats: frozenset[Path] = frozenset()  # Also integers that stand beside floats or nulls.
    uneven: frozenset[Path] = frozenset()  # JSON records that differ in keys, or beside nulls.

    @classmethod
    def of(cls, rows: Iterable[object]) -> "Variety":
        found: dict[Path, set[Trait]] = defaultdict(set)
        for row in rows:
            for trait in _traits(row):
                found[trait.path].add(trait)
        integers, floats, uneven = set(), set(), set()
        for path, traits in found.items():
            kinds = {trait.kind for trait in traits}
            if kinds in ({"integer"}, {"bool"}):
                integers.add(for_every_item(path))
            elif kinds & _NUMBERS and kinds <= {*_NUMBERS, "null"}:
                floats.add(for_every_item(path))
            elif len(traits) > 1 and (field := _field_of_records(path, kinds, found)):
                uneven.add(field)
        is_uniform = all(len(traits) == 1 for traits in found.values())
        only_json = (field for field in uneven if _is_json(field, found))
        return cls(is_uniform, frozenset(integers), frozenset(floats), frozenset(only_json))


class Picker:
    """Accepts the first few rows with each trait. A missing field counts as a null."""

    def __init__(self, rows_a_trait: int) -> None:
        self._rows_a_trait = rows_a_trait
        self._forms: Counter[object] = Counter()
        self._traits: Counter[Trait] = Counter()
        self._names: set[str] = set()
        self._picked = 0

    def accepts(self, row: object) -> bool:
        if self._picked == _MOST_PICKED or not isinstance(row, dict | tuple):
            return False
        form = _form(row)
        self._forms[form] += 1
        if self._forms[form] > self._rows_a_trait:
            return False
        if isinstance(row, dict):
            if len(self._names) < _MOST_NAMES:
                self._names.update(row)
            row = dict.fromkeys(self._names) | row
        traits = {trait for trait in _traits(row) if trait.path}
        if self._picked >= _MOST_FOR_NESTED_FIELDS:
            traits = {Trait(path, kind) for path, kind, _ in traits if len(path) == 1}
        if all(self._traits[trait] >= self._rows_a_trait for trait in traits):
            return False
        self._traits.update(traits)
        self._picked += 1
        return True


def _field_of_records(path: Path, kinds: set[str], found: dict[Path, set[Trait]]) -> Path:
    """Returns the field that holds the records at `path`: their outermost list, if any."""
    items = found.get((*path, EVERY_ITEM), ())
    if "record" not in kinds and not any(trait.kind == "record" for trait in items):
        return ()
    return path[: path.index(EVERY_ITEM)] if EVERY_ITEM in path else path


def _is_json(field: Path, found: dict[Path, set[Trait]]) -> bool:
    within = (traits for path, traits in found.items() if path[: len(field)] == field)
    return all(trait.kind in _JSON for traits in within for trait in traits)


def _traits(value: Any, path: Path = ()) -> Iterator[Trait]:
    if isinstance(value, dict):
        yield Trait(path, "record", frozenset(value))
        for name, part in value.items():
            yield from _traits(part, (*path, name))
    elif isinstance(value, tuple) and not path:
        for position, part in enumerate(value):
            yield from _traits(part, (position,))
    elif isinstance(value, list):
        yield Trait(path, "list")
        for item in _unlike_items(value):
            yield from _traits(item, (*path, EVERY_ITEM))
    elif isinstance(value, np.ndarray) and value.dtype in (np.int64, np.float64):
        yield from _traits(value.ravel()[:1].tolist() if value.ndim else value.item(), path)
    else:
        yield Trait(path, _kind(value))


def _kind(value: object) -> str:
    if value is None:
        return "null"
    if isinstance(value, bool | np.bool_):
        return "bool"
    if isinstance(value, numbers.Integral):
        return "integer"
    return "float" if isinstance(value, float) else type(value).__name__


def _unlike_items(items: list[Any]) -> Iterable[Any]:
    one_a_type = dict(zip(map(type, items), items, strict=True))
    if dict in one_a_type or list in one_a_type:
        return dict(zip(map(_form, items), items, strict=True)).values()
    return one_a_type.values()


def _form(value: Any) -> object:
    """Is equal for values with the same traits, and quicker to find than those."""
    if isinstance(value, dict):
        return *value, *map(_form, value.values())
    if isinstance(value, list | tuple):
        kinds = frozenset(map(type, value))
        return frozenset(map(_form, value)) if dict in kinds or list in kinds else kinds
    return getattr(value, "dtype", type(value))
