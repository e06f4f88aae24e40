import copy
from dataclasses import replace
from typing import Any

import numpy as np

from raydl.core.columns import Row
from raydl.core.randomness import key as hashed
from raydl.core.schema import Schema
from raydl.core.tree import Fields, Tree
from raydl.core.user_code import borrowed_globals, seed_globals
from raydl.errors import ArgumentError, ArgumentTypeError
from raydl.imaging import clips
from raydl.imaging.labels.auto_binding import require_per_box_fields, with_per_box_fields
from raydl.imaging.labels.bound_field import (
    BoundField,
    Boxes,
    Intrinsics,
    Keypoints,
    LostBinding,
    Masks,
)
from raydl.imaging.labels.labelled_image import IMAGE, LabelledImage, map_labelled_images
from raydl.imaging.labels.rebinding import continued_as
from raydl.imaging.lazy_image import MASK, Pixels
from raydl.imaging.materializing import materialize
from raydl.imaging.ops import Size
from raydl.transforms.base import BuiltInTransform, Field, Step, for_each_leaf
from raydl.transforms.internal.context import TransformContext

_HALF_A_PIXEL = 0.5  # Albumentations counts a keypoint from the middle of the first pixel.
_PROBES = np.array([[0.4, 0.4], [0.6, 0.4], [0.4, 0.6]])  # Their fate shows a move or a mirror.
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

    def __init__(self, pipeline: Any, *, field: Field = "image") -> None:
        if not hasattr(pipeline, "set_random_seed"):
            raise ArgumentTypeError(
                f"Expected a transform of albumentations 2 or newer, not {pipeline!r:.80}."
            )
        self.pipeline, self.field = pipeline, Fields(field)
        self._composed: dict[tuple[bool, bool], Any] = {}

    def _step(self) -> Step:
        return super()._step()._replace(needs_the_cpu=True, moves=self.field)

    def _check(self, fields: Schema) -> None:
        for_each_leaf(self.field, fields, lambda _, leaf: clips.refuse(leaf))

    def _run(self, samples: list[Row], context: TransformContext) -> list[Row]:
        def run(scenes: list[LabelledImage], rows: list[int]) -> list[Any]:
            pairs = materialize([s.values for s in scenes], context.render, then=lambda *both: both)
            keys = [hashed(str(self._random), context.keys[row], context.number) for row in rows]
            with borrowed_globals():
                return [
                    context.attempt(self._augment, *each) for each in zip(pairs, keys, strict=True)
                ]

        samples = [context.attempt(with_per_box_fields, sample) for sample in samples]
        return map_labelled_images(samples, self.field, run, _put_back)

    def _augment(self, pair: tuple[dict[str, Any], dict[str, Any]], key: int) -> dict[str, Any]:
        before, rendered = pair
        bound = {name: each for name, each in before.items() if name != IMAGE}
        boxes = next((each for each in bound.values() if isinstance(each, Boxes)), None)
        masks = {
            n: _planes_last(rendered[n]) for n, each in bound.items() if isinstance(each, Masks)
        }
        points = {n: each.value for n, each in bound.items() if isinstance(each, Keypoints)}
        has_points = any(isinstance(each, Keypoints | Intrinsics) for each in bound.values())
        size, probes = before[IMAGE].size, _PROBES * before[IMAGE].size[::-1]

        given: dict[str, Any] = {"image": _hwc(rendered[IMAGE])}
        if masks:
            given["masks"] = _planes(list(masks.values()), size)
        if boxes:
            boxes.require_certainty()
            corners = boxes.value.clip(0, size[::-1] * 2)
            numbers = np.flatnonzero((corners[:, 2:] > corners[:, :2]).all(axis=1))
            given["bboxes"] = np.column_stack([corners[numbers], numbers]).astype(np.float32)
        if has_points:
            flat = [probes, *(own[..., :2].reshape(-1, 2) for own in points.values())]
            given["keypoints"] = (np.concatenate(flat) - _HALF_A_PIXEL).astype(np.float32)

        pipeline = self._for_targets(boxes is not None, has_points)
        seed_globals(key)
        pipeline.set_random_seed(key >> 1)
        result = pipeline(**given)

        image = result["image"]
        pixels = (
            image.numpy().transpose(1, 2, 0) if hasattr(image, "numpy") else np.atleast_3d(image)
        )
        lazy_image = continued_as(before[IMAGE], pixels, may_resize=True)
        after = {name: replace(each, size=lazy_image.size) for name, each in bound.items()}
        if masks:
            after |= _moved_masks(after, masks, np.asarray(result["masks"]))
        if has_points:
            after |= _moved_points(after, given["keypoints"], np.asarray(result["keypoints"]))
        if boxes:
            after |= _moved_boxes(
                after, np.asarray(result["bboxes"]).reshape(-1, 5), len(boxes.value)
            )
        return {IMAGE: lazy_image, **after}

    def _for_targets(self, has_boxes: bool, has_points: bool) -> Any:
        """The user's steps, told the formats that are used here."""
        import albumentations as A

        if (has_boxes, has_points) not in self._composed:
            own = copy.deepcopy(self.pipeline)
            is_compose = isinstance(own, A.Compose)
            theirs = own.processors.get("bboxes") if is_compose else None
            limits = {name: getattr(theirs.params, name) for name in _FILTERS} if theirs else {}
            self._composed[has_boxes, has_points] = A.Compose(
                own.transforms if is_compose else [own],
                A.BboxParams("pascal_voc", clip=True, **limits) if has_boxes else None,
                A.KeypointParams("xy", remove_invisible=False) if has_points else None,
                p=own.p if is_compose else 1,
            )
        return self._composed[has_boxes, has_points]


def _put_back(scene: LabelledImage, sample: Tree, result: dict[str, Any]) -> Tree:
    for name, boxes in scene.values.items():
        is_typed = isinstance(boxes, Boxes) and boxes.model is not None
        if is_typed and len(result[name].value) < len(boxes.value):
            require_per_box_fields(sample, boxes)
    return scene.put_back(sample, result)


def _hwc(pixels: Pixels) -> np.ndarray:
    return np.ascontiguousarray(pixels.chw().transpose(1, 2, 0))


def _planes_last(masks: Any) -> np.ndarray:
    """Typed masks are rendered as tensors."""
    if isinstance(masks, Pixels):
        return masks.array
    return masks.numpy()[..., None] if masks.ndim == 2 else masks.numpy().transpose(1, 2, 0)


def _planes(masks: list[np.ndarray], size: Size) -> np.ndarray:
    """In a dtype that OpenCV takes. The first is all ones, and shows where pixels get added."""
    planes = np.concatenate([np.ones((1, *size), bool), *(own.transpose(2, 0, 1) for own in masks)])
    portable = planes.astype(np.uint8 if planes.dtype in (np.uint8, np.bool_) else np.float32)
    if not np.array_equal(portable, planes, equal_nan=True):
        raise ArgumentError("its masks hold labels that float32 cannot, and OpenCV needs that.")
    return portable


def _moved_masks(
    bound: dict[str, BoundField], given: dict[str, np.ndarray], moved: np.ndarray
) -> dict[str, BoundField]:
    is_added, rest, changed = moved[0] != 1, moved[1:], {}
    for name, before in given.items():
        each, (planes, rest) = bound[name], np.split(rest, [before.shape[2]])
        planes = planes.astype(before.dtype)
        if each.mask_fill:
            planes[:, is_added] = each.mask_fill
        changed[name] = each.holding(planes[0] if each.value.origin_mode == MASK else planes)
    return changed


def _moved_points(
    bound: dict[str, BoundField], given: np.ndarray, moved: np.ndarray
) -> dict[str, BoundField]:
    if moved.shape[0] != len(given):
        raise LostBinding("it dropped keypoints or added some, as a mirrored border does.")
    probes, rest = np.split(moved[:, :2] + _HALF_A_PIXEL, [len(_PROBES)])
    changed: dict[str, BoundField] = {}
    has_moved = not np.allclose(probes, given[: len(_PROBES)] + _HALF_A_PIXEL, atol=1e-2)
    for name, each in bound.items():
        if isinstance(each, Intrinsics) and has_moved:
            raise LostBinding("a camera matrix cannot follow. Use raydl's geometric transforms.")
        if isinstance(each, Keypoints):
            points = each.value.copy()
            own, rest = np.split(rest, [points[..., 0].size])
            points[..., :2] = own.reshape(*points.shape[:-1], 2)
            is_mirrored = np.linalg.det(probes[1:] - probes[0]) < 0
            changed[name] = replace(each, value=each.swapped(points) if is_mirrored else points)
    return changed


def _moved_boxes(
    bound: dict[str, BoundField], moved: np.ndarray, count: int
) -> dict[str, BoundField]:
    """The fifth column says which box each was."""
    numbers = moved[:, 4].round().astype(int)
    changed: dict[str, BoundField] = {}
    if len(set(numbers.tolist())) < len(numbers):
        raise LostBinding("it added boxes, as a mirrored border does. Use a constant border.")
    kept = np.isin(np.arange(count), numbers)
    for name, each in bound.items():
        if isinstance(each, Boxes):
            changed[name] = replace(
                each, value=moved[np.argsort(numbers), :4].astype(each.value.dtype)
            )
        elif each.per_box:
            changed[name] = each.keeping(kept)
    return changed
