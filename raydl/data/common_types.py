"""Gives each field of several sources one dtype and one unit of time.

Both are decided once, from all the sources. Otherwise they would depend on which sources a rank's
slice happens to draw from.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from raydl.core import exact, schema, tree
from raydl.core.columns import Columns, Jagged, PerSample
from raydl.core.schema import Schema
from raydl.core.tree import EVERY_ITEM, Path, Tree
from raydl.data import time_units
from raydl.data.base import Data
from raydl.data.time_units import TimeUnit
from raydl.data.traits import Traits
from raydl.errors import DataError

T = TypeVar("T")
Change = Callable[[Any], Any]
_PYTHON_DTYPES = ("int64", "float64")  # What Python's numbers are collated as.


class CommonTypes:
    """`sources` maps the number by which the user knows each source to its data."""

    def __init__(self, sources: Mapping[int, Data]) -> None:
        self._conflict: str | None = None  # What only a transform could reconcile.
        self._dtypes: dict[Path, str] = {}
        self.time_units: dict[Path, TimeUnit] = {}
        self._changes: dict[int, dict[Path, Change]] = {number: {} for number in sources}
        self._of_json = {number for number, data in sources.items() if data.traits.missing_is_null}
        schemas = {number: data.schema() for number, data in sources.items()}
        names = {frozenset(fields) for fields in schemas.values() if isinstance(fields, dict)}
        self._have_same_fields = len(names) <= 1
        arrays = _by_path({number: _arrays(fields) for number, fields in schemas.items()})
        times = _by_path({n: _times(data, schemas[n]) for n, data in sources.items()})
        for path, units in times.items():
            self._settle_unit(path, units, plain=arrays.pop(path, {}).keys() - units.keys())
        for path, kinds in arrays.items():
            self._settle_dtype(path, kinds)

    def traits(self, sources: Sequence[Data]) -> Traits:
        """Describes the rows of the sources once they have these types, and a `domain`."""
        joined = Traits.joined([source.traits for source in sources])
        return replace(
            joined,
            conflict=self._conflict or joined.conflict,
            # What is usual in one source must not make every row of another a bad one.
            fields_may_differ=joined.fields_may_differ and self._have_same_fields,
            has_domains=True,
            can_be_as_returned=False,
        )

    def apply(self, samples: Columns, number: int) -> Columns:
        fields = samples.fields
        for path, change in self._changes.get(number, {}).items():
            fields = _changed(fields, path, change)
        return Columns(fields, len(samples))

    def apply_to_column(self, values: np.ndarray, name: str, number: int) -> np.ndarray:
        change = self._changes[number].get(tuple(name.split(".")))
        return change(values) if change and values.dtype != object else values

    def apply_to_schema(self, fields: Schema) -> Schema:
        for path, dtype in self._dtypes.items():
            fields = _changed(fields, path, partial(_kind_with_dtype, dtype))
        return fields

    def _settle_dtype(self, path: Path, kinds: Mapping[int, schema.Array]) -> None:
        dtypes = {kind.dtype for kind in kinds.values()}
        if len(dtypes) == 1:
            return
        dtype = exact.common_dtype([np.empty(0, each) for each in dtypes]).name
        has_pixels = any(kind.dtype == "uint8" and len(kind.shape) > 1 for kind in kinds.values())
        if has_pixels and dtype.startswith(("float", "uint16")):
            others = "uint16" if dtype == "uint16" else "floats"
            self._conflict = (
                f"The field {tree.dotted(path)!r} has uint8 pixels in one source and {others} in "
                "another, which are likely on another scale. Convert them in the source, or in a "
                "transform."
            )
            return
        self._dtypes[path] = dtype
        for number, changes in self._changes.items():
            # Nested JSON stays as it was written, until collation makes a column of it.
            if len(path) == 1 or number not in self._of_json:
                changes[path] = partial(_cast, tree.dotted(path), dtype)

    def _settle_unit(self, path: Path, times: Mapping[int, TimeUnit], plain: Set[int]) -> None:
        """`plain` has the sources in which the field is a mere number."""
        name = tree.dotted(path)
        if plain:
            raise DataError(
                f"The field {name!r} is a time in source {min(times)}, but a number of unknown "
                f"unit in source {min(plain)}. Leave it out with columns=, or give both a time "
                "type with columns={name: type}."
            )
        finest = self.time_units[path] = time_units.finest(name, times)
        for number, unit in times.items():
            if unit.nanoseconds != finest.nanoseconds:
                self._changes[number][path] = partial(time_units.convert, name, unit, finest)


def _by_path(by_source: Mapping[int, Mapping[Path, T]]) -> dict[Path, dict[int, T]]:
    found: dict[Path, dict[int, T]] = {}
    for number, own in by_source.items():
        for path, value in own.items():
            found.setdefault(path, {})[number] = value
    return found


def _times(data: Data, fields: Schema | None) -> dict[Path, TimeUnit]:
    """Leaves out stored columns that `preprocess` removes."""
    units = data.time_units()
    return {path: unit for path, unit in units.items() if fields is None or path[0] in fields}


def _arrays(fields: Schema | None) -> dict[Path, schema.Array]:
    """Leaves out empty lists, which show no type, and bfloat16, which NumPy lacks."""
    return {
        path: leaf
        for path, leaf in _leaves(fields or {}, ())
        if isinstance(leaf, schema.Array) and 0 not in leaf.shape and leaf.dtype != "bfloat16"
    }


def _leaves(node: Tree, path: Path) -> Iterator[tuple[Path, object]]:
    """All the items of a list share one path, since lists differ in length."""
    if not tree.is_branch(node):
        yield path, node
        return
    for name, child in tree.children(node):
        yield from _leaves(child, (*path, EVERY_ITEM if isinstance(node, list) else name))


def _changed(node: Tree, path: Path, change: Change) -> Tree:
    """Returns a copy with `change` applied at `path`, in columns and in whole rows alike."""
    if isinstance(node, PerSample):
        return PerSample([_changed(value, path, change) for value in node.values])
    if not path:
        if isinstance(node, Jagged):
            return Jagged(change(node.values), node.offsets)
        return None if node is None else change(node)
    if not tree.is_branch(node):
        return node
    parts = [
        _changed(child, path[1:], change) if path[0] in (name, EVERY_ITEM) else child
        for name, child in tree.children(node)
    ]
    return tree.rebuild(node, parts)


def _cast(name: str, dtype: str, value: Any) -> Any:
    """A list, a Python number or a tensor stays one, since the user's transforms expect that."""
    kind = schema.kind_of(value)
    if not isinstance(kind, schema.Array):
        return value
    if kind.dtype == dtype or ("float" in kind.dtype and "int" in dtype):
        return value  # A source whose first values are whole may have fractions later.
    try:
        array = schema.cast(value, dtype, is_exact=True)
    except ValueError as error:
        raise DataError(f"The sources' field {name!r} has no common type: {error}.") from None
    if schema.is_tensor(value):
        return value.to(getattr(sys.modules["torch"], dtype))
    is_python = type(value) in (bool, int, float, list)
    if is_python and dtype in _PYTHON_DTYPES:
        return array.tolist()
    return array


def _kind_with_dtype(dtype: str, kind: object) -> object:
    return schema.Array(dtype, kind.shape) if isinstance(kind, schema.Array) else kind
