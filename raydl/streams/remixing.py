"""Turns a state into one that goes on with its unread rows after a change.

The change is of a mix's weights or sources, or gives a source more files or more lanes.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

from raydl.core import fingerprint
from raydl.errors import StateMismatchError
from raydl.order import commits, state
from raydl.order.lane_layout import lane_widths
from raydl.order.state import Fingerprint, SavedState
from raydl.storage.context import ReadContext
from raydl.streams import appending, history, saving
from raydl.streams.base import StreamData
from raydl.streams.cursors import LaneCursor
from raydl.streams.epoch import Checkpoint
from raydl.streams.history import History, Reach
from raydl.streams.lane_reader import LaneReader
from raydl.streams.mixing import Delivered, Ending, Mixer, SavedMix

_NO_RECORD = (
    "The state does not say where each source stands: it is not of a Mix, or an earlier release "
    "saved it. Load it into the loader as it was, take one step, and save the state again."
)


def record_of(data: StreamData, mix: Mixer) -> dict[str, Any]:
    """Returns what a state holds under "mix"."""
    around = data.fingerprint().removesuffix(mix.fingerprint())
    return {**mix.describe(), "within": fingerprint.of_text(around)}


def remixed(saved: SavedState, data: StreamData, run: Fingerprint) -> SavedState:
    """Returns a state whose source is that of `run`. Any other difference is left as it is."""
    mix = data.mix_within()
    at = state.position_of(saved)
    old_run = saved["fingerprint"]
    source = {name: run.get(name) for name in ("source", "content", "sampler")}
    if all(old_run.get(name) == value for name, value in source.items()):
        return saved
    changed = {**saved, "fingerprint": {**old_run, **source}, "decisions": {}}
    changed["commits"] = commits.of_unchanged_sources(saved, data.commits())
    if not at.step:
        return changed

    if mix is None:
        return _with_more_files(saved, changed, data)
    if "mix" not in saved:
        raise StateMismatchError(_NO_RECORD)
    old = saving.checkpoint_in(saved, saving.lanes_in(saved, at))
    return _holding(changed, data, *_of_mix(saved, data, mix, old, old.lanes.widths))


def can_grow(data: StreamData, checkpoint: Checkpoint) -> bool:
    """Returns whether the lanes can fork within their epoch."""
    if checkpoint.lanes.order_version == 1 or checkpoint.round:
        return False
    if data.mix_within() is None:
        return data.dealt_stream() is not None
    mixed = data.remixable_sources()
    return bool(mixed) and all(source.dealt_stream() for source in mixed)


def grown(
    saved: SavedState, data: StreamData, run: Fingerprint, old: Checkpoint, lanes: int
) -> SavedState:
    """Returns a state of `run` with more lanes. `old` has the step at which that goes on."""
    widths = lane_widths(run["global_batch_size"], lanes)
    changed = {**saved, "fingerprint": run, "step": old.step}
    if mix := data.mix_within():
        return _holding(changed, data, *_of_mix(saved, data, mix, old, widths))
    children = lanes // old.lanes.number
    cursors = []
    for cursor in old.cursors:
        cursors += [
            cursor,
            *[LaneCursor.end(0) if cursor.is_end else LaneCursor()] * (children - 1),
        ]
    own = old.lanes.histories.get("", History()).grown_from(old.lanes.widths)
    new = _changed(old, widths, _rows_of_heirs(old, lanes), cursors, {"": own})
    return _holding(changed, data, new, {})


def _with_more_files(saved: SavedState, changed: SavedState, data: StreamData) -> SavedState:
    """Returns `saved` if that is not what has changed."""
    old_run = saved["fingerprint"]

    def was_saved(source: str) -> bool:
        return bool(state.shortened_source(source) == old_run.get("source"))

    count = saved.get("file_count")
    earlier = appending.earlier_files(data, count, was_saved) if type(count) is int else None
    if earlier is None or changed["fingerprint"]["content"] != old_run.get("content"):
        return saved
    digests = appending.kept_digests(data, earlier, saved.get("digests", {}))
    old = saving.checkpoint_in(saved, saving.lanes_in(saved, state.position_of(saved)))
    saving.check_cursors(old, data, old.lanes.number)
    own = old.lanes.histories.get("", History()).appended_to(earlier)
    if not data.repeat:  # Its next pass is the next epoch.
        own = own.settled([Reach()])
    new = _changed(old, old.lanes.widths, old.rows, old.cursors, {"": own})
    return _holding(changed, data, new, {"digests": digests})


def _of_mix(
    saved: SavedState, data: StreamData, mix: Mixer, old: Checkpoint, widths: Sequence[int]
) -> tuple[Checkpoint, dict[str, Any]]:
    """Returns where lanes of these widths go on, and the other keys of a state that change."""
    new_record = record_of(data, mix)
    try:
        if saved["mix"]["within"] != new_record["within"]:
            raise StateMismatchError(
                "remix=True accepts other weights and sources, but the Pack or Preprocess around "
                "the Mix has changed too. Build it as it was."
            )
        pairs = zip(old.cursors, old.rows, strict=True)
        before = SavedMix(
            record=saved["mix"],
            digests=saved.get("digests", {}),
            widths=old.lanes.widths,
            lanes=[_delivered_before(data, window, row) for window, row in pairs],
            histories=old.lanes.histories,
        )
        starts, removed, digests, histories = mix.remixed(before, widths)
    except StateMismatchError:
        raise
    except (AttributeError, IndexError, KeyError, TypeError, ValueError):
        raise StateMismatchError('The state\'s "mix" does not fit its "lanes".') from None

    rows = _rows_of_heirs(old, len(widths))
    if data.mixed_sources():  # Its rows are those that the mix has numbered.
        rows = [start.row if start else row for start, row in zip(starts, rows, strict=True)]
    cursors = [
        LaneCursor(row, first=data.cursor_around(start)) if start else LaneCursor.end(row)
        for row, start in zip(rows, starts, strict=True)
    ]
    others = {"digests": digests, "mix": {**new_record, "removed": removed}}
    return _changed(old, widths, rows, cursors, histories), others


def _delivered_before(data: StreamData, window: LaneCursor, row: int) -> Delivered | None:
    if window.is_end:
        return window.note and Ending(*window.note).delivered()
    delivered = data.delivered_of_mix(window, row)
    if delivered is None:
        raise StateMismatchError(_NO_RECORD)
    return delivered


def _rows_of_heirs(old: Checkpoint, lanes: int) -> list[int]:
    """Each lane's first child numbers its rows on, and the others begin at 0."""
    rows = [0] * lanes
    rows[:: lanes // old.lanes.number] = old.rows
    return rows


def _changed(
    old: Checkpoint,
    widths: Sequence[int],
    rows: list[int],
    cursors: list[LaneCursor],
    histories: Mapping[str, History],
) -> Checkpoint:
    text = history.as_text(histories)
    lanes = old.lanes._replace(batch_size=sum(widths), number=len(widths), history=text)
    return old._replace(lanes=lanes, rows=rows, cursors=cursors)


def _holding(
    saved: SavedState, data: StreamData, new: Checkpoint, others: dict[str, Any]
) -> SavedState:
    """Returns the state with these lanes and keys."""
    begun = saving.as_begun(new, state.batch_size_of(saved))
    moved = {
        "lanes": [cursor.saved() for cursor in new.cursors],
        "notes": [cursor.note for cursor in new.cursors],
        "rebatched": [begun.batch_size, *begun.shifts],
        "history": _settled(data, new, saved["fingerprint"]["seed"]),
        **others,
    }
    remix = fingerprint.of_text(json.dumps(moved, sort_keys=True))
    return {**saved, **state.as_json(moved), "remix": remix}


def _settled(data: StreamData, new: Checkpoint, seed: int) -> dict[str, History]:
    """Reads each saved window of the changed sources again, to see how far into them it goes."""
    histories = dict(new.lanes.histories)
    for name, own in histories.items():
        if not own.is_pending:
            continue
        reaches = []
        with closing(ReadContext()) as context:
            for number in own.lanes_that_have_read(new.lanes.number):
                reaches.append(Reach())
                lane = new.lanes.spec(number, seed, context, reaches={name: reaches[-1]})
                at = new.cursors[number]
                LaneReader(data.open(lane, at), at).reach(new.rows[number])
        histories[name] = own.settled(reaches)
    return histories
