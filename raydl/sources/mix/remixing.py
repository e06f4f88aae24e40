"""Carries each source's place over from a saved mix to one with other weights or sources."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from raydl.core import fingerprint
from raydl.errors import StateMismatchError
from raydl.order.lane_layout import lane_widths
from raydl.sources.mix.cursor import InputCursor, MixCursor
from raydl.sources.mix.weights import Stage, part_of
from raydl.streams import appending
from raydl.streams.base import StreamData
from raydl.streams.history import History
from raydl.streams.mixing import Remixed, SavedMix, Start


class Member(NamedTuple):
    """One source of a mix."""

    name: str
    domain: int  # Its place among all that the user gave, also those with the weight 0.
    data: StreamData

    def identity(self, source: str | None = None) -> str:
        """`source` stands in for its fingerprint."""
        return fingerprint.of_text(f"{source or self.data.fingerprint()} {self.data.content()}")


class _Saved(NamedTuple):
    """A source that a state knows. It is part of the saved mix, or was removed before."""

    name: str
    identity: str
    file_count: int
    digests: dict[str, object]  # By what follows the source's name in their keys.
    history: History
    batch_size: int  # That of its lanes, which may have grown since it was removed.
    cursors: list[InputCursor | None]  # For each lane, unless that stays at its end.

    def as_json(self) -> list[Any]:
        return [*self[:-1], [each and [each.position, each.extras()] for each in self.cursors]]

    @classmethod
    def of_json(cls, values: Sequence[Any]) -> _Saved:
        given = cls(*values)
        cursors = [each and InputCursor.restored(*each) for each in values[-1]]
        return given._replace(history=History.of_json(given.history), cursors=cursors)

    @property
    def seeds(self) -> set[int]:
        return {cursor.seed for cursor in self.cursors if cursor}


def describe(members: Sequence[Member], stages: Sequence[Stage]) -> dict[str, Any]:
    sources = [
        [member.name, member.domain, member.identity(), appending.file_count_of(member.data)]
        for member in members
    ]
    return {"sources": sources, "weights": [list(stage) for stage in stages]}


def remixed(members: Sequence[Member], saved: SavedMix, widths: Sequence[int]) -> Remixed:
    known = _sources_in(saved)
    known += map(_Saved.of_json, saved.record.get("removed", []))
    taken_seeds = {seed for source in known for seed in source.seeds}
    free_seeds = (seed for seed in itertools.count() if seed not in taken_seeds)
    matches, removed = _matches(members, known)

    by_member = []
    digests: dict[str, object] = {}
    histories = {}
    for member in members:
        if source := matches.get(member.name):
            source = _in_lanes(source, member, len(widths))
            by_member.append(source.cursors)
            digests |= {f"{member.name}.{rest}": each for rest, each in source.digests.items()}
            histories[member.name] = source.history
        else:
            by_member.append([InputCursor((), next(free_seeds))] * len(widths))

    rows = [lane and lane.row_count for lane in saved.lanes]
    if len(widths) > len(rows):  # Later weights begin at a lane's part of the mix's rows.
        total = sum(filter(None, rows))
        rows = [part_of(total, lane, widths) for lane in range(len(widths))]
    seeds = [member.domain for member in members]
    starts = [
        None if row is None else Start(row, MixCursor(cursors).saved(seeds))
        for row, *cursors in zip(rows, *by_member, strict=True)
    ]
    return Remixed(starts, [source.as_json() for source in removed], digests, histories)


def _in_lanes(source: _Saved, member: Member, lanes: int) -> _Saved:
    """Forks its lanes if there are more now."""
    before = len(source.cursors)
    if before == lanes:
        return source
    if member.data.dealt_stream() is None:
        raise StateMismatchError(
            f"Source {member.name!r} was taken out of a mix of {before} lanes, and cannot go on in "
            f"{lanes}. Leave it out until the next epoch."
        )
    cursors: list[InputCursor | None] = []
    for cursor in source.cursors:
        assert cursor
        cursors += [cursor, *[InputCursor((), cursor.seed)] * (lanes // before - 1)]
    history = source.history.grown_from(lane_widths(source.batch_size, before))
    return source._replace(history=history, cursors=cursors)


def _sources_in(saved: SavedMix) -> list[_Saved]:
    """Returns the sources of the saved mix, each just after what it has delivered."""
    stages = [Stage(*stage) for stage in saved.record["weights"]]
    seeds = [domain for _, domain, _, _ in saved.record["sources"]]
    by_lane: list[Sequence[InputCursor | None]] = []
    for lane, delivered in enumerate(saved.lanes):
        if delivered is None:
            by_lane.append([None] * len(seeds))
            continue
        cursor = MixCursor.restored(delivered.window.first or (), seeds)
        by_lane.append(cursor.inputs_after(delivered, cursor.schedule(stages, lane, saved.widths)))

    sources = []
    for number, (name, _, identity, file_count) in enumerate(saved.record["sources"]):
        prefix = f"{name}."
        digests = saved.digests.items()
        source = _Saved(
            name=name,
            identity=identity,
            file_count=file_count,
            digests={key[len(prefix) :]: each for key, each in digests if key.startswith(prefix)},
            history=saved.histories.get(name, History()),
            batch_size=sum(saved.widths),
            cursors=[inputs[number] for inputs in by_lane],
        )
        sources.append(source)
    return sources


def _matches(
    members: Sequence[Member], known: list[_Saved]
) -> tuple[dict[str, _Saved], list[_Saved]]:
    """Finds each member among the known sources, and returns the others too.

    It goes by the name first. A source that was renamed has the same data, or more files.
    """
    matches: dict[str, _Saved] = {}
    left = list(known)
    for needs_the_name, match in itertools.product((True, False), (_unchanged, _with_more_files)):
        for member in members:
            for number, source in enumerate(left):
                if member.name in matches or (needs_the_name and source.name != member.name):
                    continue
                if found := match(source, member):
                    matches[member.name] = found
                    del left[number]
                    break
    for member in members:
        if member.name not in matches and any(source.name == member.name for source in left):
            raise StateMismatchError(
                f"Source {member.name!r} of the mix, {member.data!r}, has other files or settings "
                "than when the state was saved. Build it as it was, with any new files after the "
                "others, or give it a new name in Mix({name: source}) to read it from its start."
            )
    return matches, left


def _unchanged(source: _Saved, member: Member) -> _Saved | None:
    return source if source.identity == member.identity() else None


def _with_more_files(source: _Saved, member: Member) -> _Saved | None:
    def was_saved(text: str) -> bool:
        return member.identity(text) == source.identity

    earlier = appending.earlier_files(member.data, source.file_count, was_saved)
    if earlier is None:
        return None
    digests = appending.kept_digests(member.data, earlier, source.digests)
    return source._replace(digests=digests, history=source.history.appended_to(earlier))
