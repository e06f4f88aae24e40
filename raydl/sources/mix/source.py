"""Every lane of a mix draws from the same lane of each source, on a schedule."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from raydl.core import arguments, fingerprint
from raydl.core.columns import Columns, Row
from raydl.core.failure import Failure
from raydl.core.randomness import key
from raydl.core.tree import Path
from raydl.core.variety import Picker, Variety
from raydl.data.common_types import CommonTypes
from raydl.data.domains import with_domain
from raydl.data.time_units import TimeUnit
from raydl.errors import ArgumentError, ArgumentTypeError, DataError, SampleError
from raydl.sources.adapting import adapted, as_stream
from raydl.sources.base import StreamSource, common_classes
from raydl.sources.mix.inputs import Input
from raydl.sources.mix.shares import Shares
from raydl.storage.context import ReadContext
from raydl.streams.base import ChunkStream, LaneSpec, StreamData
from raydl.streams.cursors import Cursor, LaneCursor
from raydl.streams.read_ahead import ReadAhead
from raydl.streams.rows import ROW_BITS, Chunk, Rows, count_rows


class Mix(StreamSource):
    """A stream of rows from several sources in fixed shares. Each gains `domain`, its number.

    Args:
        sources: Streams and indexed sources of any formats. An indexed one is shuffled.
        weights: Shares of rows, in any unit. By default they are equal.
        until: Unless all sources are endless, an epoch ends with the "shortest" or the "longest"
            of the others. Those that run out before then are shuffled and used again.

    Example:
        sources.Mix([real, synthetic], weights=[0.7, 0.3], until="longest")
    """

    def __init__(
        self,
        sources: Sequence[object],
        weights: Sequence[float] | None = None,
        until: str = "shortest",
    ) -> None:
        if not isinstance(sources, list | tuple) or not sources:
            raise ArgumentTypeError(f"Mix takes a list of sources, not {sources!r}.")
        shares = _shares_of(weights, len(sources))
        until = arguments.choice("until", until, ("shortest", "longest"))
        parts = list(map(adapted, sources))
        if (classes := common_classes(parts)) is not None:
            self.classes = classes
        super().__init__(MixData(list(map(as_stream, parts)), shares, until))


def _shares_of(weights: Sequence[float] | None, count: int) -> list[float]:
    given = [1] * count if weights is None else arguments.vector("weights", weights).tolist()
    numbers = [float(arguments.number("A weight", weight, 0, 1e300)) for weight in given]
    if len(numbers) != count:
        raise ArgumentError(f"There are {len(numbers)} weights for {count} sources.")
    if not any(numbers):
        raise ArgumentError("No weight is above 0; one must be.")
    # They are rounded so that [7, 3] is the same run as [0.7, 0.3].
    return [float(f"{number / sum(numbers):.12g}") for number in numbers]


class MixData(ChunkStream):
    """Its cursor holds that of an `Input` for each source whose weight is above 0.

    A source's domain is its place among all that the user gave.
    """

    def __init__(self, sources: Sequence[StreamData], weights: Sequence[float], until: str) -> None:
        self._weights = list(weights)
        self._until = until
        self._domains = [domain for domain, weight in enumerate(weights) if weight]
        used = [sources[domain] for domain in self._domains]
        self._sources = used
        self._types = CommonTypes({})  # Finding them reads rows, and a `Pack` has no use for them.
        self._has_unified_types = False
        # The sources' files are numbered one after another, so that an ID tells its source.
        self._first_files = np.cumsum([0, *(source.file_count for source in used)]).tolist()

        self.traits = self._types.traits(used)
        self.file_count = self._first_files[-1]
        self.repeat = all(source.repeat for source in used)
        self.shuffles = all(source.shuffles for source in used)
        self.stated_lanes = max(source.stated_lanes or 0 for source in used) or None
        advice = (source.how_to_add_lanes for source in used if source.how_to_add_lanes)
        self.how_to_add_lanes = next(advice, None)
        self.mixed = [
            _dotted(domain, name)
            for domain, source in zip(self._domains, used, strict=True)
            for name in source.mixed or [""]
        ]

    def __repr__(self) -> str:
        weights = ", ".join(f"{self._weights[domain]:.3g}" for domain in self._domains)
        return f"Mix([{arguments.listed(self._sources, 4)}], weights=[{weights}])"

    def inner_sources(self) -> list[StreamData]:
        return self._sources

    def fingerprint(self) -> str:
        until = None if self.repeat else self._until
        settings = fingerprint.of_call("Mix", {"weights": self._weights, "until": until})
        sources = ", ".join(source.fingerprint() for source in self._sources)
        return f"{settings} of ({sources})"

    def content(self) -> str:
        return ", ".join(str(source.content()) for source in self._sources)

    def time_units(self) -> dict[Path, TimeUnit]:
        return self._types.time_units

    def named_streams(self) -> list[tuple[str, StreamData]]:
        return [
            (_dotted(domain, name), stream)
            for domain, source in zip(self._domains, self._sources, strict=True)
            for name, stream in source.named_streams()
        ]

    def error(self, index: int, failure: Failure) -> SampleError:
        file = index >> ROW_BITS
        number = int(np.searchsorted(self._first_files, file, side="right")) - 1
        return self._sources[number].error(index - self._first_id(number), failure)

    def default_lanes(self, batch_size: int) -> int:
        return max(source.default_lanes(batch_size) for source in self._sources)

    def unify_types(self) -> None:
        if self._has_unified_types:
            return
        for source in self._sources:
            source.unify_types()
        self._types = CommonTypes(dict(zip(self._domains, self._sources, strict=True)))
        self.traits = self._types.traits(self._sources)
        if self.traits.missing_is_null:
            rows = [row for number in range(len(self._sources)) for row in self._examples(number)]
            varied_rows = () if Variety.of(rows).is_uniform else tuple(rows)
            self.traits = replace(self.traits, varied_rows=varied_rows)
        self._has_unified_types = True

    def check_cursor(self, cursor: Cursor) -> None:
        for source, own in zip(self._sources, cursor, strict=True):
            Input.check_cursor(source, own)

    def _chunks(self, lane: LaneSpec, at: LaneCursor) -> Iterator[Chunk[Cursor | None]]:
        weights = [self._weights[domain] for domain in self._domains]
        shares = Shares(weights, lane.number, lanes=len(lane.widths))
        inputs = self._open_inputs(lane, at)
        ahead = ReadAhead(lane)
        for start in itertools.count(at.start, lane.rows_a_window):
            cursor: Cursor | None = tuple(each.cursor() for each in inputs)
            for wanted in ahead.chunks_of(range(start, start + lane.rows_a_window)):
                rows = self._draw(inputs, shares, wanted, lane)
                ahead.note(rows)
                yield Chunk(rows, cursor)
                if len(rows.ids) < len(wanted):
                    return
                cursor = None

    def _draw(self, inputs: list[Input], shares: Shares, wanted: range, lane: LaneSpec) -> Rows:
        """Returns the lane's rows of these numbers, which are fewer if it ends first."""
        size = len(wanted)
        places = shares.places(wanted.start, size)
        taken = [each.take(len(own)) for each, own in zip(inputs, places, strict=True)]
        if self.repeat or self._until == "shortest":
            filled = _first_unfilled(places, taken, size)
        else:
            filled = _fill_until_the_longest_ends(inputs, places, taken, size)
        return self._interleaved(taken, places, filled, lane) if filled else Rows.none()

    def _open_inputs(self, lane: LaneSpec, at: LaneCursor) -> list[Input]:
        cursors = at.first or [()] * len(self._sources)
        inputs = []
        for source, domain, cursor in zip(self._sources, self._domains, cursors, strict=True):
            inner = replace(lane, seed=key(lane.seed, domain), is_nested=True, is_mixed=True)
            inputs.append(Input(source, inner, cursor))
            if not at.start and inputs[-1].has_finished:
                _require_a_row(source, domain, lane.context)
        return inputs

    def _interleaved(
        self, taken: list[list[Rows]], places: list[np.ndarray], filled: int, lane: LaneSpec
    ) -> Rows:
        """Puts each source's rows in its places, and returns the first `filled` rows."""
        parts = []
        place_of_row = []
        for number, own_parts in enumerate(taken):
            parts += [self._as_rows_of_the_mix(part, number, lane) for part in own_parts]
            place_of_row.append(places[number][: count_rows(own_parts)])
        order = np.argsort(np.concatenate(place_of_row))
        return Rows.join(parts, order[:filled])

    def _as_rows_of_the_mix(self, rows: Rows, number: int, lane: LaneSpec) -> Rows:
        assert rows.drawn is not None
        columns = rows.columns
        if not lane.narrow:  # Narrowed rows have no fields left.
            columns = self._with_common_fields(columns, number)
        first = sum(len(earlier.mixed) or 1 for earlier in self._sources[:number])
        drawn = np.zeros((len(rows.ids), len(self.mixed), 2), np.int32)
        drawn[:, first : first + rows.drawn.shape[1]] = rows.drawn
        return Rows(columns, rows.ids + self._first_id(number), drawn)

    def _with_common_fields(self, columns: Columns, number: int) -> Columns:
        domain = self._domains[number]
        columns = self._types.apply(columns, domain)
        return with_domain(columns, domain, self._sources[number].traits.has_domains, "Mix")

    def _examples(self, number: int) -> list[Row]:
        """Returns a few rows of one source that show how its rows differ."""
        source = self._sources[number]
        rows = source.traits.varied_rows or filter(Picker(1).accepts, source.example_rows())
        return self._with_common_fields(Columns.of_rows(list(rows)), number).rows()

    def _first_id(self, number: int) -> int:
        return self._first_files[number] << ROW_BITS


def _first_unfilled(places: list[np.ndarray], taken: list[list[Rows]], size: int) -> int:
    """Returns the first place whose source has run out, or `size` if there is none."""
    first = size
    for own_places, parts in zip(places, taken, strict=True):
        if (count := count_rows(parts)) < len(own_places):
            first = min(first, int(own_places[count]))
    return first


def _fill_until_the_longest_ends(
    inputs: list[Input], places: list[np.ndarray], taken: list[list[Rows]], size: int
) -> int:
    """Adds rows of further passes to `taken`, and returns how many places are then filled."""
    filled = size
    if all(each.has_finished for each in inputs if not each.source.repeat):
        filled = 0  # The lane ends after the last row that comes for the first time.
        for each, own_places, parts in zip(inputs, places, taken, strict=True):
            if parts and not (each.pass_number or each.source.repeat):
                last_place = own_places[count_rows(parts) - 1]
                filled = max(filled, int(last_place) + 1)
    for each, own_places, parts in zip(inputs, places, taken, strict=True):
        wanted = int(np.searchsorted(own_places, filled))
        parts += each.take_again(wanted - count_rows(parts))
    return filled


def _dotted(domain: int, name: str) -> str:
    return f"{domain}.{name}" if name else str(domain)


def _require_a_row(source: StreamData, domain: int, context: ReadContext) -> None:
    """One lane has found none in its own share, but a small source may have some in another."""

    def has_a_row() -> bool:
        return any(len(rows.ids) for rows in source.scan(context))

    if not context.remembered((source, "has a row"), has_a_row):
        raise DataError(
            f"Source {domain} of the Mix, {source!r}, has no rows: it is empty, or its filter or "
            "preprocess keeps nothing. Mend it, or give it the weight 0."
        )
