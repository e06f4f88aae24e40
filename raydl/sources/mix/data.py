"""Every lane of a mix draws from the same lane of each source, on a schedule."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from raydl.core import arguments, fingerprint
from raydl.core.columns import Columns, Row
from raydl.core.failure import Failure
from raydl.core.tree import Path
from raydl.core.variety import Picker, Variety
from raydl.data import origins
from raydl.data.common_types import CommonTypes
from raydl.data.domains import with_domain
from raydl.data.origins import Origin
from raydl.data.time_units import TimeUnit
from raydl.errors import DataError, SampleError
from raydl.sources.mix import remixing, rounds
from raydl.sources.mix.cursor import MixCursor
from raydl.sources.mix.inputs import Input
from raydl.sources.mix.remixing import Member
from raydl.sources.mix.weights import LaneSchedule, Stage
from raydl.storage.context import ReadContext
from raydl.streams.base import ChunkStream, LaneSpec, StreamData
from raydl.streams.cursors import Cursor, LaneCursor
from raydl.streams.lineage import Lineage
from raydl.streams.mixing import Delivered, Ending, Mixer, Remixed, SavedMix, Start
from raydl.streams.read_ahead import ReadAhead
from raydl.streams.rows import ROW_BITS, Chunk, Rows, count_rows


class _Draw(NamedTuple):
    """Some consecutive rows of a lane. The lists have a value for each source."""

    places: list[np.ndarray]  # Which of the rows are the source's.
    taken: list[list[Rows]]
    filled: int  # The lane ends after so many, unless these are all of them.


class MixData(ChunkStream):
    """Its cursor is a `MixCursor` of the sources that have a weight above 0 at some time."""

    def __init__(
        self, sources: Mapping[str, StreamData], stages: Sequence[Stage], until: str
    ) -> None:
        self._given_stages = stages
        self._until = until
        self._names = list(sources)
        self._members = [
            Member(name, domain, source)
            for domain, (name, source) in enumerate(sources.items())
            if any(stage.weights[domain] for stage in stages)
        ]
        self._domains = [member.domain for member in self._members]
        self._stages = [
            Stage(start, [weights[domain] for domain in self._domains]) for start, weights in stages
        ]
        used = [member.data for member in self._members]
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
            _dotted(member.name, name)
            for member in self._members
            for name in member.data.mixed or [""]
        ]

    def __repr__(self) -> str:
        weights = ", ".join(f"{weight:.3g}" for weight in self._stages[0].weights)
        return f"Mix([{arguments.listed(self._sources, 4)}], weights=[{weights}])"

    def inner_sources(self) -> list[StreamData]:
        return self._sources

    def mixed_sources(self) -> list[StreamData]:
        return self._sources

    def fingerprint(self) -> str:
        until = None if self.repeat else self._until
        first, *later = self._given_stages
        described = {"weights": first.weights, "until": until, "then": dict(later) or None}
        settings = fingerprint.of_call("Mix", described)
        sources = ", ".join(source.fingerprint() for source in self._sources)
        return f"{settings} of ({sources})"

    def content(self) -> str:
        return ", ".join(str(source.content()) for source in self._sources)

    def time_units(self) -> dict[Path, TimeUnit]:
        return self._types.time_units

    def named_streams(self) -> list[tuple[str, StreamData]]:
        return [
            (_dotted(member.name, name), stream)
            for member in self._members
            for name, stream in member.data.named_streams()
        ]

    def error(self, index: int, failure: Failure) -> SampleError:
        file = index >> ROW_BITS
        number = int(np.searchsorted(self._first_files, file, side="right")) - 1
        error = self._sources[number].error(index - self._first_id(number), failure)
        return _named(error, self._members[number])

    def origins_of(self, ids: np.ndarray) -> list[Origin]:
        numbers = np.searchsorted(self._first_files, ids >> ROW_BITS, side="right") - 1
        found: dict[int, Origin] = {}
        for number, member in enumerate(self._members):
            rows = np.flatnonzero(numbers == number)
            name = member.domain if member.name == str(member.domain) else member.name
            own = member.data.origins_of(ids[rows] - self._first_id(number))
            found.update(zip(rows.tolist(), (origins.within(name, at) for at in own), strict=True))
        return [found[row] for row in range(len(ids))]

    def ids_of(self, wanted: Sequence[Origin]) -> np.ndarray:
        by_name = origins.by_source(wanted, self._names)
        found = [
            member.data.ids_of(by_name[member.name]) + self._first_id(number)
            for number, member in enumerate(self._members)
            if member.name in by_name
        ]
        return np.concatenate([origins.NO_IDS, *found])

    def unpacked(self, ids: np.ndarray) -> np.ndarray:
        found = [
            source.unpacked(self._lineage_of(number, Lineage(ids)).excluded)
            + self._first_id(number)
            for number, source in enumerate(self._sources)
        ]
        return np.concatenate(found)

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
        inputs = MixCursor.restored(cursor, self._domains).inputs
        for source, own in zip(self._sources, inputs, strict=True):
            Input.check_cursor(source, own)

    def mix_within(self) -> Mixer:
        return self

    def cursor_around(self, start: Start) -> Cursor:
        return start.cursor

    def delivered_of_mix(self, window: LaneCursor, row: int) -> Delivered:
        return Delivered.before(window, row)

    def describe(self) -> dict[str, Any]:
        return remixing.describe(self._members, self._stages)

    def remixed(self, saved: SavedMix, widths: Sequence[int]) -> Remixed:
        return remixing.remixed(self._members, saved, widths)

    def next_round(self, widths: Sequence[int], endings: Sequence[Ending]) -> list[Start] | None:
        if self._until != "shortest":
            return None
        return rounds.next_round(self._stages, self._domains, widths, endings)

    def _chunks(self, lane: LaneSpec, at: LaneCursor) -> Iterator[Chunk[Cursor | None]]:
        first = MixCursor.restored(at.first or (), self._domains)
        if lane.reaches:
            for number, member in enumerate(self._members):
                if member.name in lane.reaches:
                    self._open_input(number, lane, first).pass_the_delivered()
            return
        schedule = first.schedule(self._stages, lane.number, lane.widths)
        inputs = [self._open_input(number, lane, first) for number in range(len(self._members))]
        ahead = ReadAhead(lane)
        for start in itertools.count(at.start, lane.rows_a_window):
            window = MixCursor([each.cursor() for each in inputs], first.quota).saved(self._domains)
            cursor: Cursor | None = window
            # A chunk has one stage, so that its size cannot decide where the lane ends.
            by_stage = schedule.cut_at_stages(range(start, start + lane.rows_a_window))
            for wanted in itertools.chain.from_iterable(map(ahead.chunks_of, by_stage)):
                allowed = wanted[: first.quota.stop - wanted.start] if first.quota else wanted
                draw = self._draw(inputs, schedule, allowed)
                rows = self._interleaved(draw, lane)
                ahead.note(rows)
                is_last = draw.filled < len(wanted)
                if is_last:
                    exhausted = _exhausted(inputs, draw)
                    ending = Ending(wanted.start + draw.filled, [start, *window], exhausted)
                    lane.endings.append(list(ending))
                del draw  # Or the paused generator would hold every row twice.
                yield Chunk(rows, cursor)
                if is_last:
                    return
                cursor = None

    def _draw(self, inputs: list[Input], schedule: LaneSchedule, wanted: range) -> _Draw:
        places = schedule.places(wanted.start, len(wanted))
        taken = [each.take(len(own)) for each, own in zip(inputs, places, strict=True)]
        draw = _Draw(places, taken, filled=len(wanted))
        if self.repeat or self._until == "shortest":
            return _until_the_first_ends(draw)
        finite = [
            number
            for number, source in enumerate(self._sources)
            if not source.repeat and schedule.is_still_used(number, wanted.start)
        ]
        return _until_the_last_ends(draw, inputs, finite)

    def _open_input(self, number: int, lane: LaneSpec, cursor: MixCursor) -> Input:
        member = self._members[number]
        own = cursor.inputs[number]

        def on_scan(count: int, bad: list[SampleError]) -> None:
            lane.on_scan(count, [_named(error, member) for error in bad])

        inner = replace(lane, is_nested=True, is_mixed=True, on_scan=on_scan, endings=[])
        inner = replace(inner, lineage=self._lineage_of(number, lane.lineage))
        opened = Input(member.data, inner.of_source(member.name), own)
        if not own.position and opened.is_empty:
            _require_a_row(member, lane.context)
        return opened

    def _interleaved(self, draw: _Draw, lane: LaneSpec) -> Rows:
        """Puts each source's rows in its places."""
        if not draw.filled:
            return Rows.none()
        parts = []
        place_of_row = []
        for number, own_parts in enumerate(draw.taken):
            parts += [self._as_rows_of_the_mix(part, number, lane) for part in own_parts]
            place_of_row.append(draw.places[number][: count_rows(own_parts)])
        order = np.argsort(np.concatenate(place_of_row))
        return Rows.join(parts, order[: draw.filled])

    def _as_rows_of_the_mix(self, rows: Rows, number: int, lane: LaneSpec) -> Rows:
        assert rows.drawn is not None
        columns = rows.columns
        if not lane.narrow:  # Narrowed rows have no fields left.
            columns = self._with_common_fields(columns, number)
        first = sum(len(earlier.mixed) or 1 for earlier in self._sources[:number])
        drawn = np.zeros((len(rows.ids), len(self.mixed), rows.drawn.shape[2]), np.int32)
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

    def _lineage_of(self, number: int, lineage: Lineage) -> Lineage:
        return lineage.between(self._first_id(number), self._first_id(number + 1))

    def _first_id(self, number: int) -> int:
        return self._first_files[number] << ROW_BITS


def _until_the_first_ends(draw: _Draw) -> _Draw:
    """Ends the lane at the first place whose source has run out."""
    filled = draw.filled
    for places, parts in zip(draw.places, draw.taken, strict=True):
        if (count := count_rows(parts)) < len(places):
            filled = min(filled, int(places[count]))
    return draw._replace(filled=filled)


def _until_the_last_ends(draw: _Draw, inputs: list[Input], finite: list[int]) -> _Draw:
    """Adds rows of further passes, up to the last row of a `finite` source that comes anew."""
    filled = draw.filled
    if finite and all(inputs[number].has_finished for number in finite):
        filled = 0
        for number in finite:
            if count := inputs[number].new_rows:
                filled = max(filled, int(draw.places[number][count - 1]) + 1)
    for each, places, parts in zip(inputs, draw.places, draw.taken, strict=True):
        wanted = int(np.searchsorted(places, filled))
        parts += each.take_again(wanted - count_rows(parts))
    return draw._replace(filled=filled)


def _exhausted(inputs: list[Input], last: _Draw) -> list[bool]:
    """Returns for each source whether the lane has had all its rows."""
    return [
        not each.has_row and count_rows(parts) <= int(np.searchsorted(places, last.filled))
        for each, places, parts in zip(inputs, last.places, last.taken, strict=True)
    ]


def _dotted(outer: str, inner: str) -> str:
    return f"{outer}.{inner}" if inner else outer


def _named(error: SampleError, member: Member) -> SampleError:
    if member.name == str(member.domain):
        return error
    source = _dotted(member.name, error.source or "")
    named = SampleError(error.index, error.file, error.cause, source)
    named.__cause__ = error.__cause__
    return named


def _require_a_row(member: Member, context: ReadContext) -> None:
    """One lane has found none in its own share, but a small source may have some in another."""

    def has_a_row() -> bool:
        return any(len(rows.ids) for rows in member.data.scan(context))

    if not context.remembered((member.data, "has a row"), has_a_row):
        raise DataError(
            f"Source {member.name} of the Mix, {member.data!r}, has no rows: it is empty, or its "
            "filter or preprocess keeps nothing. Mend it, or give it the weight 0."
        )
