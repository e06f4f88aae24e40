from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from raydl.core import arguments
from raydl.core.randomness import Draws
from raydl.core.schema import Schema
from raydl.core.tree import Fields, Sample
from raydl.errors import ArgumentError
from raydl.imaging import ops
from raydl.imaging.labels.bound_field import Boxes, LostBinding
from raydl.imaging.labels.labelled_image import IMAGE, labelled_images_in
from raydl.transforms.base import BuiltInTransform, Field, Step, as_images

_MOST_OPTIONS_TRIED = 50


class RandomIoUCrop(BuiltInTransform):
    """SSD's crop: a window that overlaps some box by at least one of `sampler_options`.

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
        field: Field = "image",
    ) -> None:
        self.min_scale, self.max_scale = arguments.interval(
            "The scales", (min_scale, max_scale), 0, 1
        )
        self.min_aspect_ratio, self.max_aspect_ratio = arguments.interval(
            "The aspect ratios", (min_aspect_ratio, max_aspect_ratio), 0
        )
        given = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0) if sampler_options is None else sampler_options
        self.sampler_options = [arguments.number("sampler_options", each, 0) for each in given]
        if not self.sampler_options:
            raise ArgumentError("sampler_options needs at least one overlap.")
        self.trials = arguments.integer("trials", trials, 1)
        self._fields = Fields(field)

    def _step(self) -> Step:
        return super()._step()._replace(moves=self._fields)

    def _check(self, fields: Schema) -> Schema:
        return as_images(self._fields, fields)

    def _apply(self, sample: Sample, key: int, number: int) -> Sample:
        """Images without boxes of their own get the window of the last one that has them."""
        scenes, choice = labelled_images_in(sample, self._fields), None
        boxes = [next((v for v in s.values.values() if isinstance(v, Boxes)), None) for s in scenes]
        if not boxes or boxes[0] is None:
            raise LostBinding("no boxes are bound to the image. Name them in Decode(boxes=...).")
        if boxes[0].is_entry and scenes[0].values[IMAGE].is_clip:
            raise LostBinding("it needs one set of boxes for a clip, not per_frame ones.")
        for scene, own in zip(scenes, boxes, strict=True):
            if own:
                own.require_certainty()
                choice, size = self._choose(own, Draws(key, number)), own.size
            if scene.values[IMAGE].size != size:
                raise LostBinding("images of different sizes each need boxes of their own.")
            if choice:
                window, is_inside = choice
                moved = {IMAGE: scene.values[IMAGE].then(window)}
                moved |= {n: v.after(window) for n, v in scene.values.items() if n != IMAGE}
                for name, value in moved.items():
                    if isinstance(value, Boxes):
                        moved[name] = replace(value, value=value.value * is_inside[:, None])
                sample = scene.put_back(sample, moved)
        return sample

    def _choose(self, boxes: Boxes, draws: Draws) -> tuple[ops.Crop, np.ndarray] | None:
        """The window, and the boxes whose centres lie in it."""
        (height, width), corners = boxes.size, boxes.value.reshape(-1, 4)
        start, end = corners[:, :2], corners[:, 2:]
        centres, areas = (start + end) / 2, (end - start).prod(axis=1)
        for _ in range(_MOST_OPTIONS_TRIED if len(corners) else 0):
            least = self.sampler_options[draws.below(len(self.sampler_options))]
            if least >= 1:
                break
            for _ in range(self.trials):
                columns, rows = (
                    int(n * draws.uniform(self.min_scale, self.max_scale)) for n in (width, height)
                )
                if not (
                    rows
                    and columns
                    and self.min_aspect_ratio <= columns / rows <= self.max_aspect_ratio
                ):
                    continue
                left, top = draws.below(width - columns), draws.below(height - rows)
                low, high = (left, top), (left + columns, top + rows)
                is_inside = ((centres > low) & (centres < high)).all(axis=1)
                shared = (np.minimum(end, high) - np.maximum(start, low)).prod(axis=1)[is_inside]
                if (shared / (areas[is_inside] + rows * columns - shared) >= least).any():
                    return ops.Crop(top, left, rows, columns), is_inside
        return None
