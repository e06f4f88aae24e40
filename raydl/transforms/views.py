from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from raydl.core import tree
from raydl.core.columns import Row
from raydl.core.failure import Failure
from raydl.core.schema import Leaf, Schema
from raydl.core.tree import Fields, Path, Tree
from raydl.errors import ArgumentError, ArgumentTypeError
from raydl.imaging.labels.bound_field import BoundField
from raydl.imaging.labels.labelled_image import IMAGE, LabelledImage, map_labelled_images
from raydl.imaging.lazy_image import LazyImage
from raydl.imaging.materializing import render_in_place
from raydl.transforms.base import Field, Step, for_each_image
from raydl.transforms.containers import Container, Transforms
from raydl.transforms.internal.context import TransformContext
from raydl.transforms.internal.steps import Steps

_IMAGE = Fields(IMAGE)


class Views(Container):
    """Several augmentations of an image from one decode, each with draws of its own.

    Each name becomes a field in the image's place. Its steps see the image as "image". A field
    that is bound to the image, such as "boxes", becomes "<name>_boxes" for each view.

    Example:
        crop = [T.RandomResizedCrop(224), T.RandomHorizontalFlip()]
        [T.Decode(), T.Views({"weak": crop, "strong": [*crop, T.RandAugment()]})]
    """

    def __init__(self, views: Mapping[str, Transforms], field: Field = "image") -> None:
        if not isinstance(views, Mapping) or set(map(type, views)) != {str}:
            raise ArgumentTypeError(f'Views takes a dict like {{"weak": steps}}, not {views!r}.')
        self.views = {name: Steps(steps, repr(name)) for name, steps in views.items()}
        self.field = Fields(field)
        self._branches = list(self.views.values())
        if any(branch.group > 1 for branch in self._branches):
            raise ArgumentError(
                "A step that mixes samples goes after Views, with field= its names."
            )

    def _step(self) -> Step:
        return super()._step()._replace(moves=self.field)

    def _check(self, fields: Schema) -> None:
        """Only a sample can tell which fields are bound to the image."""

        def check(path: Path, leaf: Leaf) -> None:
            for branch in self._branches:
                branch.check_all({IMAGE: leaf})
            tree.update(
                fields, path[:-1], lambda own: _spliced(own, path[-1], dict.fromkeys(self.views))
            )

        for_each_image(self.field, fields, check)

    def _run(self, samples: list[Row], context: TransformContext) -> list[Row]:
        def run(scenes: list[LabelledImage], rows: list[int]) -> list[Any]:
            decoded = render_in_place([scene.values for scene in scenes], context.render, _IMAGE)
            views = [self._run_branch(n, decoded, context.of(rows)) for n in range(len(self.views))]
            return [
                next((view for view in own if isinstance(view, Failure)), own)
                for own in zip(*views, strict=True)
            ]

        return map_labelled_images(samples, self.field, run, self._merge)

    def _merge(self, scene: LabelledImage, sample: Tree, views: tuple[dict[str, Any], ...]) -> Tree:
        for field, path in scene.paths.items():
            made = {
                name if field == IMAGE else f"{name}_{field}": _apart(view[field], name)
                for name, view in zip(self.views, views, strict=True)
            }
            sample = tree.update(sample, path[:-1], lambda own: _spliced(own, path[-1], made))  # noqa: B023
        return sample


def _apart(value: object, name: str) -> object:
    is_bound = isinstance(value, LazyImage | BoundField) and value.image_id
    return replace(value, image_id=(value.image_id, name)) if is_bound else value  # type: ignore[type-var, attr-defined]


def _spliced(parent: Tree, old: str | int, new: dict[str, Any]) -> Tree:
    """An item of a list becomes a dict of its views, and one of a tuple several items."""
    if isinstance(parent, list):
        return [new if number == old else item for number, item in enumerate(parent)]
    if isinstance(parent, tuple):
        return (*parent[: int(old)], *new.values(), *parent[int(old) + 1 :])
    if taken := [name for name in new if name in parent and name != old]:
        raise ArgumentError(f"a view would overwrite the field {taken[0]!r}.")
    parts = (new if name == old else {name: value} for name, value in parent.items())
    return {name: value for part in parts for name, value in part.items()}
