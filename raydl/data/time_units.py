"""Times reach a batch as plain int64 counts, so whoever joins sources must know their units."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raydl.core.tree import Path
from raydl.errors import DataError

EVERY_ITEM = "*"  # In a path, it stands for each position of a list.
_NANOSECONDS = {"days": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_INT64 = np.iinfo(np.int64)
_NULL = _INT64.min


class TimeUnit(NamedTuple):
    meaning: str  # "a point in time", "a duration" or "a time of day".
    name: str
    is_certain: bool = True  # False after a user's function, which may have converted it.

    @property
    def nanoseconds(self) -> int:
        return _NANOSECONDS[self.name]


def of_columns(types: Mapping[str, pa.DataType]) -> dict[Path, TimeUnit]:
    return dict(found for name, kind in types.items() for found in _search(kind, (name,)))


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


def convert(field: str, unit: TimeUnit, to: TimeUnit, value: Any) -> Any:
    if isinstance(value, list):  # Lists that differ in length.
        return [each if each is None else convert(field, unit, to, each) for each in value]
    counts = np.asarray(value)
    if counts.dtype.kind != "i":  # Such as a `datetime`, which knows its unit.
        return value
    factor = unit.nanoseconds // to.nanoseconds
    is_null = counts == _NULL
    too_large = ~is_null & (np.abs(counts) > _INT64.max // factor)
    if too_large.any():
        raise DataError(
            f"The field {field!r} holds {counts[too_large][0]} {unit.name}, which int64 cannot "
            f"hold in {to.name}, the unit of another source. Give that one a coarser type with "
            "columns={name: type}."
        )
    return np.where(is_null, counts, np.where(is_null, 0, counts) * factor)[()]


def _search(kind: pa.DataType, path: Path) -> Iterator[tuple[Path, TimeUnit]]:
    if pa.types.is_struct(kind):
        for field in kind:
            yield from _search(field.type, (*path, field.name))
    elif inner := getattr(kind, "value_type", None):  # A list, or a dictionary.
        has_items = pa.types.is_struct(inner) and not pa.types.is_dictionary(kind)
        yield from _search(inner, (*path, EVERY_ITEM) if has_items else path)
    elif pa.types.is_timestamp(kind):
        yield path, TimeUnit("a point in time", kind.unit)
    elif pa.types.is_date(kind):
        yield path, TimeUnit("a point in time", "days" if pa.types.is_date32(kind) else "ms")
    elif pa.types.is_duration(kind):
        yield path, TimeUnit("a duration", kind.unit)
    elif pa.types.is_time(kind):
        yield path, TimeUnit("a time of day", kind.unit)
