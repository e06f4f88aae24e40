"""The step that runs an Albumentations pipeline on an image and the labels that are bound to it."""

from __future__ import annotations

import copy
import warnings
from typing import TYPE_CHECKING

import numpy as np

from raydl.core.columns import Row
from raydl.core.randomness import key as hashed
from raydl.core.schema import Schema
from raydl.core.tree import Fields, Tree
from raydl.core.user_code import borrowed_globals, seed_globals
from raydl.errors import ArgumentError, ArgumentTypeError
from raydl.imaging import clips
from raydl.imaging.labels.bound_field import BoundField, LostBinding
from raydl.imaging.labels.boxes import Boxes
from raydl.imaging.labels.crop_corner import CropCorner, cannot_follow
from raydl.imaging.labels.intrinsics import Intrinsics
from raydl.imaging.labels.keypoints import Keypoints
from raydl.imaging.labels.labelled_image import IMAGE, LabelledImage, map_labelled_images
from raydl.imaging.labels.masks import Masks
from raydl.imaging.labels.per_box import mark_per_box_fields, require_per_box_fields
from raydl.imaging.labels.rebinding import with_new_pixels
from raydl.imaging.lazy_image import Pixels
from raydl.imaging.materializing import Rendered, materialize
from raydl.imaging.ops import Size
from raydl.transforms.base import BuiltInTransform, FieldNames, Step, for_each_leaf
from raydl.transforms.internal.context import TransformContext
from raydl.transforms.internal.sharing import Shared, Sharing

if TYPE_CHECKING:
    import albumentations

_HALF_A_PIXEL = 0.5  # Albumentations counts a keypoint from the middle of the first pixel.
# These points go in with the keypoints. Where they end up shows a move or a mirror.
_PROBES = np.array([[0.4, 0.4], [0.6, 0.4], [0.4, 0.6]])
_NEED_PROBES = (Keypoints, Intrinsics, CropCorner)
_FILTERS = ("min_area", "min_visibility", "min_width", "min_height")


class Albumentations(BuiltInTransform):
    """Run an Albumentations pipeline, seeded for each sample, on the image and its bound fields.

    Boxes, masks and keypoints come from `Decode`, so the pipeline needs no `bbox_params`. If it
    has some, their filters apply, and `per_box` fields lose their entries with the boxes.

    Example:
        import albumentations as A

        T.Albumentations(A.Compose([A.HorizontalFlip(), A.MotionBlur()]))
    """

    _random = "albumentations"

    def __init__(
        self,
        pipeline: albumentations.Compose | albumentations.BasicTransform,
        *,
        field: FieldNames = "image",
        shared: Shared = True,
    ) -> None:
        if not hasattr(pipeline, "set_random_seed"):
            raise ArgumentTypeError(
                f"Expected a transform of albumentations 2 or newer, not {pipeline!r:.80}."
            )
        self.pipeline = pipeline
        self.field = Fields(field)
        self._sharing = Sharing(shared)
        self._composed: dict[tuple[bool, bool], albumentations.Compose] = {}

    def _step(self) -> Step:
        step = super()._step()._replace(needs_the_cpu=True, moves=self.field)
        return step._replace(is_shared=self._sharing.is_total)

    def _check(self, fields: Schema) -> None:
        for_each_leaf(self.field, fields, lambda _, leaf: clips.refuse(leaf))
        self._sharing.check([self.field], fields)

    def _run(self, samples: list[Row], context: TransformContext) -> list[Row]:
        def run(images: list[LabelledImage], rows: list[int]) -> list[Row]:
            rendered = materialize([each.values for each in images], context.render, then=Rendered)
            keys = self._sharing.keys_of(images, context.of(rows).keys)
            keys = [hashed(str(self._random), key, context.number) for key in keys]
            with borrowed_globals():
                pairs = zip(rendered, keys, strict=True)
                return [context.attempt(self._augment, values, key) for values, key in pairs]

        samples = [context.attempt(mark_per_box_fields, sample) for sample in samples]
        return map_labelled_images(samples, self.field, run, _put_back)

    def _augment(self, values: Rendered, key: int) -> dict[str, Tree]:
        image = values.before[IMAGE]
        labels = {name: label for name, label in values.before.items() if name != IMAGE}
        for label in labels.values():
            label.require_movable()
        boxes = next((label for label in labels.values() if isinstance(label, Boxes)), None)
        masks = {
            name: _planes_of(values.after[name])
            for name, label in labels.items()
            if isinstance(label, Masks)
        }
        has_points = any(isinstance(label, _NEED_PROBES) for label in labels.values())

        targets = {"image": np.ascontiguousarray(values.after[IMAGE].chw().transpose(1, 2, 0))}
        if masks:
            targets["masks"] = _masks_target(list(masks.values()), image.size)
        if boxes:
            targets["bboxes"] = _boxes_target(boxes)
        if has_points:
            targets["keypoints"] = _keypoints_target(labels, image.size)

        pipeline = self._pipeline_for(has_boxes=boxes is not None, has_points=has_points)
        seed_globals(key)
        pipeline.set_random_seed(key >> 1)
        result = pipeline(**targets)

        image = with_new_pixels(image, _channels_last(result["image"]), may_resize=True)
        labels = {name: label.copy_with(size=image.size) for name, label in labels.items()}
        if masks:
            labels |= _moved_masks(labels, masks, np.asarray(result["masks"]))
        if has_points:
            labels |= _moved_points(labels, targets["keypoints"], np.asarray(result["keypoints"]))
        if boxes:
            moved = np.asarray(result["bboxes"]).reshape(-1, 5)
            labels |= _moved_boxes(labels, moved, count_before=len(boxes.value))
        return {IMAGE: image, **labels}

    def _pipeline_for(self, has_boxes: bool, has_points: bool) -> albumentations.Compose:
        """Returns the user's steps in a pipeline that knows the formats which are used here."""
        if (has_boxes, has_points) not in self._composed:
            self._composed[has_boxes, has_points] = _compose(self.pipeline, has_boxes, has_points)
        return self._composed[has_boxes, has_points]


def _compose(
    pipeline: albumentations.Compose | albumentations.BasicTransform,
    has_boxes: bool,
    has_points: bool,
) -> albumentations.Compose:
    import albumentations as A

    pipeline = copy.deepcopy(pipeline)
    transforms = [pipeline]
    probability = 1
    filters = {}
    if isinstance(pipeline, A.Compose):
        transforms = pipeline.transforms
        probability = pipeline.p
        if processor := pipeline.processors.get("bboxes"):
            filters = {name: getattr(processor.params, name) for name in _FILTERS}
    box_params = A.BboxParams("pascal_voc", clip=True, **filters) if has_boxes else None
    point_params = A.KeypointParams("xy", remove_invisible=False) if has_points else None
    with warnings.catch_warnings():  # The user has not asked for the probes.
        warnings.filterwarnings("ignore", "Got processor for keypoints")
        return A.Compose(transforms, box_params, point_params, p=probability)


def _put_back(labelled: LabelledImage, sample: Tree, result: dict[str, Tree]) -> Tree:
    for name, label in labelled.labels.items():
        # Typed boxes need no Decode, so the user may never have named their per_box fields.
        if isinstance(label, Boxes) and label.typed_original is not None:
            has_lost_boxes = len(result[name].value) < len(label.value)
            if has_lost_boxes:
                require_per_box_fields(sample, label)
    return labelled.put_back(sample, result)


def _channels_last(image: Tree) -> np.ndarray:
    if hasattr(image, "numpy"):  # The pipeline ends in ToTensorV2.
        return image.numpy().transpose(1, 2, 0)
    return np.atleast_3d(image)


def _planes_of(masks: Tree) -> np.ndarray:
    """Returns rendered masks as (N, H, W). Typed masks are rendered as tensors."""
    if isinstance(masks, Pixels):
        return masks.array.transpose(2, 0, 1)
    if masks.ndim == 2:
        return masks.numpy()[None]
    return masks.numpy()


def _masks_target(masks: list[np.ndarray], size: Size) -> np.ndarray:
    """Joins all masks in a dtype that OpenCV takes.

    An extra first plane is all ones, and afterwards shows where pixels were added.
    """
    planes = np.concatenate([np.ones((1, *size), bool), *masks])
    dtype = np.uint8 if planes.dtype in (np.uint8, np.bool_) else np.float32
    converted = planes.astype(dtype)
    if not np.array_equal(converted, planes, equal_nan=True):
        raise ArgumentError("its masks hold labels that float32 cannot, and OpenCV needs that.")
    return converted


def _boxes_target(boxes: Boxes) -> np.ndarray:
    """Returns the boxes that have an area. A fifth column holds the number of each."""
    corners = boxes.clipped()
    numbers = np.flatnonzero((corners[:, 2:] > corners[:, :2]).all(axis=1))
    return np.column_stack([corners[numbers], numbers]).astype(np.float32)


def _keypoints_target(labels: dict[str, BoundField], size: Size) -> np.ndarray:
    """Returns the probes, and then the x and y of all keypoints."""
    points = [_PROBES * size[::-1]]
    for label in labels.values():
        if isinstance(label, Keypoints):
            points.append(label.value[..., :2].reshape(-1, 2))
    return (np.concatenate(points) - _HALF_A_PIXEL).astype(np.float32)


def _moved_masks(
    labels: dict[str, BoundField], given: dict[str, np.ndarray], moved: np.ndarray
) -> dict[str, BoundField]:
    is_added = moved[0] != 1
    start = 1
    changed: dict[str, BoundField] = {}
    for name, before in given.items():
        masks = labels[name]
        assert isinstance(masks, Masks)
        planes = moved[start : start + len(before)].astype(before.dtype)
        start += len(before)
        if masks.states_its_fill:
            planes[:, is_added] = masks.mask_fill
        changed[name] = masks.with_planes(planes)
    return changed


def _moved_points(
    labels: dict[str, BoundField], given: np.ndarray, moved: np.ndarray
) -> dict[str, BoundField]:
    if len(moved) != len(given):
        raise LostBinding("it dropped keypoints or added some, as a mirrored border does.")
    probes, remaining = np.split(moved[:, :2] + _HALF_A_PIXEL, [len(_PROBES)])
    has_moved = not np.allclose(probes, given[: len(_PROBES)] + _HALF_A_PIXEL, atol=1e-2)
    is_mirrored = np.linalg.det(probes[1:] - probes[0]) < 0
    changed: dict[str, BoundField] = {}
    for name, label in labels.items():
        if isinstance(label, Intrinsics) and has_moved:
            raise LostBinding("a camera matrix cannot follow. Use raydl's geometric transforms.")
        if isinstance(label, CropCorner) and has_moved:
            raise cannot_follow("Albumentations")
        if not isinstance(label, Keypoints):
            continue
        points = label.value.copy()
        own, remaining = np.split(remaining, [points[..., 0].size])
        points[..., :2] = own.reshape(*points.shape[:-1], 2)
        if is_mirrored:
            points = label.swap_pairs(points)
        changed[name] = label.copy_with(value=points)
    return changed


def _moved_boxes(
    labels: dict[str, BoundField], moved: np.ndarray, count_before: int
) -> dict[str, BoundField]:
    numbers = moved[:, 4].round().astype(int)
    if len(set(numbers.tolist())) < len(numbers):
        raise LostBinding("it added boxes, as a mirrored border does. Use a constant border.")
    is_kept = np.isin(np.arange(count_before), numbers)
    corners = moved[np.argsort(numbers), :4]
    changed: dict[str, BoundField] = {}
    for name, label in labels.items():
        if isinstance(label, Boxes):
            changed[name] = label.copy_with(value=corners.astype(label.value.dtype))
        elif label.per_box:
            changed[name] = label.keep_boxes(is_kept)
    return changed
