"""A rank's rows of one step, as micro-batches that are each collated by themselves."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from raydl.batch import Attributes
from raydl.core.tree import Tree


class Span(NamedTuple):
    """The rows of a step that one micro-batch has."""

    rows: slice
    is_filler: bool  # No row is left for it, so it repeats the first.
    ends_step: bool

    def valid_in(self, valid: np.ndarray) -> np.ndarray:
        return valid[self.rows] & (not self.is_filler)


def spans(rows: int, count: int) -> list[Span]:
    """Divides so many rows as evenly as possible, with the longer spans first."""
    length, longer = divmod(rows, count)
    bounds = [number * length + min(number, longer) for number in range(count + 1)]
    found = []
    for number, (start, stop) in enumerate(itertools.pairwise(bounds), start=1):
        is_filler = start == stop
        own = slice(1) if is_filler else slice(start, stop)
        found.append(Span(own, is_filler, ends_step=number == count))
    return found


class MicroBatches(NamedTuple):
    """Stands in the place of a step's fields, and holds those of each of its micro-batches."""

    fields: tuple[Tree, ...]

    def with_attributes(self, step: Attributes) -> Iterator[tuple[Tree, Attributes]]:
        """Yields the fields of each, with its part of the step's attributes."""
        all_spans = spans(len(step["valid"]), len(self.fields))
        for fields, span in zip(self.fields, all_spans, strict=True):
            own = step.copy()
            if step["indices"] is not None:
                own["indices"] = step["indices"][span.rows].copy()
            own["first"] = step["first"][span.rows].copy()
            own["valid"] = span.valid_in(step["valid"])
            own["ends_step"] = span.ends_step
            yield fields, own
