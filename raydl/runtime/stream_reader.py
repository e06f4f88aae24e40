"""Produces given positions of a stream's batches, over a range of steps."""

import itertools
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from raydl.core import columns
from raydl.core.columns import Columns, Excerpt, Samples, as_rows
from raydl.core.failure import Failure
from raydl.core.randomness import key
from raydl.core.timing import timed
from raydl.core.tree import Tree
from raydl.errors import DataError, SampleError
from raydl.order.lane import Found, Lane, joined, reordered
from raydl.order.lanes import lane_bounds, lanes_of
from raydl.order.plan import Position
from raydl.order.progress import Window
from raydl.order.slicing import Slice, Ticket
from raydl.runtime.reader import BaseReader, Result
from raydl.sources.stream import Observer


class StreamRequest(NamedTuple):
    at: Position
    steps: int
    part: Slice
    positions: np.ndarray
    windows: dict[int, Window] | None  # Where each lane starts, unless it goes on from before.
    filler: bool = False  # Only a filler is wanted: the rank has no row, but others have.


class StreamReader(BaseReader, Observer):
    _lanes: dict[int, Lane]
    _filler: Found | None = None

    def read(self, request: StreamRequest) -> Iterator[Result]:
        if request.filler:
            fields, ticket = self._step(
                request.at, request, [], np.empty(0, np.int64), np.empty(0, np.int64)
            )
            yield Result(fields, ticket)
            return
        if request.windows is not None:
            self._open_lanes(request.at.epoch, request.part, request.windows)
        with timed(self._counts, "read"):
            (samples, origins), steps, positions = self._gather(request)
        bounds = np.searchsorted(steps, np.arange(request.steps + 1)).tolist()
        all_real = np.ones(len(request.positions), bool)
        for step, (start, stop) in enumerate(itertools.pairwise(bounds), request.at.step):
            at, rows = Position(request.at.epoch, step), slice(start, stop)
            is_full = stop - start == len(request.positions)
            if is_full and isinstance(samples, Columns) and self._pipeline.is_plain:
                fields = Excerpt(samples, start, stop)
                ticket = _ticket(at, origins[rows], request.positions, all_real)
            else:
                fields, ticket = self._step(
                    at, request, samples[rows], origins[rows], positions[rows]
                )
            facts = {number: lane.news for number, lane in self._lanes.items() if lane.news}
            for lane in self._lanes.values():
                lane.news = []
            yield Result(fields, ticket, self._errors.take_notes(), facts)

    def scanned(self, count: int, bad: list[SampleError]) -> None:
        for error in bad:
            self._errors.note(error)
        self._errors.judge(count)

    def _open_lanes(self, epoch: int, part: Slice, windows: dict[int, Window]) -> None:
        stream, seed = self._source, self._pipeline.seed
        widths = np.diff(lane_bounds(part.batch_size, part.lanes)).tolist()
        deal = lru_cache(4)(lambda lap: stream._deal(widths, key("deal", seed, epoch, lap)))

        def survivors(number: int, lap: int, file: int, block: int) -> Iterator[Any]:
            run = key("rows", seed, epoch, lap, number if stream._overlap else "")
            return stream._survivors(file, block, run, self.context.fetcher, self)

        self._lanes = {
            number: Lane(
                window,
                lambda lap, number=number: deal(lap)[number],  # type: ignore[misc]
                partial(survivors, number),
                max(stream._buffer // part.batch_size, 1) * widths[number],
                stream._repeat,
                key("lane", seed, epoch, number) if stream._buffer else None,
            )
            for number, window in windows.items()
        }

    def _gather(self, request: StreamRequest) -> tuple[Found, np.ndarray, np.ndarray]:
        """The request's rows in order, with the step (from 0) and the position of each."""
        part, first = request.part, request.at.step
        bounds = lane_bounds(part.batch_size, part.lanes).tolist()
        parts: list[Found] = []
        places = [np.empty(0, np.int64)]
        for number in np.unique(lanes_of(request.positions, part.batch_size, part.lanes)).tolist():
            lane, width = self._lanes[number], bounds[number + 1] - bounds[number]
            taken = lane.take(first * width, (first + request.steps) * width)
            steps, within = np.divmod(np.arange(sum(len(each[1]) for each in taken)), width)
            places.append(steps * part.batch_size + bounds[number] + within)
            parts += taken
        place = np.concatenate(places)
        wanted = np.flatnonzero(np.isin(place % part.batch_size, request.positions))
        order = wanted[np.argsort(place[wanted], kind="stable")]
        found = reordered(joined(parts), order) if parts else ([], place)
        return found, *np.divmod(place[order], part.batch_size)

    def _step(
        self,
        at: Position,
        request: StreamRequest,
        samples: Samples,
        origins: np.ndarray,
        filled: np.ndarray,
    ) -> tuple[Tree, Ticket | None]:
        positions = (
            request.positions if request.filler or request.part.last_batch == "pad" else filled
        )
        # Whether a step without rows exists at all is for the consumer to find out.
        if not len(filled) and not request.filler:
            return None, None
        real = np.isin(positions, filled)
        if not real.all():
            order = np.where(real, np.cumsum(real) - 1, len(filled))
            parts = (
                [(samples, origins), self._first_good()] if len(filled) else [self._first_good()]
            )
            samples, origins = reordered(joined(parts), order)
        ticket = _ticket(at, origins, positions, real)
        return self._finish(samples, self._pipeline.sample_keys([ticket]), ticket)

    def _substitute(self, index: int, key: np.ndarray) -> tuple[int, Tree]:
        samples, origins = self._first_good()
        (sample,) = as_rows(self._transform_rows(samples, key))
        if isinstance(sample, Failure):
            raise self._source._error(int(origins[0]), sample)
        return int(origins[0]), sample

    def _first_good(self) -> Found:
        """The stream's one filler, which every reader finds alike."""
        if self._filler is None:
            self._filler = next(self._good_rows(), None)
        if self._filler is None:
            raise DataError(f"No row of {self._source!r} can be transformed.")
        return self._filler

    def _good_rows(self) -> Iterator[Found]:
        for _, samples, origins in self._source._all_survivors(self.context.fetcher):
            for row in range(len(origins)):
                one = columns.take(samples, np.array([row]))
                result = self._transform_rows(one, np.zeros(1, np.uint64))
                if not isinstance(as_rows(result)[0], Failure):
                    yield one, origins[[row]]


def _ticket(at: Position, origins: np.ndarray, positions: np.ndarray, real: np.ndarray) -> Ticket:
    return Ticket(at, Position(at.epoch, at.step + 1), origins, positions, None, None, real)
