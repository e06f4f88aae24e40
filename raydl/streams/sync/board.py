"""Lets ranks that have no coordinator post their progress in the store of torch's process group.

A store only keeps values, so the ranks must put them together themselves. If each did, the work
would grow with the square of their number. So one rank at a time does, and posts the answer.

    roster           each writer's name, which begins with the number of its slice
    NAME/head        a table: how many reports the writer has made, and the totals of its lanes
    NAME/index/P     a table: which rows of which lanes are in each of 16 consecutive reports
    NAME/report/N    cursors, as JSON
    totals/S         the latest answers; see `_shared`
    windows/S

Reports, pages of the index and answers go round in rings of keys, so the store does not grow.
"""

from __future__ import annotations

import json
import time
import uuid
import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import xxhash

from raydl.order.slicing import Slice
from raydl.streams.cursors import LaneCursor
from raydl.streams.lanes import Lanes
from raydl.streams.sync.progress import (
    EPOCHS_KEPT,
    Progress,
    RowByLane,
    Totals,
    Windows,
    pack_rows,
    total_of,
)

if TYPE_CHECKING:
    from torch.distributed import Store

T = TypeVar("T")

_REPORTS_A_PAGE = 16
_PAGES_KEPT = 4096  # Of all slices together, and of each within the next two.
_FEWEST_PAGES_KEPT = 4
_MOST_PAGES_KEPT = 32
_ANSWERS_KEPT = 8
_SECONDS_A_TURN = 1.0  # After that, the rank whose turn it is may have died.
_NO_ROW = -1
_ENDLESS = 1 << 62

_HEAD = np.dtype([("reports", "i8"), ("lanes", "i8"), ("lane", "i8"), ("total", "i8")])
_SPAN = np.dtype([(name, "i8") for name in ("report", "lanes", "lane", "start", "stop")])


class Board:
    """One process's access. Any number of processes may have the same slice.

    Its methods raise `RuntimeError` once the store has ended with the rank that held it.
    """

    def __init__(self, store: Store, part: Slice) -> None:
        self._store: Any = store  # Torch's stubs lack some of its methods.
        self._slices = part.count
        self._name = f"{part.number}:{uuid.uuid4().hex[:10]}"
        self._pages_kept = min(max(_PAGES_KEPT // part.count, _FEWEST_PAGES_KEPT), _MOST_PAGES_KEPT)
        self._reports = 0
        self._page: list[tuple[int, ...]] = []
        self._totals: dict[int, dict[int, int]] = {}  # By the number of the `Lanes`, and by lane.
        self._existing: set[str] = set()
        self._waits: dict[str, tuple[bytes, float]] = {}  # By key: for which version, since when.

    def post(self, lanes: Lanes, progress: Progress) -> None:
        number = self._reports
        self._note(number, _number_of(lanes), progress)
        head = [
            (number + 1, lanes_number, lane, total)
            for lanes_number, totals in self._totals.items()
            for lane, total in totals.items()
        ]
        report = [lanes, list(progress.items())]
        values = {
            self._key_of_report(self._name, number): json.dumps(report).encode(),
            self._key_of_page(self._name, number // _REPORTS_A_PAGE): _table(self._page, _SPAN),
            f"{self._name}/head": _table(head, _HEAD),
        }
        self._set(values)
        if not number:
            self._store.append("roster", f"{self._name} ")
        self._reports = number + 1

    def has_all_slices(self) -> bool:
        return len({name.partition(":")[0] for name in self._roster()}) == self._slices

    def totals(self, lanes: Lanes, is_enough: Callable[[Totals], bool]) -> Totals:
        return self._shared(
            f"totals/{lanes.epoch % _ANSWERS_KEPT}",
            question=_number_of(lanes),
            parse=lambda answer: np.frombuffer(answer, np.int64),
            is_enough=is_enough,
            improve=lambda _: self._gather_totals(lanes).tobytes(),
        )

    def windows(self, lanes: Lanes, rows: RowByLane, missing: Sequence[int]) -> Windows:
        """Returns windows for `rows`, which other ranks may ask about too, if any is `missing`."""

        def improve(known: Windows) -> bytes:
            wanted = {lane: row for lane, row in rows.items() if lane not in known}
            found = known | self._gather_windows(lanes, wanted)
            return json.dumps(list(found.items())).encode()

        question = xxhash.xxh32_intdigest(pack_rows(rows)) ^ _number_of(lanes)
        return self._shared(
            f"windows/{question % _ANSWERS_KEPT}",
            question,
            parse=_parse_windows,
            is_enough=lambda known: all(lane in known for lane in missing),
            improve=improve,
        )

    def _shared(
        self,
        key: str,
        question: int,
        parse: Callable[[bytes], T],
        is_enough: Callable[[T], bool],
        improve: Callable[[T], bytes],
    ) -> T:
        """Returns the posted answer. If that is not enough, the first to notice posts a better one.

        A posted value is a version, the question and the answer. No answer is one of no bytes.
        """
        version, _, posted = self._get(key).partition(b" ")
        asked, _, compressed = posted.partition(b" ")
        answer = parse(zlib.decompress(compressed) if asked == b"%d" % question else b"")
        if is_enough(answer) or not self._take_turn(key, version):
            return answer
        better = improve(answer)
        version = uuid.uuid4().hex.encode()
        posted = b"%s %d %s" % (version, question, zlib.compress(better, level=1))
        self._set({key: posted, f"{key}/turn": version})
        return parse(better)

    def _take_turn(self, key: str, version: bytes) -> bool:
        """The turn is free while it holds the version of the posted answer."""
        holder = self._store.compare_set(f"{key}/turn", version.decode(), self._name)
        if holder == self._name.encode():
            return True
        awaited, since = self._waits.get(key, (None, 0.0))
        if awaited != version:
            self._waits[key] = (version, time.monotonic())
            return False
        return time.monotonic() - since > _SECONDS_A_TURN

    def _note(self, report: int, lanes_number: int, progress: Progress) -> None:
        """Enters a report in this writer's page and totals."""
        if report % _REPORTS_A_PAGE == 0:
            self._page = []
        totals = self._totals.setdefault(lanes_number, {})
        if len(self._totals) > EPOCHS_KEPT:
            del self._totals[next(iter(self._totals))]
        for lane, cursors in progress.items():
            start = min(cursor.start for cursor in cursors)
            stop = max(_ENDLESS if cursor.is_end else cursor.stop for cursor in cursors)
            self._page.append((report, lanes_number, lane, start, stop))
            totals[lane] = max(totals.get(lane, 0), *map(total_of, cursors))

    def _gather_totals(self, lanes: Lanes) -> Totals:
        heads, _ = self._heads(lanes, self._roster())
        totals = np.zeros(heads["lane"].max(initial=0) + 1, np.int64)
        np.maximum.at(totals, heads["lane"], heads["total"])
        return totals

    def _gather_windows(self, lanes: Lanes, rows: RowByLane) -> Windows:
        lanes_by_key = self._find_reports(lanes, rows)
        found = {}
        reports = self._get_all(list(lanes_by_key))
        for report, wanted in zip(reports, lanes_by_key.values(), strict=True):
            its_lanes, by_lane = json.loads(report)
            if Lanes(*its_lanes) != lanes:  # The ring has gone round since.
                continue
            cursors = dict(by_lane)
            for lane in wanted:
                for values in cursors.get(lane, ()):
                    if window := _parse_cursor(values).holding(rows[lane]):
                        found[lane] = window
        return found

    def _find_reports(self, lanes: Lanes, rows: RowByLane) -> dict[str, list[int]]:
        """Returns the keys of reports that hold these rows, each with its lanes among them."""
        names = self._roster()
        heads, writers = self._heads(lanes, names)
        wanted = np.full(max([*rows, heads["lane"].max(initial=0)]) + 1, _NO_ROW)
        wanted[list(rows)] = list(rows.values())
        lanes_by_key: dict[str, list[int]] = {}
        for age in range(self._pages_kept):  # From each writer's latest page backwards.
            pages = (heads["reports"] - 1) // _REPORTS_A_PAGE - age
            row = wanted[heads["lane"]]
            is_reached = (heads["total"] > 2 * row) | (heads["total"] % 2 == 1)
            may_have_it = (row != _NO_ROW) & is_reached & (pages >= 0)
            asked = dict(np.column_stack([writers, pages])[may_have_it].tolist())
            if not asked:
                break
            keys = [self._key_of_page(names[writer], page) for writer, page in asked.items()]
            spans, owners = self._tables(keys, _SPAN, lanes)
            row = wanted.take(spans["lane"], mode="clip")
            holds_it = (spans["start"] <= row) & (row < spans["stop"])
            owners = np.array(list(asked))[owners]
            hits = np.column_stack([owners, spans["report"], spans["lane"]])[holds_it]
            for writer, report, lane in hits.tolist():
                if lane in rows and wanted[lane] != _NO_ROW:
                    wanted[lane] = _NO_ROW
                    key = self._key_of_report(names[writer], report)
                    lanes_by_key.setdefault(key, []).append(lane)
        return lanes_by_key

    def _roster(self) -> list[str]:
        return self._get("roster").decode().split()

    def _heads(self, lanes: Lanes, names: list[str]) -> tuple[np.ndarray, np.ndarray]:
        return self._tables([f"{name}/head" for name in names], _HEAD, lanes)

    def _tables(
        self, keys: list[str], dtype: np.dtype, lanes: Lanes
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the entries that are about these lanes, and the number of each one's key."""
        values = self._get_all(keys)
        entries = np.frombuffer(b"".join(values), dtype)
        counts = np.fromiter(map(len, values), np.int64) // dtype.itemsize
        numbers = np.repeat(np.arange(len(keys)), counts)
        is_wanted = entries["lanes"] == _number_of(lanes)
        return entries[is_wanted], numbers[is_wanted]

    def _key_of_report(self, name: str, report: int) -> str:
        return f"{name}/report/{report % (self._pages_kept * _REPORTS_A_PAGE)}"

    def _key_of_page(self, name: str, page: int) -> str:
        return f"{name}/index/{page % self._pages_kept}"

    def _get(self, key: str) -> bytes:
        """Returns no bytes for a missing key, for which the store's own `get` would wait."""
        if key not in self._existing and not self._store.check([key]):
            return b""
        self._existing.add(key)
        return self._store.get(key)

    def _get_all(self, keys: list[str]) -> list[bytes]:
        return self._store.multi_get(keys) if keys else []

    def _set(self, values: dict[str, Any]) -> None:
        self._store.multi_set(list(values), list(values.values()))


def _number_of(lanes: Lanes) -> int:
    return xxhash.xxh3_64_intdigest(json.dumps(lanes).encode()) >> 1


def _table(entries: Sequence[tuple[int, ...]], dtype: np.dtype) -> bytes:
    return np.array(entries, dtype).tobytes()


def _parse_windows(answer: bytes) -> Windows:
    return {lane: _parse_cursor(values) for lane, values in json.loads(answer or "[]")}


def _parse_cursor(values: list[Any]) -> LaneCursor:
    start, length, size, first, *others = values
    if first is not None:
        first = tuple(first)  # JSON has made a list of it.
    return LaneCursor(start, length, size, first, *others)
