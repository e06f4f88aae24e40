"""The random crop that looks at the boxes, as SSD's does."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from raydl.core import arguments
from raydl.core.randomness import Draws
from raydl.core.schema import Schema
from raydl.core.tree import Fields, Sample, Tree
from raydl.errors import ArgumentError
from raydl.imaging import ops
from raydl.imaging.labels.bound_field import LostBinding
from raydl.imaging.labels.boxes import Boxes
from raydl.imaging.labels.labelled_image import IMAGE, LabelledImage, labelled_images_in
from raydl.transforms.base import BuiltInTransform, FieldNames, Step, as_images
from raydl.transforms.internal.sharing import Shared, Sharing

_MOST_OPTIONS_TRIED = 50
_DEFAULT_OPTIONS = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0)


class RandomIoUCrop(BuiltInTransform):
    """Crop as SSD does, to a window that overlaps some box by at least one of `sampler_options`.

    An option of 1 or more leaves the image whole, as does having no boxes. A box whose centre is
    outside the window becomes empty, for `SanitizeBoundingBoxes` to drop.

    Example:
        [T.Decode(boxes="boxes", per_box=["labels"]), T.RandomIoUCrop(), T.SanitizeBoundingBoxes()]
    """

    _random = "draws"

    def __init__(
        self,
        min_scale: float = 0.3,
        max_scale: float = 1.0,
        min_aspect_ratio: float = 0.5,
        max_aspect_ratio: float = 2.0,
        sampler_options: Sequence[float] | None = None,
        trials: int = 40,
        *,
        field: FieldNames = "image",
        shared: Shared = True,
    ) -> None:
        self.min_scale, self.max_scale = arguments.interval(
            "The scales", (min_scale, max_scale), 0, 1
        )
        self.min_aspect_ratio, self.max_aspect_ratio = arguments.interval(
            "The aspect ratios", (min_aspect_ratio, max_aspect_ratio), 0
        )
        given = _DEFAULT_OPTIONS if sampler_options is None else sampler_options
        self.sampler_options = [arguments.number("sampler_options", each, 0) for each in given]
        if not self.sampler_options:
            raise ArgumentError("sampler_options needs at least one overlap.")
        self.trials = arguments.integer("trials", trials, 1)
        self._fields = Fields(field)
        self._sharing = Sharing(shared)

    def _step(self) -> Step:
        return super()._step()._replace(moves=self._fields, is_shared=self._sharing.is_total)

    def _check(self, fields: Schema) -> Schema:
        self._sharing.check([self._fields], fields)
        return as_images(self._fields, fields)

    def _apply(self, sample: Sample, key: int, number: int) -> Sample:
        images = labelled_images_in(sample, self._fields)
        if self._sharing.is_total:
            return self._crop_view(sample, images, partial(Draws, key, number))
        by_view: dict[str, list[LabelledImage]] = {}
        for view, labelled in zip(self._sharing.views_of(images), images, strict=True):
            by_view.setdefault(view, []).append(labelled)
        for view, own in by_view.items():
            sample = self._crop_view(sample, own, partial(Draws, key, number, view))
        return sample

    def _crop_view(
        self, sample: Sample, images: list[LabelledImage], draws: Callable[[], Draws]
    ) -> Sample:
        """Images without boxes of their own get the window of the last one that has them.

        Along a list that `shared` names, all get that of the first.
        """
        boxes = images[0].boxes if images else None
        if boxes is None:
            raise LostBinding("no boxes are bound to the image. Name them in Decode(boxes=...).")
        if boxes.is_entry and images[0].image.is_clip:
            raise LostBinding("it needs one set of boxes for a clip, not per_frame ones.")
        window = None
        for labelled in images:
            if own_boxes := labelled.boxes:
                own_boxes.require_movable()
                if labelled is images[0] or not self._sharing.names_lists:
                    boxes = own_boxes
                    window = self._choose(boxes, draws())
            if labelled.image.size != boxes.size:
                raise LostBinding("images of different sizes each need boxes of their own.")
            if window:
                sample = labelled.put_back(sample, _crop(labelled, window))
        return sample

    def _choose(self, boxes: Boxes, draws: Draws) -> ops.Crop | None:
        """Returns `None` if the image is to stay whole."""
        corners = boxes.value.reshape(-1, 4)
        if not len(corners):
            return None
        starts = corners[:, :2]
        ends = corners[:, 2:]
        areas = (ends - starts).prod(axis=1)
        for _ in range(_MOST_OPTIONS_TRIED):
            least_overlap = self.sampler_options[draws.below(len(self.sampler_options))]
            if least_overlap >= 1:
                return None
            for _ in range(self.trials):
                window = self._draw_window(boxes.size, draws)
                if window is None:
                    continue
                low = (window.left, window.top)
                high = (window.left + window.width, window.top + window.height)
                is_inside = _have_centres_in(window, corners)
                shared = (np.minimum(ends, high) - np.maximum(starts, low)).prod(axis=1)[is_inside]
                union = areas[is_inside] + window.height * window.width - shared
                if (shared / union >= least_overlap).any():
                    return window
        return None

    def _draw_window(self, size: ops.Size, draws: Draws) -> ops.Crop | None:
        """Returns `None` if the window that is drawn is empty or too oblong."""
        image_height, image_width = size
        width = int(image_width * draws.uniform(self.min_scale, self.max_scale))
        height = int(image_height * draws.uniform(self.min_scale, self.max_scale))
        if not (width and height):
            return None
        if not self.min_aspect_ratio <= width / height <= self.max_aspect_ratio:
            return None
        left = draws.below(image_width - width)
        top = draws.below(image_height - height)
        return ops.Crop(top, left, height, width)


def _have_centres_in(window: ops.Crop, corners: np.ndarray) -> np.ndarray:
    centres = (corners[..., :2] + corners[..., 2:]) / 2
    low = (window.left, window.top)
    high = (window.left + window.width, window.top + window.height)
    return ((centres > low) & (centres < high)).all(axis=-1)


def _crop(labelled: LabelledImage, window: ops.Crop) -> dict[str, Tree]:
    values: dict[str, Tree] = {IMAGE: labelled.image.then(window)}
    for name, label in labelled.labels.items():
        moved = label.moved_by(window)
        if isinstance(label, Boxes):
            is_inside = _have_centres_in(window, label.value)
            moved = moved.copy_with(value=moved.value * is_inside[..., None])
        values[name] = moved
    return values
