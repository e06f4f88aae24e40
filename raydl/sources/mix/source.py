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
from raydl.sources.mix.shares import Shares
from raydl.storage.context import ReadContext
from raydl.streams.base import ChunkStream, Cursor, LaneSpec, StreamData, check_counts
from raydl.streams.lane_reader import LaneReader
from raydl.streams.stages.base import Chunk, LaneCursor, Rows
from raydl.streams.stages.files import ROW_BITS

_EMPTY_PASSES_A_LANE = 20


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
        given = (
            [1] * len(sources) if weights is None else arguments.vector("weights", weights).tolist()
        )
        shares = [float(arguments.number("A weight", weight, 0, 1e300)) for weight in given]
        if len(shares) != len(sources):
            raise ArgumentError(f"There are {len(shares)} weights for {len(sources)} sources.")
        if not any(shares):
            raise ArgumentError("No weight is above 0; one must be.")
        until = arguments.choice("until", until, ("shortest", "longest"))
        parts = list(map(adapted, sources))
        if (classes := common_classes(parts)) is not None:
            self.classes = classes
        # Rounded, so that [7, 3] is the same run as [0.7, 0.3].
        shares = [float(f"{share / sum(shares):.12g}") for share in shares]
        super().__init__(MixData(list(map(as_stream, parts)), shares, until))


class MixData(ChunkStream):
    def __init__(self, sources: Sequence[StreamData], weights: Sequence[float], until: str) -> None:
        self._domains = [number for number, weight in enumerate(weights) if weight]
        self._sources = used = [sources[number] for number in self._domains]
        self._weights, self._until = list(weights), until
        self._types = CommonTypes({})  # Until `settle`: a `Pack` has no use for it.
        self._first_files = np.cumsum([0, *(source.file_count for source in used)]).tolist()
        self.file_count = self._first_files[-1]
        self.repeat = all(source.repeat for source in used)
        self.traits = self._types.traits(used)
        self.stated_lanes = max(source.stated_lanes or 0 for source in used) or None
        self.how_to_add_lanes = next(filter(None, (s.how_to_add_lanes for s in used)), None)
        self.mixed = [
            name
            for domain, source in zip(self._domains, used, strict=True)
            for name in [f"{domain}.{inner}" for inner in source.mixed] or [str(domain)]
        ]

    def __repr__(self) -> str:
        weights = ", ".join(f"{self._weights[domain]:.3g}" for domain in self._domains)
        return f"Mix([{arguments.listed(self._sources, 4)}], weights=[{weights}])"

    def inner_sources(self) -> list[StreamData]:
        return self._sources

    def fingerprint(self) -> str:
        until = None if self.repeat else self._until
        settings = fingerprint.of_call("Mix", {"weights": self._weights, "until": until})
        return f"{settings} of ({', '.join(source.fingerprint() for source in self._sources)})"

    def content(self) -> str:
        return ", ".join(str(source.content()) for source in self._sources)

    def time_units(self) -> dict[Path, TimeUnit]:
        return self._types.time_units

    def named_sources(self) -> dict[str, StreamData]:
        return {
            f"{domain}.{name}".rstrip("."): inner
            for domain, source in zip(self._domains, self._sources, strict=True)
            for name, inner in source.named_sources().items()
        }

    def error(self, index: int, failure: Failure) -> SampleError:
        number = int(np.searchsorted(self._first_files, index >> ROW_BITS, side="right")) - 1
        return self._sources[number].error(index - (self._first_files[number] << ROW_BITS), failure)

    def default_lanes(self, batch_size: int) -> int:
        return max(source.default_lanes(batch_size) for source in self._sources)

    def settle(self, lanes: int) -> None:
        for source in self._sources:
            source.settle(1)  # A source of a mix shares its files among any number of lanes.
        self._types = CommonTypes(dict(zip(self._domains, self._sources, strict=True)))
        self.traits = self._types.traits(self._sources)
        if self.traits.missing_is_null:
            rows = [row for number in range(len(self._sources)) for row in self._examples(number)]
            varied_rows = () if Variety.of(rows).is_uniform else tuple(rows)
            self.traits = replace(self.traits, varied_rows=varied_rows)

    def check_cursor(self, cursor: Cursor) -> None:
        for source, (pass_number, row, *saved) in zip(self._sources, cursor, strict=True):
            check_counts([pass_number, row], 2)
            source.check_saved(saved)

    def _chunks(self, lane: LaneSpec, at: LaneCursor) -> Iterator[Chunk[Cursor]]:
        weights = [self._weights[domain] for domain in self._domains]
        shares, count = Shares(weights, lane.number, len(lane.widths)), lane.rows_at_once
        inner = replace(lane, is_nested=True, is_mixed=True)
        inputs = [
            _Input(source, replace(inner, seed=key(lane.seed, domain)), saved)
            for source, domain, saved in zip(
                self._sources, self._domains, at.first or itertools.repeat(None), strict=False
            )
        ]
        for domain, each in zip(self._domains, inputs, strict=True):
            if not at.start and each.has_finished:
                _require_a_row(each.source, domain, lane.context)
        for start in itertools.count(at.start, count):
            cursor, places = tuple(each.cursor() for each in inputs), shares.places(start, count)
            taken, end = self._draw(inputs, places, count)
            if end:
                parts = [self._marked(part, n, lane) for n, own in enumerate(taken) for part in own]
                filled = [own[: _length(parts)] for own, parts in zip(places, taken, strict=True)]
                yield Chunk(Rows.join(parts, np.argsort(np.concatenate(filled))[:end]), cursor)
            if end < count:
                return

    def _draw(
        self, inputs: list["_Input"], places: list[np.ndarray], count: int
    ) -> tuple[list[list[Rows]], int]:
        """The rows for each source's places, and how many places the lane fills before it ends."""
        pairs = list(zip(inputs, places, strict=True))
        taken = [each.take(len(own)) for each, own in pairs]
        lengths = list(map(_length, taken))
        if self.repeat or self._until == "shortest":
            unfilled = (own[n] for own, n in zip(places, lengths, strict=True) if n < len(own))
            return taken, int(min(unfilled, default=count))
        end = count
        if all(each.has_finished for each in inputs if not each.source.repeat):
            lasts = (
                own[length - 1] + 1
                for (each, own), length in zip(pairs, lengths, strict=True)
                if length and not (each.pass_number or each.source.repeat)
            )
            end = int(max(lasts, default=0))
        for (each, own), parts in zip(pairs, taken, strict=True):
            parts += each.take_again(int(np.searchsorted(own, end)) - _length(parts))
        return taken, end

    def _examples(self, number: int) -> list[Row]:
        """Returns a few rows of one source that show how its rows differ."""
        source = self._sources[number]
        rows = source.traits.varied_rows or filter(Picker(1).accepts, source.example_rows())
        return self._as_mixed(Columns.of_rows(list(rows)), number).rows()

    def _as_mixed(self, columns: Columns, number: int) -> Columns:
        domain = self._domains[number]
        columns = self._types.apply(columns, domain)
        return with_domain(columns, domain, self._sources[number].traits.has_domains, "Mix")

    def _marked(self, rows: Rows, number: int, lane: LaneSpec) -> Rows:
        """Rows of one source, as rows of the mix."""
        assert rows.drawn is not None
        columns = rows.columns if lane.narrow else self._as_mixed(rows.columns, number)
        drawn = np.zeros((len(rows.ids), len(self.mixed), 2), np.int32)
        first = sum(len(earlier.mixed) or 1 for earlier in self._sources[:number])
        drawn[:, first : first + rows.drawn.shape[1]] = rows.drawn
        return Rows(columns, rows.ids + (self._first_files[number] << ROW_BITS), drawn)


class _Input:
    """One lane of one source, over as many passes as the mix needs."""

    def __init__(self, source: StreamData, spec: LaneSpec, saved: Sequence[int] | None) -> None:
        self.source, self._spec = source, spec
        self.pass_number, self._row, *window = saved or (0, 0)
        self._open(LaneCursor.restored(window, self._row) if saved else LaneCursor())

    @property
    def has_finished(self) -> bool:
        """Whether every row has come once."""
        return bool(self.pass_number) or not self._lane.reach(self._row)

    def cursor(self) -> list[object]:
        self._lane.reach(self._row)
        window = self._lane.windows.holding(self._row)
        assert window
        return [self.pass_number, self._row, *window.saved()]

    def take(self, count: int) -> list[Rows]:
        """Fewer if this pass ends first."""
        parts = self._lane.take(self._row, self._row + count)
        self._lane.take_progress()
        self._row += _length(parts)
        return list(map(self._with_pass, parts))

    def take_again(self, count: int) -> list[Rows]:
        """From further passes."""
        parts: list[Rows] = []
        empty = 0
        while count > 0:
            self.pass_number, self._row = self.pass_number + 1, 0
            self._open(LaneCursor())
            more = self.take(count)
            parts, count, empty = parts + more, count - _length(more), 0 if more else empty + 1
            if empty == _EMPTY_PASSES_A_LANE * len(self._spec.widths):
                raise DataError(f"{self.source!r} has no rows, so it cannot get its share.")
        return parts

    def _open(self, at: LaneCursor) -> None:
        spec = self._spec
        if self.pass_number:  # In another lane's place, since this one's may be empty.
            number = (spec.number + self.pass_number) % len(spec.widths)
            spec = replace(spec, number=number, epoch=key(spec.epoch, self.pass_number) >> 33)
        self._lane = LaneReader(self.source.open(spec, at), at)

    def _with_pass(self, rows: Rows) -> Rows:
        drawn = np.ones((len(rows.ids), 1, 2), np.int32) if rows.drawn is None else rows.drawn
        if self.pass_number:
            drawn = drawn + np.multiply(drawn > 0, [0, self.pass_number], dtype=np.int32)
        return rows._replace(drawn=drawn)


def _require_a_row(source: StreamData, domain: int, context: ReadContext) -> None:
    """One lane has found none in its own share, but a small source may have some in another."""

    def has_a_row() -> bool:
        return any(len(rows.ids) for rows in source.scan(context))

    if not context.remembered((source, "has a row"), has_a_row):
        raise DataError(
            f"Source {domain} of the Mix, {source!r}, has no rows: it is empty, or its filter or "
            "preprocess keeps nothing. Mend it, or give it the weight 0."
        )


def _length(parts: list[Rows]) -> int:
    return sum(len(part.ids) for part in parts)
