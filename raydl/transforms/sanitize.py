"""The step that drops the boxes which crops have left empty."""

import numpy as np

from raydl.core import arguments, tree
from raydl.core.columns import Row
from raydl.core.schema import Schema
from raydl.core.tree import Path, Sample
from raydl.errors import ArgumentError
from raydl.imaging.labels import unbound
from raydl.imaging.labels.auto_binding import auto_bind
from raydl.imaging.labels.bound_field import BoundField, LostBinding
from raydl.imaging.labels.boxes import Boxes
from raydl.imaging.labels.per_box import mark_per_box_fields, require_per_box_fields
from raydl.imaging.lazy_image import is_no_images
from raydl.transforms.base import BuiltInTransform
from raydl.transforms.internal.context import TransformContext


class SanitizeBoundingBoxes(BuiltInTransform):
    """Drop boxes that have left the image, with their entries in the `per_box` fields.

    A box stays if both its sides reach `min_size` and its area reaches `min_area`. Fields called
    "labels", "area", "iscrowd" or "masks" count as `per_box` if they have an entry for each box.

    Example:
        [T.Decode(boxes="boxes", per_box=["labels"]), T.RandomCrop(512), T.SanitizeBoundingBoxes()]
    """

    def __init__(self, min_size: float = 1.0, min_area: float = 1.0) -> None:
        self.min_size = arguments.number("min_size", min_size, 0)
        self.min_area = arguments.number("min_area", min_area, 0)

    def _check(self, fields: Schema) -> Schema:
        return fields

    def _run(self, samples: list[Row], context: TransformContext) -> list[Row]:
        if unbound.may_hold_labels(samples):
            samples = [context.attempt(auto_bind, sample, None) for sample in samples]
        return super()._run(samples, context)

    def _apply(self, sample: Sample, key: int, number: int) -> Sample:
        sample = mark_per_box_fields(sample)
        leaves = [leaf for _, leaf in tree.leaves(sample)]
        boxes = [leaf for leaf in leaves if isinstance(leaf, Boxes)]
        if not boxes and any(map(is_no_images, leaves)) and not any(map(unbound.is_image, leaves)):
            return sample
        if not boxes:
            raise ArgumentError("no boxes are bound to an image. Name them in Decode(boxes=...).")
        if len({each.image_id for each in boxes}) < len(boxes) and boxes[0].is_entry:
            raise LostBinding("the per_frame boxes of a clip must keep their number. Use a Map.")
        is_kept = {each.image_id: self._are_large_enough(each) for each in boxes}
        for each in boxes:
            # Typed boxes need no Decode, so the user may never have named their per_box fields.
            if each.typed_original is not None and not is_kept[each.image_id].all():
                require_per_box_fields(sample, each)

        def drop(_: Path, leaf: object) -> object:
            if not isinstance(leaf, BoundField) or leaf.image_id not in is_kept:
                return leaf
            if leaf.per_box or isinstance(leaf, Boxes):
                return leaf.keep_boxes(is_kept[leaf.image_id])
            return leaf

        return tree.map_leaves(sample, drop)

    def _are_large_enough(self, boxes: Boxes) -> np.ndarray:
        if boxes.value.ndim != 2:
            raise ArgumentError(f"boxes must have shape (N, 4), not {boxes.value.shape}.")
        corners = boxes.clipped()
        sides = corners[:, 2:] - corners[:, :2]
        shorter_side = sides.min(axis=1, initial=np.inf)
        return (shorter_side >= self.min_size) & (sides.prod(axis=1) >= self.min_area)
