"""Turns a stream's `Checkpoint` into the keys of a saved state, and back."""

import json

from raydl.errors import StateMismatchError
from raydl.order import state
from raydl.order.position import Position
from raydl.order.slicing import Rebatched
from raydl.order.state import SavedState, State
from raydl.streams import appending, history
from raydl.streams.base import StreamData
from raydl.streams.cursors import LaneCursor, check_counts
from raydl.streams.epoch import Checkpoint
from raydl.streams.history import History
from raydl.streams.lanes import Lanes


def as_begun(checkpoint: Checkpoint, batch_size: int) -> Rebatched:
    """Says how the lanes' rows differ from those that the step alone would give."""
    lanes = checkpoint.lanes
    regular = Rebatched(lanes.epoch, lanes.batch_size, shifts=(0,) * lanes.number)
    expected = regular.rows(checkpoint.step, batch_size)
    shifts = tuple(due - row for due, row in zip(expected, checkpoint.rows, strict=True))
    return regular._replace(shifts=shifts)


def add_lanes(saved: State, checkpoint: Checkpoint, data: StreamData) -> None:
    saved["order_version"] = checkpoint.lanes.order_version
    saved["lanes"] = []
    if not checkpoint.step:  # The beginning needs no cursor.
        return
    saved["lanes"] = state.as_json([cursor.saved() for cursor in checkpoint.cursors])
    notes = [cursor.note for cursor in checkpoint.cursors]
    if any(notes):
        saved["notes"] = state.as_json(notes)
    if checkpoint.round:
        saved["round"] = checkpoint.round
    if checkpoint.lanes.remix:
        saved["remix"] = checkpoint.lanes.remix
    if checkpoint.lanes.history:
        saved["history"] = json.loads(checkpoint.lanes.history)
        saved["format_version"] = 4
    if checkpoint.lanes.order_version > 1 and (files := appending.file_count_of(data)):
        saved["file_count"] = files
    formats = [stream.cursor_format for _, stream in data.named_streams()]
    saved["format_version"] = max(saved["format_version"], *formats)


def lanes_in(saved: SavedState, at: Position) -> Lanes:
    """Returns the lanes of a state from the middle of an epoch."""
    begun = state.rebatched_of(saved)
    cursors = saved.get("lanes")
    if not isinstance(cursors, list | tuple) or not cursors:
        raise _lacks_cursors()
    try:
        histories = {name: History.of_json(own) for name, own in saved.get("history", {}).items()}
    except (AttributeError, LookupError, TypeError, ValueError):
        raise _lacks_cursors() from None
    return Lanes(
        epoch=at.epoch,
        batch_size=begun.batch_size if begun else state.batch_size_of(saved),
        number=len(cursors),
        order_version=saved["order_version"],
        remix=str(saved.get("remix", "")),
        history=history.as_text(histories),
    )


def checkpoint_in(saved: SavedState, lanes: Lanes) -> Checkpoint:
    """Reads a state from the middle of an epoch. Its cursors are not checked against a stream."""
    regular = Rebatched(lanes.epoch, lanes.batch_size, shifts=(0,) * lanes.number)
    rows = (state.rebatched_of(saved) or regular).rows(saved["step"], state.batch_size_of(saved))
    try:
        notes = state.as_json(saved.get("notes", [None] * lanes.number))
        cursors = [
            LaneCursor.restored(cursor, row)._replace(note=note)
            for cursor, row, note in zip(state.as_json(saved["lanes"]), rows, notes, strict=True)
        ]
        round_number = saved.get("round", 0)
        check_counts([round_number], 1)
        # Order 1 counted the empty positions of a lane that had ended as its rows.
        rows = [min(row, cursor.stop) for row, cursor in zip(rows, cursors, strict=True)]
    except (KeyError, TypeError, ValueError):
        raise _lacks_cursors() from None
    return Checkpoint(lanes, saved["step"], rows, cursors, round_number)


def check_cursors(checkpoint: Checkpoint, data: StreamData, count: int) -> None:
    if checkpoint.lanes.number != count:
        raise _lacks_cursors()
    try:
        for cursor in checkpoint.cursors:
            if cursor.first != ():
                data.check_saved(cursor.saved())
    except (KeyError, TypeError, ValueError):
        raise _lacks_cursors() from None


def _lacks_cursors() -> StateMismatchError:
    return StateMismatchError("The state lacks the cursors of its lanes.")
