"""Turns a sample's 3D boxes, points and heatmaps into what `show()` draws of them."""

from typing import NamedTuple

import numpy as np

from raydl.core import tree
from raydl.core.failure import Failure, attempt
from raydl.core.tree import Sample
from raydl.imaging.labels.bound_field import BoundField
from raydl.imaging.lazy_image import LazyImage
from raydl.imaging.ops import Size
from raydl.imaging.scene import geometry
from raydl.imaging.scene.cameras import Camera, cameras_near
from raydl.imaging.scene.extent import Extent
from raydl.imaging.scene.fields import Boxes3D, Heat, Points, Rows
from raydl.imaging.scene.parts import of_kind

_LINES = np.concatenate([geometry.EDGES, [(4, 7), (5, 6)]])  # A cross marks a box's front.
_NEAR_PLANE = 0.01
_GROUND_SIDE = 224


class Overlay(NamedTuple):
    """Holds what is drawn over one image, in that image's pixels."""

    lines: np.ndarray  # (lines, 2 ends, x and y)
    numbers: np.ndarray  # The box of each line, which has one colour in all panels.
    heat: np.ndarray  # The highest value of any class in each cell.
    stride: float


NOTHING = Overlay(np.empty((0, 2, 2)), np.empty(0, int), np.empty((0, 0)), 1.0)


class Drawing:
    """Draws the scene of one sample. Of a window, the bird's-eye view shows the last frame."""

    def __init__(self, sample: Sample) -> None:
        self._sample = sample
        self._leaves = dict(tree.leaves(sample))
        rows = of_kind(self._leaves, Rows)
        self._rows = {path: field for path, field in rows.items() if not field.doubt}
        heats = of_kind(self._leaves, Heat).values()
        self._heats = [heat for heat in heats if np.ndim(heat.value) in (3, 4)]

    def over(self, image: LazyImage, frame: int | None = None) -> Overlay:
        """Returns the boxes that the image's camera sees, and the image's heatmap."""
        overlay = NOTHING
        for path, boxes in of_kind(self._rows, Boxes3D).items():
            cameras = attempt(cameras_near, path, self._sample, self._leaves)
            camera = None if isinstance(cameras, Failure) else _camera_of(image, frame, cameras)
            if camera is None:
                continue
            moments = camera.frames(len(boxes.frames)) if frame is None else [frame]
            moment = min([*moments[:1], len(boxes.frames) - 1])
            ends = _corners(boxes, moment)[:, _LINES] @ camera.projection[:, :3].T
            overlay = _with_lines(overlay, ends + camera.projection[:, 3], image.size)

        heats = [heat for heat in self._heats if image.image_id in _images_of(heat)]
        if heats:
            heat = heats[min(frame or 0, len(heats) - 1)]
            overlay = overlay._replace(heat=_highest(heat), stride=heat.stride)
        return overlay

    def from_above(self) -> tuple[LazyImage, Overlay] | None:
        """Returns a picture of the points, with x to the right and y up, and what lies over it."""
        heat = next((heat for heat in self._heats if heat.extent), None)
        if not (self._rows or heat):
            return None
        extent = heat.extent if heat else self._extent()
        sides = np.subtract(extent.high[:2], extent.low[:2])
        if heat:  # Its last cells may reach past the range.
            sides = np.multiply(np.shape(heat.value)[:-3:-1], heat.stride)
        scale = _GROUND_SIDE / sides.max()
        width, height = np.maximum(np.round(sides * scale), 1).astype(int).tolist()

        def to_pixels(positions: np.ndarray) -> np.ndarray:
            return (positions[..., :2] - extent.low[:2]) * (scale, -scale) + (0, height)

        ground = np.full((height, width, 3), 24, np.uint8)
        for points in of_kind(self._rows, Points).values():
            places = to_pixels(_last_frame(points))
            is_inside = Extent((0, 0), (width, height)).contains(places)
            columns, rows = places[is_inside].astype(int).T
            ground[rows, columns] = 190

        overlay = NOTHING
        for boxes in of_kind(self._rows, Boxes3D).values():
            corners = _corners(boxes, -1)
            outline = corners[:, [(0, 2), (2, 6), (6, 4), (4, 0)]]
            heading = np.stack([corners.mean(axis=1), corners[:, 4:].mean(axis=1)], axis=1)
            ends = to_pixels(np.concatenate([outline, heading[:, None]], axis=1))
            overlay = _with_lines(overlay, np.insert(ends, 2, 1, axis=-1), (height, width))
        if heat:
            overlay = overlay._replace(heat=_highest(heat)[::-1], stride=heat.stride * scale)
        return LazyImage.of(ground), overlay

    def _extent(self) -> Extent:
        """Returns the range that a step has stated, or else one around all that there is."""
        for field in self._rows.values():
            if field.extent and np.isfinite(field.extent.ground).all():
                return field.extent
        places = np.concatenate([_last_frame(field)[:, :2] for field in self._rows.values()])
        places = places[np.isfinite(places).all(axis=1)]
        if not len(places):
            return Extent((-1, -1), (1, 1))
        margin = 0.1 * np.ptp(places, axis=0).max() + 3
        return Extent(tuple(places.min(axis=0) - margin), tuple(places.max(axis=0) + margin))


def _images_of(field: BoundField) -> list[object]:
    return [field.image_id, *(other.image_id for other in field.other_images)]


def _camera_of(image: LazyImage, frame: int | None, cameras: list[Camera]) -> Camera | None:
    """One field of intrinsics may serve several images or frames, each with its own pose."""
    own = [camera for camera in cameras if image.image_id in _images_of(camera.intrinsics)]
    if not own:
        return None
    served = _images_of(own[0].intrinsics)
    if image.is_clip and len(own) == len(image.origin) * len(served):
        return own[(frame or 0) * len(served) + served.index(image.image_id)]
    if len(own) == len(served):
        return own[served.index(image.image_id)]
    return own[-1]


def _last_frame(field: Rows) -> np.ndarray:
    rows = field.value[-1] if field.has_frames else field.value
    return rows.reshape(-1, rows.shape[-1]) if rows.size else np.empty((0, 3))


def _corners(boxes: Boxes3D, frame: int) -> np.ndarray:
    rows = boxes.frames[frame]
    if not len(rows):
        return np.empty((0, 8, 3))
    return geometry.corners(boxes.centres(rows), geometry.half_axes(rows))


def _highest(heat: Heat) -> np.ndarray:
    planes = np.asarray(heat.value, np.float32)
    if planes.ndim == 4:
        planes = planes[-1]
    return planes.max(axis=0).clip(0, 1)


def _with_lines(overlay: Overlay, ends: np.ndarray, size: Size) -> Overlay:
    """Adds lines, given as (boxes, lines, 2, 3) in homogeneous pixel coordinates.

    They are cut at the near plane and the image's edges first. Dividing by the depth of a point
    behind the camera would put it on the wrong side.
    """
    numbers = np.repeat(np.arange(len(ends)), ends.shape[1])
    start, stop = ends.reshape(-1, 2, 3).transpose(1, 0, 2)
    height, width = size
    walls = np.array([(0, 0, 1), (1, 0, 0), (0, 1, 0), (-1, 0, width), (0, -1, height)]).T
    margins = (_NEAR_PLANE, 0, 0, 0, 0)
    at_start = start @ walls - margins
    at_stop = stop @ walls - margins
    with np.errstate(divide="ignore", invalid="ignore"):
        crossings = at_start / (at_start - at_stop)
    first = np.where(at_start < 0, crossings, 0).max(axis=1)
    last = np.where(at_stop < 0, crossings, 1).min(axis=1)
    is_drawn = (first < last) & ((at_start >= 0) | (at_stop >= 0)).all(axis=1)

    shares = np.stack([first, last], axis=1)[is_drawn, :, None]
    cut = start[is_drawn, None] + shares * (stop - start)[is_drawn, None]
    return overlay._replace(
        lines=np.concatenate([overlay.lines, cut[..., :2] / cut[..., 2:]]),
        numbers=np.concatenate([overlay.numbers, numbers[is_drawn]]),
    )
