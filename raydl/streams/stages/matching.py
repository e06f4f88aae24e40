"""Finds out which rows a `batched` function has made each of its results of.

Such a function does not say. So it is run again on each row alone, and the results are compared.
Where that leaves a doubt, the answer has every row that may be the one.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from raydl.core.failure import Failure, attempt
from raydl.core.randomness import derive

Places = tuple[int, ...]  # Of rows in the function's input.
Results: TypeAlias = pa.Table | Sequence[object]
_Row = dict[object, Hashable]


def inputs_of(
    results: Results, inputs: pa.Table, call: Callable[[pa.Table], Results]
) -> list[Places]:
    """Returns for each of the function's `results` the inputs that it may be made of."""

    def results_of(table: pa.Table) -> list[_Row]:
        found = attempt(call, table)
        return [] if isinstance(found, Failure) else _comparable(found)

    rows = _comparable(results)
    alone = [
        (place, row) for place in range(len(inputs)) for row in results_of(inputs.slice(place, 1))
    ]
    if rows == [row for _, row in alone]:
        return [(place,) for place, _ in alone]

    is_one_for_one = len(rows) == len(inputs) and [at for at, _ in alone] == list(range(len(rows)))
    if is_one_for_one and _follow_their_inputs(rows, inputs, results_of):
        return [(place,) for place in range(len(rows))]

    names = list({name: None for row in rows for name in row})
    found = (
        _matched(rows, alone, names)  # It sorts, or drops duplicates.
        or _matched(rows, enumerate(_comparable(inputs)), names)  # It only chooses rows.
        or _matched(rows, alone, [name for name in names if _is_unaffected(name, rows, alone)])
    )
    return found or [tuple(range(len(inputs)))] * len(rows)


def _follow_their_inputs(
    rows: list[_Row], inputs: pa.Table, results_of: Callable[[pa.Table], list[_Row]]
) -> bool:
    """Padding to the longest row changes a result, but leaves it in the place of its input."""
    places = np.arange(len(rows))
    orders = (np.roll(places, 1), np.argsort(derive(0, places)))
    return all(
        results_of(inputs.take(order)) == [rows[place] for place in order] for order in orders
    )


def _is_unaffected(name: object, rows: list[_Row], alone: list[tuple[int, _Row]]) -> bool:
    """Returns whether a field has the same values, with or without other rows beside its own."""
    return Counter(row.get(name) for row in rows) == Counter(row.get(name) for _, row in alone)


def _matched(
    rows: list[_Row], known: Iterable[tuple[int, _Row]], names: Sequence[object]
) -> list[Places] | None:
    """Looks up the rows by these fields. Returns `None` unless it finds all of them."""
    if not names:
        return None
    places: dict[Hashable, dict[int, None]] = defaultdict(dict)
    for place, row in known:
        places[tuple(map(row.get, names))][place] = None
    found = [tuple(places[tuple(map(row.get, names))]) for row in rows]
    return found if all(found) else None


def _comparable(results: Results) -> list[_Row]:
    rows = results.to_pylist() if isinstance(results, pa.Table) else results
    return [_fields(row if isinstance(row, Mapping) else {0: row}) for row in rows]


def _fields(record: Mapping[object, object]) -> _Row:
    """Leaves out nulls, which stand for the fields that only other rows have."""
    fields = {name: _frozen(value) for name, value in record.items()}
    return {name: value for name, value in fields.items() if value is not None}


def _frozen(value: object) -> Hashable:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return frozenset(_fields(value).items())
    if isinstance(value, list | tuple):
        are_tokens = set(map(type, value)) <= {int}
        return tuple(value if are_tokens else map(_frozen, value))
    if isinstance(value, float) and np.isnan(value):
        return None
    return value if isinstance(value, Hashable) else repr(value)
