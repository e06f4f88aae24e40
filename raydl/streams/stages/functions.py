"""The kinds of function that a stream preprocesses with, and how each runs on a block."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from raydl.core import arguments, sound_marks, tree
from raydl.core.columns import Columns, Row
from raydl.core.failure import Failure, attempt
from raydl.core.randomness import derive, key
from raydl.errors import ArgumentError, ArgumentTypeError
from raydl.streams.lineage import Lineage, Several, members_of
from raydl.streams.rows import PASS
from raydl.streams.stages import matching
from raydl.streams.stages.base import NULLS_AS_GAPS, Block, Values, copied
from raydl.streams.stages.record_batches import RecordBatches

RowFunction = Callable[[Any], object]
# Is told the ID of each row before a function gets it, to find one that ends the process.
Marker = Callable[[int | None, int], int]


@dataclass(frozen=True)
class batched:
    """Marks a preprocess function that takes many rows at once, as an Arrow record batch.

    The function returns such a batch, a dict of columns or `None`, or it yields rows. Nested JSON
    whose keys or types differ from row to row arrives unchanged: read it with `to_pylist()`.

    Args:
        rows: With it, the function gets this many consecutive rows of a lane, and fewer only at
            the end of the data. Without it, raydl passes the rows that it has read together.

    Example:
        sources.batched(lambda rows: rows.filter(pyarrow.compute.field("clicks") > 0))
    """

    fn: Callable[[pa.RecordBatch], object]
    rows: int | None = None

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise ArgumentTypeError(f"batched takes a function, not {self.fn!r}.")
        object.__setattr__(self, "rows", arguments.optional_integer("rows", self.rows, 1))

    def __call__(self, rows: pa.RecordBatch) -> Any:
        return self.fn(rows)


class ColumnsFunction(ABC):
    """Changes the rows one for one, as transforms do. A bad row becomes a `Failure`."""

    @abstractmethod
    def run(self, samples: Columns, keys: np.ndarray) -> Columns:
        """Returns the changed rows. `keys` seed the random values of each."""

    @abstractmethod
    def user_objects(self) -> list[object]:
        """Returns the user's own functions within it."""

    @abstractmethod
    def lacks_sample_rates(self) -> bool:
        """Returns whether it has yet to see which rate its sounds must have."""


Function: TypeAlias = RowFunction | batched | ColumnsFunction


def lack_sample_rates(functions: Sequence[Function]) -> bool:
    return any(each.lacks_sample_rates() for each in functions if isinstance(each, ColumnsFunction))


def user_objects_of(functions: Sequence[Function]) -> list[object]:
    found: list[object] = []
    for function in functions:
        if isinstance(function, ColumnsFunction):
            found += function.user_objects()
        elif isinstance(function, batched):
            found.append(function.fn)
        else:
            found.append(function)
    return found


class BlockWork:
    """Takes one block through some functions, and keeps track of where each row came from.

    Args:
        undisturbed: Restores the random generators that the functions draw from.

    Attributes:
        failures: The ID and failure of each bad row. Such rows go no further.
    """

    def __init__(
        self,
        block: Block,
        marker: Marker | None,
        lineage: Lineage,
        undisturbed: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.failures: list[tuple[int, Failure]] = []
        self._block = block
        self._marker = marker
        self._lineage = lineage
        self._undisturbed = undisturbed
        self._values = block.values
        self._ids = block.ids
        self._nulls = block.nulls
        self._record_batches = RecordBatches()
        # For each row, the place in the block of the row that it was made of. None while the rows
        # are the block's own.
        self._places: np.ndarray | None = None
        self._is_batched = False  # Then the places are unknown.
        if isinstance(block.values, list) and set(map(type, block.values)) != {dict}:
            self._keep(block.values, None)

    def apply(self, functions: Sequence[Function]) -> None:
        for number, function in enumerate(functions):
            if not len(self._values):
                break
            if isinstance(function, batched):
                self._apply_batched(function)
            elif isinstance(function, ColumnsFunction):
                self._apply_to_columns(function, key(self._block.key, "transform", number))
            else:
                self._apply_to_rows(function)
        self._mark(None)

    def result(self) -> Block:
        """Returns the rows that are left, in a form that further functions can take unchanged."""
        return self._with_values(self._record_batches.for_later(self._values, self._nulls))

    def result_as_columns(self) -> tuple[Block, Columns]:
        columns = self._record_batches.to_columns(self._values, self._nulls)
        return self._with_values(columns), columns

    def _apply_batched(self, function: batched) -> None:
        self._mark(int(self._block.ids[0]))
        inputs = self._record_batches.as_table(self._values, function)
        result = _results(function, inputs, self._record_batches)
        if len(result) and self._lineage.concerns(self._ids):
            self._ids = self._traced_ids(function, inputs, result)
        else:  # Any row that is not excluded will do.
            self._ids = self._ids[np.zeros(len(result), np.int64)]
        self._values = self._with_sounds_marked(result, function)
        self._nulls = NULLS_AS_GAPS
        self._places = np.zeros(len(result), np.int64)
        self._is_batched = True

    def _with_sounds_marked(self, result: Values, function: batched) -> Values:
        """Arrow holds no marks, so the results get those of the sounds that went in."""
        if not sound_marks.may_exist() or isinstance(self._values, pa.Table):
            return result
        before = self._record_batches.to_columns(self._values, self._nulls).rows()
        if not any(map(sound_marks.marked_in, before)):
            return result
        after = self._record_batches.to_columns(result, NULLS_AS_GAPS).rows()
        return sound_marks.carried_over_rows(before, after, function)

    def _traced_ids(
        self, function: batched, inputs: pa.Table, results: matching.Results
    ) -> np.ndarray:
        def call(table: pa.Table) -> matching.Results:
            return _results(function, table, RecordBatches())

        with self._undisturbed():
            by_result = matching.inputs_of(results, inputs, call)
        id_of = {places: self._id_of(list(places), function) for places in set(by_result)}
        dtype = object if self._lineage.traces else np.int64
        return np.array([id_of[places] for places in by_result], dtype)

    def _id_of(self, places: list[int], function: batched) -> int:
        """Returns the ID of a result that may be made of any of these rows."""
        ids = self._ids[places]
        are_excluded = self._lineage.excludes(ids)
        if are_excluded.any() and not are_excluded.all():
            raise ArgumentError(
                f"exclude= names a row of {self._block.read_from}, but what {function.fn!r} makes "
                "of it cannot be told from its other results: it merges rows, or changes them at "
                "random. Let it pass on a field that identifies each row, join documents with "
                "sources.Pack, or drop the row before that function, which moves later rows."
            )
        members = dict.fromkeys(each for row_id in ids.tolist() for each in members_of(row_id))
        return Several(ids[0], members)

    def _apply_to_columns(self, function: ColumnsFunction, seed: int) -> None:
        self._mark(int(self._block.ids[0]))
        samples = self._record_batches.to_columns(self._values, self._nulls)
        changed = function.run(samples, keys=derive(seed, np.arange(len(samples))))
        self._values = changed
        if changed.failures():
            self._keep(changed.rows(), None)

    def _apply_to_rows(self, function: RowFunction) -> None:
        nulls = self._nulls._replace(as_gaps=True)
        rows = self._record_batches.to_columns(self._values, nulls).rows()
        results = []
        may_have_sounds = sound_marks.may_exist()
        for row, row_id in zip(rows, self._ids.tolist(), strict=True):
            if self._marker:
                self._marker(row_id, 1)
            has_sounds = may_have_sounds and sound_marks.marked_in(row)
            result = attempt(function, sound_marks.without_marks(row) if has_sounds else row)
            if type(result) is not dict and isinstance(result, Iterator):
                result = attempt(_yielded_rows, result)
            results.append(_with_marks_of(row, result) if has_sounds else result)
        self._keep(results, function)

    def _keep(self, results: Sequence[object], function: RowFunction | None) -> None:
        """Goes on with what each row has become: a row, several, none, or a failure."""
        rows: list[Row] = []
        places: list[int] = []
        for place, result in enumerate(results):
            if type(result) is dict:
                rows.append(result)
                places.append(place)
            elif isinstance(result, _Yielded):
                rows += result
                places += [place] * len(result)
            elif isinstance(result, Failure):
                self.failures.append((int(self._ids[place]), result))
            elif result is not None:
                _refuse_unless_a_row(result, function)
                rows.append(tree.as_sample(result))
                places.append(place)
        kept = np.array(places, np.int64)
        self._values = rows
        self._ids = self._ids[kept]
        self._places = kept if self._places is None else self._places[kept]

    def _drawn(self) -> np.ndarray | None:
        drawn = self._block.drawn
        if drawn is None or self._places is None:
            return drawn
        if not self._is_batched:
            return drawn[self._places]
        # The first row stands for all that the function has used up.
        summed = np.zeros((len(self._places), *drawn.shape[1:]), drawn.dtype)
        summed[:1] = drawn.sum(axis=0)
        summed[..., PASS] = drawn[..., PASS].max(axis=0)
        return summed

    def _with_values(self, values: Values) -> Block:
        return self._block._replace(
            values=values, ids=self._ids, nulls=self._nulls, drawn=self._drawn()
        )

    def _mark(self, row_id: int | None) -> None:
        if self._marker:
            self._marker(row_id, 1)


class _Yielded(list[Row]):
    """The rows that a function has yielded, as opposed to a list that it has returned."""


def _with_marks_of(row: Row, result: object) -> object:
    if isinstance(result, _Yielded):
        return _Yielded(sound_marks.carried_over(row, each) for each in result)
    return sound_marks.carried_over(row, result)


def _results(function: batched, inputs: pa.Table, batches: RecordBatches) -> pa.Table | list[Row]:
    result = batches.call(function, inputs)
    return _yielded_rows(result) if isinstance(result, Iterator) else result


def _yielded_rows(rows: Iterator[object]) -> _Yielded:
    """Copies each row as it comes, since a generator may change it and yield it again."""
    return _Yielded(tree.as_sample(copied(row)) for row in rows if row is not None)


def _refuse_unless_a_row(result: object, function: RowFunction | None) -> None:
    if isinstance(result, list | Iterator):
        raise ArgumentError(
            f"The preprocess function {function!r} returned a {type(result).__name__}. It must "
            "return one row, or None. To make several rows of one, yield them."
        )
    if isinstance(result, bool | np.bool_):
        raise ArgumentError(
            f"The preprocess function {function!r} returned {result}. It must return the row to "
            "keep it, or None to drop it."
        )
