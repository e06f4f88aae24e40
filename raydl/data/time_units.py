"""Finds and converts the units of times.

Times reach a batch as plain int64 counts, so whoever joins sources must know their units.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raydl.core.tree import EVERY_ITEM, Path, for_every_item
from raydl.data import arrow
from raydl.errors import DataError

_NANOSECONDS = {"days": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_INT64 = np.iinfo(np.int64)
_NULL = _INT64.min


class TimeUnit(NamedTuple):
    """What the counts in a field of times mean."""

    meaning: str  # "a point in time", "a duration" or "a time of day".
    name: str  # A key of `_NANOSECONDS`.
    is_certain: bool = True  # False after a user's function, which may have converted it.

    @property
    def nanoseconds(self) -> int:
        return _NANOSECONDS[self.name]


def of_columns(types: Mapping[str, pa.DataType]) -> dict[Path, TimeUnit]:
    """Returns the unit of each time among the columns, also inside records and lists."""
    return {
        for_every_item(path): unit
        for name, kind in types.items()
        for path, unit in _search(kind, (name,))
    }


def finest(field: str, units: Mapping[int, TimeUnit]) -> TimeUnit:
    """Returns the unit that loses nothing. The keys of `units` are the numbers of sources."""
    found = min(units.values(), key=lambda unit: unit.nanoseconds)
    is_certain = all(unit.is_certain for unit in units.values())
    stored = ", ".join(
        f"{unit.meaning} in {unit.name} in source {number}" for number, unit in units.items()
    )
    if any(unit.meaning != found.meaning for unit in units.values()):
        raise DataError(f"The field {field!r} is {stored}. Leave it out with columns=.")
    if not is_certain and any(unit.name != found.name for unit in units.values()):
        raise DataError(
            f"The field {field!r} is stored as {stored}, and preprocess may have converted it. "
            "Give every source the same type with columns={name: type}."
        )
    return found._replace(is_certain=is_certain)


def convert(field: str, unit: TimeUnit, finer: TimeUnit, value: object) -> object:
    """Converts a count, or an array or list of counts, from `unit` to `finer`."""
    if value is None:
        return None
    if isinstance(value, list):  # Lists that differ in length.
        return [convert(field, unit, finer, item) for item in value]
    counts = np.asarray(value)
    if counts.dtype.kind != "i":  # Such as a `datetime`, which knows its unit.
        return value
    factor = unit.nanoseconds // finer.nanoseconds
    is_null = counts == _NULL
    too_large = ~is_null & (np.abs(counts) > _INT64.max // factor)
    if too_large.any():
        raise DataError(
            f"The field {field!r} holds {counts[too_large][0]} {unit.name}, which int64 cannot "
            f"hold in {finer.name}, the unit of another source. Give that one a coarser type with "
            "columns={name: type}."
        )
    scaled = np.where(is_null, 0, counts) * factor
    return np.where(is_null, counts, scaled)[()]


def _search(kind: pa.DataType, path: Path) -> Iterator[tuple[Path, TimeUnit]]:
    if pa.types.is_struct(kind):
        for field in kind:
            yield from _search(field.type, (*path, field.name))
    elif arrow.is_list(kind):
        yield from _search(kind.value_type, (*path, EVERY_ITEM))
    elif inner := getattr(kind, "value_type", None):  # A dictionary or a tensor.
        yield from _search(inner, path)
    elif pa.types.is_timestamp(kind):
        yield path, TimeUnit("a point in time", kind.unit)
    elif pa.types.is_date32(kind):
        yield path, TimeUnit("a point in time", "days")
    elif pa.types.is_date64(kind):
        yield path, TimeUnit("a point in time", "ms")
    elif pa.types.is_duration(kind):
        yield path, TimeUnit("a duration", kind.unit)
    elif pa.types.is_time(kind):
        yield path, TimeUnit("a time of day", kind.unit)
