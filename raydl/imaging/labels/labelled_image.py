"""One image of a sample, with the fields that are bound to it, as a small sample of its own."""

from collections.abc import Callable
from typing import Any, NamedTuple

from raydl.core import tree
from raydl.core.columns import Row
from raydl.core.failure import Failure, attempt
from raydl.core.tree import Fields, Path, Tree
from raydl.errors import ArgumentError
from raydl.imaging.labels.bound_field import BoundField, as_lazy_image, prefixed
from raydl.imaging.lazy_image import is_no_images

IMAGE = "image"


class LabelledImage(NamedTuple):
    values: dict[str, Any]  # The image is under `IMAGE`, whatever its field is called.
    paths: dict[str, Path]  # Where each came from.

    def put_back(self, sample: Tree, values: dict[str, Any]) -> Tree:
        for name, path in self.paths.items():
            sample = tree.update(sample, path, lambda _, new=values[name]: new)  # type: ignore[misc]
        return sample


def labelled_images_in(sample: Tree, fields: Fields) -> list[LabelledImage]:
    found: list[tuple[Path, Any]] = []
    fields.replace(sample, lambda path, part: found.extend(tree.leaves(part, path)))
    bound = [(path, leaf) for path, leaf in tree.leaves(sample) if isinstance(leaf, BoundField)]
    scenes = []
    for image_path, value in found:
        if is_no_images(value):
            continue
        try:
            image = as_lazy_image(value)
        except ArgumentError as error:
            raise prefixed(f"field {tree.dotted(image_path)!r}", error) from None
        scene = LabelledImage({IMAGE: image}, {IMAGE: image_path})
        for path, leaf in bound:
            if image.image_id and leaf.image_id == image.image_id and path != image_path:
                name = next((part for part in path[::-1] if isinstance(part, str)), IMAGE)
                name = tree.dotted(path) if name in scene.paths else name
                scene.values[name], scene.paths[name] = leaf, path
        scenes.append(scene)
    return scenes


def map_labelled_images(
    samples: list[Row],
    fields: Fields,
    run: Callable[[list[LabelledImage], list[int]], list[Any]],
    merge: Callable[[LabelledImage, Tree, Any], Tree] = LabelledImage.put_back,
) -> list[Row]:
    """`run` gets all scenes and the row of each. `merge` puts one of its results in its sample."""
    found = [
        s if isinstance(s, Failure) else attempt(labelled_images_in, s, fields) for s in samples
    ]
    rows = [row for row, own in enumerate(found) if isinstance(own, list) for _ in own]
    scenes = [scene for own in found if isinstance(own, list) for scene in own]
    merged = [own if isinstance(own, Failure) else s for s, own in zip(samples, found, strict=True)]
    for row, scene, result in zip(rows, scenes, run(scenes, rows), strict=True):
        if not isinstance(merged[row], Failure):
            is_bad = isinstance(result, Failure)
            merged[row] = result if is_bad else attempt(merge, scene, merged[row], result)
    return merged
