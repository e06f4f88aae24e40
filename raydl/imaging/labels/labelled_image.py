"""Takes each image out of a sample with its labels, for steps that work on both together."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from raydl.core import tree
from raydl.core.columns import Row
from raydl.core.failure import Failure, attempt
from raydl.core.tree import Fields, Path, Tree
from raydl.errors import ArgumentError
from raydl.imaging.labels import unbound
from raydl.imaging.labels.bound_field import BoundField, prefixed
from raydl.imaging.labels.boxes import Boxes
from raydl.imaging.labels.moving import as_lazy_image, require_known_labels
from raydl.imaging.lazy_image import LazyImage, is_no_images
from raydl.imaging.stacked import with_images_unstacked

IMAGE = "image"


class LabelledImage(NamedTuple):
    """Holds an image and the fields that are bound to it, as a small sample of its own."""

    values: dict[str, Tree]  # The image is under `IMAGE`, whatever its field is called.
    paths: dict[str, Path]  # Where each value lies in the sample.

    @property
    def image(self) -> LazyImage:
        return self.values[IMAGE]

    @property
    def labels(self) -> dict[str, BoundField]:
        return {name: value for name, value in self.values.items() if name != IMAGE}

    @property
    def boxes(self) -> Boxes | None:
        return next((value for value in self.values.values() if isinstance(value, Boxes)), None)

    def put_back(self, sample: Tree, values: dict[str, Tree]) -> Tree:
        """Returns the sample with new values in the places of this image and its labels."""
        by_path = {path: values[name] for name, path in self.paths.items()}
        for name, before in self.labels.items():
            after = values[name]
            if before.other_images and isinstance(after, BoundField):  # They have moved alike.
                others = tuple(
                    other._replace(size=after.size) if other.size == before.size else other
                    for other in before.other_images
                )
                by_path[self.paths[name]] = after.copy_with(other_images=others)
        return tree.map_leaves(sample, by_path.get)


def labelled_images_in(sample: Tree, fields: Fields) -> list[LabelledImage]:
    """Returns each image that `fields` names, with its labels."""
    bound = {path: leaf for path, leaf in tree.leaves(sample) if isinstance(leaf, BoundField)}
    found = []
    for image_path, value in unbound.leaves_within(sample, fields).items():
        if is_no_images(value):
            continue
        try:
            image = as_lazy_image(value)
            require_known_labels(image.image_id, sample)
        except ArgumentError as error:
            raise prefixed(f"field {tree.dotted(image_path)!r}", error) from None
        labelled = LabelledImage(values={IMAGE: image}, paths={IMAGE: image_path})
        for path, label in bound.items():
            if path == image_path or not _serves(label, image):
                continue
            name = unbound.name_of(path)
            if not name or name in labelled.paths:
                name = tree.dotted(path)
            labelled.values[name] = label
            labelled.paths[name] = path
        found.append(labelled)
    return found


def map_labelled_images(
    samples: list[Row],
    fields: Fields,
    run: Callable[[list[LabelledImage], list[int]], Sequence[Tree | Failure]],
    merge: Callable[[LabelledImage, Tree, Tree], Tree] = LabelledImage.put_back,
) -> list[Row]:
    """Runs a function on the labelled images of all samples at once.

    Args:
        run: Gets the images and the row of each, and returns a result or a `Failure` for each.
        merge: Gets an image, its sample and its result, and returns the new sample.
    """
    samples = list(samples)
    images: list[LabelledImage] = []
    rows: list[int] = []
    for row, sample in enumerate(samples):
        if isinstance(sample, Failure):
            continue
        prepared = attempt(_unstacked_with_its_images, sample, fields)
        if isinstance(prepared, Failure):
            samples[row] = prepared
        else:
            samples[row], found = prepared
            images += found
            rows += [row] * len(found)

    for row, image, result in zip(rows, images, run(images, rows), strict=True):
        if isinstance(samples[row], Failure):
            continue
        if isinstance(result, Failure):
            samples[row] = result
        else:
            samples[row] = attempt(merge, image, samples[row], result)
    return samples


def _unstacked_with_its_images(sample: Tree, fields: Fields) -> tuple[Tree, list[LabelledImage]]:
    sample = with_images_unstacked(fields, sample)
    return sample, labelled_images_in(sample, fields)


def _serves(label: BoundField, image: LazyImage) -> bool:
    return image.image_id is not None and label.image_id == image.image_id
