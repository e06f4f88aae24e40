"""Checks a COCO annotation file, and turns it into a few flat arrays that readers can share."""

from __future__ import annotations

import json
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from raydl.core.columns import Jagged
from raydl.core.strings import Strings
from raydl.errors import DataError
from raydl.formats.coco.masks import (
    LARGEST_COORDINATE,
    on_grid,
    paint,
    polygon_switches,
    run_switches,
)

T = TypeVar("T")
Entry = dict[str, Any]
UNUSED_CLASS = "N/A"
_LARGEST_CATEGORY = 1_000_000  # `classes` has a name for every number up to the largest.


@dataclass(frozen=True)
class Options:
    """The arguments of `Coco` that say what to take from the file."""

    masks: bool
    keypoints: bool
    crowds: bool | None
    missing_masks: str


@dataclass(frozen=True)
class Outlines:
    """Each object has polygons, or else the switches of a run-length code."""

    polygon_bounds: np.ndarray  # Object `i` has the polygons from entry `i` to entry `i + 1`.
    corners: Jagged  # A row for each polygon.
    switches: Jagged  # A row for each object.
    is_normalized: bool = False  # Corners are fractions of the image's size, and not on the grid.

    def masks(self, objects: slice, height: int, width: int) -> np.ndarray:
        masks = np.zeros((objects.stop - objects.start, height, width), np.uint8)
        bounds = self.polygon_bounds[objects.start : objects.stop + 1]
        if bounds[0] < bounds[-1]:
            corners = self.corners[bounds[0] : bounds[-1]]
            points = corners.values
            if self.is_normalized:
                points = on_grid(points * np.array([width, height], np.float64))
            regions = polygon_switches(points, corners.offsets, height, width)
            owners = np.repeat(np.arange(len(masks)), bounds[1:] - bounds[:-1])
            for owner, switches in zip(owners, regions, strict=True):
                paint(masks[owner], switches)
        coded = self.switches[objects]
        for mask, start, stop in zip(masks, coded.offsets, coded.offsets[1:], strict=False):
            paint(mask, coded.values[start:stop])
        return masks


@dataclass(frozen=True)
class Annotations:
    """The objects of all images. An image's objects are in their stored order."""

    classes: Strings
    left_out: int  # How many flagged objects, such as crowds, were.
    # One entry for each image:
    names: Strings
    image_ids: np.ndarray | Strings
    sizes: np.ndarray  # Height and width, or zeros if they are not stated.
    bounds: np.ndarray  # Image `i` has the objects from entry `i` to entry `i + 1`.
    # One entry for each object:
    boxes: np.ndarray
    labels: np.ndarray
    is_flagged: np.ndarray | None = None  # If flagged objects are kept.
    keypoints: np.ndarray | None = None
    outlines: Outlines | None = None
    is_normalized: bool = False  # Coordinates are fractions of the image's width and height.


class _Image(NamedTuple):
    id: int | str
    name: str
    size: tuple[int, int]  # Height and width.


def parse(content: bytes, file: str, options: Options) -> Annotations:
    try:
        return _parse(_document(content), options)
    except DataError as error:
        raise DataError(f"Cannot use {file} as COCO annotations: {error}.") from None


def _document(content: bytes) -> Entry:
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise DataError(f"it is not JSON ({error})") from None
    if not isinstance(document, dict):
        raise DataError("it is not a JSON object. A list of results names no image files")
    document.setdefault("annotations", [])  # A test set has none.
    if not document["annotations"]:
        document.setdefault("categories", [])
    for name in ("images", "annotations", "categories"):
        if not isinstance(document.get(name), list):
            raise DataError(f"it has no list of {name!r}")
    if not document["images"]:
        raise DataError("its list of 'images' is empty")
    return document


def _parse(document: Entry, options: Options) -> Annotations:
    images = _each("image", document["images"], _image)
    if len({type(image.id) for image in images}) > 1:
        raise DataError("some image ids are numbers, and some are strings")
    ids, names, sizes = zip(*sorted(images), strict=True)
    numbers = _by_id("images", list(zip(ids, range(len(ids)), strict=True)))
    categories = _by_id("categories", _each("category", document["categories"], _category))

    def image_number(entry: Entry) -> int:
        if entry["image_id"] not in numbers:
            raise DataError(f"no image has its image_id, {entry['image_id']!r}")
        if entry["category_id"] not in categories:
            raise DataError(f"no category has its category_id, {entry['category_id']!r}")
        if entry.get("iscrowd") not in (0, 1, None):
            raise DataError(f"its iscrowd is {entry['iscrowd']!r:.60}, not 0 or 1")
        return numbers[entry["image_id"]]

    entries = document["annotations"]
    owners = np.array(_each("annotation", entries, image_number), np.int64)
    is_crowd = np.array([bool(entry.get("iscrowd")) for entry in entries], bool)
    is_kept = _kept_despite_crowds(is_crowd, options.crowds)
    crowds = int(np.count_nonzero(~is_kept))
    if options.masks:
        is_kept = _kept_despite_missing_masks(entries, is_kept, options.missing_masks)
    order = np.argsort(owners, kind="stable")
    order = order[is_kept[order]]
    objects = [entries[at] for at in order.tolist()]
    classes = range(max(categories, default=-1) + 1)
    return Annotations(
        classes=Strings.of(categories.get(number, UNUSED_CLASS) for number in classes),
        left_out=crowds,
        names=Strings.of(names),
        image_ids=Strings.of(ids) if isinstance(ids[0], str) else np.array(ids, np.int64),
        sizes=np.array(sizes, np.int64),
        bounds=np.searchsorted(owners[order], np.arange(len(ids) + 1)),
        boxes=_boxes(objects),
        labels=np.array([entry["category_id"] for entry in objects], np.int64),
        is_flagged=is_crowd[order] if options.crowds else None,
        keypoints=_keypoints(objects, document["categories"]) if options.keypoints else None,
        outlines=_outlines(objects, dict(zip(ids, sizes, strict=True))) if options.masks else None,
    )


def _kept_despite_crowds(is_crowd: np.ndarray, crowds: bool | None) -> np.ndarray:
    if crowds:
        return np.ones_like(is_crowd)
    count = np.count_nonzero(is_crowd)
    if crowds is None and count > len(is_crowd) / 2:
        raise DataError(
            f"{count:,} of its {len(is_crowd):,} objects have iscrowd=1, which some tools write "
            "for every mask that was drawn with a brush. Pass crowds=True to keep them, or "
            "crowds=False to leave them out"
        )
    return ~is_crowd


def _kept_despite_missing_masks(
    entries: list[Entry], is_kept: np.ndarray, missing_masks: str
) -> np.ndarray:
    is_bare = is_kept & np.array(list(map(_lacks_a_mask, entries)), bool)
    count = np.count_nonzero(is_bare)
    total = np.count_nonzero(is_kept)
    if count and count == total:
        raise DataError("no annotation has a segmentation. Leave out masks=True")
    if count and missing_masks == "error":
        example = _named("annotation", entries[is_bare.argmax()])
        raise DataError(
            f"{count:,} of its {total:,} objects have no segmentation, such as {example}. Pass "
            'missing_masks="drop" to leave those objects out, or "empty" to give them empty masks'
        )
    return is_kept & ~is_bare if missing_masks == "drop" else is_kept


def _lacks_a_mask(entry: Entry) -> bool:
    outline = entry.get("segmentation") or []
    return isinstance(outline, list) and all(polygon == [] for polygon in outline)


def _each(kind: str, entries: Sequence[Any], read: Callable[[Entry], T]) -> list[T]:
    """Calls `read` on every entry. An error names the entry."""
    results = []
    for entry in entries:
        if not isinstance(entry, dict):
            raise DataError(f"one {kind} is {entry!r:.60}, not a JSON object")
        try:
            results.append(read(entry))
        except KeyError as error:
            raise DataError(f"{_named(kind, entry)} has no {error}") from None
        except (TypeError, ValueError, OverflowError) as error:
            raise DataError(f"{_named(kind, entry)} is malformed: {error}") from None
    return results


def _named(kind: str, entry: Entry) -> str:
    return f"{kind} {entry['id']!r}" if "id" in entry else f"the {kind} {entry!r:.80}"


def _by_id(kind: str, pairs: Sequence[tuple[Any, T]]) -> dict[Any, T]:
    found = {}
    for id, value in pairs:
        if id in found:
            raise DataError(f"two {kind} have the id {id!r}")
        found[id] = value
    return found


def _image(entry: Entry) -> _Image:
    id = entry["id"] if isinstance(entry["id"], str) else _whole(entry, "id", -(2**63), 2**63 - 1)
    height = _whole(entry, "height", 1, 2**31 - 1)
    width = _whole(entry, "width", 1, 2**31 - 1)
    if not isinstance(entry["file_name"], str) or not entry["file_name"]:
        raise DataError(f"its file_name is {entry['file_name']!r:.60}")
    return _Image(id, entry["file_name"], (height, width))


def _category(entry: Entry) -> tuple[int, str]:
    return _whole(entry, "id", 0, _LARGEST_CATEGORY), str(entry["name"])


def _whole(entry: Entry, name: str, low: int, high: int) -> int:
    value = entry[name]
    if type(value) not in (int, float) or not low <= value <= high or value != int(value):
        raise DataError(f"its {name} is {value!r:.60}, not a whole number from {low} to {high:,}")
    return int(value)


class _Numbers:
    """Lists of coordinates, end to end. Checking their range all at once is much faster."""

    def __init__(self, name: str, form: str, width: int) -> None:
        self._name = name
        self._form = form
        self._width = width
        self._values = array("d")
        self._ends = array("q", [0])
        self._entries: list[Entry] = []

    def add(self, entry: Entry, values: Any, fits: bool = True) -> None:
        try:
            self._values.fromlist(values)
        except TypeError:
            fits = False
        if not fits or len(values) % self._width:
            raise DataError(f"its {self._name} must be {self._form}, not {values!r:.60}")
        self._ends.append(len(self._values))
        self._entries.append(entry)

    def rows(self) -> Jagged:
        values = np.asarray(self._values)
        ends = np.asarray(self._ends)
        is_in_range = (values >= -LARGEST_COORDINATE) & (values <= LARGEST_COORDINATE)
        if not is_in_range.all():
            at = np.argmin(is_in_range)
            entry = self._entries[np.searchsorted(ends, at, side="right") - 1]
            raise DataError(f"{_named('annotation', entry)} has {values[at]} in its {self._name}")
        return Jagged(values.reshape(-1, self._width), ends // self._width)


def _boxes(objects: list[Entry]) -> np.ndarray:
    numbers = _Numbers("bbox", "[x, y, width, height]", 4)

    def add(entry: Entry) -> None:
        box = entry["bbox"]
        numbers.add(entry, box, fits=isinstance(box, list) and len(box) == 4)

    _each("annotation", objects, add)
    boxes = numbers.rows().values
    boxes[:, 2:] += boxes[:, :2]
    return boxes.astype(np.float32)


def _keypoints(objects: list[Entry], categories: list[Entry]) -> np.ndarray:
    """Objects with fewer points than the most get zeros, which COCO takes for unlabelled."""
    numbers = _Numbers("keypoints", "a flat list of x, y and visibility", 3)
    _each("annotation", objects, lambda entry: numbers.add(entry, entry.get("keypoints") or []))
    points = numbers.rows()
    if objects and not len(points.values):
        raise DataError("no annotation has keypoints. Leave out keypoints=True")
    named = _each("category", categories, lambda entry: len(entry.get("keypoints") or []))
    count = max([points.lengths.max(initial=0), *named])
    padded = np.zeros((len(objects), count, 3), np.float32)
    padded[np.arange(count) < points.lengths[:, None]] = points.values
    return padded


def _outlines(objects: list[Entry], sizes: dict[Any, tuple[int, int]]) -> Outlines:
    corners = _Numbers("polygon", "a flat list of x and y, within a list of polygons", 2)
    most_pixels = max(height * width for height, width in sizes.values())
    none = np.empty(0, np.min_scalar_type(-most_pixels - 1))

    def read(entry: Entry) -> tuple[int, np.ndarray | None]:
        """Returns how many polygons it has, and the switches of its run-length code."""
        outline = entry.get("segmentation") or []
        if isinstance(outline, dict):
            height, width = sizes[entry["image_id"]]
            if outline["size"] != [height, width]:
                raise DataError(f"its RLE has size {outline['size']}, its image {[height, width]}")
            return 0, run_switches(outline["counts"], height * width).astype(none.dtype)
        if not isinstance(outline, list):
            raise DataError(f"its segmentation must be polygons or RLE, not {outline!r:.60}")
        polygons = [polygon for polygon in outline if polygon != []]
        for polygon in polygons:
            corners.add(entry, polygon)
        return len(polygons), None

    found = _each("annotation", objects, read)
    polygons = corners.rows()
    codes = [none if code is None else code for _, code in found]
    return Outlines(
        polygon_bounds=np.cumsum([0, *(count for count, _ in found)]),
        corners=Jagged(on_grid(polygons.values), polygons.offsets),
        switches=Jagged.of(np.concatenate([none, *codes]), list(map(len, codes))),
    )
