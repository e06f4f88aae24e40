"""What `MixUp` and `CutMix` share: each sample is mixed with its neighbour in the global batch."""

from abc import abstractmethod
from functools import partial

import numpy as np

from raydl.core import arguments, schema
from raydl.core.columns import Row
from raydl.core.randomness import Draws
from raydl.core.schema import Leaf, Schema
from raydl.core.tree import Fields, Path, Sample
from raydl.errors import ArgumentError
from raydl.imaging import ops
from raydl.imaging.labels.bound_field import LostBinding
from raydl.imaging.labels.crop_corner import CropCorner
from raydl.imaging.labels.labelled_image import labelled_images_in
from raydl.imaging.labels.moving import as_lazy_image
from raydl.imaging.lazy_image import LazyImage
from raydl.imaging.materializing import render_in_place
from raydl.imaging.stacked import with_images_unstacked
from raydl.transforms.base import BuiltInTransform, FieldNames, Step, as_images, for_each_leaf
from raydl.transforms.internal.context import TransformContext


class PairMixing(BuiltInTransform):
    """Mixes the image and the label of each sample with those of its neighbour."""

    _random = "draws"

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        num_classes: int,
        label: FieldNames = "label",
        field: FieldNames = "image",
    ) -> None:
        self.alpha = arguments.number("alpha", alpha, 1e-3)
        self.num_classes = arguments.integer("num_classes", num_classes, 1)
        self._images = Fields(field)
        self._labels = Fields(label)
        self._has_the_default_label = label == "label"

    @abstractmethod
    def _op(self, partner: LazyImage, share: float, draws: Draws) -> tuple[ops.Op, float]:
        """Returns the operation that keeps about `share` of an image, and the exact share."""

    def _step(self) -> Step:
        step = super()._step()._replace(group=2, needs_places=True)
        return step._replace(pass_over=self._with_soft_labels, moves=self._images)

    def _check(self, fields: Schema) -> Schema:
        def soft(_: Path, leaf: Leaf) -> Leaf:
            if leaf in (schema.TEXT, schema.BYTES):
                raise ArgumentError(f"it holds {leaf}. Lookup() makes class numbers of it.")
            return schema.Array("float32", (self.num_classes,))

        fields = as_images(self._images, fields)
        return for_each_leaf(self._label_in(fields), fields, soft)

    def _run(self, samples: list[Row], context: TransformContext) -> list[Row]:
        ready = [context.attempt(self._prepared, sample) for sample in samples]
        ready = render_in_place(ready, context.render, self._images)
        mixed = list(ready)
        for first, second in context.groups(2, ready):
            mix = partial(self._mixed, key=context.keys[first], number=context.number)
            mixed[first] = context.attempt(mix, ready[first], ready[second])
            mixed[second] = context.attempt(mix, ready[second], ready[first])
        return mixed

    def _label_in(self, sample: object) -> Fields:
        if isinstance(sample, tuple) and self._has_the_default_label:
            return Fields(1)  # As in the (image, label) pairs of torch datasets.
        return self._labels

    def _prepared(self, sample: Sample) -> Sample:
        sample = with_images_unstacked(self._images, sample)
        images = labelled_images_in(sample, self._images)
        labels = [label for labelled in images for label in labelled.labels.values()]
        if not all(isinstance(label, CropCorner) for label in labels):
            raise LostBinding("boxes, masks and keypoints cannot be mixed. Mosaic keeps them.")
        return self._with_soft_labels(
            for_each_leaf(self._images, sample, lambda _, v: as_lazy_image(v))
        )

    def _with_soft_labels(self, sample: Sample) -> Sample:
        def soft(_: Path, value: object) -> np.ndarray:
            label = np.asarray(value)
            if label.shape == (self.num_classes,) and label.dtype.kind in "biuf":
                return label.astype(np.float32)
            if label.shape or label.dtype.kind not in "iu" or not 0 <= label < self.num_classes:
                raise ArgumentError(
                    f"{value!r:.60} is neither a class below num_classes={self.num_classes}, nor a "
                    "weight for each class."
                )
            return (np.arange(self.num_classes) == label).astype(np.float32)

        return for_each_leaf(self._label_in(sample), sample, soft)

    def _mixed(self, sample: Sample, partner: Sample, key: int, number: int) -> Sample:
        images: dict[Path, LazyImage] = {}
        labels: dict[Path, np.ndarray] = {}
        for_each_leaf(self._images, partner, images.__setitem__)
        for_each_leaf(self._label_in(partner), partner, labels.__setitem__)
        shares = []

        def mix(path: Path, own: LazyImage) -> LazyImage:
            other = images.get(path)
            draws = Draws(key, number)
            if other is None or (other.size, other.kind) != (own.size, own.kind):
                raise ArgumentError("its neighbour's image differs in size or type. Resize first.")
            op, share = self._op(other, draws.beta(self.alpha), draws)
            shares.append(share)
            return own.then(op)

        def weigh(path: Path, own: np.ndarray) -> np.ndarray:
            return own * share + labels[path] * (1 - share)

        sample = for_each_leaf(self._images, sample, mix)
        share = sum(shares) / len(shares)
        return for_each_leaf(self._label_in(sample), sample, weigh)
