"""What the engine asks of a mix, and of the streams around one, to make its lanes go on otherwise.

That is needed when the user changes the mix, and when lanes end before the shortest source has.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from raydl.streams.cursors import Cursor, LaneCursor
from raydl.streams.history import History

Ranges = list[list[int]]  # Each has a first token, and the one after the last.
ONLY_PACK_AROUND_A_REMIX = (
    "remix=True needs a Mix, or a Pack of one. A Preprocess around it hides which of its rows are "
    "used up. Preprocess each source before you mix them."
)


class Delivered(NamedTuple):
    """Says which rows of a lane of a mix have reached the training loop.

    Attributes:
        window: One of the mix's windows, before which all rows have.
        mask: Marks the others, from the start of that window on.
        parts: The tokens of those that have reached it only in part, by the row's number.
    """

    window: LaneCursor
    mask: np.ndarray
    parts: Mapping[int, Ranges]

    @classmethod
    def before(cls, window: LaneCursor, row: int) -> Delivered:
        return cls(window, np.ones(row - window.start, bool), {})

    @property
    def row_count(self) -> int:
        return self.window.start + int(self.mask.sum())


class Start(NamedTuple):
    """Where a lane of a mix goes on."""

    row: int
    cursor: Cursor


class SavedMix(NamedTuple):
    """What a state says of a mix."""

    record: Mapping[str, Any]  # What `describe` gave, with its "removed".
    digests: Mapping[str, object]
    widths: Sequence[int]
    lanes: Sequence[Delivered | None]
    histories: Mapping[str, History]


class Remixed(NamedTuple):
    starts: list[Start | None]  # `None` for a lane that stays at its end.
    removed: list[Any]  # JSON values, by which the sources that are gone can come back.
    digests: dict[str, object]  # The saved ones that still apply, by their new names.
    histories: dict[str, History]


class Mixer(Protocol):
    def fingerprint(self) -> str: ...

    def describe(self) -> dict[str, Any]:
        """Returns the JSON values that a state holds of it."""

    def remixed(self, saved: SavedMix, widths: Sequence[int]) -> Remixed:
        """Finds where this mix goes on in these lanes, after what another has delivered."""

    def next_round(self, widths: Sequence[int], endings: Sequence[Ending]) -> list[Start] | None:
        """Returns where each lane goes on after its end, or `None` if the epoch is over."""


class Ending(NamedTuple):
    """Where a mix stood when its lane ended. This is the `note` of the lane's last cursor."""

    row: int
    window: list[Any]  # As `LaneCursor.saved` gives it.
    exhausted: list[bool]  # For each source, whether the lane has had all its rows.

    def delivered(self) -> Delivered:
        return Delivered.before(LaneCursor.restored(self.window, self.row), self.row)
