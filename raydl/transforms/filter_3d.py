"""The step that drops the boxes and points which a model cannot be asked about."""

from collections.abc import Hashable, Sequence

import numpy as np

from raydl.core import arguments, tree
from raydl.core.schema import Schema
from raydl.core.tree import Sample, Tree
from raydl.errors import ArgumentError
from raydl.imaging.labels.binding import Names
from raydl.imaging.labels.bound_field import BoundField, LostBinding
from raydl.imaging.labels.boxes import Boxes
from raydl.imaging.scene import clouds, geometry
from raydl.imaging.scene.cameras import Camera, cameras_near
from raydl.imaging.scene.declaration import Declaration, per_row
from raydl.imaging.scene.extent import Extent
from raydl.imaging.scene.fields import Boxes3D, Rows, as_frames
from raydl.imaging.scene.left_behind import require_row_fields
from raydl.imaging.scene.parts import Parts, first_leaf, naming, of_kind, with_parts
from raydl.transforms.base import Step
from raydl.transforms.internal.context import TransformContext
from raydl.transforms.internal.scene_step import SceneStep, optional_fields


class Filter3D(SceneStep):
    """Drop the 3D boxes and points that are out of range, with their entries in other fields.

    It knows the fields that an earlier 3D step has named. Otherwise, name them as in
    `RandomScene3D`, which describes the other arguments. A field called "labels" beside the boxes
    counts as `per_box`. Any other that seems to have an entry for each box or point is an error.

    Args:
        range: (x_min, y_min, z_min, x_max, y_max, z_max), or the same without z. A box counts by
            its centre. The lower limits are inside the range, and the upper ones outside.
        visible: Whether to drop the boxes of which no camera sees any part, after the image steps
            so far. It needs `Decode(intrinsics=...)` and extrinsics. Nothing hides a box.
        ignore: Fields that have the length of the boxes or points, or the name "labels", by chance.

    Example:
        T.Filter3D((-50, -50, -5, 50, 50, 3), boxes="boxes", points="points", per_box="track_ids")
    """

    def __init__(
        self,
        range: Sequence[float] | None = None,
        *,
        visible: bool = False,
        boxes: Names = None,
        points: Names = None,
        extrinsics: Names = None,
        camera_to_scene: bool | Names = False,
        upright: bool = True,
        box_origin: str | None = None,
        per_box: Names = None,
        per_point: Names = None,
        ignore: Names = None,
    ) -> None:
        self.range = None if range is None else Extent.parse("range", range)
        self.visible = arguments.flag("visible", visible)
        if not (self.range or self.visible):
            raise ArgumentError("Filter3D needs a range, or visible=True.")
        self._ignored = optional_fields(ignore)
        self._declaration = Declaration(
            boxes=boxes,
            points=points,
            extrinsics=extrinsics,
            per_box=per_box,
            per_point=per_point,
            box_origin=box_origin,
            camera_to_scene=camera_to_scene,
            upright=upright,
        )

    def _step(self) -> Step:
        return super()._step()._replace(pass_over=lambda sample: self._declaration.bind(sample)[0])

    def _check_names(self, fields: Schema) -> None:
        self._declaration.check(fields)

    def _change(self, sample: Sample, key: int, context: TransformContext) -> Sample:
        sample, leaves = self._declaration.bind(sample)
        if labels := self._usual_labels(sample, leaves):
            sample = with_parts(sample, labels)
            leaves |= labels
        owners = of_kind(leaves, Rows if self.range else Boxes3D)
        if not owners:
            raise LostBinding("name what is to be filtered, in boxes= or points=.")

        kept: dict[Hashable, tuple[Rows, list[np.ndarray]]] = {}
        for path, rows in owners.items():
            require_row_fields(sample, path, self._ignored, is_strict=context.is_trial)
            with naming(path):
                masks = [self._are_in_range(rows, frame) for frame in rows.frames]
                if self.visible and isinstance(rows, Boxes3D):
                    _keep_only_seen(rows, masks, cameras_near(path, sample, leaves))
            if rows.image_id in kept:  # Both go with the boxes of one image.
                masks = list(map(np.logical_and, masks, kept[rows.image_id][1]))
            kept[rows.image_id] = rows, masks

        changes: Parts = {}
        for path, leaf in leaves.items():
            if _has_rows(leaf) and leaf.image_id in kept:
                with naming(path):
                    changes[path] = self._filtered(leaf, *kept[leaf.image_id])
        return with_parts(sample, changes)

    def _usual_labels(self, sample: Sample, leaves: Parts) -> Parts:
        """Binds the "labels" beside 3D boxes, unless they may be those of an image's boxes."""
        found: Parts = {}
        owners = of_kind(leaves, Boxes3D)
        for at in dict.fromkeys((*path[:-1], "labels") for path in owners):
            parent = tree.get(sample, at[:-1])
            if not isinstance(parent, dict) or "labels" not in parent:
                continue
            if isinstance(first_leaf(parent["labels"]), BoundField):
                continue
            is_ignored = self._ignored and self._ignored.covers(at)
            is_unclear = any(isinstance(sibling, Boxes) for sibling in parent.values())
            if is_ignored or is_unclear:
                continue
            try:
                found[at] = per_row(at, parent["labels"], owners)
            except ArgumentError as error:
                raise ArgumentError(
                    f"{error} To leave it as it is, pass ignore='labels'."
                ) from None
        return found

    def _are_in_range(self, rows: Rows, frame: np.ndarray) -> np.ndarray:
        if self.range is None or not len(frame):
            return np.ones(len(frame), bool)
        return self.range.contains(rows.centres(frame))

    def _filtered(self, field: BoundField, owner: Rows, masks: list[np.ndarray]) -> BoundField:
        if not owner.has_frames:
            field = _keep(field, masks[0])
        elif len(field.value) != len(masks):
            raise ArgumentError(f"it has {len(field.value)} frames, and not {len(masks)}.")
        else:
            frames = [field.copy_with(value=frame) for frame in field.value]
            values = [frame.value for frame in map(_keep, frames, masks)]
            field = field.copy_with(value=as_frames(field.value, values))
        if self.range and isinstance(field, Rows):
            return field.copy_with(extent=self.range)
        return field


def _has_rows(leaf: Tree) -> bool:
    return isinstance(leaf, Rows | Boxes) or (isinstance(leaf, BoundField) and leaf.per_box)


def _keep(field: BoundField, is_kept: np.ndarray) -> BoundField:
    if isinstance(field.value, np.ndarray) and len(field.value) == len(is_kept):
        return field.copy_with(value=clouds.kept(field.value, is_kept))
    return field.keep_boxes(is_kept)


def _keep_only_seen(boxes: Boxes3D, masks: list[np.ndarray], cameras: list[Camera]) -> None:
    if not cameras:
        raise LostBinding(
            "visible=True needs cameras. Name their matrices in Decode(intrinsics=...) and in "
            "extrinsics=."
        )
    for number, (frame, is_kept) in enumerate(zip(boxes.frames, masks, strict=True)):
        if not is_kept.any():
            continue
        own = _of_frame(cameras, number, len(masks)) if boxes.has_frames else cameras
        rows = frame[is_kept]
        is_kept[is_kept] = geometry.are_seen(boxes.centres(rows), rows, own)


def _of_frame(cameras: list[Camera], frame: int, count: int) -> list[Camera]:
    """Where it is unclear which axis is time, a camera counts for each frame that it may show."""
    if len(cameras) == count and not cameras[0].is_in_window:
        return cameras  # They may as well be the cameras of one moment.
    return [camera for camera in cameras if frame in (camera.frames(count) or [frame])]
