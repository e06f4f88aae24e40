"""Delivers a group of steps that needs nothing but cutting, as those of tables and tokens do.

A `RawBatch` can do the same, but it asks for each step what the fields are, and how to join and
convert them. For a small batch, that takes longer than the work itself. Here it is asked once.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from operator import methodcaller

import numpy as np

from raydl.batch import batch_maker, make_attributes_later
from raydl.batching.targets import Target
from raydl.core import tree
from raydl.core.buffers import SMALLEST_POOLED
from raydl.order.position import Position
from raydl.order.step_rows import StepRows
from raydl.runtime.delivery import Delivery, attributes_of, rows_of_step
from raydl.runtime.pipeline import Pipeline
from raydl.runtime.reader import Reply

Convert = Callable[[np.ndarray], object]
_STEPS_A_COPY = 32


class PlainSteps:
    """Consecutive steps whose fields are all numeric arrays, with rows from every reader.

    Each field is a chain of `map`s that yields its value for each step, so no Python runs for it.

    Attributes:
        number: That of the next step, counted from 0.
        planned_sizes: Each step's real rows on all ranks, as far as the readers know.
    """

    def __init__(
        self,
        stops: list[Position],
        replies: Mapping[int, Reply],
        pipeline: Pipeline,
        convert: Convert,
    ) -> None:
        self.readers = sorted(replies)
        self.stops = stops
        self.number = 0
        in_order = [replies[reader] for reader in self.readers]
        self._rows = [reply.rows for reply in in_order if reply.rows]
        self.planned_sizes = self._rows[0].global_sizes
        self._spans = [list(map(slice, rows.bounds, rows.bounds[1:])) for rows in self._rows]

        self._fields = in_order[0].parts[0].fields
        values = []
        for name, _ in tree.children(self._fields):
            arrays = self._cut([reply.parts[0].fields[name] for reply in in_order])
            if name in pipeline.wide_dtypes:
                arrays = map(methodcaller("astype", pipeline.wide_dtypes[name]), arrays)
            elif len(in_order) == 1:  # Keeping a view would keep all the other steps in memory.
                arrays = map(np.ndarray.copy, arrays)
            values.append(map(convert, arrays))
        self._batches = map(batch_maker(self._fields), zip(*values, strict=True))
        self._valid = self._cut([rows.valid for rows in self._rows])
        order = pipeline.order
        self._attributes_of_rows = partial(_attributes, order.seed, order.has_indices, convert)
        self._attributes = self._attributes_from(0)

    @classmethod
    def if_possible(
        cls,
        stops: list[Position],
        replies: Mapping[int, Reply],
        pipeline: Pipeline,
        target: Target,
    ) -> PlainSteps | None:
        convert = target.plain_conversion()
        if convert is None:
            return None
        steps = len(stops) - 1
        forms = [_plain_form(reply, steps, len(replies)) for reply in replies.values()]
        if forms[0] is None or forms.count(forms[0]) < len(forms):
            return None
        return cls(stops, replies, pipeline, convert)

    def __len__(self) -> int:
        """Returns how many steps are left."""
        return len(self.stops) - 1 - self.number

    def deliver(self, global_size: int | None) -> Delivery:
        """Makes the batch of the next step."""
        started = time.perf_counter()
        number = self.number
        self.number = number + 1
        batch = next(self._batches)
        if number and number % _STEPS_A_COPY == 0:
            self._attributes = self._attributes_from(number)
        make_attributes_later(batch, self._attributes, number % _STEPS_A_COPY)
        valid = next(self._valid)
        after = self.stops[number + 1]
        seconds = time.perf_counter() - started
        # Keyword arguments are slower.
        return Delivery(
            batch, self._fields, valid, self._rows, number, after, global_size, (), seconds
        )

    def _attributes_from(self, start: int) -> Callable[[int], dict[str, object]]:
        """It holds a copy of a few steps' rows, which is all that a batch then keeps in memory."""
        stop = min(start + _STEPS_A_COPY, len(self.planned_sizes))
        copies = [rows.cut(start, stop).with_arrays(np.copy) for rows in self._rows]
        return partial(self._attributes_of_rows, copies)

    def _cut(self, pieces: list[np.ndarray]) -> Iterator[np.ndarray]:
        """Yields each step's rows of one array, given each reader's piece of it."""
        views = [
            map(piece.__getitem__, spans) for piece, spans in zip(pieces, self._spans, strict=True)
        ]
        if len(views) == 1:
            return views[0]
        return map(np.concatenate, zip(*views, strict=True))


def _attributes(
    seed: int, has_indices: bool, convert: Convert, rows_by_reader: list[StepRows], number: int
) -> dict[str, object]:
    attributes = attributes_of(rows_of_step(rows_by_reader, number), seed, has_indices)
    return {
        name: convert(value) if isinstance(value, np.ndarray) else value
        for name, value in attributes.items()
    }


def _plain_form(reply: Reply, steps: int, readers: int) -> object:
    """Returns the names, dtypes and shapes of a reply's fields, or `None` if it is not plain."""
    if reply.is_cut or reply.error or reply.bad or not reply.parts or reply.rows is None:
        return None
    counts = reply.rows.counts
    fields = reply.parts[0].fields
    if len(counts) < steps or not all(counts) or not isinstance(fields, dict | tuple):
        return None
    form = []
    for name, array in tree.children(fields):
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "biufc":
            return None
        if array.nbytes * readers >= SMALLEST_POOLED * steps:
            return None  # The transfer thread makes large copies, in pooled memory.
        form.append((name, array.dtype, array.shape[1:]))
    return form
