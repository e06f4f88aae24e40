"""Delivers a group of steps that needs nothing but cutting, as those of tables and tokens do.

A `RawBatch` can do the same, but it asks for each step what the fields are, and how to join and
convert them. For a small batch, that takes three times as long as the work. Here it is asked once.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping

import numpy as np

from raydl.batch import make_batch
from raydl.batching.targets import Target
from raydl.core import tree
from raydl.core.buffers import SMALLEST_POOLED
from raydl.order.position import Position
from raydl.runtime.delivery import Delivery
from raydl.runtime.pipeline import Pipeline
from raydl.runtime.reader import Reply


class PlainSteps:
    """Consecutive steps whose fields are all numeric arrays, with rows from every reader."""

    def __init__(
        self,
        stops: list[Position],
        replies: Mapping[int, Reply],
        pipeline: Pipeline,
        convert: Callable[[np.ndarray], object],
    ) -> None:
        self.readers = sorted(replies)
        self._stops = stops
        self._pipeline = pipeline
        self._convert = convert
        self._number = 0  # Of the next step.

        in_order = [replies[reader] for reader in self.readers]
        self._rows = [reply.rows for reply in in_order if reply.rows]
        self._template = in_order[0].parts[0].fields
        # Each of these lists has an array from every reader.
        self._fields = [
            [reply.parts[0].fields[name] for reply in in_order]
            for name, _ in tree.children(self._template)
        ]
        self._valid = [rows.valid for rows in self._rows]
        self._first = [rows.first() for rows in self._rows]
        self._indices = [rows.indices for rows in self._rows]

    @classmethod
    def if_possible(
        cls, stops: list[Position], replies: Mapping[int, Reply], pipeline: Pipeline, target: Target
    ) -> PlainSteps | None:
        convert = target.plain_conversion()
        steps = len(stops) - 1
        forms = [_plain_form(reply, steps, len(replies)) for reply in replies.values()]
        if convert is None or forms[0] is None or forms.count(forms[0]) < len(forms):
            return None
        return cls(stops, replies, pipeline, convert)

    def __len__(self) -> int:
        """Returns how many steps are left."""
        return len(self._stops) - 1 - self._number

    @property
    def at(self) -> Position:
        """The position of the next step."""
        return self._stops[self._number]

    @property
    def planned_size(self) -> int:
        """The next step's real rows on all ranks, as far as its readers know."""
        return self._rows[0].global_sizes[self._number]

    def deliver(self, global_size: int | None) -> Delivery:
        """Makes the batch of the next step."""
        started = time.perf_counter()
        number = self._number
        self._number += 1
        convert = self._convert
        at = self._stops[number]
        spans = [rows.span(number) for rows in self._rows]

        arrays = [_cut(pieces, spans) for pieces in self._fields]
        valid = _cut(self._valid, spans)
        has_indices = self._pipeline.order.has_indices
        attributes = {
            "indices": convert(_cut(self._indices, spans)) if has_indices else None,
            "valid": convert(valid.copy()),
            "first": convert(_cut(self._first, spans)),
            "global_size": global_size,
            "epoch": at.epoch,
            "step": at.step,
            "seed": self._pipeline.seed_of(at),
        }
        batch = make_batch(tree.rebuild(self._template, list(map(convert, arrays))), attributes)
        fields = tree.rebuild(self._template, arrays)
        after = self._stops[number + 1]
        seconds = time.perf_counter() - started
        return Delivery(batch, fields, valid, self._rows, number, after, global_size, (), seconds)


def _cut(pieces: list[np.ndarray], spans: list[slice]) -> np.ndarray:
    """Joins one step's rows. A small array is a copy, so that keeping it keeps no other step."""
    if len(spans) > 1:
        return np.concatenate([piece[span] for piece, span in zip(pieces, spans, strict=True)])
    view = pieces[0][spans[0]]
    return view if view.nbytes >= SMALLEST_POOLED and view.flags.writeable else view.copy()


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
        needs_a_copy = readers > 1 or not array.flags.writeable
        if needs_a_copy and array.nbytes * readers >= SMALLEST_POOLED * steps:
            return None  # The transfer thread makes large copies, in pooled memory.
        form.append((name, array.dtype, array.shape[1:]))
    return form
